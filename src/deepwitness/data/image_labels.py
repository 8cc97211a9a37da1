"""Matching the rows of a label file with the images that they name."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data import columns
from deepwitness.data.tables.reading import text_columns

IMAGE_NAME = re.compile(r"\.(png|jpe?g|jpe|jfif|mpo|bmp|gif|tiff?|webp|p[bgnp]m)$", re.IGNORECASE)


@dataclass(frozen=True)
class FileKind:
    noun: str
    names: re.Pattern[str]
    formats: str


IMAGES = FileKind("image", IMAGE_NAME, "PNG or JPEG")
_LABEL_COLUMNS = ("label", "class", "target", "y", "labels")
_FILE_COLUMNS = ("file", "filename", "file name", "path", "image", "image id", "id", "name")


class Index:
    """The images by every name that a label file may have for them."""

    def __init__(self, folder: Path, files: list[str], table: Path, kind: FileKind) -> None:
        self.folder, self.files, self.kind = folder, files, kind
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        whole = folder.resolve()
        starts = (folder.name, whole.name, whole, os.path.relpath(whole, table.parent.resolve()))
        for place, file in enumerate(files):
            self._exact.setdefault(_key(file), []).append(place)
            names = {file, file.rpartition("/")[2], *(f"{start}/{file}" for start in starts)}
            names |= {name.rpartition(".")[0] for name in names}
            for name in set(map(_key, names)) - {""}:
                self._loose.setdefault(name, []).append(place)

    def __getitem__(self, cell: str) -> list[int]:
        return self._exact.get(key := _key(cell)) or self._loose.get(key, [])

    def named(self, cells: Sequence[str]) -> int:
        """How many different cells name an image."""
        return sum(bool(self[cell]) for cell in set(cells))


def from_table(
    path: Path, label: str | None, index: Index, single: bool, notes: list[str]
) -> tuple[list[str], set[str]]:
    cells, texts = _two_columns(path, label, index, notes)
    found, noun = dict[int, str](), index.kind.noun
    for cell, text in zip(cells, texts, strict=True):
        if not (places := index[cell]):
            if single:
                continue
            raise InputError(
                f"{path} has a row for {cell!r}, which is not an {noun} in {index.folder}.\n"
                f"Remove the row, or add the {noun}."
            )
        file = index.files[places[0]]
        if len(places) > 1:
            raise InputError(
                f"{cell} in {path} could mean {file} or {index.files[places[1]]}.\n"
                f"Name each {noun} by its whole path within the folder."
            )
        if not text:
            raise InputError(f"{path} has an empty label for {file}.\nFill it in.")
        if _key(other := found.setdefault(places[0], text)) != _key(text):
            raise InputError(f"{path} labels {file} as both {other} and {text}.\nRemove one row.")
    if missing := [file for place, file in enumerate(index.files) if place not in found]:
        raise InputError(
            f"{path} has no row for {some(missing)}.\nAdd a row, or remove the {noun}."
        )
    return [found[place] for place in range(len(found))], set(texts) - {""}


def _two_columns(
    path: Path, label: str | None, index: Index, notes: list[str]
) -> tuple[Sequence[str], Sequence[str]]:
    """The column of file names, and that of labels."""
    names, table = text_columns(path, hint=label)
    plain = [columns.plain(name) for name in names]
    if label is not None:
        chosen = [columns.find(label, names, "--label")]
    else:
        chosen = [plain.index(name) for name in _LABEL_COLUMNS if name in plain]
    suffixed = [any(map(index.kind.names.search, cells)) for cells in table]
    # With images named 0.png, 1.png and so on, a column of numbers may seem to name them too.
    ranks = {
        place: (index.named(cells), suffixed[place], plain[place] in _FILE_COLUMNS)
        for place, cells in enumerate(table)
        if place not in chosen[:1]
    }
    files = max(ranks, key=ranks.__getitem__, default=None)
    choices = chosen or [place for place in ranks if place != files and not suffixed[place]]
    if files is None or not ranks[files][0] or not choices:
        raise InputError(
            f"{path} has no label for {some(index.files)}.\n"
            f"Give a column of file names and a column of labels, as in {index.files[0]},3."
        )
    if len(choices) > 1:
        notes.append(f"The label column is {names[choices[0]]}; --label chooses another.")
    return table[files], table[choices[0]]


def _key(name: str) -> str:
    # macOS stores accents apart from their letters.
    name = unicodedata.normalize("NFC", name)
    return name.replace("\\", "/").removeprefix("./")


def some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
