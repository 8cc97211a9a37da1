"""Which rows break depends on the model's decisions, and not on the size of its scores."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness

EPS = 0.05
WEIGHTS = np.random.default_rng(3).normal(size=(3, 6)).astype(np.float32)
ROWS = np.random.default_rng(4).uniform(0.1, 0.9, (30, 6)).astype(np.float32)
CHANGES = {
    "plain": lambda scores: scores,
    "tiny": lambda scores: scores * 1e-8,
    "huge": lambda scores: scores * 1e8,
    "shifted": lambda scores: scores + 3000,
    "masked": lambda scores: nn.functional.pad(scores, (0, 5), value=-1e9),
    "masked with infinity": lambda scores: nn.functional.pad(scores, (0, 5), value=-torch.inf),
}


class Linear(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.layer = change, nn.Linear(6, 3)
        weights = torch.from_numpy(WEIGHTS)
        self.layer.load_state_dict({"weight": weights, "bias": -weights.sum(1) / 2})

    def forward(self, inputs):
        return self.change(self.layer(inputs.relu()))


def labels_of(rows):
    return ((rows - 0.5) @ WEIGHTS.T).argmax(1)


def breakable():
    """A linear margin falls by the radius times the L1 norm of its slope."""
    slopes = WEIGHTS[labels_of(ROWS)][:, None] - WEIGHTS
    worst = (slopes * (ROWS - 0.5)[:, None]).sum(2) - EPS * np.abs(slopes).sum(2)
    assert np.abs(worst[worst != 0]).min() > 0.005
    return np.flatnonzero((worst < 0).any(1)).tolist()


def broken(command, model, rows):
    data, options = (rows, labels_of(rows)), {"range": (0, 10**6), "task": "classification"}
    if command == "attack":
        result = deepwitness.attack(model, data, EPS, max_steps=60, **options)
        found = [own.row for own in result.breaks]
    else:
        found = (result := deepwitness.test(model, data, EPS, max_steps=4, **options)).failing_seeds
    assert deepwitness.replay(result.suite, model=model).passed
    return found


@pytest.mark.parametrize("command", ["attack", "test"])
@pytest.mark.parametrize("change", CHANGES)
def test_scaled_shifted_and_masked_scores_break_as_the_closed_form_says(command, change):
    assert broken(command, Linear(CHANGES[change]), ROWS) == breakable()


@pytest.mark.parametrize("command", ["attack", "test"])
@pytest.mark.parametrize("outliers", [1, 60])
def test_rows_with_huge_values_leave_the_others_alone(command, outliers):
    rows = np.vstack([ROWS, np.tile(np.float32([999999, 0, 0, 0, 0, 0]), (outliers, 1))])
    assert broken(command, Linear(CHANGES["plain"]), rows) == breakable()
