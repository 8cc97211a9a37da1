"""Holding texts and recordings, whose lengths differ, as rows that are padded with zeros.

A text is a row of code points, and a recording is a row of samples from -1 to 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.audio import END_MARK, SHORTEST_UNMARKED
from deepwitness.core.errors import InputError
from deepwitness.core.text import AUDIO, TEXT
from deepwitness.data.dataset import Dataset
from deepwitness.data.folders.label_file import IMAGES, FileKind
from deepwitness.data.folders.listing import Listing, list_files, listed_labels
from deepwitness.data.labels import Labels
from deepwitness.data.read_options import Reading
from deepwitness.data.rows import ComputedRows
from deepwitness.data.tables.formats import is_table

SPARE_CHARACTERS = 256
"""A row has room for twice the longest text and this many characters, since edits lengthen it."""


@dataclass(frozen=True)
class Sequences:
    """Texts or recordings before they are padded."""

    name: str
    rows: Sequence[Array]
    labels: Labels | None
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    rate: int | None = None
    """This is the number of samples in a second, or None for texts."""
    levels: int | None = None
    """All samples are multiples of `1 / levels`, unless this is None."""


def list_sequence_files(
    source: object, options: Reading, kind: FileKind
) -> tuple[Listing, Labels | None] | None:
    """List a file of this kind, or a folder that has some and no images. Else return None."""
    if not isinstance(source, Path):
        return None
    names = [file.name for file in source.rglob("*")] if source.is_dir() else [source.name]
    has_inputs = any(kind.suffix.search(name) and not name.startswith("labels.") for name in names)
    if not has_inputs or any(map(IMAGES.suffix.search, names)):
        return None
    label_file = options.labels if is_table(options.labels) else None
    listing = list_files(source, label_file, options.label, kind, options.label_sets)
    if listing.labels is None:
        return listing, None
    return listing, listed_labels(listing, str(source), np.array(listing.labels))


def padded_dataset(data: Sequences, train: Sequences | None, options: Reading) -> Dataset:
    """Return the data and its training data, padded to one length."""
    if options.range or options.constraints:
        raise InputError(
            f"{data.name} holds {'audio' if data.rate else 'texts'}, whose range is known.\n"
            "Leave out --range, and the options for tables."
        )
    longest = _longest(data, train)
    if options.rate:  # Only a model that takes recordings of any length states its sample rate.
        padded_length = max(longest, int(SHORTEST_UNMARKED * options.rate))
        data = _with_end_marks(data, padded_length)
        train = train and _with_end_marks(train, padded_length)
        longest = _longest(data, train)
    if data.rate and options.length and longest > options.length:
        raise InputError(
            f"the model takes {options.length:,} samples, and a recording has {longest:,}.\nCut it."
        )
    width = (options.length or longest) if data.rate else 2 * longest + SPARE_CHARACTERS
    read_train = (lambda: _as_dataset(train, width)) if train else None
    return replace(_as_dataset(data, width), train=read_train)


def _as_dataset(sequences: Sequences, width: int) -> Dataset:
    shape = len(sequences.rows), width
    highest_sample = 1 - 1 / sequences.levels if sequences.levels else 1.0
    return Dataset(
        name=sequences.name,
        raw=ComputedRows(shape, np.dtype(np.float32), partial(_pad, sequences.rows, width)),
        count=len(sequences.rows),
        labels=sequences.labels,
        notes=sequences.notes,
        levels=sequences.levels,
        range=(np.array(-1.0), np.array(highest_sample)) if sequences.rate else None,
        files=sequences.files,
        medium=AUDIO if sequences.rate else TEXT,
        rate=sequences.rate,
    )


def _pad(sequences: Sequence[Array], width: int, rows: slice) -> Array:
    batch = sequences[rows]
    padded = np.zeros((len(batch), width), dtype=np.float32)
    for row, sequence in zip(padded, batch, strict=True):
        row[: len(sequence)] = sequence
    return padded


def _longest(data: Sequences, train: Sequences | None) -> int:
    return max(len(row) for sequences in (data, train or data) for row in sequences.rows)


def _with_end_marks(sounds: Sequences, padded_length: int) -> Sequences:
    """Append `END_MARK` to each recording that padding will follow, or that ends in silence.

    Silence is zeros too, so this tiny value is what keeps the recording's length.
    """
    mark = np.float32(END_MARK)
    rows = [
        np.append(row, mark) if len(row) < padded_length or row[-1] == 0 else row
        for row in sounds.rows
    ]
    return replace(sounds, rows=rows)
