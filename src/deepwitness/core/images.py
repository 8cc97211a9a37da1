"""Which inputs are pictures, and which axis holds their channels."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape

MAX_CHANNELS = 4
FRAME_INPUT = "frame"
"""A model with an optional input of this name is told where each picture lies within its padded
input: the left, top, right and bottom edge, as fractions."""
SMALLEST_FLAT_IMAGE = 16
"""A flat input counts as a square picture from this side length on. Shorter ones are probably rows
of a table."""


@dataclass(frozen=True)
class ImageLayout:
    """Converts between batches of the data's shape and (inputs, channels, height, width)."""

    shape: Shape
    channels: int
    height: int
    width: int
    channels_last: bool = False

    def to_maps(self, inputs: Tensor) -> Tensor:
        """Convert inputs to the shape (inputs, channels, height, width)."""
        if self.channels_last:
            return inputs.reshape(-1, self.height, self.width, self.channels).permute(0, 3, 1, 2)
        return inputs.reshape(-1, self.channels, self.height, self.width)

    def from_maps(self, maps: Tensor) -> Tensor:
        """Convert from the shape (inputs, channels, height, width) to that of the data."""
        return (maps.permute(0, 2, 3, 1) if self.channels_last else maps).reshape(-1, *self.shape)

    def spread(self, masks: Tensor) -> Tensor:
        """Convert masks of shape (inputs, height, width) to the data's shape, the same in each
        channel."""
        return self.from_maps(masks[:, None].expand(-1, self.channels, -1, -1))


def image_layout(shape: Shape, channels_last: bool | None = None) -> ImageLayout | None:
    """Return the layout of pictures of this shape, or None for other inputs.

    Unless `channels_last` is known, the shorter end of the shape counts the channels.
    """
    sizes = [size for size in shape if size > 1]
    if len(sizes) == 1 and (side := math.isqrt(sizes[0])) ** 2 == sizes[0]:
        return ImageLayout(shape, 1, side, side) if side >= SMALLEST_FLAT_IMAGE else None
    if len(sizes) == 2:
        return ImageLayout(shape, 1, sizes[0], sizes[1])
    if len(sizes) != 3 or min(sizes[0], sizes[2]) > MAX_CHANNELS:
        return None
    if sizes[2] <= sizes[0] if channels_last is None else channels_last:
        return ImageLayout(shape, sizes[2], sizes[0], sizes[1], channels_last=True)
    return ImageLayout(shape, sizes[0], sizes[1], sizes[2])


def pixel_ids(shape: Shape, channels_last: bool | None = None) -> Array:
    """Return for each value of an input the index of its pixel. Outside pictures, each value is its
    own pixel."""
    if (layout := image_layout(shape, channels_last)) is None:
        return np.arange(math.prod(shape)).reshape(shape)
    ids = torch.arange(layout.height * layout.width).reshape(1, layout.height, layout.width)
    return layout.spread(ids)[0].numpy().copy()
