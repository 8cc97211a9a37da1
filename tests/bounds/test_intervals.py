import numpy as np
import pytest
import torch

from deepwitness.bounds.intervals import IntervalProof
from deepwitness.core.region import Ball
from deepwitness.criteria import CRITERIA
from deepwitness.models.loader import load_model
from tests import networks

UNIT = np.array(0.0), np.array(1.0)


def prove(module, seeds, radius):
    seeds = torch.as_tensor(seeds)
    model = load_model(module, tuple(seeds.shape[1:]))
    goals, ball = CRITERIA.choose("nc").build(model).goals(), Ball(seeds, radius, *UNIT)
    return np.isin(goals.requirement, IntervalProof(model, ball, len(seeds), goals).finish())


@pytest.mark.parametrize("name", networks.ALL)
@pytest.mark.parametrize("neurons", ["position", "channel"])
def test_bounds_hold_for_samples(name, neurons):
    model = load_model(networks.build(name), networks.IMAGE).counting(neurons=neurons)
    ball, first = Ball(torch.rand(1, *networks.IMAGE), 0.05, *UNIT), np.zeros(500, dtype=int)
    box = ball.box(first[:1])
    trace = model.run(ball.sample(first, np.random.default_rng(0)).double())
    bounds = model.intervals((box.lower, box.upper), len(model.layers) - 1)
    for (lower, upper), values in zip(bounds, trace.pre_activations, strict=True):
        assert (lower <= values.flatten(1)).all()
        assert (values.flatten(1) <= upper).all()


STEPS = networks.dense(([[1], [1], [-1], [0]], [-0.55, -0.95, 0.25, 0]), ([[1] * 4] * 2, [0, 0]))


def test_the_first_layer_is_decided_exactly():
    assert prove(STEPS, [[0.5]], 0.1).tolist() == [False, True, True, True]
    assert prove(STEPS, [[0.5]], 0.0499).tolist() == [True, True, True, True]
    assert prove(STEPS, [[0.5]], 0.0501).tolist() == [False, True, True, True]


def test_a_proof_must_hold_around_every_seed():
    assert prove(STEPS, [[0.5]] * 40 + [[0.3]], 0.1).tolist() == [False, True, False, True]


def test_tiny_weights_before_huge_ones_prove_nothing_false():
    module = networks.dense(([[1e-30]], [0]), ([[1e30]], [-0.55]), ([[1], [0]], [0, 0]))
    assert prove(module, [[0.5]], 0.1).tolist() == [False, False]


def test_bounds_that_overflow_prove_nothing():
    module = networks.dense(*[([[1e38]], [0])] * 9, ([[-1e38]], [-1]), ([[1], [0]], [0, 0]))
    assert not prove(module, [[0.5]], 0.1).any()
