"""What the benchmarks of Python code share: sources, quiet processes and coverage.py."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import coverage

PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
COVERAGE_PY = f"coverage.py {coverage.__version__}"

os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"


def source_of(module: str) -> str:
    return Path(importlib.import_module(module).__file__).read_text()


def quietly(*command: object) -> subprocess.CompletedProcess:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def judged(files: str, *command: object) -> dict:
    """Run Python under coverage.py, and return its report on these files."""
    start = [sys.executable, "-m", "coverage"]
    quietly(*start, "run", "--rcfile", os.devnull, "--branch", f"--include={files}", *command)
    quietly(*start, "json", "--rcfile", os.devnull)
    return json.loads(Path("coverage.json").read_text())
