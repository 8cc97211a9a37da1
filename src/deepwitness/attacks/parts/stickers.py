"""Random views of a patch, as a camera might get them of a sticker: moved, shrunk, turned and lit.

A patch's content has the shape (channels, height, width), and runs from 0 to 1 over the valid
range. Every view of it stays within a rectangle of that height and width, and so in the region of
`--patch`. A *place* is the row and the column of that rectangle's top left pixel.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.core.patches import PatchBox

ANGLES = 1000
"""The largest angle at which a patch still fits is found among this many."""


class Views(NamedTuple):
    """One view of a patch for each row of a batch."""

    places: Tensor
    sources: Tensor
    """Maps of shape (N, 2, 3) from the rectangle to the content, as `affine_grid` takes them."""
    contrast: Tensor
    brightness: Tensor
    """Both have the shape (N, 1, 1, 1)."""

    def pasted(self, content: Tensor, box: PatchBox) -> Tensor:
        """Return the centres of the boxes with these views of the content on them."""
        lit = (self.contrast * (content - 0.5) + 0.5 + self.brightness).clamp(0, 1)
        grid = functional.affine_grid(self.sources, list(lit.shape), align_corners=False)
        colours = functional.grid_sample(lit, grid, padding_mode="border", align_corners=False)
        opacity = functional.grid_sample(torch.ones_like(lit[:, :1]), grid, align_corners=False)
        return box.pasted(colours, self.places, opacity)


@dataclass(frozen=True)
class Viewing:
    """The limits within which the views of a patch vary."""

    size: tuple[int, int]
    """The rectangle's height and width."""
    degrees: float
    scale: float
    """The smallest view has this share of the rectangle's sides."""
    light: float
    """Contrast changes by up to this share, and brightness by up to this share of the range."""

    @property
    def largest_angle(self) -> float:
        """Return `degrees`, or less if a view that is turned so far would not fit."""
        angles = np.linspace(0, self.degrees, ANGLES + 1)
        fits = np.logical_and.accumulate(self.largest_scales(np.radians(angles)) >= self.scale)
        return float(angles[fits][-1])

    def largest_scales(self, angles: Array) -> Array:
        """Return the scale at which a patch just fits when it is turned by each of these angles."""
        ratio = max(self.size) / min(self.size)
        return np.asarray(1 / (np.abs(np.cos(angles)) + ratio * np.abs(np.sin(angles))))

    def draw(self, box: PatchBox, rng: np.random.Generator) -> Views:
        """Return a random view for each of the boxes."""
        count, (height, width) = len(box.lower), self.size
        angles = math.radians(self.largest_angle) * rng.uniform(-1, 1, count)
        scales = self.scale + rng.random(count) * (self.largest_scales(angles) - self.scale)
        cos, sin, zero = np.cos(angles) / scales, np.sin(angles) / scales, np.zeros(count)
        # Each axis of a grid runs from -1 to 1, so a turn must allow for the sides' lengths.
        sources = [[cos, -sin * height / width, zero], [sin * width / height, cos, zero]]
        contrast, brightness = self.light * rng.uniform(-1, 1, (2, count, 1, 1, 1))
        arrays = np.transpose(sources, (2, 0, 1)), 1 + contrast, brightness
        tensors = (torch.from_numpy(array).float().to(box.device) for array in arrays)
        return Views(box.random_places(rng), *tensors)
