"""LPs for more than one neuron: a conjunction, or another decision, under a test's own pattern."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.box import Box
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.core.goals import Goal, Inequalities, Neurons, NodeValues
from deepwitness.core.model import Model
from deepwitness.core.region import Ball
from deepwitness.core.tolerances import neuron_margin
from deepwitness.generators.parts.lazy_lp import nearest_on
from deepwitness.generators.parts.targets import Targets, open_ledgers
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Guards
from deepwitness.graph.path import Path, follow, is_piecewise_linear
from deepwitness.models.graph_model import GraphModel
from deepwitness.models.sites import Site

MOST_ROWS = 256
"""An LP gives up beyond this many rows, where it costs more than a whole batch."""
DECISIONS = 9
GRID_MARGIN = 2
"""In steps of the grid, times a layer's mean magnitude: about what rounding moves a value by."""


def solvable_layers(model: Model) -> list[int]:
    """The layers whose neurons are piecewise linear functions of the input."""
    if not isinstance(model, GraphModel) or model.neurons != "position":
        return []
    return [i for i, site in enumerate(model.sites) if is_piecewise_linear(model.graph, site.node)]


def in_a_box(setting: Setting) -> bool:
    return isinstance(setting.region, Ball) and setting.region.norm == "linf"


def has_paths(model: Model) -> bool:
    return isinstance(model, GraphModel) and is_piecewise_linear(model.graph, model.graph.output)


def lp_sides(box: Box, point: Tensor) -> tuple[Tensor, Tensor]:
    """Of one box. A mixture of categories is no input, so the point keeps its own."""
    sides = box.lower[0].clone(), box.upper[0].clone()
    for side in sides:
        side.view(-1)[box.features.categorical] = point.float().view(-1)[box.features.categorical]
    return sides


def other_decisions(
    search: Search, path: Path, seed: int, sides: tuple[Tensor, Tensor]
) -> Iterator[Tensor]:
    """For each likely outcome that the seed has no failure with: the nearest point that has it.

    The path leads to the graph's output.
    """
    model, expected = search.model, search.corpus.expected[[seed]]
    assert isinstance(model, GraphModel)
    last = path.values[path.graph.output][0].ravel()

    def contest(outputs: Tensor) -> Tensor:
        return model.task.outcome_scores(model.scores_of(outputs[None]), expected)[0][0]

    scores, passing = (
        contest(last),
        int(model.task.outcome_scores(model.scores_of(last[None]), expected)[1]),
    )
    slopes: Tensor = torch.autograd.functional.jacobian(contest, last, vectorize=True)  # type: ignore[no-untyped-call]
    levels = search.region.box(np.array([seed])).levels
    beyond_ties = 3 * search.oracle.tie_margins(np.array([seed])).item()
    margin = beyond_ties + float(last.abs().mean()) / (levels or np.inf)
    for outcome in scores.argsort(descending=True, stable=True)[: DECISIONS + 1].tolist():
        if outcome == passing or (seed, outcome) in search.corpus.failures or search.budget.expired:
            continue
        rivals = torch.arange(len(scores)) != outcome
        weights = slopes[outcome] - slopes[rivals]
        offsets = scores[outcome] - scores[rivals] - weights @ last - margin
        wins = Guards(torch.arange(len(last)).expand_as(weights), weights, offsets)
        # The decision's rows come first: most paths have no other decision, and that shows soonest.
        guards = [(path.graph.output, wins), *path.firm().guards]
        if solution := nearest_on(replace(path, guards=guards), sides, search.budget, MOST_ROWS):
            yield solution.point.float()


class ConjunctionLp:
    """Each step solves for one random open requirement, as the paper does for sign-sign coverage.

    The test's pattern is kept, but for the signs that the goal changes.
    """

    def __init__(self, model: GraphModel, name: str) -> None:
        self._model, self._name = model, name

    def propose(self, search: Search) -> Proposal | None:
        coverages = [led for led in open_ledgers(search, True) if led.criterion.has_linear_goals]
        if not coverages:
            return None
        targets = Targets.ranked(search, coverages[search.rng.integers(len(coverages))], 1)
        start, box = (
            search.corpus.points(targets.parents),
            search.region.box(search.corpus.seed_of[targets.parents]),
        )
        path = self._path(targets.goals[0], start, box.levels)
        search.budget.spend(10 * self._model.cost().of(1))
        solution = path and nearest_on(path, lp_sides(box, start), search.budget, 4 * MOST_ROWS)
        if not solution:
            return Proposal.empty(self._name)
        return Proposal(self._name, box.project(solution.point.float()[None]), targets.parents)

    def _path(self, goal: Goal, start: Tensor, levels: int | None) -> Path | None:
        graph, demands = self._model.graph, [self._in_graph(part) for part in goal]
        target = max(node for node, _ in demands)
        if not is_piecewise_linear(graph, target):
            return None
        values, flips, guards = graph.run(start.double(), [node for node, _ in demands]), {}, []
        for node, rows in demands:
            magnitude = float(values[node].abs().mean())
            margin = max(neuron_margin(magnitude), GRID_MARGIN * magnitude / (levels or np.inf))
            guards.append((node, replace(rows, offsets=rows.offsets - margin)))
            if rows.indices.shape[1] == 1:
                flips[node] = rows.indices[(rows.evaluate(values[node]) - rows.offsets) <= 0, 0]
            elif isinstance(graph.nodes[node].op, Activation):
                # An inactive neuron cannot lead others.
                (entering,), rising = graph.nodes[node].operands, rows.indices[rows.weights > 0]
                flips[entering] = rising[values[node].reshape(-1)[rising] <= 0]
        path = follow(graph, start[0], target, flips)
        return replace(path, guards=[*guards, *path.firm().guards])

    def _in_graph(self, part: Inequalities) -> tuple[int, Guards]:
        read, indices = part.values, part.indices
        if isinstance(read, NodeValues):
            node = read.node
        else:
            site = self._model.sites[read.layer] if isinstance(read, Neurons) else read
            assert isinstance(site, Site)
            node = site.activation if isinstance(read, Neurons) and read.activated else site.node
            indices = site.in_node(indices.ravel()).reshape(indices.shape)
        return node, Guards(*map(torch.tensor, (indices, part.weights, -part.bounds)))
