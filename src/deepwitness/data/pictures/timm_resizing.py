"""Resizing and cropping a picture as timm does to evaluate a model, with Pillow alone.

The sizes are rounded as in timm's `transforms_imagenet_eval` and the torchvision functions behind
it, so that the pixels are the same.
"""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from deepwitness.core.arrays import Array

CROP_MODES = "center", "squash", "border"
INTERPOLATIONS = "nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"


@dataclass(frozen=True)
class TimmResizing:
    """Scales a picture, and crops or pads it around its centre."""

    size: tuple[int, int]
    """The height and the width of the result."""
    crop_share: float
    """timm's `crop_pct`: the share of each side of the scaled picture that the crop keeps."""
    crop_mode: str
    """`center` scales until the picture fills the result, `border` until it fits inside, and
    `squash` scales each side by itself."""
    interpolation: str
    fill: tuple[int, ...]
    """The red, green and blue of what the mode `border` adds."""

    def __call__(self, picture: Image.Image) -> Array:
        """Return an RGB picture as uint8, in the shape (height, width, 3)."""
        height, width = self._scaled_size(picture.height, picture.width)
        scaled = picture.resize((width, height), Image.Resampling[self.interpolation.upper()])
        fill = self.fill if self.crop_mode == "border" else 0
        result = Image.new("RGB", self.size[::-1], fill)
        result.paste(scaled, (_start(width, self.size[1]), _start(height, self.size[0])))
        return np.asarray(result)

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size to which a picture is scaled before it is cropped."""
        goal_height, goal_width = (math.floor(side / self.crop_share) for side in self.size)
        if self.crop_mode == "squash":
            return goal_height, goal_width
        if self.crop_mode == "center" and goal_height == goal_width:
            longer = int(goal_height * max(height, width) / min(height, width))
            return (longer, goal_width) if width <= height else (goal_height, longer)
        ratios = height / goal_height, width / goal_width
        ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
        return max(round(height / ratio), 1), max(round(width / ratio), 1)


def _start(length: int, wanted: int) -> int:
    """Return where a side starts when it is centred on a side of the `wanted` length."""
    if length < wanted:
        return (wanted - length) // 2
    return -round((length - wanted) / 2)
