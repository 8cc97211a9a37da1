"""The campaign believes no generator, and no runtime but the user's."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.core.batch import Batch
from deepwitness.core.generator import Proposal
from deepwitness.core.model import Prediction
from deepwitness.generators.sampling import RandomCorners
from deepwitness.models.views.graph_model import GraphModel
from tests import networks

# Class 1 wins above 0.6. The second neuron fires above 0.55, and the third above 0.75.
MODEL = networks.dense(([[1], [1], [1]], [0, -0.55, -0.75]), ([[0, 0, 0], [1, 0, 0]], [0.6, 0]))


@pytest.fixture
def stored(monkeypatch):
    """The result and the tests that are kept of some proposed values, around the seed 0.5."""

    def run(*values):
        inputs, parents = torch.tensor(values)[:, None], np.zeros(len(values), dtype=int)
        monkeypatch.setattr(RandomCorners, "propose", lambda *_: Proposal("fake", inputs, parents))
        result = deepwitness.test(MODEL, [[0.5]], 0.2, generator="random", max_steps=2)
        with np.load(deepwitness.export(result.suite, "e.npz").file) as arrays:
            return result, arrays["x"][1:, 0].tolist()

    return run


def test_a_proposal_outside_its_region_counts_for_nothing(stored):
    result, tests = stored(0.8, 0.7001, np.nan)
    assert (tests, result.criteria["nc"].covered, result.failures) == ([], 1, 0)


def test_only_what_is_new_is_kept(stored):
    result, tests = stored(0.4, 0.57, 0.58, 0.52)
    assert (tests, result.failures) == ([pytest.approx(0.57)], 0)


def test_one_failure_is_kept_for_each_seed_and_label(stored):
    result, tests = stored(0.65, 0.66, 0.57)
    assert (tests, result.failures) == ([pytest.approx(0.6, abs=0.003)], 1)


def test_a_failure_without_a_margin_is_dropped(stored):
    result, tests = stored(0.6000002, 0.56)
    assert (tests, result.failures, result.criteria["nc"].covered) == ([pytest.approx(0.56)], 0, 2)


def test_a_failure_that_the_original_model_denies_is_dropped(stored, monkeypatch):
    def predict(_, batch):
        return Prediction((Batch.of(batch).inputs[:, 0] > 0.68).long().numpy(), {})

    monkeypatch.setattr(GraphModel, "predict", predict)
    result, tests = stored(0.65, 0.69)
    assert (tests, result.failures) == ([pytest.approx(0.69)], 1)


def test_a_misclassified_seed_is_reported_apart():
    result = deepwitness.test(MODEL, ([[0.7], [0.1]], [0, 0]), 0.1, max_failures=0)
    assert (result.misclassified_seeds, result.correct, result.failures) == ([0], 1, 0)
    assert result.passed
    assert result.criteria["nc"].covered == 3
    with np.load(deepwitness.export(result.suite, "e.npz").file) as arrays:
        assert arrays["seed_misclassified"].tolist() == [True, False, True]


class Times(nn.Module):
    def forward(self, x):
        return x * 128


def test_logits_softmax_and_scaled_logits_give_the_same_suite():
    module, data = networks.build("pooled"), torch.rand(3, *networks.IMAGE)
    found = []
    for end in (nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1), Times()):
        path = networks.to_onnx(nn.Sequential(module, end), "m.onnx")
        result = deepwitness.test(path, data, 0.1, max_steps=8)
        found.append((result.criteria, result.distinct_failures, result.failing_seeds))
    assert found[0][1] > 0
    assert found == [found[0]] * 4


@pytest.mark.parametrize("end", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_one_output_is_a_binary_classifier(end):
    module = nn.Sequential(*networks.dense(([[1]], [0]), ([[10]], [-6])), end)
    result = deepwitness.test(module, ([[0.55], [0.9], [0.2]], [0, 1, 0]), 0.1)
    assert (result.correct, result.failing_seeds, result.criteria["nc"].total) == (3, [0], 1)


def test_a_masked_class_hides_no_failure():
    masked = networks.dense(([[1]], [0]), ([[0], [1], [0]], [0.6, 0, -1e9]))
    assert deepwitness.test(masked, [[0.5]], 0.2).failures == 1


def test_a_saturated_sigmoid_stores_nothing_that_the_original_sees_otherwise():
    module = nn.Sequential(networks.build("pooled"), Times(), Times(), nn.Sigmoid())
    result = deepwitness.test(
        module, torch.rand(4, *networks.IMAGE), 0.2, max_steps=10, task="classification"
    )
    with np.load(deepwitness.export(result.suite, "e.npz").file) as arrays:
        wrong = module(torch.tensor(arrays["x"])).argmax(1).numpy() != arrays["y"]
        assert np.array_equal(wrong, arrays["failed"])
    assert deepwitness.replay(result.suite, model=module).passed


def test_large_activations_get_a_larger_margin():
    module = nn.Sequential(Times(), Times(), *networks.build("dense"))
    result = deepwitness.test(module, torch.rand(1, *networks.IMAGE), 0.5, generator="concolic-lp")
    deepwitness.export(result.suite, "e.npz", criterion="nc")
    assert deepwitness.replay(result.suite, model=module).passed
    with np.load("e.npz") as arrays:
        inputs = torch.tensor(arrays["x"]).double()
        values = torch.cat([module.double()[:end](inputs) for end in (4, 6)], dim=1)
        assert np.array_equal((values > 0).any(0), arrays["covered"])
    assert result.tests > 5
