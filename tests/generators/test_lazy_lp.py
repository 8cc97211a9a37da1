import math

import numpy as np
import pytest
import torch

from benchmarks.textbook import Textbook, solve
from deepwitness.core.budget import Budget
from deepwitness.core.tolerances import MARGIN
from deepwitness.generators.parts.lazy_lp import nearest
from deepwitness.graph.path import follow
from deepwitness.models.loader import load_model
from tests import networks


def compare(model, start, radius, site, count):
    """Solves both ways. Returns each lazy LP's row count, or None where both are infeasible."""
    sides = (start - radius).clamp(min=0), (start + radius).clamp(max=1)
    textbook, path = Textbook(model.graph, site.node), follow(model.graph, start, site.node)
    inactive = np.flatnonzero(path.values[site.node].reshape(-1) < 0)
    rows = []
    for neuron in np.random.default_rng(0).permutation(inactive)[:count].tolist():
        ours = nearest(path, neuron, (MARGIN, math.inf), sides, Budget())
        theirs = solve(textbook.encode(start, site.node, neuron, *sides))
        assert (ours is None) == (theirs is None)
        rows.append(ours and ours.rows)
        if ours is not None:
            assert ours.distance == pytest.approx(theirs[0], abs=1e-6)
            assert (ours.point - start).abs().max() == pytest.approx(ours.distance)
            assert (ours.point - ours.point.clamp(*sides)).abs().max() < 1e-6
            value = model.graph.run(ours.point[None], [site.node])[site.node].reshape(-1)[neuron]
            assert value == pytest.approx(MARGIN, abs=1e-5)
    return rows


@pytest.mark.parametrize("name", networks.PIECEWISE_LINEAR)
def test_the_optimum_is_the_textbook_one(name):
    rows = []
    for seed, radius in enumerate((1.0, 0.15)):
        model = load_model(networks.build(name, seed), networks.IMAGE)
        start = (1.4 * torch.rand(networks.IMAGE) - 0.2).clamp(0, 1)
        for site in model.sites:
            rows += compare(model, start, radius, site, count=8)
    assert sum(count is not None for count in rows) >= 8
    assert max(filter(None, rows)) > 3


def test_the_optimum_is_the_textbook_one_on_the_paper_network(published):
    model = load_model(published / "deepconcolic" / "mnist_complicated.onnx")
    with np.load(published / "deepconcolic" / "mnist_complicated.reference.npz") as digits:
        start = torch.tensor(digits["x"][0] / digits["x"].max()).float().reshape(1, 28, 28)
    assert any(compare(model, start, 0.3, model.sites[1], count=3))


def test_a_goal_that_needs_another_path_is_infeasible():
    # The second neuron needs x > 0.75, where the first is no longer inactive.
    module = networks.dense(([[1]], [-0.5]), ([[1]], [-0.25]), ([[1], [0]], [0, 0]))
    model, sides = load_model(module, (1,)), (torch.zeros(1), torch.ones(1))

    def solve_from(start):
        path = follow(model.graph, torch.tensor([start]), model.sites[1].node)
        return nearest(path, 0, (MARGIN, math.inf), sides, Budget())

    assert solve_from(0.4) is None
    assert solve_from(0.6).point.item() == pytest.approx(0.75 + MARGIN)
