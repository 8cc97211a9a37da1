"""The region of a seed under natural conditions, alone or combined.

A point holds its seed's index, that seed's code (see `conditions.chosen`), and then the severity of
each condition. Its distance from the seed is the sum of those severities.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.conditions.chosen import Conditions
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.regions.rendered import RenderedRegion

MOST_COMBINED = 3
"""A test is under at most this many conditions. More would leave little of any input."""


@dataclass(frozen=True)
class ConditionRegion(RenderedRegion):
    renderer: Conditions

    def points(self, seeds: Array, severities: Array) -> Tensor:
        """Return the points of these seeds at severities of shape (seeds, axes)."""
        points = self.centres[seeds].clone()
        points[:, self.fixed :] = torch.as_tensor(severities).to(points)
        return points

    def render(self, points: Tensor) -> Tensor:
        points = points.detach().cpu()
        seeds = self.valid.centres[points[:, 0].long().numpy()]
        return self.renderer(seeds, points[:, 1 : self.fixed], points[:, self.fixed :])

    def box(self, seeds: Array) -> Box:
        sides = super().box(seeds)
        return _FewConditions(sides.lower, sides.upper)

    def distance(self, points: Tensor, seeds: Array) -> Array:
        return np.asarray(np.abs(to_numpy(points[:, self.fixed :])).sum(1, dtype=np.float64))

    def details(self, point: Tensor) -> dict[str, Any]:
        parts = self.renderer.parts(to_numpy(point[self.fixed :]))
        return super().details(point) | {"conditions": parts}


class _FewConditions(Box):
    """A box of severities, of which at most `MOST_COMBINED` in a row differ from 0."""

    sparse = True

    def holds(self, points: Tensor) -> Tensor:
        return super().holds(points) & (self._sizes(points).count_nonzero(dim=1) <= MOST_COMBINED)

    def snap(self, points: Tensor) -> Tensor:
        return self._keeping(points, self._sizes(points), MOST_COMBINED)

    def uniform(self, rng: np.random.Generator) -> Tensor:
        shares = self.random(rng, *self.lower.shape)
        return self._some_of(torch.lerp(self.lower, self.upper, shares), rng)

    def corners(self, sides: Tensor, rng: np.random.Generator) -> Tensor:
        return self._some_of(super().corners(sides, rng), rng)

    def _sizes(self, points: Tensor) -> Tensor:
        return points.abs() * (self.width > 0)

    def _some_of(self, points: Tensor, rng: np.random.Generator) -> Tensor:
        """Keep a random number of each point's severities, chosen at random."""
        counts = torch.as_tensor(rng.integers(MOST_COMBINED, size=(len(points), 1)) + 1)
        priority = (self._sizes(points) > 0) * (1 + self.random(rng, *points.shape))
        return self._keeping(points, priority, counts.to(self.device))

    def _keeping(self, points: Tensor, priority: Tensor, counts: Tensor | int) -> Tensor:
        ranks = priority.argsort(dim=1, descending=True, stable=True).argsort(1)
        return points.where((ranks < counts) | (self.width == 0), 0)
