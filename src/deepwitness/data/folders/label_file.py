"""Matching the rows of a label file with the images, texts or recordings that they name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data.tables.columns import find_column, plain
from deepwitness.data.tables.formats import text_columns
from deepwitness.data.text_files import encoding_notes

_LABEL_COLUMNS = ("label", "class", "target", "y", "labels")
_FILE_COLUMNS = ("file", "filename", "file name", "path", "image", "image id", "id", "name")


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
            self._by_path[_normalised(file)].append(index)
            aliases = {file, file.rpartition("/")[2], *(f"{prefix}/{file}" for prefix in prefixes)}
            aliases |= {alias.rpartition(".")[0] for alias in aliases}
            for alias in set(map(_normalised, aliases)) - {""}:
                self._by_alias[alias].append(index)

    def find(self, cell: str) -> list[int]:
        """Return the indices of the files that a cell could mean."""
        name = _normalised(cell)
        return self._by_path.get(name) or self._by_alias.get(name, [])

    def count_named(self, cells: Sequence[str]) -> int:
        """Return how many different cells name a file."""
        return sum(bool(self.find(cell)) for cell in set(cells))


def read_label_file(
    path: Path, label: str | None, index: FileIndex, single_file: bool, notes: list[str]
) -> tuple[list[str], set[str]]:
    """Return each file's label and the set of all labels in the label file, and add to `notes`.

    Each file needs a row. Each row needs a file too, unless the data is a `single_file`.
    """
    file_names, labels = _files_and_labels(path, label, index, notes)
    noun = index.kind.noun
    by_file: dict[int, str] = {}
    for cell, text in zip(file_names, labels, strict=True):
        if not (matches := index.find(cell)):
            if single_file:
                continue
            raise InputError(
                f"{path} has a row for {cell!r}, which is not an {noun} in {index.folder}.\n"
                f"Remove the row, or add the {noun}."
            )
        file = index.files[matches[0]]
        if len(matches) > 1:
            raise InputError(
                f"{cell} in {path} could mean {file} or {index.files[matches[1]]}.\n"
                f"Name each {noun} by its whole path within the folder."
            )
        if not text:
            raise InputError(f"{path} has an empty label for {file}.\nFill it in.")
        earlier = by_file.setdefault(matches[0], text)
        if _normalised(earlier) != _normalised(text):
            raise InputError(f"{path} labels {file} as both {earlier} and {text}.\nRemove one row.")
    if missing := [file for number, file in enumerate(index.files) if number not in by_file]:
        raise InputError(
            f"{path} has no row for {first_and_count(missing)}.\nAdd a row, or remove the {noun}."
        )
    return [by_file[number] for number in range(len(by_file))], set(labels) - {""}


def first_and_count(names: Sequence[str]) -> str:
    """Return the first name and the number of the others, for a message."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def _files_and_labels(
    path: Path, label: str | None, index: FileIndex, notes: list[str]
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the column of file names and the column of labels."""
    names, columns = text_columns(path, label)
    notes += encoding_notes(path)
    plain_names = [plain(name) for name in names]
    if label is not None:
        by_name = [find_column(label, names, "--label")]
    else:
        by_name = [plain_names.index(name) for name in _LABEL_COLUMNS if name in plain_names]
    has_suffix = [any(map(index.kind.suffix.search, cells)) for cells in columns]
    # With images named 0.png, 1.png and so on, a column of numbers may seem to name them too.
    evidence = {
        column: (index.count_named(cells), has_suffix[column], plain_names[column] in _FILE_COLUMNS)
        for column, cells in enumerate(columns)
        if column not in by_name[:1]
    }
    file_column = max(evidence, key=evidence.__getitem__, default=None)
    others = [column for column in evidence if column != file_column and not has_suffix[column]]
    candidates = by_name or others
    if file_column is None or not evidence[file_column][0] or not candidates:
        raise InputError(
            f"{path} has no label for {first_and_count(index.files)}.\n"
            f"Give a column of file names and a column of labels, as in {index.files[0]},3."
        )
    if len(candidates) > 1:
        notes.append(f"The label column is {names[candidates[0]]}; --label chooses another.")
    return columns[file_column], columns[candidates[0]]


def _normalised(name: str) -> str:
    # macOS stores accents apart from their letters, and Windows writes backslashes.
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
