"""Proofs for models of several inputs hold for each seed in its own context."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from tests import two_inputs
from tests.two_inputs import EPS, Linear

DATA = two_inputs.arrays(12)
VERDICTS = np.where(two_inputs.robust_rows(DATA), "proved", "falsified").tolist()


class Joined(nn.Module):
    """A model with the score `head(features, other)` for class 1, and 0 for class 0."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, features, other):
        score = self.head(features, other)
        return torch.cat([0 * score, score], 1)


def exported(module, data):
    example = tuple(torch.from_numpy(data[name][:1]) for name in ("features", "other"))
    names = {"input_names": ["features", "other"], "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "n"} for name in names["input_names"]}
        torch.onnx.export(module, example, "model.onnx", dynamic_axes=axes, **names)
    return "model.onnx"


both_forms = pytest.mark.parametrize(
    "form", [lambda module, _: module, exported], ids=["pt", "onnx"]
)


def rows(other, features=0.5):
    other = np.array(other)
    other = other.astype(np.float32) if other.dtype.kind == "f" else other
    features = np.full((len(other), 1), features, np.float32)
    return {"features": features, "other": other, "y": np.ones(len(other), int)}


def verify(model, data, eps):
    return deepwitness.verify(model, data, eps, input="features", range=(0, 1))


@pytest.mark.parametrize("onnx", [False, True])
def test_exactly_the_robust_seeds_of_a_linear_model_are_proved(onnx):
    model = two_inputs.to_onnx("model.onnx", hidden=True) if onnx else Linear(hidden=True)
    result = deepwitness.verify(model, DATA, EPS)
    assert result.verdicts == VERDICTS
    assert {"proved", "falsified"} == set(VERDICTS)
    assert deepwitness.replay(result.suite, model=model).problems == []


def test_an_audit_proves_them_too():
    result = deepwitness.audit(Linear(), DATA, EPS, max_steps=300)
    assert result.proved == VERDICTS.count("proved")


def test_the_safe_radius_follows_the_context():
    model, data = Joined(lambda features, other: features - other), rows([[0.4], [0.2]])
    result = deepwitness.radius(model, data, input="features", range=(0, 1))
    for bracket, distance in zip(result.inputs, (0.1, 0.3), strict=True):
        assert 0.98 * distance < bracket.lower < distance < bracket.upper
    assert deepwitness.replay(result.suite, model=model).problems == []


@both_forms
def test_a_looked_up_row_may_be_joined_to_the_input(form):
    table = torch.tensor([[0.1], [0.45], [0.3]])
    weight = torch.tensor([[1.0], [-1.0]])
    module = Joined(lambda features, other: torch.cat([features, table[other % 3]], 1) @ weight)
    data = rows([3, 1, 5])
    assert verify(form(module, data), data, 0.1).verdicts == ["proved", "falsified", "proved"]


MASKINGS = {
    "product": lambda values, mask: values * mask.float(),
    "masked_fill": lambda values, mask: values.masked_fill(~mask, 0),
    "where": lambda values, mask: torch.where(mask, values, 0 * values),
    "method": lambda values, mask: values.where(mask, 0),
}


@both_forms
@pytest.mark.parametrize("masked", MASKINGS.values(), ids=MASKINGS)
def test_a_mean_over_the_unmasked_positions_is_proved(form, masked):
    """The means are 0.9, 0.55 and 0.633, so only the second can fall to 0.5."""

    def mean(features, mask):
        count = mask.float().sum(1, keepdim=True).clamp(min=1e-9)
        return masked(features, mask).sum(1, keepdim=True) / count - 0.5

    data = rows([[True, False, False], [True, True, False], [True, True, True]])
    data["features"] = np.float32([[0.9, 0.2, 0.8]] * 3)
    verdicts = verify(form(Joined(mean), data), data, 0.1).verdicts
    assert verdicts == ["proved", "falsified", "proved"]


@both_forms
def test_the_rounding_of_arithmetic_on_the_context_is_allowed_for(form):
    """The second sum is 1 in exact arithmetic, and 0 or 1 in float32, by the order of its terms."""
    module = Joined(lambda features, other: features - other.sum(1, keepdim=True))
    data = rows([[0.0, 0.0, 0.0], [2.0**25, 1.0, -(2.0**25)]])
    first, second = verify(form(module, data), data, 0.1).verdicts
    assert (first, second != "proved") == ("proved", True)


@both_forms
def test_an_operator_on_the_context_that_has_no_bounds_is_named(form):
    module, data = Joined(lambda features, other: features - other.atan()), rows([[0.1], [0.2]])
    assert "no bounds for atan" in verify(form(module, data), data, 0.1).reason.lower()


def test_a_seed_whose_context_leaves_the_graph_is_unknown():
    module = Joined(lambda features, other: features.atan() if other.any() else features)
    result = verify(module, rows([0, 1, 0]), 0.1)
    assert result.verdicts == ["proved", "unknown", "proved"]
    assert "other inputs" in result.reason
