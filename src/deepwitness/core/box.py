"""The geometry that every search works with: a batch of allowed sets, one for each row."""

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
    """A batch of axis-aligned boxes, whose corners lie on the grid if there is one.

    The subclasses in `norms` allow only a part of each box, and their methods keep to that part.
    """

    sparse: ClassVar[bool] = False
    """Whether a point comes nearer by changing fewer features."""

    lower: Tensor
    upper: Tensor
    levels: int | None = None
    """Grid points per unit: 255 for 8-bit data scaled to 0..1, and None for continuous data."""
    features: Features = field(default_factory=Features)
    has_end_marks: bool = False
    """Whether some rows are recordings with an end mark, which lies off the grid."""

    def __getitem__(self, index: Any) -> Self:
        return self.taken(lambda side: side[index])

    def taken(self, take: Callable[[Tensor], Tensor]) -> Self:
        """With `take` applied to each of its batches."""
        return replace(self, lower=take(self.lower), upper=take(self.upper))

    def windows(self, cut: Callable[[Tensor], Tensor]) -> Self:
        """For (windows, channels, height, width) parts. Each has the whole allowance."""
        return self.taken(cut)

    @property
    def width(self) -> Tensor:
        return self.upper - self.lower

    def clamp(self, points: Tensor) -> Tensor:
        return torch.clamp(points, self.lower, self.upper)

    def snap(self, points: Tensor) -> Tensor:
        """Round to the grid, to integers and to one category. A point in the box stays in it."""
        if self.features:
            points = self.features.snap(points, self.upper)
        if self.levels is not None:
            points = (points * self.levels).round_() / self.levels
        return points.where(self.lower != END_MARK, END_MARK) if self.has_end_marks else points

    def project(self, points: Tensor) -> Tensor:
        return self.snap(self.clamp(points))

    def holds(self, points: Tensor) -> Tensor:
        inside = Box.snap(self, Box.clamp(self, points)) == points
        return inside.flatten(1).all(1)

    def spent(self, points: Tensor) -> Tensor:
        """The share of the allowance that each row uses up. Those of disjoint changes add."""
        return torch.zeros(len(points))

    def step(self, points: Tensor, direction: Tensor, stride: float) -> Tensor:
        """The steepest way up a gradient. A stride of 1 crosses the whole set."""
        return self.clamp(
            torch.addcmul(points, self.ascent_signs(direction), self.width, value=stride)
        )

    def ascent_signs(self, gradient: Tensor) -> Tensor:
        """The signs that point at the best corner. Of a one-hot group, one feature can rise."""
        signs = gradient.sign()
        if chosen := self.features.categorical:
            best = self.features.snap(gradient, self.upper, threshold=0)
            signs[:, chosen] = 2 * best[:, chosen] - 1
        return signs

    def corners(self, sides: Tensor, rng: np.random.Generator) -> Tensor:
        """The upper end where `sides` is true, and any category that is on its upper side."""
        points = torch.where(sides, self.upper, self.lower)
        if chosen := self.features.categorical:
            points[:, chosen] += torch.from_numpy(rng.random(points[:, chosen].shape, np.float32))
            points = self.features.snap(points, self.upper)
        for group in map(list, self.features.may_be_empty):
            # The category without a column is as likely as any other.
            emptied = torch.from_numpy(rng.integers(len(group) + 1, size=(len(points), 1)) == 0)
            points[:, group] = torch.where(emptied, self.lower[:, group], points[:, group])
        return points

    def at(self, position: Tensor) -> Tensor:
        """The point at a relative position: 0 is the lower side and 1 the upper."""
        return self.project(torch.lerp(self.lower, self.upper, position))

    def position(self, points: Tensor) -> Tensor:
        return ((points - self.lower) / self.width).nan_to_num_(0.5)

    def random_corners(self, rng: np.random.Generator) -> Tensor:
        sides = rng.integers(2, size=tuple(self.lower.shape), dtype=bool)
        return self.corners(torch.from_numpy(sides), rng)

    def uniform(self, rng: np.random.Generator) -> Tensor:
        return self.at(torch.from_numpy(rng.random(tuple(self.lower.shape), dtype=np.float32)))


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value for each row, shaped to broadcast against a batch."""
    return values.reshape(-1, *[1] * (like.dim() - 1))
