"""Rough scores may guide the default attack, but every close call is settled by exact ones."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.attacks import auto
from deepwitness.attacks.parts.rough_scores import MixedPrecision, RoughScores
from deepwitness.core.budget import Cost
from deepwitness.graph import half_precision
from deepwitness.models.loader import load_model
from deepwitness.models.views.graph_model import GraphModel


@pytest.fixture(autouse=True)
def bfloat16_always_pays(monkeypatch):
    monkeypatch.setattr(half_precision, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr(GraphModel, "cost", lambda *_: Cost(auto.LEAST_ROUGH_WORK, 0))


def test_close_calls_have_exact_scores_and_gradients(monkeypatch):
    module = nn.Linear(2, 2, bias=False).requires_grad_(False)
    module.weight[:] = torch.eye(2)
    monkeypatch.setattr(GraphModel, "rough_scores", lambda _, points: 1.1 * points)
    mixed = MixedPrecision(RoughScores(load_model(module, (2,)), error=0.05))
    points = torch.tensor([[0.9, 0.1], [0.5, 0.45], [0.8, 0.2], [0.1, 0.9]], requires_grad=True)
    with torch.enable_grad():
        scores = mixed.scores(points, np.zeros(4, dtype=np.int64))
        (gradient,) = torch.autograd.grad(scores.sum(), points)
    factors = torch.tensor([1.1, 1, 1.1, 1])[:, None].expand(4, 2)
    torch.testing.assert_close((scores, gradient), (factors * points, factors))


@pytest.mark.parametrize(("activation", "is_used"), [(nn.ReLU(), True), (nn.Tanh(), False)])
def test_a_model_whose_gradient_would_round_away_stays_exact(activation, is_used, monkeypatch):
    model = load_model(nn.Sequential(nn.Linear(4, 8), activation, nn.Linear(8, 3)), (4,))
    monkeypatch.setattr(GraphModel, "rough_scores", GraphModel.scores)
    assert (RoughScores.of(model, [torch.rand(5, 4)]) is not None) == is_used


def test_the_default_attack_breaks_exactly_the_seeds_that_can_be_broken(monkeypatch):
    module, radius, calls = nn.Linear(20, 6).requires_grad_(False), 0.03, []
    seeds = torch.rand(60, 20) * 0.6 + 0.2
    module.bias -= module(seeds).mean(0)
    scores = module(seeds)
    best, labels = scores.max(1)
    reach = radius * (module.weight - module.weight[labels, None]).abs().sum(2)
    spare = (scores + reach - best[:, None]).scatter(1, labels[:, None], -1).amax(1)
    seeds, spare = seeds[spare.abs() > 1e-3], spare[spare.abs() > 1e-3]

    def shifted(_, points):
        calls.append(len(points))
        return module(points) + 0.004 * (torch.arange(6) % 2)

    monkeypatch.setattr(GraphModel, "rough_scores", shifted)
    # Otherwise the proofs would leave nothing for the rough rounds.
    monkeypatch.setattr("deepwitness.engine.stages.attack._prove_by_intervals", lambda _, s: s < 0)
    result = deepwitness.attack(module, seeds.numpy(), radius, range=(0, 1))
    assert len(calls) > 1
    assert sorted(each.row for each in result.breaks) == np.flatnonzero(spare > 0).tolist()
    assert not result.unknown


def test_rough_scores_that_are_far_off_for_later_seeds_hide_no_failure(monkeypatch):
    # Only the least likely class can win, and only for the last seeds, whose first value is large.
    module = nn.Linear(20, 6).requires_grad_(False)
    module.weight.zero_()[5] = 30
    module.bias[:] = torch.tensor([0, -0.1, -0.11, -0.12, -0.13, -336])
    module.weight[1:5, 0] = 0.01
    seeds = np.full((12, 20), 0.5, np.float32)
    seeds[8:, 0] = 0.9

    def off_for_large_values(_, points):
        return module(points) - 90 * (points[:, :1] > 0.7) * (torch.arange(6) == 5)

    monkeypatch.setattr(GraphModel, "rough_scores", off_for_large_values)
    monkeypatch.setattr(GraphModel, "batch_size", 8)
    monkeypatch.setattr("deepwitness.engine.stages.attack._prove_by_intervals", lambda _, s: s < 0)
    result = deepwitness.attack(module, seeds, 0.041, range=(0, 1))
    assert [each.row for each in result.breaks] == [8, 9, 10, 11]
    assert not [note for note in result.notes if "masked" in note]
