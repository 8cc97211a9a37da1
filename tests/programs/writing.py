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
    (account,) = (own for own in ProgramSuite(result.suite).record.accounts if own.key == key)
    return [own for own in account.entries if state in (None, own.state)]


def texts(result, key, state=None):
    return [own.text for own in entries(result, key, state)]


def counts(result, key):
    own = result.criteria[key]
    return own.covered, own.unreachable, own.open
