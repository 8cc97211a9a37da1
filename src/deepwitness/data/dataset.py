"""Inputs with their labels, scale and valid range."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.files import labels_beside, read_inputs, read_labels
from deepwitness.data.labels import class_indices

NOISE = 1e-6
"""A value outside the range by less than this share of the range is rounding noise, and clipped."""


@dataclass(frozen=True)
class Dataset:
    name: str
    raw: Array
    """As given, and perhaps mapped from disk. `batch` converts a part at a time."""
    labels: Array | None
    divisor: int
    """255 where 8-bit data is scaled to 0..1, and otherwise 1."""
    levels: int | None
    """Grid points per unit, for integer images."""
    range: tuple[Array, Array] | None
    """Scalars, or a value per column. None where the data does not tell."""
    notes: list[str]

    def __len__(self) -> int:
        return len(self.raw)

    @property
    def shape(self) -> Shape:
        return tuple(self.raw.shape[1:])

    def batch(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Inputs as float32, on the scale of the range."""
        values = np.array(self.raw[start:stop], dtype=np.float32, order="C")
        if self.divisor != 1:
            values /= self.divisor
        elif self.range is not None:
            values.clip(*(side.astype(np.float32) for side in self.range), out=values)
        return torch.from_numpy(values)

    def required_range(self) -> tuple[Array, Array]:
        if self.range is None:
            raise InputError(
                f"{self.name} holds values from {self.raw.min():g} to {self.raw.max():g}, "
                "so the valid range of an input is not known.\nPass it as --range LO HI."
            )
        return self.range


def load_data(
    source: Any,
    labels: Any = None,
    first: int | None = None,
    valid_range: tuple[float, float] | None = None,
) -> Dataset:
    """Read a file, an array, a tensor, or an (inputs, labels) pair of those."""
    if isinstance(source, tuple) and len(source) == 2 and labels is None:
        source, labels = source
    if isinstance(source, Mapping) and "x" in source:
        source, labels = source["x"], source.get("y") if labels is None else labels
    name, notes = "the data", []
    if isinstance(source, str | os.PathLike):
        name, path = str(source), Path(source)
        source, own_labels = read_inputs(path)
        labels = own_labels if labels is None else labels
        if labels is None and (labels := labels_beside(path)):
            notes.append(f"The labels come from {labels.name}.")
    everything = _inputs(_array(source, name), name)
    raw = everything[:first]
    extremes = _extremes(raw, name)

    if isinstance(labels, str | os.PathLike):
        labels = class_indices(read_labels(Path(labels)), len(everything), str(labels))[:first]
    elif labels is not None:
        labels = class_indices(_array(labels, "the labels"), len(everything), name)[:first]

    if raw.dtype == np.uint8 and valid_range is None:
        table = " If it is a table and not images, pass its --range." if raw.ndim == 2 else ""
        notes.append(f"The 8-bit data is scaled to 0..1, on a grid of 1/255.{table}")
        return Dataset(name, raw, labels, 255, 255, (np.array(0.0), np.array(1.0)), notes)
    integer_images = raw.dtype == np.uint8 or (raw.dtype.kind in "iu" and raw.ndim > 2)
    if valid_range is None:
        bounds = _infer_range(everything)
        if bounds is not None and bounds[0].ndim:
            notes.append("Each column's range is its extremes in the data; --range overrides that.")
        return Dataset(name, raw, labels, 1, None, bounds, notes)
    _check_range(valid_range, extremes, name, raw.dtype == np.uint8)
    bounds = np.array(valid_range[0]), np.array(valid_range[1])
    return Dataset(name, raw, labels, 1, 1 if integer_images else None, bounds, notes)


def _array(source: Any, name: str) -> Array:
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    try:
        return np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({first_line(error)}).") from None


def _inputs(array: Array, name: str) -> Array:
    if array.dtype.kind not in "fiub":
        raise InputError(
            f"{name} holds values of type {array.dtype}, not real numbers.\n"
            "Give a file, an array or a tensor of numeric inputs."
        )
    if array.size == 0:
        raise InputError(f"{name} is empty.\nGive at least one input.")
    if array.ndim < 2:
        raise InputError(
            f"{name} has shape {array.shape}, but its first axis must count the inputs.\n"
            "For a single input, add that axis: x[None]. For a single feature: x[:, None]."
        )
    return array


def _extremes(raw: Array, name: str) -> tuple[float, float]:
    rows = tuple(range(1, raw.ndim))
    lows, highs = raw.min(rows).astype(np.float64), raw.max(rows).astype(np.float64)
    usable = np.maximum(-lows, highs) <= np.finfo(np.float32).max
    if not usable.all():
        row = int(usable.argmin())
        what = "NaN" if np.isnan(lows[row]) else "an infinite value"
        raise InputError(f"{name} holds {what} in row {row} (counting from 0).\nMend or remove it.")
    return float(lows.min()), float(highs.max())


def _infer_range(everything: Array) -> tuple[Array, Array] | None:
    """From all inputs, so that `first` does not change the range."""
    low, high = (f.reduce(everything).astype(np.float32) for f in (np.fmin, np.fmax))
    if low.min() >= -NOISE and high.max() <= 1 + NOISE:
        return np.array(0.0), np.array(1.0)
    if everything.ndim == 2 and len(everything) > 1 and np.isfinite([low, high]).all():
        return low.astype(np.float64), high.astype(np.float64)
    return None


def _check_range(
    valid_range: tuple[float, float], extremes: tuple[float, float], name: str, eight_bit: bool
) -> None:
    (low, high), (least, most) = valid_range, extremes
    noise = NOISE * (high - low)
    if least < low - noise or most > high + noise:
        remedy = (
            "Pass --range 0 255 if the model takes raw pixels, or leave --range out to scale them."
            if eight_bit
            else "Pass a range that holds the data, or scale the data as the model expects it."
        )
        raise InputError(
            f"{name} holds values from {least:g} to {most:g}, "
            f"but --range is {low:g} to {high:g}.\n{remedy}"
        )
