"""Regions, which hold the inputs that are allowed around each seed.

A *point* is what a search varies, and `render` turns it into an input. The *grid* is the set of
values that the data can take, such as the 256 levels of a pixel.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.audio import END_MARK
from deepwitness.core.box import Box, grid_values
from deepwitness.core.features import Features
from deepwitness.core.images import ImageLayout, image_layout, pixel_ids
from deepwitness.core.norms import NORM_BOXES, NormBox
from deepwitness.core.patches import FRAME, PATCH, PatchBox, patch_radii, rectangles

MOST_FLOAT32_LEVELS = 512
"""Up to this many grid points from zero, float32 rounds by far less than a thousandth of a step."""


class Region(Protocol):
    """A set of allowed points for each seed. In every method, `seeds` holds the index of each
    point's seed.

    Generators search among points. In a norm ball, a point is an input. In other regions it holds
    the parameters that an input is made from, such as an angle.
    """

    @property
    def centres(self) -> Tensor:
        """Return the point of each seed itself."""

    def to(self, device: torch.device) -> Self:
        """Return the region with its tensors on this device."""

    def render(self, points: Tensor) -> Tensor:
        """Return the inputs that these points stand for."""

    def contains(self, points: Tensor, seeds: Array) -> Array: ...

    def project(self, points: Tensor, seeds: Array) -> Tensor: ...

    def sample(self, seeds: Array, rng: np.random.Generator) -> Tensor: ...

    def distance(self, points: Tensor, seeds: Array) -> Array: ...

    def box(self, seeds: Array) -> Box:
        """Return the geometry of these seeds' regions."""

    def details(self, point: Tensor) -> dict[str, Any]:
        """Return what a suite must store about a point, beside its input."""

    def describe(self) -> dict[str, Any]:
        """Return the region without its seeds, as JSON."""


@dataclass(frozen=True)
class Ball:
    """Norm balls around the seeds, cut to the valid range and shrunk to the grid.

    The region of `--patch` is one too. The patch's size takes the part of the norm, and its longer
    side is the radius.
    """

    centres: Tensor
    radius: float
    low: Array
    """The lower end of the valid range: a scalar, or a value per feature."""
    high: Array
    levels: int | None = None
    """The number of grid points per unit, or None for continuous data."""
    features: Features = field(default_factory=Features)
    relative: bool = False
    """Whether the radius and the distances are shares of each feature's range."""
    norm: str = "linf"
    of_signal: bool = False
    """Whether the radius is a share of each audio recording's own L2 norm. The padding behind a
    recording then stays zero."""
    channels_last: bool | None = None
    """Whether the channels come last, for pictures whose shape does not show it."""
    proportions: tuple[int, int] | None = None
    """The height and width of a patch, in lowest terms."""
    frames: Array | None = None
    """Where a patch may lie on each padded picture, in pixels: left, top, right and bottom."""

    @property
    def counts_pixels(self) -> bool:
        """Return whether distances are whole numbers of pixels or features."""
        return self.norm in ("l0", PATCH)

    @property
    def effective_radius(self) -> float:
        """Return the radius after shrinking it to the grid, which makes 0.3 into 76/255."""
        if self.counts_pixels:
            return float(math.floor(self.radius))
        if self.levels is None or self.norm != "linf":
            return self.radius
        # The allowance keeps 8/255, however it was rounded, from shrinking to 7/255.
        return math.floor(min(self.radius * self.levels + 1e-4, 2**53)) / self.levels

    def smaller_radii(self, steps: int = 8) -> list[float]:
        """Return evenly spaced radii from 0 to this ball's own, each shrunk to the grid."""
        if self.proportions is not None:
            return patch_radii(self.radius, self.proportions, steps)
        radii = np.linspace(0, self.effective_radius, steps + 1).tolist()
        return sorted({replace(self, radius=radius).effective_radius for radius in radii})

    @property
    def pictures(self) -> ImageLayout | None:
        """Return the layout of the inputs, or None if they are not pictures."""
        plain = not self.of_signal and not self.features and not self.low.ndim
        plain |= self.norm == PATCH
        return image_layout(tuple(self.centres.shape[1:]), self.channels_last) if plain else None

    @property
    def device(self) -> torch.device:
        return self.centres.device

    def to(self, device: torch.device) -> Self:
        return self if device == self.device else replace(self, centres=self.centres.to(device))

    def around(self, seeds: Array) -> Self:
        """Return the same region around only these seeds."""
        frames = None if self.frames is None else self.frames[seeds]
        return replace(self, centres=self.centres[seeds], frames=frames)

    def render(self, points: Tensor) -> Tensor:
        return points

    def box(self, seeds: Array) -> Box:
        box = self._keeping_lengths(self._sides(seeds), seeds)
        if self.norm == "linf":
            return box
        fields: dict[str, Any] = {
            **vars(box),
            "centres": self.centres[seeds],
            "radius": self.effective_radius,
            "units": self.signals(seeds) if self.of_signal else self._units,
            "pixels": self._pixels,
        }
        if self.norm != PATCH:
            return NORM_BOXES[self.norm](**fields)
        assert self.pictures is not None
        assert self.proportions is not None
        patches = PatchBox(**fields, layout=self.pictures, proportions=self.proportions)
        return self._within_frames(patches, seeds)

    def _within_frames(self, box: PatchBox, seeds: Array) -> PatchBox:
        """Freeze the padding around each picture."""
        if self.frames is None:
            return box
        assert len(self.frames) == len(self.centres)
        frames = torch.as_tensor(self.frames[seeds], device=self.device)
        masks = rectangles(box.layout, frames[:, :2].flip(1), frames[:, 2:].flip(1))
        inside = box.layout.spread(masks)
        lower, upper = box.lower.where(inside, box.centres), box.upper.where(inside, box.centres)
        return replace(box, lower=lower, upper=upper)

    def _keeping_lengths(self, box: Box, seeds: Array) -> Box:
        """Freeze the mark that ends each audio recording, and the padding behind it."""
        if box.lower.dim() != 2:
            return box
        centres = self.centres[seeds]
        if not (marks := centres == END_MARK).any():
            return box
        ended = marks.cummax(1).values
        lower, upper = centres.where(ended, box.lower), centres.where(ended, box.upper)
        return replace(box, lower=lower, upper=upper, has_end_marks=True)

    def signals(self, seeds: Array) -> Tensor:
        """Return the L2 norm of each of these recordings."""
        norms: Tensor = self.centres[seeds].double().norm(dim=1, keepdim=True)
        return norms

    @cached_property
    def _units(self) -> Tensor:
        span = np.where(self.high > self.low, self.high - self.low, 1)
        return torch.tensor(span if self.relative else 1, dtype=torch.float64, device=self.device)

    @cached_property
    def _pixels(self) -> Tensor:
        """Return for each feature the unit that L0 counts: a pixel in all its channels, or a
        one-hot group."""
        ids = pixel_ids(tuple(self.centres.shape[1:]), self.channels_last).ravel()
        for group in self.features.one_hot:
            ids[list(group)] = group[0]
        return torch.as_tensor(np.unique(ids, return_inverse=True)[1], device=self.device)

    @cached_property
    def _range(self) -> tuple[Tensor, ...]:
        sides = self.low, self.high
        return tuple(torch.tensor(side, dtype=torch.float64, device=self.device) for side in sides)

    def _sides(self, seeds: Array) -> Box:
        """Return the smallest boxes around these seeds' balls, with their sides on allowed
        values."""
        if self._grid_limits is not None:
            return self._sides_on_grid(seeds, *self._grid_limits)
        centres = self.centres[seeds].double()
        low, high = self._range
        reach = self.effective_radius * (high - low) if self.relative else self.effective_radius
        if self.counts_pixels:
            reach = math.inf if self.effective_radius else 0.0
        if self.of_signal:
            within = (centres != 0).flip(1).cummax(1).values.flip(1)
            reach = (self.radius * self.signals(seeds)).where(within, 0)
        lower, upper = (centres - reach).clamp_(min=low), (centres + reach).clamp_(max=high)
        if self.features:
            self.features.narrow(lower, upper, centres)
        if self.levels is not None:
            # The allowance keeps a side that is on the grid, up to rounding, from moving inwards.
            lower = lower.mul_(self.levels).sub_(1e-3).ceil_().float()
            upper = upper.mul_(self.levels).add_(1e-3).floor_().float()
            return self._box_on_grid(lower, upper)
        # A range such as 0..0.1 has no float32 end, and a seed may sit on the nearest one.
        seed = self.centres[seeds]
        sides = _round_up(lower).minimum(seed), (-_round_up(-upper)).maximum(seed)
        return Box(*sides, None, self.features)

    @cached_property
    def _grid_limits(self) -> tuple[int, int] | None:
        """Return the first and the last grid point of the valid range, if the grid is so plain and
        coarse that float32 suffices to find a box's sides."""
        is_plain = self.norm == "linf" and not (self.features or self.relative or self.of_signal)
        if self.levels is None or not is_plain or self.low.ndim or self.high.ndim:
            return None
        low, high = float(self.low) * self.levels, float(self.high) * self.levels
        is_coarse = max(-low, high) <= MOST_FLOAT32_LEVELS
        return (math.ceil(low - 1e-3), math.floor(high + 1e-3)) if is_coarse else None

    def _sides_on_grid(self, seeds: Array, first: int, last: int) -> Box:
        assert self.levels is not None
        steps = min(self.effective_radius * self.levels, last - first + 1) + 1e-3
        centres = self.centres[seeds] * self.levels
        lower = (centres - steps).ceil_().clamp_(min=first)
        return self._box_on_grid(lower, centres.add_(steps).floor_().clamp_(max=last))

    def _box_on_grid(self, first: Tensor, last: Tensor) -> Box:
        """Return the boxes between the grid points with these numbers."""
        assert self.levels is not None
        lower, upper = grid_values(first, self.levels), grid_values(last, self.levels)
        return Box(lower, upper, self.levels, self.features)

    def contains(self, points: Tensor, seeds: Array) -> Array:
        return to_numpy(self.box(seeds).holds(points.to(self.device)))

    def project(self, points: Tensor, seeds: Array) -> Tensor:
        return self.box(seeds).project(points.to(self.device))

    def sample(self, seeds: Array, rng: np.random.Generator) -> Tensor:
        """Return random corners, where a piecewise linear function tends to have its extremes."""
        return self.box(seeds).random_corners(rng)

    def distance(self, points: Tensor, seeds: Array) -> Array:
        points = points.to(self.device)
        if self.norm != "linf":
            box = self.box(seeds)
            assert isinstance(box, NormBox)
            return to_numpy(box.size(points))
        change = points.to(torch.float64, copy=True).sub_(self.centres[seeds]).abs_()
        if self.relative:
            change = (change / change.new_tensor(self.high - self.low)).nan_to_num()
        return to_numpy(change.flatten(1).amax(1))

    def details(self, point: Tensor) -> dict[str, Any]:
        return {}

    def seed_details(self, seed: int) -> dict[str, Any]:
        """Return what a suite must store about a seed, for its region to be built again."""
        return {} if self.frames is None else {FRAME: self.frames[seed].tolist()}

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "ball",
            "norm": self.norm,
            "radius": self.radius,
            "effective_radius": self.effective_radius,
            "low": self.low.tolist(),
            "high": self.high.tolist(),
            "levels": self.levels,
            **self.features.describe(),
            **({"relative": True} if self.relative else {}),
            **({"of_signal": True} if self.of_signal else {}),
            **({} if self.channels_last is None else {"channels_last": self.channels_last}),
            **({} if self.proportions is None else {"proportions": list(self.proportions)}),
        }

    @classmethod
    def from_description(
        cls, description: dict[str, Any], centres: Tensor, frames: Array | None = None
    ) -> "Ball":
        low, high = np.asarray(description["low"]), np.asarray(description["high"])
        features, relative = Features.from_description(description), "relative" in description
        radius, levels, norm = (description[key] for key in ("radius", "levels", "norm"))
        of_signal, channels_last = "of_signal" in description, description.get("channels_last")
        ball = cls(
            centres, radius, low, high, levels, features, relative, norm, of_signal, channels_last
        )
        if norm != PATCH:
            return ball
        height, width = description["proportions"]
        return replace(ball, proportions=(height, width), frames=frames)


def _round_up(values: Tensor) -> Tensor:
    """Return the smallest float32 that is no less than each float64 value."""
    nearest = values.float()
    # The next float's bits are one more, or below zero one less. This is faster than `nextafter`.
    bits = nearest.view(torch.int32)
    return (bits + (nearest < values) * (bits >> 31 | 1)).view(torch.float32)


def encloses(outer: dict[str, Any], inner: dict[str, Any]) -> bool:
    """Return whether one described region contains the other, around any seed."""
    radii = {key: outer[key] for key in ("radius", "effective_radius")}
    return inner | radii == outer and outer["effective_radius"] >= inner["effective_radius"]
