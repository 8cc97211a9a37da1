"""The inputs that are allowed around each seed."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array


@dataclass(frozen=True)
class Box:
    """A batch of axis-aligned boxes, whose corners lie on the grid if there is one."""

    lower: Tensor
    upper: Tensor
    levels: int | None = None
    """Grid points per unit: 255 for 8-bit data scaled to 0..1, and None for continuous data."""

    def __getitem__(self, index: Any) -> "Box":
        return Box(self.lower[index], self.upper[index], self.levels)

    @property
    def width(self) -> Tensor:
        return self.upper - self.lower

    def clamp(self, points: Tensor) -> Tensor:
        return torch.clamp(points, self.lower, self.upper)

    def snap(self, points: Tensor) -> Tensor:
        """Round to the grid. A point in the box stays in it."""
        return points if self.levels is None else (points * self.levels).round_() / self.levels

    def at(self, position: Tensor) -> Tensor:
        """The point at a relative position: 0 is the lower side and 1 the upper."""
        return self.snap(self.clamp(torch.lerp(self.lower, self.upper, position)))

    def position(self, points: Tensor) -> Tensor:
        return ((points - self.lower) / self.width).nan_to_num_(0.5)

    def random_corners(self, rng: np.random.Generator) -> Tensor:
        sides = rng.integers(2, size=tuple(self.lower.shape), dtype=bool)
        return torch.where(torch.from_numpy(sides), self.upper, self.lower)


class Region(Protocol):
    """One set of allowed inputs per seed. `seeds` always holds a seed's index for each point."""

    def contains(self, points: Tensor, seeds: Array) -> Array: ...

    def project(self, points: Tensor, seeds: Array) -> Tensor: ...

    def sample(self, seeds: Array, rng: np.random.Generator) -> Tensor: ...

    def distance(self, points: Tensor, seeds: Array) -> Array: ...

    def box(self, seeds: Array) -> Box:
        """The smallest boxes around the regions, which is what interval proofs work on."""

    def describe(self) -> dict[str, Any]:
        """The region without its seeds, as JSON."""


@dataclass(frozen=True)
class Ball:
    """L-infinity balls around the seeds, cut to the valid range and shrunk to the grid."""

    centres: Tensor
    radius: float
    low: Array
    """The valid range: scalars, or a value per feature."""
    high: Array
    levels: int | None = None

    @property
    def effective_radius(self) -> float:
        """The radius after shrinking to the grid: 0.3 becomes 76/255."""
        if self.levels is None:
            return self.radius
        # The allowance keeps 8/255, however it was rounded, from shrinking to 7/255.
        return math.floor(min(self.radius * self.levels + 1e-4, 2**53)) / self.levels

    def box(self, seeds: Array) -> Box:
        centres = self.centres[seeds].double()
        low, high = (torch.tensor(side, dtype=torch.float64) for side in (self.low, self.high))
        lower = torch.maximum(centres - self.effective_radius, low)
        upper = torch.minimum(centres + self.effective_radius, high)
        if self.levels is not None:
            lower = (lower * self.levels - 1e-3).ceil().float() / self.levels
            upper = (upper * self.levels + 1e-3).floor().float() / self.levels
            return Box(lower, upper, self.levels)
        # A range such as 0..0.1 has no float32 end, and a seed may sit on the nearest one.
        seed = self.centres[seeds]
        return Box(_round_up(lower).minimum(seed), (-_round_up(-upper)).maximum(seed))

    def contains(self, points: Tensor, seeds: Array) -> Array:
        return (self.project(points, seeds) == points).flatten(1).all(1).numpy()

    def project(self, points: Tensor, seeds: Array) -> Tensor:
        box = self.box(seeds)
        return box.snap(box.clamp(points))

    def sample(self, seeds: Array, rng: np.random.Generator) -> Tensor:
        """Random corners, where a piecewise linear function tends to have its extremes."""
        return self.box(seeds).random_corners(rng)

    def distance(self, points: Tensor, seeds: Array) -> Array:
        return (points.double() - self.centres[seeds]).abs().flatten(1).amax(1).numpy()

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "ball",
            "norm": "linf",
            "radius": self.radius,
            "effective_radius": self.effective_radius,
            "low": self.low.tolist(),
            "high": self.high.tolist(),
            "levels": self.levels,
        }

    @classmethod
    def from_description(cls, description: dict[str, Any], centres: Tensor) -> "Ball":
        low, high = np.asarray(description["low"]), np.asarray(description["high"])
        return cls(centres, description["radius"], low, high, description["levels"])


def _round_up(values: Tensor) -> Tensor:
    """The smallest float32 that is no less than each float64 value."""
    nearest = values.float()
    return torch.where(nearest < values, nearest.nextafter(nearest.new_tensor(math.inf)), nearest)
