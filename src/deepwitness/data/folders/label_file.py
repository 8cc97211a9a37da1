"""Matching the rows of a label file with the images, texts or recordings that they name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from deepwitness.core.errors import InputError
from deepwitness.data.label_names import is_number
from deepwitness.data.tables.columns import find_column, plain
from deepwitness.data.tables.formats import text_columns
from deepwitness.data.text_files import encoding_notes

_LABEL_COLUMNS = ("label", "class", "target", "y", "labels")
_FILE_COLUMNS = ("file", "filename", "file name", "path", "image", "image id", "id", "name")
_FLAGS = {
    "0": "0",
    "1": "1",
    "0.0": "0",
    "1.0": "1",
    "false": "0",
    "true": "1",
    "no": "0",
    "yes": "1",
}


@dataclass(frozen=True)
class FileKind:
    """A kind of input file: what messages call it and its formats, and the suffixes that it has."""

    noun: str
    formats: str
    suffix: re.Pattern[str]


IMAGES = FileKind(
    "image",
    "PNG or JPEG",
    re.compile(r"\.(png|jpe?g|jpe|jfif|mpo|bmp|gif|tiff?|webp|p[bgnp]m)$", re.IGNORECASE),
)


class FileIndex:
    """Finds a folder's files by their paths or bare names, with or without the suffix."""

    def __init__(self, folder: Path, files: list[str], label_file: Path, kind: FileKind) -> None:
        self.folder, self.files, self.kind = folder, files, kind
        self._by_path: dict[str, list[int]] = defaultdict(list)
        self._by_alias: dict[str, list[int]] = defaultdict(list)
        absolute = folder.resolve()
        from_label_file = os.path.relpath(absolute, label_file.parent.resolve())
        prefixes = (folder.name, absolute.name, absolute, from_label_file)
        for index, file in enumerate(files):
            self._by_path[normalised_path(file)].append(index)
            aliases = {file, file.rpartition("/")[2], *(f"{prefix}/{file}" for prefix in prefixes)}
            aliases |= {alias.rpartition(".")[0] for alias in aliases}
            for alias in set(map(normalised_path, aliases)) - {""}:
                self._by_alias[alias].append(index)

    def find(self, cell: str) -> list[int]:
        """Return the indices of the files that a cell could mean."""
        name = normalised_path(cell)
        return self._by_path.get(name) or self._by_alias.get(name, [])

    def count_named(self, cells: Sequence[str]) -> int:
        """Return how many different cells name a file."""
        return sum(bool(self.find(cell)) for cell in set(cells))


class LabelTable(NamedTuple):
    """The rows of a label file, each with a file's name and a cell for each column of labels."""

    path: Path
    file_names: Sequence[str]
    cells: list[tuple[str, ...]]
    columns: tuple[str, ...]


def labels_by_file(
    table: LabelTable, index: FileIndex, single_file: bool, label_sets: bool
) -> list[tuple[str, ...]]:
    """Return the cells of each file.

    Each file needs a row. Each row needs a file too, unless the data is a `single_file`. With
    `label_sets`, a single column may have empty cells, and several rows for one file.
    """
    path, noun = table.path, index.kind.noun
    joins_rows = label_sets and len(table.columns) == 1
    by_file: dict[int, tuple[str, ...]] = {}
    for name, cells in zip(table.file_names, table.cells, strict=True):
        if not (matches := index.find(name)):
            if single_file:
                continue
            raise InputError(
                f"{path} has a row for {name!r}, which is not an {noun} in {index.folder}.\n"
                f"Remove the row, or add the {noun}."
            )
        file = index.files[matches[0]]
        if len(matches) > 1:
            raise InputError(
                f"{name} in {path} could mean {file} or {index.files[matches[1]]}.\n"
                f"Name each {noun} by its whole path within the folder."
            )
        if not all(cells) and not joins_rows:
            raise InputError(f"{path} has an empty label for {file}.\nFill it in.")
        earlier, text = " ".join(by_file.setdefault(matches[0], cells)), " ".join(cells)
        if normalised_path(earlier) == normalised_path(text):
            continue
        if not joins_rows:
            raise InputError(
                f"{path} labels {file} as both {earlier} and {text}.\n"
                "Remove one row, or pass --task multilabel."
            )
        by_file[matches[0]] = (f"{earlier};{text}",)
    if missing := [file for number, file in enumerate(index.files) if number not in by_file]:
        raise InputError(
            f"{path} has no row for {first_and_count(missing)}.\nAdd a row, or remove the {noun}."
        )
    return [by_file[number] for number in range(len(by_file))]


def are_flags(cells: Sequence[str]) -> bool:
    """Return whether a column holds only zeros and ones, or words for those."""
    return all(cell.lower() in _FLAGS for cell in set(cells))


def as_flags(cells: Sequence[str]) -> list[str]:
    return [_FLAGS[cell.lower()] for cell in cells]


def first_and_count(names: Sequence[str]) -> str:
    """Return the first name and the number of the others, for a message."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def read_label_table(
    path: Path, chosen: Sequence[str], index: FileIndex, label_sets: bool, notes: list[str]
) -> LabelTable:
    """Find a label file's column of file names and its columns of labels, and add to `notes`.

    Unless some are `chosen`, several columns are labels if they all hold zeros and ones. With
    `label_sets`, all columns of numbers are.
    """
    names, columns = text_columns(path, chosen[0] if chosen else None)
    notes += encoding_notes(path)
    plain_names = [plain(name) for name in names]
    if chosen:
        by_name = [find_column(label, names, "--label") for label in chosen]
    else:
        by_name = [plain_names.index(name) for name in _LABEL_COLUMNS if name in plain_names]
    has_suffix = [any(map(index.kind.suffix.search, cells)) for cells in columns]
    # With images named 0.png, 1.png and so on, a column of numbers may seem to name them too.
    evidence = {
        column: (index.count_named(cells), has_suffix[column], plain_names[column] in _FILE_COLUMNS)
        for column, cells in enumerate(columns)
        if column not in by_name[: len(chosen) or 1]
    }
    file_column = max(evidence, key=evidence.__getitem__, default=None)
    others = [column for column in evidence if column != file_column and not has_suffix[column]]
    candidates = by_name or others
    if file_column is None or not evidence[file_column][0] or not candidates:
        raise InputError(
            f"{path} has no label for {first_and_count(index.files)}.\n"
            f"Give a column of file names and a column of labels, as in {index.files[0]},3."
        )
    if label_sets and not by_name:
        numeric = [column for column in candidates if _are_numbers(columns[column])]
        if len(numeric) > 1:
            chosen, candidates = [names[column] for column in numeric], numeric
    flags = [column for column in candidates if are_flags(columns[column])]
    labels = [columns[column] for column in candidates]
    if len(flags) == len(candidates) > 1 and (chosen or not by_name):
        labels = [as_flags(cells) for cells in labels]
    elif len(candidates) > 1 and not chosen:
        notes.append(f"The label column is {names[candidates[0]]}; --label chooses another.")
        candidates, labels = candidates[:1], labels[:1]
    cells = list(zip(*labels, strict=True))
    return LabelTable(path, columns[file_column], cells, tuple(names[at] for at in candidates))


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(is_number(cell) or cell.lower() in _FLAGS for cell in set(cells) - {""})


def normalised_path(name: str) -> str:
    """Return one spelling of a path, whichever system has written it."""
    # macOS stores accents apart from their letters, and Windows writes backslashes.
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
