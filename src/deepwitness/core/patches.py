"""The geometry of `--patch`, under which one rectangle of a picture may take any values.

A patch's size takes the part of a norm. A change's *distance* is the longer side, in pixels, of the
smallest rectangle that holds it and has the patch's proportions. A *place* is the row and the
column of a patch's top left pixel. A *point* is an input that a search tries, and each method takes
one per box. A picture's *frame* is the part of its input that is not padding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box, per_row
from deepwitness.core.images import ImageLayout
from deepwitness.core.norms import NormBox

PATCH = "patch"
"""The name that stands where a ball has its norm."""
FRAME = "frame"
"""The key under which a suite stores a seed's frame, among its details."""


def patch_size(radius: float, proportions: Sequence[int]) -> tuple[int, int]:
    """Return the height and width of the patch whose longer side is `radius` pixels."""
    height, width = (int(radius) * side // max(proportions) for side in proportions)
    return height, width


def patch_radii(radius: float, proportions: Sequence[int], steps: int = 8) -> list[float]:
    """Return 0, and evenly spaced longer sides up to `radius` at which a patch is not empty."""
    radii = np.unique(np.floor(np.linspace(0, radius, steps + 1))).tolist()
    return [0.0, *(side for side in radii if min(patch_size(side, proportions)))]


def stored_frames(details: Sequence[Mapping[str, Any]]) -> Array | None:
    """Return the frames of stored seeds, shape (N, 4), or None if none of them is padded."""
    if not any(FRAME in entry for entry in details):
        return None
    return np.array([entry.get(FRAME, [0, 0, np.inf, np.inf]) for entry in details])


def rectangles(layout: ImageLayout, starts: Tensor, ends: Tensor) -> Tensor:
    """Return masks, shape (N, height, width), from a first (row, column) up to a last one."""
    sides = []
    for axis, length in enumerate((layout.height, layout.width)):
        indices = torch.arange(length, device=starts.device)
        sides.append((indices >= starts[:, axis, None]) & (indices < ends[:, axis, None]))
    return sides[0][:, :, None] & sides[1][:, None, :]


@dataclass(frozen=True, kw_only=True)
class PatchBox(NormBox):
    """The points of a box that differ from its centre only within one rectangle.

    `lower` and `upper` enclose the patch at every place, so what is proved of them holds for it. In
    the padding they equal the centre.
    """

    layout: ImageLayout
    proportions: tuple[int, int]
    """The patch's height and width, in any unit. Its longer side is `radius` pixels."""

    @property
    def patch(self) -> tuple[int, int]:
        """Return the patch's height and width in pixels, cut to those of the input."""
        height, width = patch_size(self.radius, self.proportions)
        return min(height, self.layout.height), min(width, self.layout.width)

    def size(self, points: Tensor) -> Tensor:
        first, last = self._extent(points != self.centres)
        sides = (last - first + 1).clamp(min=0) * max(self.proportions)
        return (sides.double() / sides.new_tensor(self.proportions)).ceil().amax(1)

    def windows(self, cut: Callable[[Tensor], Tensor]) -> Self:
        parts = self.taken(cut)
        channels, height, width = parts.lower.shape[1:]
        layout = ImageLayout((channels, height, width), channels, height, width)
        return replace(parts, layout=layout)

    def spent(self, points: Tensor) -> Tensor:
        """Return 1 for any change, since a second one elsewhere would need a second patch."""
        return (points != self.centres).flatten(1).any(1).double()

    def clamp(self, points: Tensor) -> Tensor:
        """Project points, by keeping only the rectangle in which they have changed most."""
        points = Box.clamp(self, points)
        if not (outside := self._outside(points)).any():
            return points
        change = ((points - self.centres) / self.width).nan_to_num().square()
        kept = self.keeping(points, best_places(self.sums(change)))
        return torch.where(per_row(outside, points), kept, points)

    def snap(self, points: Tensor) -> Tensor:
        return self.clamp(Box.snap(self, points))

    def step(self, points: Tensor, direction: Tensor, stride: float) -> Tensor:
        """Step in every pixel, and keep the rectangle that gains most. So the patch may move."""
        moved = torch.addcmul(points, self.ascent_signs(direction), self.width, value=stride)
        moved = Box.clamp(self, moved)
        gains = self.sums(direction * (moved - self.centres))
        has_slope = direction.flatten(1).any(1)
        stepped = self.keeping(moved, best_places(gains))
        return torch.where(per_row(has_slope, points), stepped, points)

    def corners(self, sides: Tensor, rng: np.random.Generator) -> Tensor:
        return self.keeping(Box.corners(self, sides, rng), self.random_places(rng))

    def uniform(self, rng: np.random.Generator) -> Tensor:
        values = torch.lerp(self.lower, self.upper, self.random(rng, *self.lower.shape))
        return self.project(self.keeping(values, self.random_places(rng)))

    def place_limits(self) -> tuple[Tensor, Tensor]:
        """Return the first and the last place within each frame, both of shape (N, 2)."""
        first, last = self._extent(self.lower < self.upper)
        patch = first.new_tensor(self.patch)
        room = first.new_tensor([self.layout.height, self.layout.width]) - patch
        first = first.minimum(room)
        return first, (last - patch + 1).maximum(first)

    def all_places(self) -> Tensor:
        """Return every place in the first box, shape (places, 2)."""
        first, last = (to_numpy(limit[0]) for limit in self.place_limits())
        places = np.mgrid[first[0] : last[0] + 1, first[1] : last[1] + 1].reshape(2, -1).T
        return torch.as_tensor(places, device=self.device)

    def random_places(self, rng: np.random.Generator) -> Tensor:
        first, last = self.place_limits()
        drawn = first + (self.random(rng, len(first), 2) * (last - first + 1)).long()
        return drawn.minimum(last)

    def sums(self, values: Tensor) -> Tensor:
        """Return the sum of the values under the patch at each place, shape (N, rows, columns)."""
        sums = self.layout.to_maps(values).sum(1).double()
        for side in self.patch:
            totals = functional.pad(sums.cumsum(1), (0, 0, 1, 0))
            sums = (totals[:, side:] - totals[:, : totals.shape[1] - side]).transpose(1, 2)
        return sums

    def keeping(self, points: Tensor, places: Tensor) -> Tensor:
        """Undo every change that lies outside the patch at these places."""
        masks = rectangles(self.layout, places, places + places.new_tensor(self.patch))
        inside = self.layout.spread(masks).reshape(len(places), *points.shape[1:])
        return torch.where(inside, points, self.centres)

    def at_places(self, places: Tensor) -> Box:
        """Return the plain boxes of patches that stay at these places. One box may have many."""
        lower, upper = self.keeping(self.lower, places), self.keeping(self.upper, places)
        return Box(lower, upper, self.levels, self.features)

    def pasted(self, content: Tensor, places: Tensor, opacity: Tensor | None = None) -> Tensor:
        """Return the centres with patches on them, off the grid.

        `content` has the shape (N, channels, height, width), and runs from 0 to 1 over the valid
        range. `opacity`, of shape (N, 1, height, width), says how much of it covers each pixel.
        """
        values = torch.lerp(self.lower, self.upper, self._enlarged(content, places))
        if opacity is not None:
            weights = self._enlarged(opacity.expand_as(content), places)
            values = torch.lerp(self.centres, values, weights)
        return self.keeping(values, places)

    def _enlarged(self, content: Tensor, places: Tensor) -> Tensor:
        """Return points that hold the content at these places, and its border all around."""
        for axis, length in enumerate((self.layout.height, self.layout.width)):
            offsets = torch.arange(length, device=self.device) - places[:, axis, None]
            indices = offsets.clamp(0, content.shape[2 + axis] - 1)[:, None]
            content = content.take_along_dim(indices.unsqueeze(3 - axis), 2 + axis)
        return self.layout.from_maps(content).reshape(self.lower.shape)

    def _extent(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first and the last (row, column) that each mask selects, shape (N, 2). For an
        empty mask, the last comes before the first."""
        pixels = self.layout.to_maps(mask).any(1)
        firsts, lasts = [], []
        for line in (pixels.any(2), pixels.any(1)):
            indices = torch.arange(line.shape[1], device=line.device)
            firsts.append(indices.where(line, line.shape[1]).amin(1))
            lasts.append(indices.where(line, -1).amax(1))
        return torch.stack(firsts, 1), torch.stack(lasts, 1)


def best_places(scores: Tensor) -> Tensor:
    """Return the place with the highest score in each map of shape (rows, columns)."""
    best = scores.flatten(1).argmax(1)
    return torch.stack([best // scores.shape[2], best % scores.shape[2]], 1)
