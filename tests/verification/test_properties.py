"""`verify` with a property: the formats, the verdicts, and what must never be proved."""

import csv
import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks

# Y_0 = |X_0| + X_1, and Y_1 = 1 - X_1.
MODEL = networks.dense(
    ([[1, 0], [-1, 0], [0, 1]], [0, 0, 2]), ([[1, 1, 1], [0, 0, -1]], [-2, 3])
).requires_grad_(False)
HEAD = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = "(assert (<= -1 X_0 1))\n(assert (>= X_1 0)) (assert (<= X_1 0.5)) ; a comment\n"


def verify(text, model=MODEL, head=HEAD + BOX, **options):
    Path("p.vnnlib").write_text(head + text)
    return deepwitness.verify(model, property="p.vnnlib", **options)


@pytest.mark.parametrize(
    ("formula", "verdict"),
    [
        ("(>= Y_0 1.501)", "proved"),
        ("(>= Y_0 1.499)", "falsified"),
        ("(>= Y_0 1.5)", "falsified"),
        ("(> Y_0 1.5)", "unknown"),
        ("(<= Y_0 (- 0.001))", "proved"),
        ("(not (<= Y_0 1.501))", "proved"),
        ("(not (and (<= Y_0 1.501) (<= Y_1 0.9)))", "falsified"),
        ("(or (>= Y_0 2) (<= Y_1 0.4))", "proved"),
        ("(or (>= Y_0 2) (<= Y_1 0.6))", "falsified"),
        ("(and (>= Y_0 1.3) (>= Y_1 0.71))", "proved"),
        ("(and (>= Y_0 1.3) (>= Y_1 0.69))", "falsified"),
        ("(>= (+ (* 2 Y_0) (* Y_1 2) (- X_0)) (/ 501 100))", "proved"),
        ("(>= (+ (* 2 Y_0) (* Y_1 2) (- X_0)) 4.99e0)", "falsified"),
        ("(and (<= (+ X_0 X_1) 0.2) (>= X_0 0) (>= Y_0 0.21))", "proved"),
        ("(or (and (<= X_0 -0.9) (<= Y_0 0.8)) (and (>= X_0 0.5) (<= Y_0 0.4)))", "proved"),
        ("(or (and (<= X_0 -0.9) (<= Y_0 0.8)) (and (>= X_0 0.5) (<= Y_0 0.6)))", "falsified"),
        ("(and (= X_0 0.1) (= X_1 0.2) (>= Y_0 0.29))", "falsified"),
        ("(and (= X_0 0.1) (= X_1 0.2) (>= Y_0 0.31))", "proved"),
    ],
)
def test_verdicts_of_a_model_with_a_closed_form(formula, verdict):
    result = verify(f"(assert {formula})", max_steps=200)
    assert (result.verdict, result.reason is None) == (verdict, verdict != "unknown")
    if verdict == "falsified":
        assert MODEL(torch.tensor(result.counterexample)).tolist() == pytest.approx(result.outputs)
    assert deepwitness.replay(result.suite, model=MODEL).problems == []
    assert verdict in result.report.read_text()


def test_exit_codes_and_the_result_file(cli):
    model = networks.to_onnx(MODEL, "m.onnx", (2,))
    Path("pyproject.toml").write_text("[tool.deepwitness]\neps = 0.1\nstd = 100\n")
    for level, more, code, word in (
        (2, [], 0, "unsat"),
        (2, ["--budget", "0"], 4, "timeout"),
        (1.4, [], 1, "sat"),
    ):
        Path("p.vnnlib.gz").write_bytes(
            gzip.compress(f"{HEAD}{BOX}(assert (>= Y_0 {level}))".encode())
        )
        ran = cli(
            "verify", model, "--property", "p.vnnlib.gz", "--result", "r.txt", "--json", *more
        )
        first, *lines = Path("r.txt").read_text().splitlines()
        assert (ran[0], first) == (code, word)
    names, values = zip(*(line.strip("( )").split() for line in lines), strict=True)
    inputs = np.array([values[:2]], dtype=np.float32)
    assert names == ("X_0", "X_1", "Y_0", "Y_1")
    assert inputs[0].tolist() == json.loads(ran[1])["counterexample"]
    assert onnxruntime.InferenceSession(model).run(None, {"x": inputs})[0][0, 0] == float(values[2])


def test_replay_notices_a_false_claim_and_tries_the_counterexample_on_another_model():
    result, smaller = verify("(assert (>= Y_0 1.4))"), nn.Sequential(MODEL, nn.Tanh())
    assert deepwitness.replay(result.suite, model=smaller).fixed == 1
    assert deepwitness.export(result.suite, "e.npz").failures == 1
    with pytest.raises(InputError, match="one question of `verify`"):
        deepwitness.combine([result.suite, result.suite])
    with closing(sqlite3.connect(result.suite / "suite.db")) as database, database:
        database.execute("UPDATE meta SET value = replace(value, 'falsified', 'proved')")
    assert "cannot be made again" in deepwitness.replay(result.suite, model=MODEL).problems[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOX + "\n(assert (>= Y_0 1)", "line 8: the bracket that opens here is never closed"),
        (BOX + "(assert (>= Y_0 1)))", "line 7: a bracket closes"),
        (BOX + "(assert (>= Y_0 1,5))", "line 7: '1,5' is not a finite number"),
        (BOX + "(assert (>= Y_2 1))", "line 7: Y_2 has not been declared"),
        (BOX + "(declare-const Y_2 Real)", "line 7: the model has no Y_2"),
        (BOX + "(declare-const Z Real)", "line 7: the model has no variable 'Z'"),
        (BOX + "(assert (>= (* Y_0 Y_1) 1))", "line 7: the term is not linear"),
        (BOX + "(assert (=> Y_0 1))", "line 7: expected a bracket that begins with and"),
        (BOX + "(assert (>= Y_0))", "line 7: >= has too few"),
        (BOX + "(assert (>= X_1 0.6))", "is empty: X_1 is to be at least 0.6 and at most 0.5"),
        ("(assert (<= -1 X_0 1)) (assert (<= X_1 1))", "X_1 has no lower bound"),
        (BOX + "(assert (>= (/ Y_0 1e-320) 1))", "line 7: a number is too large"),
        ("", "asserts nothing"),
        ("(" * 500, "nested"),
    ],
)
def test_a_bad_property_is_named_before_a_suite_is_written(text, words, tmp_path):
    with pytest.raises(InputError, match=words):
        verify(text, head=HEAD)
    assert [file.name for file in tmp_path.iterdir()] == ["p.vnnlib"]


def test_a_last_softmax_or_sigmoid_is_bounded():
    soft, squashed = (nn.Sequential(MODEL, end) for end in (nn.Softmax(1), nn.Sigmoid()))
    assert verify("(assert (and (<= -0.01 X_0 0.01) (<= X_1 0.4) (>= Y_0 Y_1)))", soft).passed
    # The largest lead of Y_0 is 1, whose softmax is 0.731.
    verdicts = [verify(f"(assert (>= Y_0 {level}))", soft).verdict for level in (0.73, 0.732)]
    assert verdicts == ["falsified", "proved"]
    verdicts = [verify(f"(assert (>= Y_0 {level}))", squashed).verdict for level in (0.81, 0.82)]
    assert verdicts == ["falsified", "proved"]


@pytest.mark.parametrize(
    "layers",
    [
        [([[1e6, 0], [-1e6, 0]], [0, 0]), ([[-1, -1], [0, 0]], [2, 0])],
        [([[1e-12, 0], [0, 0]], [0, 0]), ([[1e12, 0], [0, 0]], [0.001, 0])],
        [([[1e30, 0]], [-0.999e30]), ([[1e30]], [0]), ([[-1e-30], [0]], [0, 0])],
    ],
    ids=["at the centre", "tiny then huge", "overflow"],
)
def test_what_is_never_proved(layers):
    result = verify("(assert (>= Y_0 1))", networks.dense(*layers))
    assert result.verdict == ("unknown" if len(layers) == 3 else "falsified")
    assert len(layers) < 3 or "overflow" in result.reason


def test_a_point_that_fails_only_in_real_numbers_is_no_counterexample():
    narrow = networks.dense(([[1, 0]], [0]), ([[1], [1]], [0, 0]))
    result = verify("(assert (<= 0.700000001 Y_0 0.700000002))", narrow, max_steps=100)
    assert (result.verdict, result.counterexample) == ("unknown", None)


def test_ctrl_c_is_unknown(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("deepwitness.verification.branch_and_bound.BranchAndBound.step", interrupt)
    with pytest.raises(KeyboardInterrupt) as stop:
        verify("(assert (>= Y_0 2))")
    assert (stop.value.result.verdict, stop.value.result.stop_reason) == ("unknown", "interrupted")


@pytest.mark.parametrize(
    ("folder", "rows"),
    [
        ("vnncomp2021/test", slice(None)),
        ("vnncomp2021/acasxu", slice(3, 180, 19)),
        ("vnncomp2021/mnistfc", slice(4, 30, 5)),
        ("collision_detection", slice(0, None, 8)),
    ],
)
def test_published_verdicts(published, folder, rows):
    with (published / folder / "verdicts.csv").open() as stream:
        instances = list(csv.DictReader(stream))[rows]
    for own in instances:
        stated = published / folder / own["vnnlib"] if "vnnlib" in own else None
        model = published / folder / (own.get("onnx") or own["rlv"])
        result = deepwitness.verify(model, property=stated, max_steps=1000)
        assert result.verdict == {"sat": "falsified", "unsat": "proved"}[own["verdict"]], own
