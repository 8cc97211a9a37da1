"""Deciding a data set's scale, its valid range, and the grid of values that it can take.

A *series* is an input with two axes, steps and channels, where each channel has its own range.
"""

from dataclasses import replace

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.images import image_layout
from deepwitness.data import series
from deepwitness.data.dataset import Dataset
from deepwitness.data.rows import Rows, chunks

NOISE = 1e-6
"""A value outside the range by less than this share of the range is rounding noise, and clipped."""

Bounds = tuple[Array, Array]
"""The lowest and the highest value, for all features or for each."""


def with_range(
    data: Dataset,
    user_range: tuple[float, float] | None,
    other_extremes: Bounds | None,
    other_name: str = "--train",
) -> Dataset:
    """Return the data with its scale, grid and range: that of `--range`, or what its values show.

    `other_extremes` are each feature's extremes in other data, which notes call `other_name`.
    """
    raw = data.raw
    eight_bit, rank = raw.dtype == np.uint8, len(raw.shape)
    if other_extremes is not None and other_extremes[0].shape != raw.shape[1:]:
        other_extremes = None
    data = replace(data, train_extremes=other_extremes)
    if eight_bit and user_range is None:
        table = " If it is a table and not images, pass its --range." if rank == 2 else ""
        note = f"The 8-bit data is scaled to 0..1, on a grid of 1/255.{table}"
        return replace(
            data, divisor=255, levels=255, range=_unit_range(), notes=[*data.notes, note]
        )
    if user_range is not None:
        if not (eight_bit and user_range[0] <= 0 and user_range[1] >= 255):
            _check_range(data, user_range)
        integer_images = eight_bit or (raw.dtype.kind in "iu" and rank > 2)
        bounds = np.array(user_range[0]), np.array(user_range[1])
        data = replace(data, levels=1 if integer_images else None, range=bounds)
        return as_series(data, only_if_evident=True) if rank == 3 and not eight_bit else data

    # All inputs count, so that --first does not change the range.
    low, high = feature_extremes(raw, data.name, len(data), len(raw))
    if other_extremes is not None:
        low, high = np.fmin(low, other_extremes[0]), np.fmax(high, other_extremes[1])
    data = replace(data, extremes=(float(low.min()), float(high.max())))
    if low.min() >= -NOISE and high.max() <= 1 + NOISE:
        data = replace(data, range=_unit_range())
    if rank == 3:
        return as_series(data, only_if_evident=True)
    if rank > 2 or (len(raw) == 1 and other_extremes is None) or not np.isfinite([low, high]).all():
        return data
    if data.range is not None:
        is_picture = not data.columns and image_layout(data.shape) is not None
        return data if is_picture else replace(data, own_ranges=(low.clip(0, 1), high.clip(0, 1)))
    where = "the data" if other_extremes is None else f"the data and {other_name}"
    note = f"Each column's range is its extremes in {where}; --limits or --range overrides that."
    return replace(data, range=(low, high), notes=[*data.notes, note, *_precision_notes(low, high)])


def is_unit_range(valid_range: Bounds | None) -> bool:
    """Return whether inputs run from 0 to 1, as scaled pixels do."""
    return bool(valid_range and np.min(valid_range[0]) >= 0 and np.max(valid_range[1]) == 1)


def _precision_notes(low: Array, high: Array) -> list[str]:
    """Warn of a feature whose offset leaves float32 under a thousand values within its range."""
    spacing = np.spacing(np.maximum(-low, high).astype(np.float32))
    coarse = np.flatnonzero((spacing > 1e-3 * (high - low)) & (high > low) & (spacing > 1))
    return [
        f"Warning: inputs are float32, which holds feature {feature} only in steps of "
        f"{spacing[feature]:g}. Subtract its offset, in the data and in the model."
        for feature in coarse[:1]
    ]


def as_series(data: Dataset, only_if_evident: bool = False) -> Dataset:
    """Return inputs of two axes as time series, in which each channel has its own range.

    With `only_if_evident`, inputs that look like grey pictures are returned as they are.
    """
    if data.channel_axis is not None:
        return data
    low, high = feature_extremes(data.raw, data.name, len(data), len(data.raw))
    if data.train_extremes is not None:
        low, high = np.fmin(low, data.train_extremes[0]), np.fmax(high, data.train_extremes[1])
    if not np.isfinite([low, high]).all():  # A row that --first leaves out is infinite.
        low, high = feature_extremes(data.raw, data.name, len(data), len(data))
    axis = series.channel_axis(low, high, len(data.raw))
    if only_if_evident and not series.is_series(low, high, axis):
        return data
    low, high = series.channel_extremes(low, high, axis)
    if data.range is not None:
        low, high = low.clip(*data.range), high.clip(*data.range)
    channels, steps = data.shape[axis], data.shape[1 - axis]
    note = (
        f"Each input is read as a series of {steps:,} steps in {channels:,} "
        f"channel{'s' if channels > 1 else ''}. A channel's own range is its extremes; --limits "
        "overrides that."
    )
    return replace(
        data,
        range=data.range or (low, high),
        own_ranges=(low, high),
        channel_axis=axis,
        notes=[*data.notes, note],
    )


def feature_extremes(raw: Rows, name: str, used: int, rows: int) -> Bounds:
    """Return each feature's extremes in the first `rows`, as float32 has them.

    A value that is not finite is refused in the first `used` rows.
    """
    low, high = np.full(raw.shape[1:], np.inf), np.full(raw.shape[1:], -np.inf)
    for start, chunk in chunks(raw):
        if start >= rows:
            break
        with np.errstate(over="ignore"):
            values = chunk[: rows - start].astype(np.float32)
        finite = np.isfinite(values[: max(used - start, 0)]).all(tuple(range(1, values.ndim)))
        if not finite.all():
            row = int(finite.argmin())
            fault = "NaN" if np.isnan(values[row]).any() else "an infinite value"
            raise InputError(
                f"{name} holds {fault} in row {start + row} (counting from 0).\nMend or remove it."
            )
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    return low, high


def _unit_range() -> Bounds:
    return np.array(0.0), np.array(1.0)


def _check_range(data: Dataset, user_range: tuple[float, float]) -> None:
    """Refuse data that is outside `--range` by more than rounding noise."""
    low, high = user_range
    lows, highs = feature_extremes(data.raw, data.name, len(data), len(data))
    least, most = lows.min(), highs.max()
    noise = NOISE * (high - low)
    if least < min(low - noise, np.float32(low)) or most > max(high + noise, np.float32(high)):
        remedy = (
            "Pass --range 0 255 if the model takes raw pixels, or leave --range out to scale them."
            if data.raw.dtype == np.uint8
            else "Pass a range that holds the data, or scale the data as the model expects it."
        )
        raise InputError(
            f"{data.name} holds values from {least:g} to {most:g}, "
            f"but --range is {low:g} to {high:g}.\n{remedy}"
        )
