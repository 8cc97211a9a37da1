"""Tight bounds on neurons, beside gradient ascent on each, a MILP, and the plain bounds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from deepwitness.bounds.relaxed_graph import CHUNK_VALUES
from deepwitness.bounds.relu_sums import PatchMap
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.core.region import Ball
from deepwitness.models.loader import load_model
from deepwitness.verification.neuron_bounds import Effort, NeuronBounds
from tests import networks
from tests.verification import exact

conv, relu, pool = nn.Conv2d, nn.ReLU, nn.MaxPool2d
BODIES = {
    "odd map": lambda: [conv(2, 3, 2), relu(), conv(3, 3, 3), relu(), pool(2), conv(3, 2, 2)],
    "overlapping pool": lambda: [
        conv(2, 3, (3, 2), (2, 1), (1, 0)),
        relu(),
        conv(3, 2, 2, padding=1),
        pool(2, 1),
        relu(),
        conv(2, 2, 2, 2, 1),
    ],
    "dilated": lambda: [
        conv(2, 3, 2, padding=2, dilation=2),
        relu(),
        conv(3, 2, 2, 2),
        relu(),
        pool((2, 1), dilation=2),
        conv(2, 2, 1),
    ],
    "normalised": lambda: [
        nn.BatchNorm2d(2),
        conv(2, 4, 3, 2, 1),
        nn.BatchNorm2d(4),
        relu(),
        conv(4, 2, 3, padding=1),
    ],
    "dense end": lambda: [
        *(conv(2, 3, 2), relu(), conv(3, 3, 3), relu(), pool(2)),
        *(nn.Flatten(), nn.Linear(27, 8)),
    ],
    "two pools": lambda: [
        *(conv(2, 3, 2), relu(), pool(2), conv(3, 3, 2, padding=1), relu(), pool(2)),
        conv(3, 6, 2),
    ],
    "padding layer": lambda: [
        *(conv(2, 3, 2), relu(), nn.ConstantPad2d((1, 0, 2, 1), 0.5), conv(3, 2, (2, 1))),
        *(relu(), pool(2, (2, 3)), conv(2, 2, 2, (3, 1))),
    ],
    "skipped first layer": lambda: [
        networks.Residual(nn.Sequential(conv(2, 3, 1), relu(), conv(3, 2, 3, padding=1))),
        conv(2, 1, 3, 3),
    ],
    "dense": lambda: [
        nn.Flatten(),
        nn.Linear(180, 9),
        relu(),
        nn.Linear(9, 9),
        relu(),
        nn.Linear(9, 6),
    ],
}
EFFORT = Effort(steps=6, narrow=1.0, wide=1.0, tight=True)


def build(name):
    torch.manual_seed(0)
    body = nn.Sequential(*BODIES[name]()).requires_grad_(False).eval()
    for part in body.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.weight.normal_()
            part.running_mean.normal_(std=0.1)
    return body


def bounds_on(body, box, effort=EFFORT):
    """Return the lower and upper bounds on the body's outputs."""
    size = body(box.lower).flatten(1).shape[1]
    module = nn.Sequential(body, nn.ReLU(), nn.Flatten(), nn.Linear(size, 2)).eval()
    model = load_model(module, tuple(box.lower.shape[1:]))
    bounds = NeuronBounds(model.graph, model.sites[-1].node, box, Budget(), effort.tight)
    with torch.no_grad():
        bounds.tighten(bounds.centre, bounds.centre, effort)
    return bounds.lower, bounds.upper


def highest(body, box, sign):
    """Return the highest value that gradient ascent finds for each output times the `sign`."""
    size = body(box.lower).flatten(1).shape[1]
    lower, upper = (side.repeat_interleave(size, 0) for side in (box.lower, box.upper))
    points, best = (lower + upper) / 2, torch.full((len(box.lower), size), -torch.inf)
    for share in np.linspace(0.5, 0, 12):
        values = sign * body(points.requires_grad_()).reshape(-1, size, size).diagonal(0, 1, 2)
        (gradient,) = torch.autograd.grad(values.sum(), points)
        points = (points.detach() + share * (upper - lower) * gradient.sign()).clamp(lower, upper)
        best = best.maximum(values.detach())
    return best


def boxes(eps, norm="linf"):
    seeds = torch.rand(2, *networks.IMAGE, generator=torch.Generator().manual_seed(1))
    return Ball(seeds, eps, np.array(0.0), np.array(1.0), norm=norm).box(np.arange(2))


@pytest.mark.parametrize("eps", [0.004, 0.3])
@pytest.mark.parametrize("name", BODIES)
def test_no_ascent_leaves_the_bounds_and_in_a_small_box_it_nearly_reaches_them(name, eps):
    body, box = build(name), boxes(eps)
    lower, upper = bounds_on(body, box)
    slack = torch.stack([upper - highest(body, box, 1), -lower - highest(body, box, -1)])
    assert slack.min() >= 0
    assert eps > 0.1 or slack.mean() < 0.05 * (upper - lower).mean()


@pytest.mark.parametrize("name", ["odd map", "normalised", "dense end"])
def test_in_a_large_box_they_leave_far_less_slack_than_plain_bounds(name):
    body, box = build(name), boxes(0.3)
    found = highest(body, box, 1)
    tight, plain = (
        bounds_on(body, box, replace(EFFORT, tight=t))[1] - found for t in (True, False)
    )
    assert tight.mean() < 0.75 * plain.mean()


def test_a_pool_of_values_that_move_together_loses_less_than_a_tournament():
    # The first layer is linear, so the pool makes all the difference.
    torch.manual_seed(0)
    body = nn.Sequential(conv(2, 8, 5), pool(2), relu(), conv(8, 4, 2)).requires_grad_(False)
    body[0].weight.copy_(body[0].weight[..., :1, :1].expand(-1, -1, 5, 5))
    box = boxes(0.3)
    tight, plain = (bounds_on(body, box, replace(EFFORT, tight=t))[1] for t in (True, False))
    found = highest(body, box, 1)
    assert 0 <= (tight - found).min() <= (tight - found).mean() < 0.75 * (plain - found).mean()


def test_in_an_l2_ball_they_are_not_those_of_its_box():
    body, ball = build("odd map"), boxes(0.1, "l2")
    lower, upper = bounds_on(body, ball)
    steps = torch.randn(300, *ball.lower.shape)
    steps *= 0.1 / steps.flatten(2).norm(dim=2)[..., None, None, None]
    values = body((ball.centres + steps).clamp(0, 1).flatten(0, 1)).view(300, 2, -1)
    assert ((lower <= values) & (values <= upper)).all()
    box_lower, box_upper = bounds_on(body, boxes(0.1))
    assert (upper - lower).mean() < 0.5 * (box_upper - box_lower).mean()


@pytest.mark.parametrize("seed", range(4))
def test_the_bounds_hold_the_optimum_of_a_milp(seed):
    module = exact.network(5, 8, *[4] * (seed % 2), 1, seed=seed)
    _, upper = bounds_on(module, Box(-torch.ones(1, 5), torch.ones(1, 5)))
    assert exact.by_milp(module) <= float(upper) + 1e-6


def test_the_hull_is_exact_where_chords_are_not():
    # Each ReLU is 1 in one corner, and 0 in the others. Their chords are 1 in the middle.
    module = networks.dense(([[1, 1], [1, -1], [-1, 1]], [-1] * 3), ([[1, 1, 1]], [0]))
    box = Box(-torch.ones(1, 2), torch.ones(1, 2))
    tight, plain = (float(bounds_on(module, box, replace(EFFORT, tight=t))[1]) for t in (1, 0))
    assert plain > 1.9
    assert 1 <= tight < 1.6


def test_weights_that_cancel_leave_room_for_what_float32_makes_of_them():
    module = networks.dense(([[1], [3]], [0, 0]), ([[3e7, -1e7]], [-0.01]))
    lower, upper = bounds_on(module, Box(torch.tensor([[0.4]]), torch.tensor([[0.6]])))
    values = module(torch.linspace(0.41, 0.59, 300)[:, None])
    assert -torch.inf < lower <= values.min() < values.max() <= upper < torch.inf


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Linear(8192, 3), relu(), nn.Linear(3, 400)], (8192,)),
        (lambda: [conv(3, 2, 9), relu(), conv(2, 1, 9)], (3, 24, 24)),
    ],
    ids=["dense", "convolution"],
)
def test_a_first_layer_with_many_inputs_takes_bounded_memory(layers, shape, monkeypatch):
    sizes, apply = [], PatchMap.__call__

    def watched(layer, points):
        sizes.append(len(points) * (layer.inputs if layer.places is None else len(layer.places)))
        return apply(layer, points)

    monkeypatch.setattr(PatchMap, "__call__", watched)
    body = nn.Sequential(*layers()).requires_grad_(False)
    bounds_on(body, Box(torch.zeros(1, *shape), torch.ones(1, *shape)))
    assert 0 < max(sizes) <= 4 * CHUNK_VALUES
