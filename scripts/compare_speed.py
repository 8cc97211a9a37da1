"""Compare the speed of the working tree with that of another commit, in one run.

    python -m scripts.compare_speed COMMIT

Each job does a fixed amount of work through the public functions, on the MNIST network of the
DeepConcolic paper. The two versions take turns in fresh processes, and the best time counts.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.measuring import DATA, IMAGES, MODEL

ROOT = Path(__file__).parents[1]
ROUNDS = 5
DENSE = DATA / "vnncomp2021" / "mnistfc" / "mnist-net_256x2.onnx"
JOBS = {
    "cover, nc": ("cover", MODEL, {}),
    "cover, three criteria": ("cover", MODEL, {"criterion": "nc,tknc,tknp", "first": 5000}),
    "test to 100 %": ("test", MODEL, {"eps": 1, "first": 1, "until": "coverage=100"}),
    "test, concolic": (
        "test",
        MODEL,
        {"eps": 0.3, "first": 1, "generator": "concolic", "max_steps": 12},
    ),
    "attack, pgd": ("attack", MODEL, {"eps": 0.1, "first": 200, "attack": "pgd"}),
    "attack, square": (
        "attack",
        DENSE,
        {"eps": 0.03, "first": 200, "attack": "square", "queries": 1000},
    ),
    "attack, auto": ("attack", MODEL, {"eps": 0.1, "first": 12}),
    "verify": ("verify", DENSE, {"eps": 0.012, "first": 100}),
}
TIMER = """
import json, sys, time, deepwitness
command, model, data, options = json.loads(sys.argv[1])
function = getattr(deepwitness, command)
function(model, data, **options | {"first": 1})  # This imports and compiles what the job needs.
started = time.perf_counter()
function(model, data, **options)
print(time.perf_counter() - started)
"""


def seconds(source: Path, command: str, model: Path, options: dict) -> float:
    """Return the time of one job, with the package that lies in `source`."""
    job = json.dumps([command, str(model), str(IMAGES), options])
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(source)}
        output = subprocess.check_output(
            [sys.executable, "-c", TIMER, job], cwd=folder, env=environment
        )
    return float(output)


def main(commit: str) -> None:
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        sources = Path(folder, "src"), ROOT / "src"
        for name, job in JOBS.items():
            rounds = [[seconds(source, *job) for source in sources] for _ in range(ROUNDS)]
            before, now = map(min, zip(*rounds, strict=True))
            print(f"{name:<24}{before:7.2f} s at {commit}{now:7.2f} s now{now / before:7.2f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
