"""Faults that one method finds, and random sampling misses with as many runs of the model."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.tapped_model import TappedModel
from deepwitness.suite.reader import Suite
from tests import networks
from tests.independent import exported


@pytest.fixture
def race(monkeypatch):
    """The result of a generator, after both kinds of sampling have failed to find anything.

    A run with gradients counts three times. Sampling gets at least as many runs of any model.
    """
    runs = [0]
    for kind in (GraphModel, TappedModel):
        for name, weight in (("run", 1), ("run_for_gradients", 3)):
            method = getattr(kind, name)

            def counted(self, inputs, *rest, method=method, weight=weight, **named):
                runs[0] += weight * len(inputs)
                return method(self, inputs, *rest, **named)

            monkeypatch.setattr(kind, name, counted)

    def run(generator, steps, *arguments, **options):
        options["task"] = "classification"
        result = deepwitness.test(*arguments, generator=generator, max_steps=steps, **options)
        # A count is never complete, so sampling goes on to its last step.
        spent, options = runs[0], options | {"criterion": "tknp", "max_steps": 4}
        for sampling in ("random", "random:uniform"):
            runs[0] = 0
            while runs[0] < spent:
                runs[0], options["max_steps"] = 0, 2 * options["max_steps"]
                assert deepwitness.test(*arguments, generator=sampling, **options).failures == 0
            options["max_steps"] //= 2
        return result

    return run


class Maze(nn.Module):
    """Its output is NaN only if each of seven features lies in its own tenth of the range.

    Neuron `i` of the second layer fires if the first `i` do, which is the trail that coverage sees.
    """

    WANTED = torch.tensor([0.2, 0.8, 0.35, 0.65, 0.15, 0.5, 0.9])

    def forward(self, x):
        inside = (torch.relu(0.05 - (x - self.WANTED).abs()) > 0).float()
        depth = torch.relu(inside.cumprod(1) - 0.5)
        return torch.stack([x.sum(1), (0.25 - depth[:, -1]).sqrt()], dim=1)


@pytest.mark.parametrize("random_seed", range(2))
def test_the_fuzzer_finds_a_nan_in_a_narrow_region(race, random_seed):
    options = {"oracle": "nan", "random_seed": random_seed}
    result = race("fuzz", 60, Maze(), torch.full((1, 7), 0.4), 0.6, **options)
    arrays = exported(result)
    assert result.distinct_failures == 1
    assert Maze()(torch.tensor(arrays["x"][arrays["failed"]])).isnan().any(1).all()


def eight_bit_copy(module):
    twin = copy.deepcopy(module).requires_grad_(False)
    for weight in twin.parameters():
        step = weight.abs().max() / 127
        weight.copy_((weight / step).round() * step)
    return twin


def test_deepxplore_finds_a_disagreement_with_an_eight_bit_copy(race):
    # Both change their label only near one corner, and there not quite at the same place.
    module = nn.Sequential(nn.Linear(60, 16), nn.ReLU(), nn.Linear(16, 2)).requires_grad_(False)
    seed = torch.full((1, 60), 0.5)
    gaps = module(seed + 0.1 * torch.randn(10_000, 60).sign()).diff()
    module[2].bias[1] -= gaps.mean() + 5 * gaps.std()
    twin = eight_bit_copy(module)
    result = race("deepxplore", 2, module, seed, 0.1, against=twin)
    arrays = exported(result)
    failures = torch.tensor(arrays["x"][arrays["failed"]])
    assert len(failures)
    assert (module(failures).argmax(1) != twin(failures).argmax(1)).all()


class Weak(nn.Module):
    """Wrong if the dot is well right of the middle, and the picture brighter but otherwise clean.

    Its neurons rise by steps with the shift and with the brightness, as a real network's would.
    """

    def forward(self, x):
        floor = x.flatten(1).amin(1)
        dot = (x[:, 0] - floor[:, None, None]).sum(1)
        shift = (dot * torch.linspace(-1, 1, 16)).sum(1) / dot.sum(1) / 0.14
        rim = x[:, 0, :3].flatten(1).amax(1) - floor
        clean = (rim < 1e-4) & (x.flatten(1).amax(1) - floor > 0.3)
        progress = torch.minimum(shift, (floor - 0.3) / 0.1) * clean
        steps = torch.relu(progress[:, None] - torch.linspace(0, 0.95, 20))
        return steps @ torch.eye(20)[:, [-1, -1]] * torch.tensor([0, 10]) + torch.tensor([0.01, 0])


def test_greedy_search_finds_a_weakness_to_two_composed_transformations(race):
    seed = torch.full((1, 1, 16, 16), 0.3)
    seed[..., 6:10, 6:10] = 0.7
    result = race("deeptest", 40, Weak(), seed, relations="all")
    with Suite(result.suite) as suite:
        assert suite.failures
        for failure in suite.failures:
            assert {"translation", "brightness"} <= set(failure.details["change"].split())
    for alone in ("translation", "brightness"):
        assert deepwitness.test(Weak(), (seed, [0]), relations=alone, max_steps=12).failures == 0


def test_deepcheck_finds_a_one_pixel_failure(race):
    # Class 1 wins only while pixel 200 is from 180 to 182, and neither end of its range tells.
    slopes = np.zeros((3, 400))
    slopes[:, 200] = 255
    tent = networks.dense((slopes, [-50, -181, -184]), ([[0, 0, 0], [1, -2, 0]], [129.5, 0]))
    seed = np.full((1, 1, 20, 20), 60, dtype=np.uint8)
    result = race("deepcheck", 1, nn.Sequential(nn.Flatten(), *tent), seed, 1, norm="l0")
    arrays = exported(result)
    (failure,) = (255 * arrays["x"][arrays["failed"]]).round().reshape(-1, 400)
    assert np.flatnonzero(failure != 60).tolist() == [200]
    assert failure[200] == 180
