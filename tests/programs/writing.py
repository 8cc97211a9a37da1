"""Source files for the tests of `deepwitness.code`."""

import subprocess
import sys
import textwrap
from pathlib import Path

from deepwitness.programs.suite import ProgramSuite

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text).lstrip("\n"))
    return name


def python(text):
    return [sys.executable, "-c", textwrap.dedent(text)]


def run(command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def entries(result, key, state=None):
    (account,) = (each for each in ProgramSuite(result.suite).record.criteria if each.key == key)
    return [each for each in account.entries if state in (None, each.state)]


def texts(result, key, state=None):
    return [entry.text for entry in entries(result, key, state)]


def counts(result, key):
    coverage = result.criteria[key]
    return coverage.covered, coverage.unreachable, coverage.open
