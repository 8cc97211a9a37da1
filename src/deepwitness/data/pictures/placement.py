"""Where a picture lies within the model's input once it is resized, so that its labels can follow.

A size is a height and a width. A *frame* is the left, top, right and bottom edge of the whole
picture, in pixels of the input. It reaches beyond the input where the picture is cropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.masks import IGNORED
from deepwitness.data.pictures.pixels import Target, own_resizing
from deepwitness.data.pictures.resize_methods import frame_within

_RAMP_START, _RAMP_RISE = 16, 223
"""A ramp stays clear of 0 and 255, where an interpolation that overshoots would be clipped."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Placement:
    """How one picture is scaled and shifted into the model's input."""

    size: tuple[int, int]
    """The picture's own size, once it is upright."""
    frame: tuple[float, float, float, float]
    input_size: tuple[int, int]
    name: str = "the picture"
    orientation: int = 1
    """The EXIF orientation by which the picture has been turned upright."""

    @classmethod
    def unchanged(cls, size: tuple[int, int]) -> Self:
        return cls(size, (0, 0, size[1], size[0]), size)

    @property
    def visible_frame(self) -> Array:
        """Return the part of the frame that lies within the input, in whole pixels."""
        return np.clip(self.frame, 0, self.input_size[::-1] * 2).round().astype(np.int64)

    def boxes(self, corners: Array) -> Array:
        """Convert boxes, shape (K, 4), from fractions of the picture to fractions of the input.

        Each is cut off where the picture or the input ends.
        """
        left, top, right, bottom = self.frame
        pixels = corners.clip(0, 1) * ([right - left, bottom - top] * 2) + [left, top] * 2
        return np.asarray((pixels / (self.input_size[::-1] * 2)).clip(0, 1))

    def mask(self, classes: Array) -> Array:
        """Resize a mask of signed integers by nearest neighbour. The padding is `IGNORED`."""
        left, top, right, bottom = self.visible_frame
        rows = _nearest(self.size[0], *self.frame[1::2], top, bottom)
        columns = _nearest(self.size[1], *self.frame[0::2], left, right)
        placed = np.full(self.input_size, IGNORED, classes.dtype)
        placed[top:bottom, left:right] = classes[rows][:, columns]
        return placed


def placements_of(sizes: Sequence[tuple[int, int]], target: Target) -> list[Placement]:
    """Return where pictures of these sizes lie.

    If the model's own resizing gives them several sizes, they share an input that has room for
    each at its top left.
    """
    by_size = {size: _placement(size, target) for size in dict.fromkeys(sizes)}
    heights, widths = zip(*(placement.input_size for placement in by_size.values()), strict=True)
    largest = max(heights), max(widths)
    return [replace(by_size[size], input_size=largest) for size in sizes]


def frames_of(placements: Sequence[Placement]) -> Array | None:
    """Return the visible frames, shape (N, 4), or None if no picture is padded."""
    frames = np.array([placement.visible_frame for placement in placements])
    height, width = placements[0].input_size
    return None if (frames == (0, 0, width, height)).all() else frames


def _placement(size: tuple[int, int], target: Target) -> Placement:
    if target.resize:
        return _measured_placement(size, target)
    if target.size is None:
        return Placement.unchanged(size)
    return Placement(size, frame_within(size, target.size, target.resize_method), target.size)


def _nearest(length: int, start: float, end: float, first: int, stop: int) -> Array:
    """Return for the input's pixels `first` to `stop` the nearest of a side's `length` pixels.

    The side runs from `start` to `end`. Pillow chooses, so that ties fall as they do in its users'
    own pipelines.
    """
    indices = Image.fromarray(np.arange(length, dtype=np.int32)[None])
    if start % 1 == 0 and end % 1 == 0:
        whole = np.asarray(indices.resize((int(end - start), 1), Image.Resampling.NEAREST))
        return np.asarray(whole[0, first - int(start) : stop - int(start)])
    left, right = ((edge - start) / (end - start) * length for edge in (first, stop))
    box = max(left, 0), 0, min(right, length), 1
    visible = indices.resize((int(stop - first), 1), Image.Resampling.NEAREST, box)
    return np.asarray(visible).ravel()


def _measured_placement(size: tuple[int, int], target: Target) -> Placement:
    """Find where the model's own resizing puts a picture, by giving it one of ramps.

    Red rises to the right and green downwards, so each resized pixel shows where it came from.
    Padding is what stays the same in the picture's negative.
    """
    height, width = size
    ramps = np.dstack([_ramp(height, width), _ramp(width, height).T, np.full(size, 255, np.uint8)])
    positive, negative = (
        own_resizing(f"a picture of {height}x{width}", Image.fromarray(pixels), target)
        for pixels in (ramps, 255 - ramps)
    )
    contrast = positive.astype(np.int16) - negative
    is_picture = contrast[..., 2] > 127
    rows, columns = np.flatnonzero(is_picture.any(1)), np.flatnonzero(is_picture.any(0))
    if not len(rows):
        raise _unplaceable_error()
    inner = contrast[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    left, right = _edges(inner[..., 0].mean(0), columns, width)
    top, bottom = _edges(inner[..., 1].mean(1), rows, height)
    return Placement(size, (left, top, right, bottom), (positive.shape[0], positive.shape[1]))


def _ramp(lines: int, length: int) -> Array:
    """Return lines that rise evenly. Each is rounded differently, so that their mean is exact."""
    rise = _RAMP_START + _RAMP_RISE * (np.arange(length) + 0.5) / length
    dither = np.arange(lines) * _GOLDEN_RATIO % 1
    return np.asarray((rise + dither[:, None]).astype(np.uint8))


def _edges(contrast: Array, pixels: Array, length: int) -> tuple[int, int]:
    """Return where a side of `length` starts and ends, from its ramp at these resized pixels."""
    shares = ((contrast + 255) / 2 - _RAMP_START) / _RAMP_RISE
    # Interpolation bends the ramp near the picture's edges.
    margin = 2.5 * max(1 / length, 1 / len(pixels))
    straight = (shares > margin) & (shares < 1 - margin)
    if len(shares) != len(pixels) or straight.sum() < 2:
        return int(pixels[0]), int(pixels[-1]) + 1
    slope, offset = np.polyfit(pixels[straight] + 0.5, shares[straight], 1)
    bend = np.abs(slope * (pixels + 0.5) + offset - shares)[straight].max()
    if slope <= 0 or bend > 0.01 + 1 / length:
        raise _unplaceable_error()
    start, end = round(-offset / slope), round((1 - offset) / slope)
    return min(start, int(pixels[0])), max(end, int(pixels[-1]) + 1)


def _unplaceable_error() -> InputError:
    return InputError(
        "the model's own resizing does more than scale, crop and pad, so boxes and masks cannot "
        "follow it.\nChoose another with --resize stretch, crop or pad."
    )
