"""Suites that earlier commits really wrote still replay, report, export and resume.

`releases/make.py` wrote them, with the code of each commit. Never write these files again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import deepwitness
from deepwitness.suite.database import FORMAT
from deepwitness.suite.reader import Suite

RELEASES = Path(__file__).with_name("releases")
SUITES = sorted(f"{file.parent.name}/{file.stem}" for file in RELEASES.glob("*/*.db"))
IMAGES = "model.onnx", "images.npz"
REPLAY_OPTIONS = {
    "test-module": {"model": "subject.py:classifier"},
    "test-logit": {"model": "subject.py:one_output"},
    "regression": {"model": "subject.py:one_output"},
    "risk": {"model": "subject.py:one_output", "holds": "subject.py:is_small"},
    "code": {"model": "subject.py:share", "trust": True},
}
FIGURES = "tests", "failures", "failing_seeds", "correct", "verdict", "verdicts", "breaks", "rate"


def restore(name):
    """Put a suite into the working folder as `suite.db`, beside its model and data."""
    for file in filter(Path.is_file, RELEASES.iterdir()):
        shutil.copy(file, ".")
    shutil.copy(RELEASES / f"{name}.db", "suite.db")
    return json.loads((RELEASES / f"{name}.json").read_text())


def replay(name):
    return deepwitness.replay(".", **REPLAY_OPTIONS.get(Path(name).name, {}))


@pytest.mark.parametrize("name", SUITES)
def test_a_released_suite_gives_the_figures_that_it_gave_then(name):
    then, before = restore(name), Path("suite.db").read_bytes()
    replayed = replay(name)
    assert (replayed.same_model, replayed.problems) == (True, [])
    for file in ("now.html", "now.xml", "now.md", "now.json"):
        deepwitness.report(".", file)
    now = json.loads(Path("now.json").read_text())
    for key in then.keys() & FIGURES:
        assert now[key] == then[key]
    for key, coverage in then.get("criteria", {}).items():
        assert now["criteria"][key]["layers"] == coverage["layers"]
    if not name.endswith("code"):
        assert deepwitness.export(".", "now.npz").tests == replayed.tests
        assert deepwitness.export(".", "now.csv").failures == replayed.failures
    assert Path("suite.db").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "command", "arguments", "options"),
    [
        ("26f9755/test", "test", (*IMAGES, 0.2), {}),
        (
            "26f9755/test-module",
            "test",
            ("subject.py:classifier", "images.npz", 0.2),
            {"mean": 0.1, "neurons": "channel"},
        ),
        (
            "26f9755/test-logit",
            "test",
            ("subject.py:one_output", "rows.npy", 0.3),
            {"task": "classification"},
        ),
        ("c796f15/test", "test", (*IMAGES, 0.2), {}),
        ("c796f15/attack", "attack", (*IMAGES, 0.1), {"attack": "pgd"}),
        ("c796f15/audit", "audit", (*IMAGES, 0.05), {}),
        ("c796f15/verify", "verify", (*IMAGES, 0.05), {}),
    ],
)
def test_a_released_suite_resumes(name, command, arguments, options):
    restore(name)
    with Suite(".") as suite:
        cases, runs = suite.cases, len(suite.runs)
    getattr(deepwitness, command)(*arguments, **options, max_steps=3, out=".", resume=True)
    with Suite(".") as suite:
        assert (suite.format, suite.integrity.sealed) == (FORMAT, True)
        assert len(suite.runs) > runs
        assert suite.cases.items() >= cases.items()
    assert replay(name).problems == []


@pytest.mark.parametrize("commit", ["26f9755", "c796f15"])
def test_a_released_measurement_resumes_with_its_own_data_only(commit):
    then = restore(f"{commit}/cover")
    with np.load("images.npz") as data, pytest.raises(deepwitness.InputError, match="another data"):
        deepwitness.cover("model.onnx", (data["x"][:5], data["y"][:5]), out=".", resume=True)
    now = deepwitness.cover(*IMAGES, out=".", resume=True)
    assert (now.correct, now.criteria["nc"].covered) == (6, then["criteria"]["nc"]["covered"])


def test_suites_of_two_releases_are_combined_and_minimised():
    then = restore("26f9755/test")
    combined = deepwitness.combine([".", RELEASES / "c796f15/attack.db"], out="both")
    assert combined.failures > then["failures"]
    deepwitness.select("model.onnx", ".", minimise=True, out="fewer")
    assert deepwitness.replay("both", model="model.onnx").passed
    assert deepwitness.replay("fewer", model="model.onnx").failures == then["failures"]


@pytest.mark.parametrize("commit", ["26f9755", "c796f15"])
def test_the_outputs_of_a_release_count_as_ours(commit):
    then = restore(f"{commit}/test")
    for name in ("report.html", "test.json", "export.npz"):
        shutil.copy(RELEASES / commit / name, ".")
    assert deepwitness.report(".").report == Path("report.html")
    assert deepwitness.report(".", "test.json").report == Path("test.json")
    assert deepwitness.export(".", "export.npz").tests == then["tests"]
