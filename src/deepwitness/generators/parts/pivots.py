"""Making both tests of a pair, on either side of a point where condition and decision are zero.

There the least step changes both, and is too small to change any other condition's sign.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import Box, per_row
from deepwitness.core.budget import round_size
from deepwitness.core.criterion import Pivots
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.targets import some_open

NAME = "pivots"
NEWTON_STEPS = 8
TRIES = 12
"""Pairs around each pivot, with other lengths and roundings."""


@dataclass(frozen=True)
class PivotPairs:
    """For the decisions of one layer."""

    criterion: int
    group: int

    def propose(self, search: Search) -> Proposal | None:
        coverage, count = (
            search.frontier.coverages[self.criterion],
            min(search.model.batch_size, 64),
        )
        if not len(requirements := some_open(coverage, count, search.rng, self.group)):
            return None
        pivots = coverage.criterion.pivots(requirements)
        parents = search.corpus.seed_tests[seeds := search.random_seeds(count)]
        box, starts = search.region.box(seeds), search.corpus.points(parents)
        # On a blank background, the conditions of one channel would all change together.
        starts = torch.lerp(
            starts, box.uniform(search.rng), per_row(search.random(count) ** 0.5, starts)
        )
        points, slopes, near = _find(search, pivots, box, box.project(starts))
        rows, found = np.flatnonzero(near), []
        for _ in range(TRIES):
            if not len(rows) or search.budget.expired:
                break
            tried = np.resize(rows, round_size(len(rows)))
            pair = _straddle(search, pivots, box[tried], points[tried], slopes[tried], tried)
            search.budget.spend(2 * search.model.cost(pivots.layer).of(len(tried)))
            traces = (search.model.run(side, pivots.layer) for side in pair)
            met = pivots.met(next(traces), next(traces), tried)[: len(rows)]
            found += [(row, pair[0][i], pair[1][i]) for i, row in enumerate(rows) if met[i]]
            rows = rows[~met]
        if not found:
            return Proposal.empty(NAME)
        both = torch.stack([point for _, *pair in found for point in pair])
        return Proposal(NAME, both, parents[[row for row, *_ in found]].repeat(2), paired=True)


def _find(search: Search, pivots: Pivots, box: Box, points: Tensor) -> tuple[Tensor, Tensor, Array]:
    """By Newton's method: the points, their (rows, 2, features) slopes, and which have arrived."""
    slopes = torch.zeros(len(points), 2, points[0].numel())
    rows, near = np.arange(len(points)), np.zeros(len(points), dtype=bool)
    for _ in range(NEWTON_STEPS):
        rows = np.resize(rows, round_size(len(rows)))
        current = points[rows].requires_grad_()
        with torch.enable_grad():
            values = pivots.values(
                search.model.run_for_gradients(current, pivots.layer, leak=False), rows
            )
            both = (torch.autograd.grad(v.sum(), current, retain_graph=True)[0] for v in values.T)
            slopes[rows] = torch.stack([slope.flatten(1) for slope in both], dim=1).nan_to_num()
        search.budget.spend(4 * search.model.cost(pivots.layer).of(len(rows)))
        values, own = values.detach(), box[rows]
        near[rows] = (values.abs() < _units(search, pivots, own, slopes[rows])).all(1).numpy()
        points[rows] = own.clamp(points[rows] + _move(own, points[rows], slopes[rows], -values))
        if not len(rows := np.unique(rows[~near[rows]])) or search.budget.expired:
            break
    return points, slopes, near


def _straddle(
    search: Search, pivots: Pivots, box: Box, points: Tensor, slopes: Tensor, rows: Array
) -> list[Tensor]:
    lengths = _units(search, pivots, box, slopes) * 2 ** (3 * search.random(len(rows), 2) - 1.5)
    dither = (search.random(*points.shape) - 0.5) / box.levels if box.levels else 0
    moves = (_move(box, points, slopes, side) for side in pivots.sides(lengths, search.rng))
    return [box.project(points + dither + move) for move in moves]


def _units(search: Search, pivots: Pivots, box: Box, slopes: Tensor) -> Tensor:
    """The least change of each value that rounding does not drown."""
    on_grid = slopes.norm(dim=2) / (box.levels or np.inf)
    return torch.as_tensor(on_grid).clamp(min=3 * search.margin(pivots.layer))


def _move(box: Box, points: Tensor, slopes: Tensor, change: Tensor) -> Tensor:
    """The shortest step that changes both values so, without the features that a side blocks."""
    weights, flat = box.width.flatten(1).square(), points.flatten(1)
    if len(box.features.whole) < flat.shape[1]:
        weights[:, box.features.whole] = 0
    for _ in range(3):
        weighted = slopes * weights[:, None]
        gram = (weighted @ slopes.transpose(1, 2)).double()
        gram += torch.diag_embed(1e-6 * gram.diagonal(dim1=1, dim2=2) + 1e-30)
        factors: Tensor = torch.linalg.solve(gram, change.double()[:, :, None])
        move = (weighted * factors).sum(1).float().nan_to_num()
        weights = weights * torch.where(
            move > 0, flat < box.upper.flatten(1), flat > box.lower.flatten(1)
        )
    return move.view(points.shape)
