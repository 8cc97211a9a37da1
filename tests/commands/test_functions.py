import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError, test  # pytest must leave this name alone.
from tests import networks
from tests.independent import check_export


def test_the_demo_is_the_real_job_and_leaves_its_files():
    result = deepwitness.demo(max_steps=8, out="run")
    assert result.inputs == 300
    assert result.correct > 250
    assert result.failures > 0
    assert result.misclassified_seeds
    exported = deepwitness.export("run", "e.npz", criterion="nc").file
    check_export("run/fashion_cnn.onnx", exported, result, 8 / 255)
    assert sum(file.stat().st_size for file in Path("run").glob("fashion_*")) < 2_000_000


@pytest.mark.parametrize(
    ("limits", "reason"), [({"budget": 0}, "budget"), ({"max_steps": 0}, "max-steps")]
)
def test_an_empty_budget_stops_cleanly_with_the_seeds(small, limits, reason):
    result = test(*small, 0.1, **limits)
    assert (result.stop_reason, result.tests, result.steps) == (reason, 6, 0)
    assert result.criteria["nc"].covered == deepwitness.cover(*small).criteria["nc"].covered


def test_runs_get_folders_of_their_own(small):
    folders = {deepwitness.cover(*small).suite for _ in range(3)}
    assert {folder.parent for folder in folders} == {Path("deepwitness-runs")}
    assert len(folders) == 3


def test_the_coverage_gate_leaves_out_what_is_unreachable():
    model = networks.dense(([[1], [1], [1]], [0, -0.55, -0.9]), ([[0] * 3] * 2, [1, 0]))
    assert test(model, [[0.5]], 0.1, fail_under=100).passed
    assert test(model, [[0.5]], 0.1, fail_under=50, max_steps=0).passed
    missed = test(model, [[0.5]], 0.1, fail_under=50.1, max_steps=0)
    assert (missed.passed, missed.missed_gates) == (
        False,
        ["nc is at 50.00 %, below --fail-under 50.1"],
    )


def test_without_labels_the_predictions_serve_and_the_result_says_so(small):
    with np.load(small[1]) as data:
        unlabelled = test(small[0], data["x"], 0.1, max_steps=4)
    assert unlabelled.correct is None
    assert any("own predictions" in note for note in unlabelled.notes)
    assert unlabelled.failures == test(*small, 0.1, max_steps=4).failures


def test_accuracy_near_chance_is_a_warning(small):
    with np.load(small[1]) as data:
        notes = [deepwitness.inspect(*small, labels=(data["y"] + n) % 4).notes for n in (0, 1)]
    assert [any("near chance" in note for note in found) for found in notes] == [False, True]


def test_a_model_without_hidden_activations_has_no_coverage():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2), nn.ReLU())
    assert deepwitness.inspect(module, torch.rand(2, 3)).layers == []
    with pytest.raises(InputError, match="no hidden activation"):
        deepwitness.cover(module, torch.rand(2, 3))


@pytest.mark.parametrize("name", ["smooth", "clipped"])
@pytest.mark.parametrize("neurons", ["position", "channel"])
def test_other_activations_and_kinds_of_neuron_are_searched_too(name, neurons):
    module, data = networks.build(name), torch.rand(1, *networks.IMAGE)
    options = {"neurons": neurons, "criterion": "nc:threshold=0.1"}
    result = test(module, data, 0.5, max_steps=20, **options)
    before = deepwitness.cover(module, data, **options)
    assert result.criteria["nc"].covered > before.criteria["nc"].covered
    assert deepwitness.replay(result.suite, model=module).passed


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "state",
    [torch.no_grad, torch.inference_mode, float64_by_default, lambda: torch.autocast("cpu")],
)
def test_the_callers_torch_state_changes_nothing(state):
    module, data = networks.build("pooled"), torch.rand(2, *networks.IMAGE)
    plain, random_state = test(module, data, 0.15, max_steps=12), torch.get_rng_state()
    with state():
        result = test(module, data, 0.15, max_steps=12)
        assert deepwitness.replay(result.suite, model=module).passed
    assert (result.criteria, result.tests) == (plain.criteria, plain.tests)
    assert torch.equal(torch.get_rng_state(), random_state)
