"""A segmenter's flat scores as maps, and the class that they give to each pixel of a mask.

A *map* holds one channel of the output, and may be smaller than the mask. It is then upsampled
bilinearly, as `torch.nn.functional.interpolate` does without `align_corners`. Pixels are numbered
row by row, within the mask.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.core.task import floored
from deepwitness.tasks.probabilities import LOGITS, PROBABILITIES, logit

MASK = "mask"
"""The kind of output that holds each pixel's class, and no scores."""
TINY = float(np.finfo(np.float32).tiny)
ROUNDOFF = 2.0**-24
"""The largest relative error of one rounding in float32."""
SURE_LOGIT = 15.0
"""The sigmoid of a larger logit is too near to 1 for float32 to pass a gradient."""


@dataclass(frozen=True)
class Axis:
    """For each pixel along one axis of the mask, the two positions of the map that it blends."""

    places: Array
    weights: Array
    """Both have the shape (pixels, 2)."""

    @classmethod
    def of(cls, map_size: int, mask_size: int) -> "Axis":
        places = ((np.arange(mask_size) + 0.5) * map_size / mask_size - 0.5).clip(0, map_size - 1)
        neighbours = np.stack([np.floor(places), np.ceil(places)], 1).astype(np.int64)
        return cls(neighbours, np.stack([1 - places % 1, places % 1], 1))


@dataclass(frozen=True, kw_only=True)
class ScoreMaps:
    """Says how to read a row of scores."""

    kind: str
    """Whether the model gives logits, probabilities or a mask."""
    channels: int
    channels_last: bool
    size: tuple[int, int]
    """The height and width of the maps."""
    mask_size: tuple[int, int]
    threshold: float = 0.5
    """With one channel, a pixel has class 1 if its probability is above this."""
    is_black_and_white: bool = False
    """Whether the model gives a mask of 0 and 255, in which 255 stands for class 1."""

    @property
    def classes(self) -> int:
        """Return the number of classes that have scores."""
        return max(self.channels, 2)

    @property
    def is_resized(self) -> bool:
        return self.size != self.mask_size

    @property
    def blends_sigmoids(self) -> bool:
        """Return whether the scores are the logits of probabilities that are to be upsampled."""
        return self.channels == 1 and self.kind == PROBABILITIES and self.is_resized

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        return Axis.of(self.size[0], self.mask_size[0]), Axis.of(self.size[1], self.mask_size[1])

    @property
    def boundary(self) -> float:
        """Return the value of a lone channel's map that separates its two classes."""
        return self.threshold if self.blends_sigmoids else float(logit((self.threshold,))[0])

    def shaped(self, scores: Tensor) -> Tensor:
        """Return rows of scores in the shape (N, channels, height, width)."""
        if self.channels_last:
            return scores.reshape(-1, *self.size, self.channels).permute(0, 3, 1, 2)
        return scores.reshape(-1, self.channels, *self.size)

    def class_maps(self, scores: Tensor) -> Tensor:
        """Return a float32 map for each class. Once they are upsampled, the highest wins."""
        maps = floored(self.shaped(scores).float())
        if self.channels > 1:
            return maps
        if self.blends_sigmoids:
            # The values stop at `SURE_LOGIT`, and the gradient does not.
            maps = (maps.detach().clamp(-SURE_LOGIT, SURE_LOGIT) + (maps - maps.detach())).sigmoid()
        return torch.cat([torch.full_like(maps, self.boundary), maps], 1)

    def upsampled(self, maps: Tensor) -> Tensor:
        if not self.is_resized:
            return maps
        return functional.interpolate(maps, self.mask_size, mode="bilinear", align_corners=False)

    def as_logits(self, values: Tensor) -> Tensor:
        """Return upsampled values of the class maps as logits, which have the same order."""
        if self.kind == LOGITS or (self.channels == 1 and not self.is_resized):
            return values
        return values.logit(1e-7) if self.channels == 1 else (values.clamp(min=0) + TINY).log()

    def classes_of(self, row: Tensor) -> Tensor:
        """Return the class of each pixel, shape (H, W), for one row of scores."""
        if self.kind == MASK:
            mask = self.shaped(row.detach()).float().round()
            if self.is_black_and_white:
                mask = mask.clamp(max=1)
            return functional.interpolate(mask, self.mask_size, mode="nearest-exact")[0, 0].long()
        return self.upsampled(self.class_maps(row.detach()))[0].max(0).indices

    def usual_sizes(self, scores: Array) -> tuple[Array, Array]:
        """Return for each row the median size of the best logit, and the median of its lead."""
        sizes = np.zeros((2, len(scores)))
        for index, row in enumerate(scores):
            maps = self.class_maps(torch.from_numpy(row))[0].flatten(1)
            best, second = self.as_logits(maps.topk(2, dim=0).values)
            # The lead over a masked class is huge, and says nothing about the terms.
            lead = (best - second).minimum(best.abs().clamp(min=100))
            sizes[:, index] = best.abs().median().item(), lead.median().item()
        finite = np.nan_to_num(sizes, posinf=0)
        return finite[0], finite[1]

    def at(self, maps: Tensor, pixels: Array) -> Tensor:
        """Return the upsampled values of (channels, height, width) maps as (channels, pixels)."""
        positions, weights = (torch.as_tensor(a, device=maps.device) for a in self.blend(pixels))
        return (maps.flatten(1)[:, positions] * weights.to(maps.dtype)).sum(2)

    def blend(self, pixels: Array) -> tuple[Array, Array]:
        """Return the flat positions in a map that pixels blend, and their weights.

        Both have the shape (pixels, 4), or (pixels, 1) if the maps have the size of the mask.
        """
        if not self.is_resized:
            return pixels[:, None], np.ones((len(pixels), 1))
        (down, across), (rows, columns) = self.axes, np.divmod(pixels, self.mask_size[1])
        positions = down.places[rows, :, None] * self.size[1] + across.places[columns, None]
        weights = down.weights[rows, :, None] * across.weights[columns, None]
        return positions.reshape(-1, 4), weights.reshape(-1, 4)

    @property
    def upsampling_error(self) -> float:
        """Return how far float32 can move an upsampled value, as a share of the largest output.

        Blending four values takes up to eight roundings. A pixel's place in the map takes three,
        each relative to the map's size, unless the scale is a power of two. Moving that place by
        `d` changes the value by at most `2 * d` times the largest output.
        """
        if not self.is_resized:
            return ROUNDOFF  # A model of float64 is rounded to float32.
        inexact_sizes = [
            size
            for size, mask_size in zip(self.size, self.mask_size, strict=True)
            if not math.log2(mask_size / size).is_integer()
        ]
        return ROUNDOFF * (16 + 8 * sum(inexact_sizes))
