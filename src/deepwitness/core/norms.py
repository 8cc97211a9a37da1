"""Boxes in which the distance from a centre is also limited, in the L2, L1 or L0 norm.

A *point* is an input that a search tries, and each method takes one per box. The *grid* is the set
of values that the data can take, such as the 256 levels of a pixel.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.box import Box, per_row

INSIDE = 1 - 1e-6
"""Projections aim for this share of the radius, so that float32 rounding seldom takes a point
outside."""
ON_GRID = 1 + 1e-6
"""This tolerance keeps three steps of the grid within 3/255, however both were rounded."""
NEWTON_STEPS = 3
"""The steps that find the scale of an L2 projection."""
BISECTIONS = 24
"""The steps that find the threshold of an L1 projection: one for each bit of a float32."""


@dataclass(frozen=True, kw_only=True)
class NormBox(Box):
    """The intersection of a box with a norm ball around its centre."""

    power: ClassVar[int] = 1
    """The sizes of disjoint changes add up when they are raised to this power."""

    centres: Tensor
    radius: float
    units: Tensor
    """The unit in which each feature's change is measured. It may differ by row."""
    pixels: Tensor
    """For each flat feature, the index of the pixel or one-hot group that L0 counts it under."""

    def size(self, points: Tensor) -> Tensor:
        """Return each point's distance from its centre, in float64."""
        change = (points.double() - self.centres) / self.units
        size: Tensor = change.flatten(1).norm(p=self.power, dim=1)
        return size

    def taken(self, take: Callable[[Tensor], Tensor]) -> Self:
        units = take(self.units) if self.units.dim() == self.centres.dim() else self.units
        return replace(super().taken(take), centres=take(self.centres), units=units)

    def windows(self, cut: Callable[[Tensor], Tensor]) -> Self:
        parts = self.taken(cut)
        channels, height, width = parts.lower.shape[1:]
        one_value_per_pixel = len(self.pixels) == int(self.pixels.max()) + 1
        pixels = torch.arange(channels * height * width, device=self.device)
        return replace(parts, pixels=pixels if one_value_per_pixel else pixels % (height * width))

    def holds(self, points: Tensor) -> Tensor:
        return super().holds(points) & ~self._outside(points)

    def spent(self, points: Tensor) -> Tensor:
        return (self.size(points) / self.radius).nan_to_num() ** self.power

    def snap(self, points: Tensor) -> Tensor:
        """Round points to the grid.

        Where that takes one outside the ball, shorten its change up to three times, then also round
        towards the centre, and as a last resort return the centre itself.
        """
        snapped = super().snap(points)
        for attempt in range(5):
            if not (outside := self._outside(snapped)).any():
                break
            share = (self.radius / self.size(snapped)).clamp(max=1) ** (attempt + 1) * INSIDE
            points = torch.lerp(self.centres, points, per_row(share.float(), points))
            if attempt == 3 and self.levels:
                steps = ((points - self.centres) * self.levels).trunc()
                points = self.centres + steps / self.levels
            shorter = super().snap(points) if attempt < 4 else self.centres
            snapped = torch.where(per_row(outside, points), shorter, snapped)
        return snapped

    def _outside(self, points: Tensor) -> Tensor:
        return self.size(points) > self.radius * (ON_GRID if self.levels else 1)


@dataclass(frozen=True, kw_only=True)
class L2Box(NormBox):
    power = 2

    def clamp(self, points: Tensor) -> Tensor:
        """Project points by scaling each change down and then cutting it to the box.

        Newton's method finds the scale. It approaches from below, so each of its steps lies inside.
        """
        boxed = super().clamp(points)
        if not (over := self.size(boxed) > INSIDE * self.radius).any():
            return boxed
        wanted, room = (
            ((p.double() - self.centres) / self.units).square().flatten(1) for p in (points, boxed)
        )
        squares = wanted.new_zeros(len(points), 1)
        for _ in range(NEWTON_STEPS):
            cut = squares * wanted >= room
            left = (INSIDE * self.radius) ** 2 - (room * cut).sum(1, keepdim=True)
            squares = (left / (wanted * ~cut).sum(1, keepdim=True)).nan_to_num(0).clamp(0, 1)
        shares = per_row(squares.sqrt().float(), points)
        shorter = super().clamp(torch.lerp(self.centres, points, shares))
        return torch.where(per_row(over, points), shorter, boxed)

    def step(self, points: Tensor, direction: Tensor, stride: float) -> Tensor:
        # A feature that pushes against a side cannot move, so it hardly counts for the length.
        free = torch.where(direction > 0, points < self.upper, points > self.lower)
        slope = direction * self.units
        length = (slope * free + 1e-3 * slope).flatten(1).norm(dim=1).clamp(min=1e-30)
        across = (self.width / self.units).flatten(1).norm(dim=1).clamp(max=2 * self.radius)
        move = slope * self.units * per_row(stride * across / length, points)
        return self.clamp(points + move.float())

    def corners(self, sides: Tensor, rng: np.random.Generator) -> Tensor:
        """Move towards a corner in a random share of the features, so that some changes are
        large."""
        shares = rng.random((len(sides), 1)) ** 3 + 1 / len(self.pixels)
        drawn = rng.random((len(sides), len(self.pixels)))
        moved = torch.as_tensor(drawn < shares, device=self.device)
        corners = torch.where(moved.view(sides.shape), super().corners(sides, rng), self.centres)
        return self.project(corners)


@dataclass(frozen=True, kw_only=True)
class L1Box(NormBox):
    sparse = True

    def clamp(self, points: Tensor) -> Tensor:
        """Project points exactly. Every change is reduced by one threshold, which bisection
        finds."""
        boxed = super().clamp(points)
        if not (self.size(boxed) > self.radius).any():
            return boxed
        units = self.units.float()
        wanted, room = (((p - self.centres) / units).abs().flatten(1) for p in (points, boxed))
        low, high = wanted.new_zeros(len(points), 1), wanted.amax(1, keepdim=True)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            total = (wanted - middle).clamp_(min=0).minimum(room).sum(1, keepdim=True)
            over = total > INSIDE * self.radius
            low, high = middle.where(over, low), high.where(over, middle)
        kept = (wanted - high).clamp_(min=0).minimum(room).view(points.shape)
        return super().clamp(self.centres + (boxed - self.centres).sign() * kept * units)

    def step(self, points: Tensor, direction: Tensor, stride: float) -> Tensor:
        """Step towards the best vertex, as the Frank-Wolfe method does."""
        ends = torch.where(self.ascent_signs(direction) > 0, self.upper, self.lower)
        vertex = self._filled(ends, (direction * self.units).abs())
        return super().clamp(torch.lerp(points, vertex, min(1.5 * stride, 1)))

    def corners(self, sides: Tensor, rng: np.random.Generator) -> Tensor:
        priority = self.random(rng, *sides.shape)
        return self.project(self._filled(super().corners(sides, rng), priority))

    def _filled(self, ends: Tensor, priority: Tensor) -> Tensor:
        """Move features to their `ends` in the order of `priority`, until the radius is used up."""
        order = priority.flatten(1).argsort(dim=1, descending=True, stable=True)
        costs = ((ends - self.centres) / self.units).abs().flatten(1).gather(1, order)
        left = INSIDE * self.radius - (costs.cumsum(1) - costs)
        shares = costs.scatter(1, order, (left / costs).nan_to_num().clamp(0, 1))
        return torch.lerp(self.centres, ends, shares.float().view(ends.shape))


@dataclass(frozen=True, kw_only=True)
class L0Box(NormBox):
    sparse = True

    def size(self, points: Tensor) -> Tensor:
        return (self.by_pixel((points != self.centres).float()) > 0).sum(1).double()

    def clamp(self, points: Tensor) -> Tensor:
        points = super().clamp(points)
        if points.is_cpu and (points != self.centres).flatten(1).sum(1).le(self.radius).all():
            return points
        change = ((points - self.centres) / self.width).nan_to_num().square()
        return self._keeping(points, self.by_pixel(change))

    def step(self, points: Tensor, direction: Tensor, stride: float) -> Tensor:
        """Move the few pixels with the most to gain to their best ends, and undo those that gain
        least."""
        ends = torch.where(self.ascent_signs(direction) > 0, self.upper, self.lower)
        changed = self.by_pixel((points != self.centres).float()) > 0
        promise = self.by_pixel(direction * (ends - points)).masked_fill(changed, 0)
        count = min(max(round(stride * self.radius), 1), promise.shape[1])
        best, indices = promise.topk(count)
        new = torch.zeros_like(changed).scatter(1, indices, best > 0)
        moved = super().clamp(points + stride * self.ascent_signs(direction) * self.width)
        moved = torch.where(self.spread(changed, points), moved, points)
        moved = torch.where(self.spread(new, points), ends, moved)
        # A pixel without any slope may be what holds a goal that is met, so it stays.
        idle = changed & (self.by_pixel(direction.abs()) == 0)
        gain = self.by_pixel(direction * (moved - self.centres))
        gain = gain.masked_fill(idle, torch.inf).masked_fill(~(changed | new), -torch.inf)
        return self._keeping(moved, gain)

    def corners(self, sides: Tensor, rng: np.random.Generator) -> Tensor:
        points = super().corners(sides, rng)
        changed = self.by_pixel((points != self.centres).float()) > 0
        priority = self.random(rng, *changed.shape)
        return self._keeping(points, priority + changed)

    def _keeping(self, points: Tensor, priority: Tensor) -> Tensor:
        """Undo the changes of all but the pixels with the highest `priority`."""
        indices = priority.topk(min(int(self.radius), priority.shape[1]), sorted=False).indices
        kept = torch.zeros_like(priority, dtype=torch.bool).scatter(1, indices, True)
        return torch.where(self.spread(kept, points), points, self.centres)

    def by_pixel(self, values: Tensor) -> Tensor:
        """Return the sum of the values of each pixel, shape (rows, pixels)."""
        if (count := int(self.pixels.max()) + 1) == len(self.pixels):
            return values.flatten(1)
        return values.new_zeros(len(values), count).index_add(1, self.pixels, values.flatten(1))

    def spread(self, masks: Tensor, like: Tensor) -> Tensor:
        """Expand masks of shape (rows, pixels) to the shape of `like`."""
        one_value_per_pixel = masks.shape[1] == len(self.pixels)
        return (masks if one_value_per_pixel else masks[:, self.pixels]).reshape(like.shape)


NORM_BOXES: dict[str, type[NormBox]] = {"l2": L2Box, "l1": L1Box, "l0": L0Box}
NORMS = ("linf", *NORM_BOXES)
