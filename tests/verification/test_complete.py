"""Branch and bound decides just above and just below the true maximum."""

import numpy as np
import pytest
import torch
from torch import nn

from deepwitness.bounds import crown_ibp, lowering
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.core.region import Ball
from deepwitness.graph.fields import receptive_field
from deepwitness.models.loader import load_model
from tests import networks
from tests.verification import exact

both_ways = pytest.mark.parametrize("few", [16, 0], ids=["inputs", "units"])


@pytest.fixture(autouse=True)
def splitting(request, monkeypatch):
    if "few" in request.fixturenames:
        for name in ("bounds.lowering.FEW_INPUTS", "verification.attempt.MOST_SPLIT_INPUTS"):
            monkeypatch.setattr(f"deepwitness.{name}", request.getfixturevalue("few"))


def cube(size):
    return Box(-torch.ones(1, size), torch.ones(1, size))


def around(module, box, maximum, gap=1e-3):
    return [exact.verdict(module, box, maximum + step) for step in (-gap, gap)]


@both_ways
@pytest.mark.parametrize("seed", range(8))
def test_it_equals_the_enumeration_of_all_patterns(seed, few):
    module = exact.network(2 + seed % 3, 4, 3, 1 + seed % 2 * 2, seed=seed)
    maximum = exact.by_enumeration(module)
    assert around(module, cube(2 + seed % 3), maximum) == ["falsified", "proved"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("inputs", "few"), [(4, 16), (24, 16)])
def test_it_equals_an_integer_program(seed, inputs, few):
    module = exact.network(inputs, 8, 6, 5, 1 + seed % 2, seed=seed)
    assert around(module, cube(inputs), exact.by_milp(module), 0.01) == ["falsified", "proved"]


def pool():
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.MaxPool2d((1, 3), 1, (0, 1)), nn.Flatten())


def gate():
    return networks.Function(lambda x: x * torch.sigmoid(x + 1))


@both_ways
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "activation",
    [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Hardtanh, nn.ELU, lambda: nn.LeakyReLU(-0.3), pool, gate],
    ids=["relu", "tanh", "sigmoid", "clip", "elu", "leaky", "pool", "gate"],
)
def test_it_equals_a_fine_grid_with_any_activation(activation, norm, few):
    module = exact.network(2, 6, *[6] * (activation is not gate), 1, activation=activation)
    box = Ball(torch.tensor([[0.1, 0.4]]), 0.9, np.array(-1), np.array(1), norm=norm).box([0])
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, 300)] * 2)
    values = module(box[[0] * len(points)].clamp(points))
    # Splitting a curve's unit narrows its lines, but not the inputs.
    gap = float(values.max() - values.min()) / (100 if few or activation is nn.ReLU else 6)
    assert around(module, box, float(values.max()), gap) == ["falsified", "proved"]


def test_only_the_points_of_a_grid_count():
    peak = networks.dense(([[1], [-1]], [-0.35, 0.35]), ([[-1, -1]], [0]))
    sides = torch.zeros(1, 1), torch.ones(1, 1)
    assert exact.verdict(peak, Box(*sides), -0.04) == "falsified"
    assert around(peak, Box(*sides, levels=10), -0.05) == ["falsified", "proved"]


@pytest.mark.parametrize("name", networks.ALL)
@pytest.mark.parametrize(
    ("norm", "radius"), [("linf", 0), ("linf", 0.03), ("linf", 0.4), ("l2", 1)]
)
def test_a_flat_network_is_the_same_function_and_its_bounds_hold(name, norm, radius):
    module, rng = networks.build(name), np.random.default_rng(0)
    region = Ball(torch.rand(1, *networks.IMAGE), radius, np.array(0), np.array(1), norm=norm)
    graph, seeds = load_model(module, networks.IMAGE).graph, np.zeros(100, dtype=int)
    points = torch.cat([region.sample(seeds, rng), region.box(seeds).uniform(rng)])
    flat, free_inputs = lowering.lower(
        graph, region.box([0]), lambda _, y: y, Budget(), optimise=True
    )
    sources = [columns := (points - free_inputs.origin).flatten(1)[:, free_inputs.free]]
    torch.testing.assert_close(flat(columns).float(), module(points), atol=1e-5, rtol=1e-4)
    for layer in flat.layers:
        columns = torch.cat([columns, entering := layer.rows(sources)], 1)
        sources.append(layer.op(entering))
    assert ((flat.lower <= columns) & (columns <= flat.upper)).all()
    tops = crown_ibp.upper_bounds(
        graph, region.box([0]), lambda _, y: torch.cat([y, -y], 1), 8, Budget()
    )
    reached = torch.cat([module(points), -module(points)], 1).amax(0)
    assert (reached <= tops).all()
    assert radius or torch.allclose(reached.double(), tops, atol=1e-3)


@pytest.mark.parametrize("name", networks.ALL)
def test_the_graph_of_a_window_gives_what_the_whole_does(name):
    model, inputs = load_model(networks.build(name), networks.IMAGE), torch.rand(3, *networks.IMAGE)
    fields = [receptive_field(model.graph, site.node) for site in model.sites]
    assert any(fields) == (name != "dense")
    for field in filter(None, fields):
        whole, by_padding = model.graph.run(inputs, [field.target])[field.target], {}
        for position in map(np.array, np.ndindex(*whole.shape[2:])):
            graph = by_padding.setdefault(field.padding_at(position), field.graph_at(position))
            ours = graph.run(inputs.flatten(1)[:, field.inputs_at(position)], [graph.output])
            torch.testing.assert_close(ours[graph.output][..., 0, 0], whole[..., *position])
