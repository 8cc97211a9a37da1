"""`verify` beside Marabou on ACAS Xu, with the same time limit and the same number of cores."""

import subprocess
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.environments import peer_python, peer_version
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from benchmarks.verification import ACAS, ACAS_LIMIT, DECIDED, Instance, decide, instances

STRIDE = 20
LIMIT = sized(ACAS_LIMIT, 3)
GRACE = 5
"""The seconds after its own time limit at which Marabou's process is ended."""
# Marabou's README prefers this to split-and-conquer (--snc) for fewer than 30 workers. Only its
# command line has this mode: without `snc`, its Python API solves on one thread.
OPTIONS = [f"--timeout={LIMIT}", f"--num-workers={torch.get_num_threads()}"]


def marabou(instance: Instance) -> tuple[str, float]:
    """Return Marabou's verdict, and the time of its process."""
    program = [peer_python("marabou"), "-m", "maraboupy", instance.model, instance.property]
    started = time.perf_counter()
    try:
        printed = subprocess.check_output(
            [*program, "--verbosity=0", *OPTIONS], text=True, timeout=LIMIT + GRACE
        )
    except subprocess.TimeoutExpired:
        printed = ""
    except subprocess.CalledProcessError:
        return "crashed", time.perf_counter() - started
    verdict = next((line for line in printed.splitlines() if line in DECIDED), "unknown")
    return verdict, time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        everything = instances(ACAS, Path(scratch))
    chosen = everything[::STRIDE][: sized(None, 2)]
    name = f"Marabou {peer_version('marabou', 'maraboupy')}"
    paragraph(
        f"The table has every {STRIDE}th of the {len(everything)} instances. Each tool has {LIMIT} "
        f"s and {torch.get_num_threads()} threads for each. {name} is the build from PyPI, run "
        f"with `{' '.join(OPTIONS)}`."
    )
    row("network", "property", "our verdict", "our time", f"{name}'s verdict", "its time")
    ours, theirs, problems = [], [], []
    for instance in chosen:
        ours.append(decide(instance, LIMIT))
        theirs.append(marabou(instance))
        cells = []
        for verdict, seconds in (ours[-1], theirs[-1]):
            cells.append(f"{verdict} (wrong)" if instance.contradicts(verdict) else verdict)
            cells.append(f"{seconds:.1f} s")
        network = "_".join(instance.model.stem.split("_")[2:4])
        row(network, instance.property.stem.removeprefix("prop_"), *cells)
        if instance.contradicts(ours[-1][0]):
            problems.append(instance.complaint(ours[-1][0]))
    totals = []
    for results in (ours, theirs):
        totals.append(f"{sum(verdict in DECIDED for verdict, _ in results)} decided")
        totals.append(f"{sum(seconds for _, seconds in results):.1f} s")
    row(f"all {len(chosen)}", "", *totals)
    published = [each.published for each in everything]
    decided = [each for each in published if each["marabou_result"] in DECIDED]
    paragraph(
        "Marabou's authors recommend a build with the commercial solver Gurobi, which this one "
        "lacks. In VNN-COMP 2021, with its authors' own set-up and machine, Marabou decided "
        f"{len(decided)} of all {len(published)} instances, and took "
        f"{sum(float(each['marabou_s']) for each in decided):,.0f} s for those."
    )
    exit_if_wrong(problems)


if __name__ == "__main__":
    main()
