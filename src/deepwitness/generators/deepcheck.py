"""DeepCheck (Gopinath et al., 2018): ranks pixels, and finds failures that change one or two.

A seed's *path* is the affine function that the network is under the seed's activation pattern. A
seed is *broken* once it has a failure. An *outcome* is a class, or in a regression one output
moving too far up or down.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.box import Box
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.region import Ball
from deepwitness.core.registry import require_parameter
from deepwitness.core.task import MeasuredTask
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.loops import LoopGenerator
from deepwitness.generators.parts.path_lps import (
    DECISIONS,
    is_piecewise_linear_model,
    other_decisions,
)
from deepwitness.graph.path import follow
from deepwitness.models.views.graph_model import GraphModel

NAME = "deepcheck"
RANKS = ("abs", "co", "coi")
PAIRED = 32
"""Pairs are made of this many of the most important pixels."""
SOLVED_PAIRS = 16
"""This many of the most promising pairs get a linear program."""
VALUES = 256
"""The last stage tries this many values of each pixel: on 8-bit data, all that there are."""
REPORTED = 8
"""The suite stores the importance of the pixels for this many seeds."""
BATCHES_PER_STEP = 8


@GENERATORS.register(NAME)
def deepcheck(setting: Setting, *, rank: str = "abs") -> Generator:
    """Ranks pixels by their coefficients on the seed's path, and changes one or two of them.

    The `rank` is a coefficient's magnitude (`abs`), its value (`co`), or that times the pixel's
    (`coi`). A pixel is one value of the input.
    """
    require_parameter(rank in RANKS, f"{NAME}:rank", "abs, co or coi", rank)
    setting.require_gradients()
    setting.require(isinstance(setting.region, Ball), "--eps, since it changes single pixels")

    def loop(search: Search) -> Iterator[Proposal]:
        corpus, size = search.corpus, BATCHES_PER_STEP * search.model.batch_size
        for stage in (_crossings, _pairs, _every_value):
            for seed in np.flatnonzero(corpus.can_fail & ~corpus.broken()).tolist():
                linear = _LinearisedSeed.of(search, seed, rank)
                for pixels, values in stage(search, linear):
                    for start in range(0, len(pixels), size):
                        batch = slice(start, start + size)
                        if not corpus.broken()[seed]:
                            yield linear.changed(search, pixels[batch], values[batch])
                    if corpus.broken()[seed]:
                        break

    return LoopGenerator(loop)


@dataclass(frozen=True)
class _LinearisedSeed:
    """A flattened seed, and the affine function of its path."""

    seed: int
    point: Tensor
    box: Box
    gaps: Tensor
    """By how much each of the likeliest other outcomes trails."""
    slopes: Tensor
    """How fast each pixel closes each gap, shape (outcomes, pixels)."""
    order: Tensor
    """The pixels that can change, the most important first."""

    @classmethod
    def of(cls, search: Search, seed: int, rank: str) -> "_LinearisedSeed":
        model, seeds = search.model, np.array([seed])
        point = search.region.centres[seeds].requires_grad_()
        with torch.enable_grad():
            raw = search.run_for_gradients(point, seeds, leak=False).scores
            assert raw is not None
            (scores,), label = model.task.outcome_scores(raw, search.corpus.expected[seeds])
            rivals = scores.index_fill(0, label, -torch.inf).topk(min(DECISIONS, len(scores) - 1))
            leads = rivals.values - scores[label]
            answer = scores[label] if model.task.has_classes else raw[0, :1]
            if isinstance(model.task, MeasuredTask):
                answer = -leads[:1]  # No single output is such a task's answer.
            gradients = [
                torch.autograd.grad(value, point, retain_graph=True, materialize_grads=True)[0]
                for value in torch.cat([answer, leads])
            ]
        search.budget.spend(2 * len(gradients) * model.cost().of(1))
        jacobian = torch.cat(gradients).flatten(1).nan_to_num()
        coefficients, box, flat = jacobian[0], search.region.box(seeds), point.detach().ravel()
        if len(reported := search.findings.setdefault("importance", {})) < REPORTED:
            percents = 100 * coefficients / coefficients.abs().max().clamp(min=1e-30)
            reported[str(seed)] = percents.round().int().tolist()
        importance = {"abs": coefficients.abs(), "co": coefficients, "coi": coefficients * flat}
        order = importance[rank].argsort(descending=True, stable=True)
        gaps = 3 * search.oracle.tie_margins(seeds).item() - leads.detach()
        return cls(seed, flat, box, gaps.float(), jacobian[1:], order[box.width.ravel()[order] > 0])

    def ends(self, pixels: Tensor) -> Tensor:
        """Return the lowest and the highest value that each pixel may take, along a last axis."""
        return torch.stack([self.box.lower.ravel()[pixels], self.box.upper.ravel()[pixels]], dim=-1)

    def changed(self, search: Search, pixels: Tensor, values: Tensor) -> Proposal:
        """Propose the seed with these pixels set to these values. Both are (points, 1 or 2)."""
        points = self.point.repeat(len(pixels), 1).scatter(1, pixels, values)
        seeds = np.full(len(pixels), self.seed)
        points = search.region.project(points.view(-1, *self.box.lower.shape[1:]), seeds)
        return Proposal(NAME, points, search.corpus.seed_tests[seeds], effort=1)


def _crossings(search: Search, linear: _LinearisedSeed) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each pixel at the nearest value at which the path's function fails, then at its ends.

    A path holds on an interval of a pixel's values. So if any value in that fails, this one does.
    """
    pixels, ends = linear.order, linear.ends(linear.order)
    for sign in (-1, 1):
        needed = linear.gaps[:, None] / (sign * linear.slopes[:, pixels]).clamp(min=1e-30)
        half_level = 0.499 / (linear.box.levels or np.inf)  # Rounding must not undo the crossing.
        values = linear.point[pixels] + sign * (needed.amin(0) + half_level)
        inside = (values >= ends[:, 0]) & (values <= ends[:, 1])
        yield pixels[inside, None], values[inside, None]
    differs = (ends != linear.point[pixels, None]).ravel()
    yield pixels.repeat_interleave(2)[differs, None], ends.ravel()[differs, None]


def _pairs(search: Search, linear: _LinearisedSeed) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of pixels at their four corners, and then as a linear program sets them."""
    pairs = torch.combinations(linear.order[:PAIRED])
    ends = linear.ends(pairs)
    corners = torch.stack([ends[:, [0, 1], [a, b]] for a in (0, 1) for b in (0, 1)], dim=1)
    yield pairs.repeat_interleave(4, dim=0), corners.view(-1, 2)
    model = search.model
    if not is_piecewise_linear_model(model) or linear.box.features.categorical:
        return
    assert isinstance(model, GraphModel)
    gains = (linear.slopes[:, pairs, None] * (ends - linear.point[pairs, None])).amax(3).sum(2)
    margins, shape = (gains - linear.gaps[:, None]).amax(0), linear.box.lower.shape[1:]
    best = margins.argsort(descending=True, stable=True)[:SOLVED_PAIRS]
    if len(best := best[margins[best] > 0]):
        path = follow(model.graph, linear.point.cpu().view(shape), model.graph.output)
    for pair, pair_ends in zip(pairs[best], ends[best], strict=True):
        lower, upper = (
            linear.point.index_put((pair,), end).cpu().view(shape) for end in pair_ends.T
        )
        for point in other_decisions(search, path, linear.seed, (lower, upper)):
            yield pair[None], search.tensor(point).ravel()[pair][None]


def _every_value(search: Search, linear: _LinearisedSeed) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each pixel at all of its values, including those that leave the path."""
    for pixels in torch.split(linear.order, 16):
        lower, upper = linear.ends(pixels).T[:, :, None]
        count = VALUES
        if linear.box.levels and len(pixels):
            count = min(round(float((upper - lower).max()) * linear.box.levels) + 1, VALUES)
        values = torch.lerp(lower, upper, search.tensor(torch.linspace(0, 1, count)))
        yield pixels.repeat_interleave(count)[:, None], values.reshape(-1, 1)
