"""The geometry that every search works with: a batch of boxes, one for each point.

A *point* is what a search varies: an input, or the parameters that one is made from. Its box holds
the values that it may take. The *grid* is the set of values that the data can take, such as the 256
levels of a pixel.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.audio import END_MARK
from deepwitness.core.features import Features


@dataclass(frozen=True)
class Box:
    """A batch of axis-aligned boxes. If the data lies on a grid, so do their corners.

    The subclasses in `core.norms` allow only the part of each box that lies within a norm ball.
    Every method takes and returns points with one row per box.
    """

    sparse: ClassVar[bool] = False
    """Whether a point comes nearer to its centre by changing fewer features, as under L0 and L1."""

    lower: Tensor
    upper: Tensor
    levels: int | None = None
    """The number of grid points per unit: 255 for 8-bit data scaled to 0..1, or None for continuous
    data."""
    features: Features = field(default_factory=Features)
    has_end_marks: bool = False
    """Whether some rows are recordings with an end mark, which lies off the grid."""

    def __getitem__(self, index: Any) -> Self:
        return self.taken(lambda side: side[index])

    def taken(self, take: Callable[[Tensor], Tensor]) -> Self:
        """Return the boxes that result from applying `take` to each of the batched tensors."""
        return replace(self, lower=take(self.lower), upper=take(self.upper))

    def windows(self, cut: Callable[[Tensor], Tensor]) -> Self:
        """Return the boxes of image windows, shape (windows, channels, height, width). Each may use
        the whole radius."""
        return self.taken(cut)

    @property
    def device(self) -> torch.device:
        return self.lower.device

    def random(self, rng: np.random.Generator, *shape: int) -> Tensor:
        """Return numbers that are uniform from 0 to 1. They are the same on every device."""
        return torch.as_tensor(rng.random(shape, np.float32), device=self.device)

    @property
    def width(self) -> Tensor:
        return self.upper - self.lower

    def clamp(self, points: Tensor) -> Tensor:
        """Return the nearest points in the boxes, which may lie off the grid."""
        return torch.clamp(points, self.lower, self.upper)

    def snap(self, points: Tensor) -> Tensor:
        """Round points to the grid, to integers and to one category. A point in its box stays in
        it."""
        if self.features:
            points = self.features.snap(points, self.upper)
        if self.levels is not None:
            points = grid_values((points * self.levels).round_(), self.levels)
        return points.where(self.lower != END_MARK, END_MARK) if self.has_end_marks else points

    def project(self, points: Tensor) -> Tensor:
        """Return the nearest allowed points."""
        return self.snap(self.clamp(points))

    def holds(self, points: Tensor) -> Tensor:
        """Return whether each point is allowed."""
        inside = Box.snap(self, Box.clamp(self, points)) == points
        return inside.flatten(1).all(1)

    def spent(self, points: Tensor) -> Tensor:
        """Return the share of the radius that each point uses. The shares of disjoint changes add
        up. In a plain box, a change to one feature limits no other, so it is 0."""
        return points.new_zeros(len(points))

    def step(self, points: Tensor, direction: Tensor, stride: float) -> Tensor:
        """Take the steepest step up a gradient. A `stride` of 1 crosses the whole box."""
        return self.clamp(
            torch.addcmul(points, self.ascent_signs(direction), self.width, value=stride)
        )

    def ascent_signs(self, gradient: Tensor) -> Tensor:
        """Return the signs that point towards the best corner. Only one feature of a one-hot group
        rises."""
        signs = gradient.sign()
        if chosen := self.features.categorical:
            best = self.features.snap(gradient, self.upper, threshold=0)
            signs[:, chosen] = 2 * best[:, chosen] - 1
        return signs

    def corners(self, sides: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the corners that lie on the upper side where `sides` is true. A category is drawn
        from those on their upper side."""
        points = torch.where(sides, self.upper, self.lower)
        if chosen := self.features.categorical:
            points[:, chosen] += self.random(rng, len(points), len(chosen))
            points = self.features.snap(points, self.upper)
        for group in map(list, self.features.may_be_empty):
            # The category without a column is as likely as any other.
            drawn = rng.integers(len(group) + 1, size=(len(points), 1))
            emptied = torch.as_tensor(drawn == 0, device=self.device)
            points[:, group] = torch.where(emptied, self.lower[:, group], points[:, group])
        return points

    def at(self, position: Tensor) -> Tensor:
        """Return the allowed points at relative positions, where 0 is the lower side and 1 the
        upper."""
        return self.project(torch.lerp(self.lower, self.upper, position))

    def position(self, points: Tensor) -> Tensor:
        """Return the relative positions of points, which is the inverse of `at`."""
        return ((points - self.lower) / self.width).nan_to_num_(0.5)

    def random_corners(self, rng: np.random.Generator) -> Tensor:
        sides = rng.integers(2, size=tuple(self.lower.shape), dtype=bool)
        return self.corners(torch.as_tensor(sides, device=self.device), rng)

    def uniform(self, rng: np.random.Generator) -> Tensor:
        return self.at(self.random(rng, *self.lower.shape))


def grid_values(numbers: Tensor, levels: int) -> Tensor:
    """Turn the numbers of grid points into their values, in place and alike on every device.

    CUDA divides by a plain number by multiplying with its reciprocal. That misses half of a pixel's
    levels by one bit, and such a point is not on the grid when the CPU replays it.
    """
    return numbers.div_(levels if numbers.is_cpu else numbers.new_full((), levels))


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per row so that it broadcasts against the batch `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))
