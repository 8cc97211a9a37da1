"""DeepCheck (Gopinath et al., 2018): the pixels that matter, and failures of one or two."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.box import Box
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.region import Ball
from deepwitness.core.registry import require_parameter
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.on_path import DECISIONS, has_paths, other_decisions
from deepwitness.generators.parts.steps import Steps
from deepwitness.graph.path import follow
from deepwitness.models.graph_model import GraphModel

NAME = "deepcheck"
RANKS = ("abs", "co", "coi")
PAIRED = 32
"""Pairs are made of this many of the most important pixels."""
SOLVED_PAIRS = 16
VALUES = 256
"""The last stage tries so many values of each pixel: on 8-bit data, all that there are."""
SHOWN = 8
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
                view = _View.of(search, seed, rank)
                for pixels, values in stage(search, view):
                    for start in range(0, len(pixels), size):
                        if not corpus.broken()[seed]:
                            yield view.changed(
                                search, pixels[start : start + size], values[start : start + size]
                            )
                    if corpus.broken()[seed]:
                        break

    return Steps(loop)


@dataclass(frozen=True)
class _View:
    """A seed, flat, and the affine function that its path is."""

    seed: int
    point: Tensor
    box: Box
    gaps: Tensor
    """By how much each of the likeliest other outcomes trails."""
    slopes: Tensor
    """(those outcomes, pixels): how fast each closes its gap."""
    order: Tensor
    """The pixels that can change, the most important first."""

    @classmethod
    def of(cls, search: Search, seed: int, rank: str) -> "_View":
        model, seeds = search.model, np.array([seed])
        point = search.region.centres[seeds].requires_grad_()
        with torch.enable_grad():
            raw = model.run_for_gradients(point, leak=False).scores
            assert raw is not None
            scores, passing = model.task.outcome_scores(raw, search.corpus.expected[seeds])
            rivals = (
                scores[0]
                .index_fill(0, passing, -torch.inf)
                .topk(min(DECISIONS, scores.shape[1] - 1))
            )
            own = scores[0, passing] if model.task.has_classes else raw[0, :1]
            coefficients, *slopes = (
                torch.autograd.grad(value, point, retain_graph=True, materialize_grads=True)[0]
                .ravel()
                .nan_to_num()
                for value in torch.cat([own, rivals.values - scores[0, passing]])
            )
        search.budget.spend(2 * (1 + len(slopes)) * model.cost().of(1))
        box, flat = search.region.box(seeds), point.detach().ravel()
        importance = {"abs": coefficients.abs(), "co": coefficients, "coi": coefficients * flat}[
            rank
        ]
        if len(shown := search.findings.setdefault("importance", {})) < SHOWN:
            percents = 100 * coefficients / coefficients.abs().max().clamp(min=1e-30)
            shown[str(seed)] = percents.round().int().tolist()
        order = importance.argsort(descending=True, stable=True)
        beyond_ties = 3 * search.oracle.tie_margins(seeds).item()
        gaps = (scores[0, passing] - rivals.values).detach() + beyond_ties
        return cls(
            seed, flat, box, gaps.float(), torch.stack(slopes), order[box.width.ravel()[order] > 0]
        )

    def ends(self, pixels: Tensor) -> Tensor:
        return torch.stack([self.box.lower.ravel()[pixels], self.box.upper.ravel()[pixels]], dim=-1)

    def changed(self, search: Search, pixels: Tensor, values: Tensor) -> Proposal:
        """Both are (points, 1 or 2)."""
        points = self.point.repeat(len(pixels), 1).scatter(1, pixels, values)
        seeds = np.full(len(pixels), self.seed)
        points = search.region.project(points.view(-1, *self.box.lower.shape[1:]), seeds)
        return Proposal(NAME, points, search.corpus.seed_tests[seeds], effort=1)


def _crossings(search: Search, view: _View) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pixel at the nearest value at which the path's function fails; and then at its ends.

    A path holds on an interval of a pixel's values. So if any value in that fails, this one does.
    """
    pixels, ends = view.order, view.ends(view.order)
    for sign in (-1, 1):
        needed = view.gaps[:, None] / (sign * view.slopes[:, pixels]).clamp(min=1e-30)
        values = view.point[pixels] + sign * (needed.amin(0) + 0.499 / (view.box.levels or np.inf))
        inside = (values >= ends[:, 0]) & (values <= ends[:, 1])
        yield pixels[inside, None], values[inside, None]
    differs = (ends != view.point[pixels, None]).ravel()
    yield pixels.repeat_interleave(2)[differs, None], ends.ravel()[differs, None]


def _pairs(search: Search, view: _View) -> Iterator[tuple[Tensor, Tensor]]:
    """Two pixels at each of their corners; and then exactly on the path, by an LP."""
    pairs = torch.tensor([*combinations(view.order[:PAIRED].tolist(), 2)], dtype=torch.int64).view(
        -1, 2
    )
    ends = view.ends(pairs)
    corners = torch.stack([ends[:, [0, 1], [a, b]] for a in (0, 1) for b in (0, 1)], dim=1)
    yield pairs.repeat_interleave(4, dim=0), corners.view(-1, 2)
    if not has_paths(model := search.model) or view.box.features.categorical:
        return
    assert isinstance(model, GraphModel)
    gains = (view.slopes[:, pairs, None] * (ends - view.point[pairs, None])).amax(3).sum(2)
    promise, shape = (gains - view.gaps[:, None]).amax(0), view.box.lower.shape[1:]
    best = promise.argsort(descending=True, stable=True)[:SOLVED_PAIRS]
    if len(best := best[promise[best] > 0]):
        path = follow(model.graph, view.point.view(shape), model.graph.output)
    for pair, own in zip(pairs[best], ends[best], strict=True):
        lower, upper = (view.point.index_put((pair,), own[:, side]).view(shape) for side in (0, 1))
        for point in other_decisions(search, path, view.seed, (lower, upper)):
            yield pair[None], point.ravel()[pair][None]


def _every_value(search: Search, view: _View) -> Iterator[tuple[Tensor, Tensor]]:
    """Off the path too."""
    for pixels in torch.split(view.order, 16):
        lower, upper = view.ends(pixels).T[:, :, None]
        count = VALUES
        if view.box.levels and len(pixels):
            count = min(round(float((upper - lower).max()) * view.box.levels) + 1, VALUES)
        values = torch.lerp(lower, upper, torch.linspace(0, 1, count))
        yield pixels.repeat_interleave(count)[:, None], values.reshape(-1, 1)
