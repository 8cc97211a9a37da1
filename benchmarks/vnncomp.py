"""`verify` on instances of VNN-COMP 2022 to 2024, each checked against its agreed verdict."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from benchmarks.measuring import DATA, timed
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from benchmarks.verification import DECIDED, VERDICTS, Instance

FOLDER = DATA / "vnncomp2022-24"
LIMIT = 10.0
AT_A_TIME = 2
GRACE = 120
"""A process that runs for this many seconds beyond the limit is ended, and counts as unknown."""
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


@dataclass(frozen=True)
class Outcome:
    instance: Instance
    verdict: str
    """It is `sat`, `unsat`, `unknown`, or `refused` if the command gave no result."""
    seconds: float

    @property
    def kind(self) -> str:
        if self.instance.contradicts(self.verdict):
            return "wrong"
        return "decided" if self.verdict in DECIDED else self.verdict


def instances() -> list[Instance]:
    with (FOLDER / "verdicts.csv").open() as stream:
        return [
            Instance(FOLDER / published["onnx"], FOLDER / published["vnnlib"], published)
            for published in csv.DictReader(stream)
        ]


def family_of(instance: Instance) -> str:
    return instance.published["family"]


def verdict_of(instance: Instance, limit: float) -> str:
    with tempfile.TemporaryDirectory() as out:
        options = "--property", instance.property, "--budget", limit, "--out", out, "--json"
        words = [sys.executable, "-m", "deepwitness", "verify", instance.model, *options]
        try:
            process = subprocess.run(
                list(map(str, words)),
                capture_output=True,
                encoding="utf-8",
                env=os.environ | ONE_THREAD,
                timeout=limit + GRACE,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return "unknown"
    verdict = json.loads(process.stdout).get("verdict") if process.stdout.strip() else None
    if verdict is None:
        print(process.stdout, process.stderr, file=sys.stderr)
    return VERDICTS.get(verdict, "refused")


def decide(instance: Instance, limit: float) -> Outcome:
    outcome = Outcome(instance, *timed(verdict_of, instance, limit))
    name = instance.published["vnnlib"]
    print(f"{name}: {outcome.verdict} in {outcome.seconds:.0f} s", file=sys.stderr, flush=True)
    return outcome


def show(name: str, outcomes: list[Outcome]) -> None:
    counts, times = Counter(each.kind for each in outcomes), [each.seconds for each in outcomes]
    kinds = (counts[kind] for kind in ("decided", "unknown", "refused", "wrong"))
    row(name, len(outcomes), *kinds, f"{sum(times):.0f} s", f"{max(times):.0f} s")


def main() -> None:
    chosen = sorted(instances(), key=family_of)
    known = list(dict.fromkeys(map(family_of, chosen)))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vnncomp", description=__doc__)
    parser.add_argument("families", nargs="*", help=f"by default, all of {', '.join(known)}")
    parser.add_argument("--limit", type=float, default=sized(LIMIT, 2), help="seconds for each")
    options = parser.parse_args()
    if unknown := set(options.families) - set(known):
        parser.error(f"there is no family {unknown.pop()}. Choose from {', '.join(known)}.")
    families = options.families or sized(known, ["linearizenn"])
    chosen = [each for each in chosen if family_of(each) in families][: sized(None, 2)]

    paragraph(f"`verify` runs with its defaults, and a limit of {options.limit:g} s.")
    row("family", "instances", "decided", "unknown", "refused", "wrong", "total time", "longest")
    outcomes: list[Outcome] = []
    with ThreadPoolExecutor(AT_A_TIME) as pool:
        finished = pool.map(partial(decide, limit=options.limit), chosen)
        for name, group in groupby(finished, lambda outcome: family_of(outcome.instance)):
            show(name, of_family := list(group))
            outcomes += of_family
    show("all", outcomes)
    wrong = [each for each in outcomes if each.kind == "wrong"]
    exit_if_wrong([each.instance.complaint(each.verdict) for each in wrong])


if __name__ == "__main__":
    main()
