"""Distinguishing time series from grey pictures, and finding the range of each channel.

`low` and `high` are the extremes of each value over all inputs, and have the shape of one input.
"""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.images import SMALLEST_FLAT_IMAGE

FEWEST_VALUES = 16
"""The range of fewer values says too little about which axis holds the channels."""


def channel_axis(low: Array, high: Array, inputs: int) -> int:
    """Return the axis of a series that counts its channels, from the extremes of each value.

    Series come as (steps, channels) and as (channels, steps). It is the shorter axis, unless the
    slices of the other have ranges under half as wide, as channels with different units do.
    """
    shorter = int(low.shape[1] <= low.shape[0])
    if low.shape[shorter] == 1 or inputs * low.shape[shorter] < FEWEST_VALUES:
        return shorter
    widths = [_typical_width(low, high, axis) for axis in (shorter, 1 - shorter)]
    return 1 - shorter if widths[1] < widths[0] / 2 else shorter


def is_series(low: Array, high: Array, axis: int) -> bool:
    """Return whether inputs with two axes are series, and not grey pictures.

    A picture is nearly square or has two long sides, and its lines have much the same range.
    """
    shorter, longer = sorted(low.shape)
    if shorter < SMALLEST_FLAT_IMAGE and longer >= 1.5 * shorter:
        return True
    return bool(_typical_width(low, high, axis) < (high.max() - low.min()) / 4)


def channel_extremes(low: Array, high: Array, axis: int) -> tuple[Array, Array]:
    """Return, for each value of an input, the extremes of its channel over all steps."""
    least, most = low.min(1 - axis, keepdims=True), high.max(1 - axis, keepdims=True)
    return np.broadcast_to(least, low.shape).copy(), np.broadcast_to(most, low.shape).copy()


def _typical_width(low: Array, high: Array, axis: int) -> float:
    """Return the geometric mean of the ranges of the slices along an axis, where they vary."""
    widths = high.max(1 - axis) - low.min(1 - axis)
    return float(np.exp(np.log(widths[widths > 0]).mean())) if widths.any() else 0.0
