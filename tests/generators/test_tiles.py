"""Tiles, on convolutions that respond to nothing but one periodic pattern."""

import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.generators import auto
from deepwitness.suite.reader import Suite
from tests import networks

SIZE, RADIUS = 24, 0.2


def needle(stride, sign=1):
    """A neuron passes 0 only if all its 72 inputs follow a pattern that repeats every 3 places."""
    torch.manual_seed(0)
    tile = torch.randint(2, (1, 2, 3 * stride, 3))
    signs = (2 * tile.repeat(1, 1, 2, 2)[:, :, :6] - 1).float()
    layer = nn.Conv2d(2, 1, 6, (stride, 1))
    bias = -0.5 * signs.sum() - 72 * RADIUS * 0.99
    layer.load_state_dict({"weight": sign * signs, "bias": sign * bias[None]})
    neurons = layer(torch.zeros(1, 2, SIZE, SIZE)).numel()
    return nn.Sequential(layer, nn.ReLU(), nn.Flatten(), nn.Linear(neurons, 2)).eval()


@pytest.fixture(autouse=True)
def tiles_alone(monkeypatch):
    arms = auto._coverage_arms

    def only_tiles(setting):
        return (arm for arm in arms(setting) if isinstance(arm.generator, auto.Tiles))

    monkeypatch.setattr(auto, "_coverage_arms", only_tiles)
    monkeypatch.setattr(auto, "_failure_arms", lambda setting: iter(()))


def tiled_tests(result):
    with Suite(result.suite) as suite:
        return sum(case.generator == "tiles" for case in suite.cases.values())


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("channels_last", [False, True])
def test_nine_shifts_of_one_tile_cover_the_whole_channel(stride, channels_last):
    model, seed = needle(stride), torch.full((1, 2, SIZE, SIZE), 0.5)
    if channels_last:
        model = networks.Function(lambda x, inner: inner(x.permute(0, 3, 1, 2)), model).eval()
        seed = seed.permute(0, 2, 3, 1)
    result = deepwitness.test(model, seed, RADIUS, max_steps=2)
    assert result.criteria["nc"].covered == result.criteria["nc"].total >= 190
    assert tiled_tests(result) == 9


def test_a_tile_also_takes_neurons_below_their_range():
    model, seed = needle(1, sign=-1), torch.full((1, 2, SIZE, SIZE), 0.5)
    result = deepwitness.test(model, seed, RADIUS, criterion="lnc:on=u", train=seed, max_steps=2)
    (tally,) = result.criteria.values()
    assert tally.covered == tally.total
    assert 0 < tiled_tests(result) <= 9


def test_a_norm_that_limits_the_whole_change_gets_no_tiles():
    seed = torch.full((1, 2, SIZE, SIZE), 0.5)
    assert tiled_tests(deepwitness.test(needle(1), seed, 3, norm="l2", max_steps=2)) == 0
