"""Makes pairs of tests for the MC/DC criteria, such as sign-sign coverage.

Such a pair must change one neuron, the *condition*, and with it a neuron of the next layer, the
*decision*. A *pivot* is an input at which both are zero. There the least step changes both, and is
too small to change any other condition's sign. So the two tests lie on either side of a pivot.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box, per_row
from deepwitness.core.budget import round_size
from deepwitness.core.criterion import Pivots
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.goal_batch import draw_open_requirements

NAME = "pivots"
NEWTON_STEPS = 8
TRIES = 12
"""This many pairs are tried around each pivot, with different lengths and roundings."""


@dataclass(frozen=True)
class PivotPairs:
    """Proposes pairs for the decisions of one layer, which is a `group` of the criterion."""

    criterion: int
    group: int

    def propose(self, search: Search) -> Proposal | None:
        coverage = search.frontier.coverages[self.criterion]
        count = min(search.model.batch_size, 64)
        requirements = draw_open_requirements(coverage, count, search.rng, self.group)
        if not len(requirements):
            return None
        pivots = coverage.criterion.pivots(requirements)
        seeds = search.random_seeds(count)
        parents = search.corpus.seed_tests[seeds]
        box, starts = search.region.box(seeds), search.corpus.points(parents)
        # On a blank background, the conditions of one channel would all change together.
        noise = box.uniform(search.rng)
        starts = torch.lerp(starts, noise, per_row(search.random(count) ** 0.5, starts))
        points, gradients, arrived = _find(search, pivots, seeds, box.project(starts))
        rows, pairs = np.flatnonzero(arrived), []
        for _ in range(TRIES):
            if not len(rows) or search.budget.expired:
                break
            padded = np.resize(rows, round_size(len(rows)))
            pair = _straddle(search, pivots, box[padded], points[padded], gradients[padded], padded)
            traces = (search.run(side, seeds[padded], pivots.layer) for side in pair)
            met = pivots.met(next(traces), next(traces), padded)[: len(rows)]
            pairs += [(row, pair[0][i], pair[1][i]) for i, row in enumerate(rows) if met[i]]
            rows = rows[~met]
        if not pairs:
            return Proposal.empty(NAME)
        both = torch.stack([point for _, *pair in pairs for point in pair])
        return Proposal(NAME, both, parents[[row for row, *_ in pairs]].repeat(2), paired=True)


def _find(
    search: Search, pivots: Pivots, seeds: Array, points: Tensor
) -> tuple[Tensor, Tensor, Array]:
    """Find pivots by Newton's method. Return points, gradients (N, 2, features) and successes."""
    box, gradients = search.region.box(seeds), points.new_zeros(len(points), 2, points[0].numel())
    rows, arrived = np.arange(len(points)), np.zeros(len(points), dtype=bool)
    for _ in range(NEWTON_STEPS):
        rows = np.resize(rows, round_size(len(rows)))
        current = points[rows].requires_grad_()
        with torch.enable_grad():
            trace = search.run_for_gradients(current, seeds[rows], pivots.layer, leak=False)
            values = pivots.values(trace, rows)
            both = (torch.autograd.grad(v.sum(), current, retain_graph=True)[0] for v in values.T)
            gradients[rows] = torch.stack([each.flatten(1) for each in both], dim=1).nan_to_num()
        search.budget.spend(4 * search.model.cost(pivots.layer).of(len(rows)))
        values, boxes = values.detach(), box[rows]
        resolution = _resolution(search, pivots, boxes, gradients[rows])
        arrived[rows] = to_numpy((values.abs() < resolution).all(1))
        move = _move(boxes, points[rows], gradients[rows], -values)
        points[rows] = boxes.clamp(points[rows] + move)
        if not len(rows := np.unique(rows[~arrived[rows]])) or search.budget.expired:
            break
    return points, gradients, arrived


def _straddle(
    search: Search, pivots: Pivots, box: Box, points: Tensor, gradients: Tensor, rows: Array
) -> list[Tensor]:
    """Return two batches of points, one on each side of the pivots."""
    factors = 2 ** (3 * search.random(len(rows), 2) - 1.5)
    lengths = _resolution(search, pivots, box, gradients) * factors
    dither = (search.random(*points.shape) - 0.5) / box.levels if box.levels else 0
    moves = (_move(box, points, gradients, side) for side in pivots.sides(lengths, search.rng))
    return [box.project(points + dither + move) for move in moves]


def _resolution(search: Search, pivots: Pivots, box: Box, gradients: Tensor) -> Tensor:
    """Return the least change of the condition and the decision that survives rounding."""
    on_grid = gradients.norm(dim=2) / (box.levels or np.inf)
    return torch.as_tensor(on_grid).clamp(min=3 * search.margin(pivots.layer))


def _move(box: Box, points: Tensor, gradients: Tensor, change: Tensor) -> Tensor:
    """Return the shortest step that adds `change` to both values, by features that can move."""
    weights, flat = box.width.flatten(1).square(), points.flatten(1)
    if len(box.features.whole) < flat.shape[1]:
        weights[:, box.features.whole] = 0
    for _ in range(3):
        weighted = gradients * weights[:, None]
        gram = (weighted @ gradients.transpose(1, 2)).double()
        gram += torch.diag_embed(1e-6 * gram.diagonal(dim1=1, dim2=2) + 1e-30)
        factors: Tensor = torch.linalg.solve(gram, change.double()[:, :, None])
        move = (weighted * factors).sum(1).float().nan_to_num()
        can_move = torch.where(move > 0, flat < box.upper.flatten(1), flat > box.lower.flatten(1))
        weights = weights * can_move
    return move.view(points.shape)
