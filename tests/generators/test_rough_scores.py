"""Rough scores may slow a search down, but must not change which seeds the first round breaks."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.generators.parts import rough_scores
from deepwitness.graph import half_precision
from deepwitness.models.views.graph_model import GraphModel
from tests.generators.test_tours import failures_of

RADIUS = 0.03


@pytest.mark.parametrize(("shift", "is_used"), [(0.006, True), (-0.006, True), (1, False)])
def test_the_first_round_breaks_exactly_the_seeds_that_can_be_broken(shift, is_used, monkeypatch):
    model = nn.Linear(20, 2).requires_grad_(False)
    inputs = torch.rand(400, 20) * 0.6 + 0.2
    model.bias -= model(inputs).mean(0)
    reach = RADIUS * (model.weight[0] - model.weight[1]).abs().sum()
    spare = reach - model(inputs).diff().abs()[:, 0]
    inputs, spare = inputs[spare.abs() > 1e-4], spare[spare.abs() > 1e-4]
    assert (spare.abs() < 0.006).sum() >= 5

    calls = []

    def shifted(_, points):
        calls.append(len(points))
        return model(points) + torch.tensor([shift, 0.0])

    monkeypatch.setattr(rough_scores, "LEAST_WORK", 0)
    monkeypatch.setattr(half_precision, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr(GraphModel, "rough_scores", shifted)
    result = deepwitness.test(model, inputs.numpy(), RADIUS, range=(0, 1), max_steps=1)
    assert (len(calls) > 1) == is_used
    assert sorted(row for row, _ in failures_of(result)) == np.flatnonzero(spare > 0).tolist()
    assert not [note for note in result.notes if "not attacked" in note]


def test_a_seed_with_rough_scores_that_are_far_off_is_attacked_with_exact_ones(monkeypatch):
    # Only the last seeds, whose first value is large, can be driven to class 1.
    model = nn.Linear(20, 3).requires_grad_(False)
    model.weight.zero_()[1] = 1
    model.weight[2] = -0.01
    model.bias[:] = torch.tensor([0, -10.8, -0.9])
    inputs = np.full((12, 20), 0.5, np.float32)
    inputs[8:, 0] = 0.9

    def off_for_large_values(_, points):
        return model(points) - 3 * (points[:, :1] > 0.7) * (torch.arange(3) == 1)

    monkeypatch.setattr(rough_scores, "LEAST_WORK", 0)
    monkeypatch.setattr(half_precision, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr(GraphModel, "rough_scores", off_for_large_values)
    monkeypatch.setattr(GraphModel, "batch_size", 8)
    result = deepwitness.test(model, inputs, RADIUS, range=(0, 1), max_steps=1)
    assert result.failing_seeds == [8, 9, 10, 11]
