"""Deciding a data set's scale, grid and valid range."""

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


def with_range(
    data: Dataset,
    given: tuple[float, float] | None,
    known: Bounds | None,
    known_from: str = "--train",
) -> Dataset:
    """`known` are each feature's extremes elsewhere, as in the training data."""
    raw, eight_bit = data.raw, data.raw.dtype == np.uint8
    rank = len(raw.shape)
    known = known if known is not None and known[0].shape == raw.shape[1:] else None
    data = replace(data, train_extremes=known)
    if eight_bit and given is None:
        table = " If it is a table and not images, pass its --range." if rank == 2 else ""
        note = f"The 8-bit data is scaled to 0..1, on a grid of 1/255.{table}"
        return replace(data, divisor=255, levels=255, range=_unit(), notes=[*data.notes, note])
    if given is not None:
        if not (eight_bit and given[0] <= 0 and given[1] >= 255):
            _check_range(given, scan(raw, data.name, len(data), len(data)), data.name, eight_bit)
        integer_images = eight_bit or (raw.dtype.kind in "iu" and rank > 2)
        bounds = np.array(given[0]), np.array(given[1])
        data = replace(data, levels=1 if integer_images else None, range=bounds)
        return as_series(data, only_if_evident=True) if rank == 3 and not eight_bit else data

    # From all inputs, so that `first` does not change the range.
    low, high = scan(raw, data.name, len(data), len(raw))
    if known is not None:
        low, high = np.fmin(low, known[0]), np.fmax(high, known[1])
    data = replace(data, extremes=(float(low.min()), float(high.max())))
    if low.min() >= -NOISE and high.max() <= 1 + NOISE:
        data = replace(data, range=_unit())
    if rank == 3:
        return as_series(data, only_if_evident=True)
    if rank > 2 or (len(raw) == 1 and known is None) or not np.isfinite([low, high]).all():
        return data
    if data.range is not None:
        is_picture = not data.columns and image_layout(data.shape) is not None
        return data if is_picture else replace(data, own_ranges=(low.clip(0, 1), high.clip(0, 1)))
    where = "the data" if known is None else f"the data and {known_from}"
    note = f"Each column's range is its extremes in {where}; --limits or --range overrides that."
    notes = [*data.notes, note]
    steps = np.spacing(np.maximum(-low, high).astype(np.float32))
    if len(coarse := np.flatnonzero((steps > 1e-3 * (high - low)) & (high > low) & (steps > 1))):
        notes.append(
            f"Warning: inputs are float32, which holds feature {coarse[0]} only in steps of "
            f"{steps[coarse[0]]:g}. Subtract its offset, in the data and in the model."
        )
    return replace(data, range=(low, high), notes=notes)


def as_series(data: Dataset, only_if_evident: bool = False) -> Dataset:
    """Return inputs of two axes as time series, in which each channel has its own range.

    With `only_if_evident`, inputs that look like grey pictures are returned as they are.
    """
    if data.channel_axis is not None:
        return data
    low, high = scan(data.raw, data.name, len(data), len(data.raw))
    if data.train_extremes is not None:
        low, high = np.fmin(low, data.train_extremes[0]), np.fmax(high, data.train_extremes[1])
    if not np.isfinite([low, high]).all():  # In a row beyond `first`.
        low, high = scan(data.raw, data.name, len(data), len(data))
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


def scan(raw: Rows, name: str, used: int, rows: int) -> Bounds:
    """Each feature's extremes in the first `rows`, as float32 has them. The `used` are finite."""
    low, high = np.full(raw.shape[1:], np.inf), np.full(raw.shape[1:], -np.inf)
    for start, part in chunks(raw):
        if start >= rows:
            break
        with np.errstate(over="ignore"):
            values = part[: rows - start].astype(np.float32)
        finite = np.isfinite(values[: max(used - start, 0)]).all(tuple(range(1, values.ndim)))
        if not finite.all():
            row = int(finite.argmin())
            what = "NaN" if np.isnan(values[row]).any() else "an infinite value"
            raise InputError(
                f"{name} holds {what} in row {start + row} (counting from 0).\nMend or remove it."
            )
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    return low, high


def _unit() -> Bounds:
    return np.array(0.0), np.array(1.0)


def _check_range(given: tuple[float, float], extremes: Bounds, name: str, eight_bit: bool) -> None:
    (low, high), least, most = given, extremes[0].min(), extremes[1].max()
    noise = NOISE * (high - low)
    if least < min(low - noise, np.float32(low)) or most > max(high + noise, np.float32(high)):
        remedy = (
            "Pass --range 0 255 if the model takes raw pixels, or leave --range out to scale them."
            if eight_bit
            else "Pass a range that holds the data, or scale the data as the model expects it."
        )
        raise InputError(
            f"{name} holds values from {least:g} to {most:g}, "
            f"but --range is {low:g} to {high:g}.\n{remedy}"
        )
