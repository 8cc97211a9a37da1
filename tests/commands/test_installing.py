"""The demo runs from an installed copy. Dependencies come from this environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def wheel():
    subprocess.run([*PIP, "wheel", *OFFLINE, CHECKOUT], check=True)
    return next(Path().glob("deepwitness-*.whl"))


def git_url():
    if not (shutil.which("git") and (CHECKOUT / ".git").exists()):
        pytest.skip("needs git, and a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_outside_the_checkout(source):
    subprocess.run([*PIP, "install", *OFFLINE, "--target", "site", source()], check=True)
    command = ["site/bin/deepwitness", "demo", "--max-steps", "3", "--out", "run", "--json"]
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    assert json.loads(subprocess.check_output(command, env=environment))["tests"] > 300
    # The report names the model's file, which shows whose demo it was.
    assert str(Path("site").resolve()) in Path("run/report.html").read_text(encoding="utf-8")
