"""Texts and recordings, whose lengths differ, as rows that are filled up with zeros."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.audio import END_MARK, SHORTEST_UNMARKED
from deepwitness.core.errors import InputError
from deepwitness.core.text import AUDIO, TEXT
from deepwitness.data.dataset import Dataset
from deepwitness.data.image_folders import Found, find_images
from deepwitness.data.image_labels import IMAGE_NAME, FileKind
from deepwitness.data.labels import Labels
from deepwitness.data.reading import Reading
from deepwitness.data.tables.reading import is_table

SPARE = 256
"""A text may grow to twice its length, and by so many characters."""


@dataclass(frozen=True)
class Sequences:
    name: str
    rows: Sequence[Array]
    labels: Labels | None
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    rate: int | None = None
    """None for texts."""
    levels: int | None = None


class _Padded:
    dtype = np.dtype(np.float32)

    def __init__(self, rows: Sequence[Array], width: int) -> None:
        self._rows, self.shape = rows, (len(rows), width)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Array:
        rows = self._rows[index]
        padded = np.zeros((len(rows), self.shape[1]), dtype=np.float32)
        for row, own in zip(padded, rows, strict=True):
            row[: len(own)] = own
        return padded


def as_dataset(found: Sequences, train: Sequences | None, reading: Reading) -> Dataset:
    if reading.range or reading.constraints:
        raise InputError(
            f"{found.name} holds {'audio' if found.rate else 'texts'}, whose range is known.\n"
            "Leave out --range, and the options for tables."
        )
    longest = _longest(found, train)
    if reading.rate:  # Only a model that takes recordings of any length states its sample rate.
        padded = max(longest, int(SHORTEST_UNMARKED * reading.rate))
        found, train = _with_end_marks(found, padded), train and _with_end_marks(train, padded)
        longest = _longest(found, train)
    if found.rate and reading.length and longest > reading.length:
        raise InputError(
            f"the model takes {reading.length:,} samples, and a recording has {longest:,}.\nCut it."
        )
    width = (reading.length or longest) if found.rate else 2 * longest + SPARE

    def one(own: Sequences) -> Dataset:
        top = 1 - 1 / own.levels if own.levels else 1.0
        return Dataset(
            name=own.name,
            raw=_Padded(own.rows, width),
            count=len(own.rows),
            labels=own.labels,
            notes=own.notes,
            levels=own.levels,
            range=(np.array(-1.0), np.array(top)) if own.rate else None,
            files=own.files,
            medium=AUDIO if own.rate else TEXT,
            rate=own.rate,
        )

    count = min(len(found.rows), reading.first or len(found.rows))
    labels, rest = (
        found.labels and found.labels.first(count),
        (lambda: one(train)) if train else None,
    )
    return replace(one(found), count=count, labels=labels, files=found.files[:count], train=rest)


def _longest(found: Sequences, train: Sequences | None) -> int:
    return max(len(row) for own in (found, train or found) for row in own.rows)


def _with_end_marks(sounds: Sequences, padded_length: int) -> Sequences:
    """Mark the end of each recording that padding will follow, or that ends in silence."""
    mark = np.float32(END_MARK)
    rows = [
        np.append(row, mark) if len(row) < padded_length or row[-1] == 0 else row
        for row in sounds.rows
    ]
    return replace(sounds, rows=rows)


def files_of(
    source: object, reading: Reading, kind: FileKind
) -> tuple[Found, Labels | None] | None:
    """If it is a file of this kind, or a folder that has some and no images."""
    if not isinstance(source, Path):
        return None
    names = [own.name for own in source.rglob("*")] if source.is_dir() else [source.name]
    wanted = [own for own in names if kind.names.search(own) and not re.match(r"labels\.", own)]
    if not wanted or any(map(IMAGE_NAME.search, names)):
        return None
    table = (
        reading.labels if isinstance(reading.labels, Path) and is_table(reading.labels) else None
    )
    found = find_images(source, table, reading.label[0] if reading.label else None, kind)
    if found.labels is None:
        return found, None
    return found, Labels.of(
        np.array(found.labels), len(found.files), str(source), found.label_names
    )
