"""Inputs with their labels, scale and valid range."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError
from deepwitness.core.features import Features
from deepwitness.core.text import TEXT
from deepwitness.data.columns import Column
from deepwitness.data.labels import Labels
from deepwitness.data.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    raw: Rows
    """As given, and perhaps on disk. `batch` converts a part at a time."""
    count: int
    """How many of those rows are used."""
    labels: Labels | None
    notes: list[str]
    divisor: int = 1
    """255 where 8-bit data is scaled to 0..1."""
    levels: int | None = None
    """Grid points per unit, for integer images."""
    range: tuple[Array, Array] | None = None
    """Scalars, or a value per feature. None where the data does not tell."""
    own_ranges: tuple[Array, Array] | None = None
    """Each feature's or channel's own range, of which a radius in percent is a share. None where
    that is `range`."""
    channel_axis: int | None = None
    """For time series: the axis of one input that counts the channels."""
    channels_last: bool | None = None
    """For pictures whose shape does not show it: whether the channels come last."""
    extremes: tuple[float, float] = (0.0, 1.0)
    columns: tuple[Column, ...] = ()
    """A table's."""
    features: Features = field(default_factory=Features)
    files: list[str] = field(default_factory=list)
    """For images, each one's name."""
    source_rows: Array | None = None
    """Each input's row in the user's data, where --first did not take the first rows."""
    train: Callable[[], "Dataset"] | None = None
    """Reads the training data."""
    train_extremes: tuple[Array, Array] | None = None
    train_location: str | None = None
    """Of a table that has supplied the categories and ranges."""
    read_ignored: Callable[[str], "Dataset"] | None = None
    """For a table: reads, by its name, a column that is not among the features."""
    medium: str | None = None
    """`text` or `audio`."""
    rate: int | None = None
    """Of audio: samples in a second."""

    def __len__(self) -> int:
        return self.count

    @property
    def shape(self) -> Shape:
        return tuple(self.raw.shape[1:])

    @property
    def is_text(self) -> bool:
        return self.medium == TEXT

    def batch(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Inputs as float32, on the scale of the range."""
        stop = self.count if stop is None else min(stop, self.count)
        values = np.array(self.raw[start:stop], dtype=np.float32, order="C")
        if self.divisor != 1:
            values /= self.divisor
        elif self.range is not None:
            values.clip(*(side.astype(np.float32) for side in self.range), out=values)
        return torch.from_numpy(values)

    def rows(self, rows: Array) -> Tensor:
        """Any inputs, as `batch` gives them."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return torch.cat([self.batch(int(run[0]), int(run[-1]) + 1) for run in runs])

    def taken(self, rows: Array) -> "Dataset":
        """These rows, in memory."""
        labels = self.labels and replace(self.labels, values=self.labels.values[rows])
        raw = np.concatenate([self.raw[row : row + 1] for row in rows.tolist()])
        files = [self.files[row] for row in rows] if self.files else []
        source_rows = None if self.source_rows is None else self.source_rows[rows]
        taken = replace(
            self, raw=raw, count=len(rows), labels=labels, files=files, source_rows=source_rows
        )
        if (read := self.read_ignored) is None:
            return taken
        return replace(taken, read_ignored=lambda name: read(name).taken(rows))

    def required_range(self) -> tuple[Array, Array]:
        if self.is_text:
            raise InputError(
                f"{self.name} holds texts, and this works on numbers.\n"
                "Use `cover`; or `test` or `attack` with --eps, which limits the changed words."
            )
        if self.range is None:
            raise InputError(
                f"{self.name} holds values from {self.extremes[0]:g} to {self.extremes[1]:g}, "
                "so the valid range of an input is not known.\nPass it as --range LO HI."
            )
        return self.range


class OnDemand:
    """Stands in for the tensor of all inputs, where that is only indexed by rows."""

    def __init__(self, data: Dataset) -> None:
        self._data, self.shape = data, (len(data), *data.shape)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Tensor:
        rows = np.asarray(range(len(self))[index] if isinstance(index, slice) else index)
        inputs = self._data.rows(rows.ravel()) if rows.size else torch.zeros(0)
        return inputs.view(*rows.shape, *self._data.shape)
