"""Where the time goes: the share of model passes and of solver calls in each command.

python -m benchmarks.profiles [--models NAME...] [--commands NAME...] [--details]
"""

import argparse
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from threading import get_ident
from traceback import walk_stack

import numpy as np
from PIL import Image

import deepwitness
from benchmarks.measuring import DATA, IMAGES, MODEL
from benchmarks.running import row

BUDGET = 15
CIFAR = {"mean": "0.4914,0.4822,0.4465", "std": "0.2471,0.2435,0.2616"}
MODELS = {
    "paper": (MODEL, IMAGES, 0.1, {}),
    "resnet_4b": (
        DATA / "vnncomp2021" / "cifar10_resnet" / "resnet_4b.onnx",
        DATA / "cifar10" / "test_first1000.npz",
        "2/255",
        CIFAR,
    ),
    "resnet-50": ("microsoft/resnet-50", DATA / "photos", "1/255", {}),
}
LOADING, PASSES, SOLVERS, REST = "loading", "passes", "solvers", "the rest"
KINDS = {
    LOADING: ("<frozen importlib", "deepwitness/models/loader", "deepwitness/models/source_choice"),
    SOLVERS: (
        "deepwitness/bounds/",
        "verification/branch_and_bound",
        "verification/attempt",
        "lazy_lp",
        "scipy/optimize/",
    ),
    PASSES: ("deepwitness/graph/", "torch/autograd/", "torch/nn/modules/", "onnxruntime/"),
}
"""A moment is of the first kind that has one of its files anywhere on a thread's stack."""


@contextmanager
def sampling():
    """Seconds by kind, and by the innermost function of ours."""
    seconds, last = Counter(), time.perf_counter()

    def sample(_, frame):
        nonlocal last
        spent, stack = time.perf_counter() - last, [own.f_code for own, _ in walk_stack(frame)]
        others = (top for id_, top in sys._current_frames().items() if id_ != get_ident())
        beside = [own.f_code for top in others for own, _ in walk_stack(top)]
        files = " ".join(code.co_filename for code in stack + beside)
        kind = next((kind for kind, own in KINDS.items() if any(p in files for p in own)), REST)
        code = next((code for code in stack if "/deepwitness/" in code.co_filename), stack[0])
        seconds[kind, f"{code.co_filename.split('/deepwitness/')[-1]}:{code.co_name}"] += spent
        last = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, 0.002)

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    try:
        yield seconds
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def profile(name: str, command: str, details: bool) -> None:
    model, data, eps, options = MODELS[name]
    if name == "resnet-50":  # Twelve photographs would measure only the start.
        opened = map(Image.open, sorted(data.glob("*.[jp][pn]g")))
        photos = np.stack([own.convert("RGB").resize((224, 224)) for own in opened])
        data = np.concatenate([np.roll(photos, shift, 1) for shift in range(9)])
    if command != "cover":
        options = options | {"eps": eps, "budget": BUDGET, "first": 24 if "-" in name else 100}
    elif name == "resnet_4b":
        data = np.concatenate([np.roll(np.load(data)["x"], shift, 1) for shift in range(30)])
    with tempfile.TemporaryDirectory() as out, sampling() as seconds:
        getattr(deepwitness, command)(model, data, out=out, **options)
    kinds = {kind: sum(s for (k, _), s in seconds.items() if k == kind) for kind in (*KINDS, REST)}
    whole = sum(kinds.values()) - kinds[LOADING]
    others = Counter({place: s / whole for (kind, place), s in seconds.items() if kind == REST})
    shares = [f"{100 * kinds[kind] / whole:.0f} %" for kind in (PASSES, SOLVERS, REST)]
    row(name, command, f"{whole:.1f} s", *shares)
    for place, share in others.most_common(14 * details):
        print(f"{share:8.1%} {place}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--commands", nargs="+", default=["cover", "test", "attack", "verify"])
    parser.add_argument("--details", action="store_true", help="list the largest other costs")
    chosen = parser.parse_args()
    row("model", "command", "time", PASSES, SOLVERS, REST)
    for model in chosen.models:
        for command in chosen.commands:
            profile(model, command, chosen.details)


if __name__ == "__main__":
    main()
