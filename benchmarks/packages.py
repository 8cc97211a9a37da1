"""Published packages' own tests under `code cover`, with coverage.py as the judge."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

from benchmarks.environments import FOLDER
from benchmarks.python_processes import COVERAGE_PY, PYTEST, judged, quietly
from benchmarks.running import exit_if_wrong, paragraph, row, sized
from deepwitness.programs.suite import ProgramSuite

PACKAGES = {"inflection": "0.5.1", "more_itertools": "10.5.0", "toolz": "1.0.0"}
TESTS = [*PYTEST, "-c", os.devnull, "--rootdir", "."]


def unpacked(name: str, version: str) -> Path:
    folder = FOLDER / "packages" / f"{name}-{version}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as downloads:
            download = ["download", "-q", "--no-deps", "--no-binary", name, f"{name}=={version}"]
            command = [sys.executable, "-m", "pip", *download, "-d", downloads]
            subprocess.run(command, check=True, stdout=sys.stderr)
            with tarfile.open(next(Path(downloads).iterdir())) as archive:
                archive.extractall(folder, filter="data")
    return next(folder.iterdir())


def covering(name: str, criterion: str) -> subprocess.CompletedProcess:
    command = ["code", "cover", name, "--criterion", criterion, "--json", "--"]
    return quietly(sys.executable, "-m", "deepwitness", *command, sys.executable, *TESTS)


def show(name: str, version: str) -> list[str]:
    """Print the package's row, and return a sentence if the instrumentation went wrong."""
    with chdir(unpacked(name, version)):
        plain, flow = quietly(sys.executable, *TESTS), covering(name, "edge-pair,all-uses")
        logic = covering(name, "node,mcdc")
        entries = ProgramSuite(json.loads(logic.stdout)["suite"]).record.criteria[0].entries
        theirs = judged(f"{name}/*", *TESTS)["files"]
    statements = {(entry.file, entry.line) for entry in entries}
    missed = statements - {(entry.file, entry.line) for entry in entries if entry.cases}
    files = theirs.keys() & {entry.file for entry in entries}
    differing = missed ^ {(file, line) for file in files for line in theirs[file]["missing_lines"]}
    summaries = [
        printed.splitlines()[-1].partition(" in ")[0].split(", ")[0]
        for printed in (plain.stdout, logic.stderr, flow.stderr)
    ]
    row(f"{name} {version}", *summaries, f"{len(statements):,}", len(differing))
    if len(set(summaries)) == 1 and "passed" in summaries[0] and not differing:
        return []
    return [f"Instrumenting {name} changed its tests' results, or miscounted its statements."]


def main() -> None:
    paragraph(f"The judge is {COVERAGE_PY}, run with `--branch`.")
    runs = "its tests, plain", "under `mcdc`", "under `edge-pair,all-uses`"
    row("package", *runs, "statements", "statements on which coverage.py disagrees")
    chosen = [*PACKAGES.items()][: sized(None, 1)]
    exit_if_wrong([problem for package in chosen for problem in show(*package)])


if __name__ == "__main__":
    main()
