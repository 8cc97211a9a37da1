"""How much `code cover` slows a program down, beside coverage.py."""

import subprocess
import sys
import tempfile
import textwrap
from contextlib import chdir
from pathlib import Path

from benchmarks.measuring import timed
from benchmarks.python_processes import COVERAGE_PY, source_of
from benchmarks.running import paragraph, row, sized
from deepwitness import code

REPEATS = sized(3, 1)
WORKLOADS = {
    "difflib": f"for _ in range({sized(3, 1)}): list(ndiff(lines, [line[:-1] for line in lines]))",
    "_pydecimal": f"for n in range(2, {sized(8000, 9)}): Decimal(n).ln().exp().sqrt()",
    "shlex": f"for _ in range({sized(100, 1)}): split(text)",
}
PROGRAM = f"""
from subject import *
lines = open({textwrap.__file__!r}).readlines()
text = "".join(lines).replace('"', "").replace("'", "")
"""


def seconds_of(*arguments: str) -> float:
    return timed(subprocess.run, [sys.executable, *arguments], check=True)[1]


def show(module: str, workload: str) -> None:
    Path("subject.py").write_text(source_of(module))
    Path("work.py").write_text(PROGRAM + workload)
    plain, theirs, ours, whole = [], [], [], []
    for _ in range(REPEATS):
        plain.append(seconds_of("work.py"))
        theirs.append(seconds_of("-m", "coverage", "run", "--branch", "work.py"))
        result, seconds = timed(
            code.cover, "subject.py", [sys.executable, "work.py"], criterion="mcdc"
        )
        ours.append(result.search_seconds)
        whole.append(seconds)
    ratios = (f"{min(times) / min(plain):.2f} times" for times in (ours, whole, theirs))
    row(f"`{module}`", f"{min(plain):.1f} s", *ratios)


def main() -> None:
    paragraph(f"Each time is the best of {REPEATS}, on Python {sys.version.split()[0]}.")
    ours = "under `mcdc`", "the same, with instrumenting and the report"
    row("workload", "plain", *ours, f"under {COVERAGE_PY} with `--branch`")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for module, workload in WORKLOADS.items():
            show(module, workload)


if __name__ == "__main__":
    main()
