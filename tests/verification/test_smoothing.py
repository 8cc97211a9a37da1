"""`verify --mode smoothing`, against the closed forms of linear models."""

import json
import math
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from scipy import stats
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.core.audio import END_MARK
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.suite.reader import Suite
from deepwitness.verification.smoothing.noise import Noise
from deepwitness.verification.smoothing.radii import certified_radius, draws_needed
from tests import networks
from tests.test_manual import ROOT, run_line

# The class is 1 where 3 a + 4 b > 0. The smoothed model has the same boundary, so the largest true
# radius is the distance from it.
NORMAL = np.array([0.6, 0.8], dtype=np.float32)
MODEL = networks.dense(([[0, 0], [3, 4]], [0, 0])).requires_grad_(False)


def at(*distances, labels=None):
    """Inputs at these signed distances from the boundary, by default with the right labels."""
    x = np.outer(distances, NORMAL).astype(np.float32)
    return x, np.array(labels or [distance > 0 for distance in distances], dtype=int)


def smooth(data, eps=0.25, model=MODEL, **options):
    options = {"norm": "l2", "sigma": 0.5, "draws": 2000} | options
    return deepwitness.verify(model, data, eps, mode="smoothing", **options)


def radii(result):
    return np.array([entry.radius for entry in result.smoothing.inputs])


def states(result):
    return [entry.state for entry in result.smoothing.inputs]


def assert_just_below(result, distances):
    """No radius exceeds the true one, or lies below what 4 standard errors of bad luck give."""
    sigma, draws = result.smoothing.sigma, result.smoothing.draws
    p = stats.norm.cdf(np.array(distances) / sigma)
    unlucky = p - (4 + stats.norm.ppf(result.smoothing.confidence)) * np.sqrt(p * (1 - p) / draws)
    assert (radii(result) <= distances).all()
    assert (radii(result) >= sigma * stats.norm.ppf(unlucky)).all()


@pytest.mark.parametrize(("count", "draws"), [(60, 100), (990, 1000), (100_000, 100_000)])
def test_the_bound_is_where_the_binomial_tail_is_alpha(count, draws):
    p = stats.norm.cdf(certified_radius(count, draws, 0.05))
    assert stats.binom.sf(count - 1, draws, p) == pytest.approx(0.05, rel=1e-6)
    assert certified_radius(draws // 2, draws, 0.05) is certified_radius(0, draws, 0.05) is None


def test_the_draws_that_a_radius_needs():
    needed = draws_needed(3, 0.001)
    assert certified_radius(needed - 1, needed - 1, 0.001) < 3
    assert certified_radius(needed, needed, 0.001) > 3
    assert draws_needed(50, 0.001) == math.inf


def test_a_linear_model_gets_its_closed_form_radius():
    distances = [0.1, -0.3, 0.6, -1.0]
    result = smooth(at(*distances), draws=100_000)
    assert_just_below(result, np.abs(distances))
    assert result.verdicts == ["unknown", "proved", "proved", "proved"]
    assert (result.certified_accuracy, result.smoothing.confidence) == (0.75, 0.999)
    assert result.smoothing.curve[:3] == [[0, 4], [0.125, 3], [0.25, 3]]


def test_the_true_radius_is_exceeded_as_often_as_alpha_allows_and_no_more():
    result = smooth(at(*[0.4] * 600), draws=200, alpha=0.2)
    exceeded = (radii(result) > 0.4).sum()
    # Counts are whole numbers, so the bound is a little more careful than it must be.
    assert stats.binom.ppf(1e-3, 600, 0.15) < exceeded < stats.binom.isf(1e-3, 600, 0.2)


def test_the_draws_that_select_a_class_are_not_counted_for_it():
    # On the boundary, reusing them would certify one class or the other twice as often.
    result = smooth(at(*[0] * 400), 0, draws=100, alpha=0.2)
    assert 400 - result.smoothing.abstained < stats.binom.isf(1e-3, 400, 0.2)


def test_each_state_and_what_is_said_about_it(cli):
    networks.to_onnx(MODEL, "m.onnx", (2,))
    x, y = at(9, 0.15, 0, 1, labels=[1, 1, 1, 0])
    np.savez("d.npz", x=x, y=y)
    line = "verify m.onnx d.npz --mode smoothing --sigma 0.5 --eps 0.25 --norm l2 --draws 1000"
    code, printed, _ = cli(*line.split(), "--out", "run")
    result = json.loads(cli(*line.split(), "--json")[1])
    entries = result["smoothing"]["inputs"]
    assert [entry["state"] for entry in entries] == ["certified", "below eps", "abstained", "wrong"]
    assert [entry["answer"] for entry in entries] == ["1", "1", None, "1"]
    assert entries[0]["radius"] == pytest.approx(0.5 * stats.norm.ppf(0.001 ** (1 / 1000)))
    assert (code, result["proved"], result["unknown"], result["falsified"]) == (1, 1, 2, 1)
    assert "for the smoothed model" in result["notes"][-1]
    for text in (printed, Path("run/report.html").read_text("utf-8").replace("&#39;", "'")):
        assert "The smoothed model's certified accuracy is 25.00 %" in text
        assert "confidence of 99.9 %" in text
        assert "Nothing about the model as it is" in text
        assert "proved robust" not in text
    with Suite("run") as suite:
        assert not suite.proofs
    with pytest.raises(InputError, match="one question of `verify`"):
        deepwitness.combine(["run", "run"])


def test_a_black_box_that_gives_names_and_meets_a_new_one_under_noise():
    def model(x):
        return np.where(np.abs(x[:, 0] - 5) < 0.01, "rare", np.where(x @ NORMAL > 0, "up", "down"))

    x = np.array([[0.3, 0.4], [5, 0]], dtype=np.float32)
    result = smooth(x, model=model)
    assert states(result) == ["certified", "wrong"]
    assert [entry.answer for entry in result.smoothing.inputs] == ["up", "up"]
    assert deepwitness.replay(result.suite, model=model).problems == []


def test_nan_votes_for_nothing():
    def model(x):
        return np.where((x @ NORMAL > 0)[:, None], [-5.0, 5.0], np.nan)

    result = smooth(at(0.5, 1e-3), model=model)
    assert 0.4 < radii(result)[0] < 0.5
    assert states(result)[1] == "abstained"
    assert any("not finite in" in note for note in result.notes)


def test_noise_is_on_the_scale_of_the_data_and_not_clipped():
    # Clipping at 0 would never let the first feature reach the boundary, at -0.2.
    model = networks.dense(([[0, 0], [1, 0]], [0, 2]))
    result = smooth((np.float32([[0.3, 0.5]]), [1]), model=model, range=(0, 1), std=0.1)
    assert_just_below(result, [0.5])


def test_a_model_of_integers_gets_rounded_and_clipped_pixels():
    # The class is 1 from 128 on, so rounding puts the boundary at 127.5.
    weights = helper.make_tensor("w", onnx.TensorProto.FLOAT, [4, 2], [0, 1] + [0] * 6)
    bias = helper.make_tensor("b", onnx.TensorProto.FLOAT, [2], [127.2, 0])
    nodes = [
        helper.make_node("Cast", ["x"], ["f"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Flatten", ["f"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w", "b"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, ["n", 1, 2, 2])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 2])
    graph = helper.make_graph(nodes, "g", [x], [y], [weights, bias])
    opsets = [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "m.onnx")
    data = np.full((1, 1, 2, 2), 250, dtype=np.uint8), [1]
    result = smooth(data, model="m.onnx", draws=10_000)
    assert_just_below(result, [122.5 / 255])
    assert any("rounded, and clipped" in note for note in result.notes)


def test_a_table_keeps_its_categories_and_frozen_columns_and_scales_by_range():
    seen = []

    def model(x):
        seen.append(x.copy())
        return np.c_[np.full(len(x), 40.0), x[:, 0]]

    Path("t.csv").write_text("age,hours,job,y\n20,1,a,0\n60,5,b,1\n50,3,a,1\n")
    result = smooth("t.csv", "10%", model, sigma="25%", label="y", frozen="hours")
    assert_just_below(result, [0.5, 0.5, 0.25])
    assert (seen[-1][:, 1:] == [3, 1, 0]).all()
    assert "3 of the features are frozen" in " ".join(result.notes)
    with pytest.raises(InputError, match="need one unit"):
        smooth("t.csv", "10%", model, label="y")


def test_a_recording_keeps_its_length_and_batches_do_not_change_the_draws():
    noise, seed = Noise(sigma=1, held=[], is_audio=True), torch.tensor([[0.5, 0, END_MARK, 0]])

    def draw(size):
        return Batch.join([*noise.batches(Batch(seed), 7, size, np.random.default_rng(0))]).inputs

    assert ((draw(7) != seed) == torch.tensor([True, True, False, False])).all()
    assert torch.equal(draw(7), draw(3))


def test_the_other_inputs_of_a_model_stay_with_their_row():
    class Shifted(nn.Module):
        def forward(self, x, shift):
            return MODEL(x) + torch.stack([0 * shift, 5.0 * shift], 1)

    data = {"x": at(-0.5, -0.5)[0], "shift": np.array([0, 1]), "y": np.array([0, 1])}
    result = smooth(data, model=(model := Shifted()), input="x")
    assert_just_below(result, [0.5, 0.5])
    assert deepwitness.replay(result.suite, model=model).problems == []


def test_a_regression_and_a_multi_label_model_get_the_radius_of_their_medians():
    model, x = networks.dense(([[3, 4], [0, 1]], [0, 0])), np.zeros((3, 2), dtype=np.float32)
    # The first output moves by 5 for each unit of distance.
    result = smooth((x, np.float32([[0, 0], [1, 0], [3, 0]])), model=model, tolerance=2, draws=9000)
    assert states(result) == ["certified", "below eps", "wrong"]
    assert radii(result)[:2] == pytest.approx([0.38, 0.18], abs=0.02)
    assert deepwitness.replay(result.suite, model=model).problems == []

    x = np.float32([[2, 0.5], [-2, 1], [2, 1]])
    result = smooth((x, [[1, 1], [0, 1], [1, 0]]), model=model, task="multilabel", draws=9000)
    assert states(result) == ["certified", "certified", "wrong"]
    assert radii(result)[:2] == pytest.approx([0.475, 0.375], abs=0.025)


def test_stopping_and_resuming_gives_the_counts_of_one_run(monkeypatch):
    data, ticks = at(0.4, 0.5, 0.7), iter(range(10**6))
    whole = smooth(data)
    with monkeypatch.context() as patch:
        patch.setattr(Budget, "expired", property(lambda _: next(ticks) > 9))
        first = smooth(data, out="run")
    assert (first.stop_reason, states(first)) == ("budget", ["certified", *["unfinished"] * 2])
    with Suite("run") as suite:
        assert 0 < suite.claim["votes"]["1"]["drawn"] < 2000
    assert smooth(data, out="run", resume=True, max_steps=1).stop_reason == "max-steps"
    for changed in ({"draws": 3000}, {"alpha": 0.01}, {"random_seed": 1}, {"sigma": 0.6}):
        with pytest.raises(InputError, match="made with another --sigma"):
            smooth(data, out="run", resume=True, **changed)
    with pytest.raises(InputError, match="another set of inputs"):
        smooth(at(0.4, 0.5, 0.8), out="run", resume=True)
    with pytest.raises(InputError, match="one question of `verify`"):
        deepwitness.verify(MODEL, data, 0.1, range=(-1, 1), out="run", resume=True)
    last = smooth(data, 0.55, out="run", resume=True)
    assert (radii(last).tolist(), last.proved) == (radii(whole).tolist(), 1)


def test_ctrl_c_keeps_what_is_finished(monkeypatch):
    def interrupt(_):
        if next(ticks) > 9:
            raise KeyboardInterrupt

    ticks = iter(range(10**6))
    monkeypatch.setattr(Budget, "expired", property(interrupt))
    with pytest.raises(KeyboardInterrupt) as stop:
        smooth(at(0.5, 0.5))
    assert states(stop.value.result) == ["certified", "unfinished"]
    assert stop.value.result.stop_reason == "interrupted"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"is_right": false', '"is_right": true', "row 1 is recorded as right"),
        ('"sigma": 0.5', '"sigma": 0.6', "row 0 is recorded with"),
        ('"counts": [1', '"counts": [2', "row 0 is recorded with"),
    ],
)
def test_replay_notices_a_changed_record(old, new, problem):
    result = smooth(at(0.5, 0.5, labels=[1, 0]))
    assert deepwitness.replay(result.suite, model=MODEL).passed
    with closing(sqlite3.connect(result.suite / "suite.db")) as database, database:
        database.execute("UPDATE meta SET value = replace(value, ?, ?)", (old, new))
    assert problem in deepwitness.replay(result.suite, model=MODEL).problems[0]


def test_replay_on_another_model_and_on_a_random_one():
    result, moved = smooth(at(0.5, 2)), networks.dense(([[0, 0], [3, 4]], [2, 0]))
    replayed = deepwitness.replay(result.suite, model=moved)
    assert (replayed.passed, replayed.newly_failing) == (False, 1)

    def noisy(x):
        return np.c_[rng.normal(size=len(x)), 5 * x @ NORMAL]

    rng = np.random.default_rng(0)
    replayed = deepwitness.replay(smooth(at(0.5, 2), model=noisy).suite, model=noisy)
    assert (replayed.same_model, replayed.problems) == (True, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"eps": 1.5}, r"certify only 2.7 times --sigma.*\nPass --draws 5114 or more"),
        ({"eps": 100}, r"200 times it.\nPass a larger --sigma"),
        ({"eps": 0, "draws": 5}, "Pass --draws 10 or more"),
        ({"norm": "linf"}, "Pass --norm l2"),
        ({"sigma": None}, "needs --sigma"),
        ({"sigma": 0}, "no noise"),
        ({"alpha": 0.999}, "such as 0.001"),
        ({"confidence": 0.99}, "pass --alpha 0.01"),
        ({"result": "r.txt"}, "no use for --result"),
    ],
)
def test_what_is_refused_before_the_model_is_opened(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        smooth(at(1), model="missing.onnx", **options)
    assert not [*tmp_path.iterdir()]


def test_other_tasks_and_modes_refuse():
    with pytest.raises(InputError, match="the task is embedding"):
        smooth(at(1, 2, -1, -2), task="embedding")
    with pytest.raises(InputError, match="no use for --sigma"):
        deepwitness.verify(MODEL, at(1), 0.1, sigma=0.5)


def test_the_fixture_takes_no_certificate_for_a_proof(witness):
    with pytest.raises(InputError, match="about the model itself"):
        witness.assert_robust(MODEL, at(1), 0.1, proved=True, mode="smoothing", sigma=1, norm="l2")


def test_the_how_to_page(small, cli):
    for file in small:
        Path(Path(file).name).write_bytes(Path(file).read_bytes())
    text = (ROOT / "docs/how-to/smoothing.md").read_text(encoding="utf-8")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            run_line(line, cli)
    for draws in (100, 1000, 10_000, 100_000):
        assert f"{math.floor(100 * stats.norm.ppf(0.001 ** (1 / draws))) / 100:.2f} σ" in text  # noqa: RUF001
