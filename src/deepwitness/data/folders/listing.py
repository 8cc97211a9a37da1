"""Listing the input files in a folder, with labels from a label file or from class subfolders."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.folders.label_file import (
    IMAGES,
    FileIndex,
    FileKind,
    first_and_count,
    labels_by_file,
    read_label_table,
)
from deepwitness.data.label_names import is_number
from deepwitness.data.labels import Labels
from deepwitness.data.tables.formats import text_columns

_UNSUPPORTED = re.compile(r"\.(hei[cf]|avif|svg|jp2|jxl|dcm|exr|psd|tga|dng|cr2|nef)$", re.I)
_LABEL_FILES = ("labels.csv", "labels.tsv", "labels.txt")
_NOT_CLASSES = {"train", "training", "test", "testing", "val", "valid", "validation", "images"}


@dataclass(frozen=True)
class Listing:
    """The input files of a folder, and the label of each if they have labels."""

    folder: Path
    files: list[str]
    """The paths are relative to the folder."""
    labels: Sequence[str | tuple[str, ...]] | None
    """Each file has one label, or a cell for each of the `columns`."""
    label_names: tuple[str, ...]
    """These are all labels or class folders, sorted, whether or not a file has them."""
    notes: list[str]
    columns: tuple[str, ...] = ()
    columns_are_guessed: bool = False
    """This is set if a label file has several columns of zeros and ones, and none was chosen."""


def list_files(
    path: Path,
    label_file: Path | None,
    columns: Sequence[str],
    kind: FileKind,
    label_sets: bool = False,
) -> Listing:
    """List the files of one kind in a folder, or the one at `path`, with their labels.

    `columns` name those of the label file. With `label_sets`, a file may have any number of labels.
    """
    listing, label = list_unlabelled(path, kind), columns[0] if columns else None
    folder, files, notes = listing.folder, listing.files, listing.notes
    single_file = not path.is_dir()
    if not single_file:
        label_file = label_file or _find_label_file(folder, files, label, notes, kind)
    if label_file is not None:
        index = FileIndex(folder, files, label_file, kind)
        table = read_label_table(label_file, columns, index, label_sets, notes)
        labels = labels_by_file(table, index, single_file, label_sets)
        listing = replace(listing, columns=table.columns)
        if len(table.columns) > 1:
            guessed = not columns and not label_sets
            return replace(listing, labels=labels, label_names=(), columns_are_guessed=guessed)
        names = {cells[0] for cells in [*table.cells, *labels]} - {""}
        if all(map(is_number, names)):
            names = set()  # Unlike the names of folders, these are plain numbers.
        single = [cells[0] for cells in labels]
        return replace(listing, labels=single, label_names=tuple(sorted(names)))
    if label is not None:
        raise InputError(
            f"--label {label} names a column, but {path} has no label file.\n"
            "Pass one with --labels, or leave --label out."
        )
    if any("/" in file for file in files):
        return replace(listing, labels=_labels_from_subfolders(folder, files, kind))
    return replace(listing, label_names=())


def list_unlabelled(path: Path, kind: FileKind) -> Listing:
    """List the files of one kind in a folder, or the one at `path`, and name the subfolders."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some errors)
        raise InputError(f"{path} does not exist.\nCheck the path of the data.")
    if not path.is_dir():
        return Listing(path.parent, [path.name], None, (), [])
    files, subfolders, notes = walk(path, kind)
    return Listing(path, files, None, tuple(sorted({name.strip() for name in subfolders})), notes)


def listed_labels(listing: Listing, origin: str, labels: Array | None) -> Labels | None:
    """Return the `labels` of some or all of the listed files, if those have any."""
    if labels is None:
        return None
    read = Labels.of(labels, len(labels), origin, listing.label_names)
    return replace(read, columns=listing.columns, columns_are_guessed=listing.columns_are_guessed)


def walk(root: Path, kind: FileKind) -> tuple[list[str], list[str], list[str]]:
    """Return the files at any depth, the root's subfolders, and notes on what is left out."""
    files, unsupported, repeated, subfolders = [], [], [], []
    queue, seen = [root], {root.resolve(), *root.resolve().parents}
    for folder in queue:  # Breadth first and links last, so that a folder keeps its real path.
        try:
            for entry in sorted(folder.iterdir(), key=lambda entry: (entry.is_symlink(), entry)):
                name = entry.relative_to(root).as_posix()
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    continue
                if entry.is_dir() and (real := entry.resolve()) not in seen:
                    seen.add(real)
                    queue.append(entry)
                    if folder == root:
                        subfolders.append(name)
                elif entry.is_dir():
                    repeated.append(name)
                elif kind.suffix.search(name):
                    files.append(name)
                elif kind is IMAGES and _UNSUPPORTED.search(name):
                    unsupported.append(name)
        except OSError as error:
            raise InputError(f"{folder} cannot be read ({error.strerror}).") from None
    if not files:
        fault = f"holds no {kind.noun}s"
        if unsupported:
            fault += f" of a type that deepwitness reads, only {first_and_count(unsupported)}"
        raise InputError(f"{root} {fault}.\nGive a folder of {kind.formats} files.")
    notes = []
    if unsupported:
        examples = first_and_count(unsupported)
        notes.append(f"Images of a type that cannot be read are left out: {examples}.")
    if repeated:
        notes.append(f"Links that repeat a folder are left out: {first_and_count(repeated)}.")
    # As in torchvision, the order is by class folder, then by the folder within it, then by name.
    files.sort(key=lambda file: (file.rpartition("/")[0].partition("/")[::2], file))
    return files, subfolders, notes


def _labels_from_subfolders(folder: Path, files: list[str], kind: FileKind) -> list[str]:
    if loose := [file for file in files if "/" not in file]:
        raise InputError(
            f"{folder} has {kind.noun}s both in subfolders ({files[-1]}) and beside them "
            f"({first_and_count(loose)}).\n"
            "Move each into the folder of its class, or pass --labels FILE."
        )
    subfolders = [file.partition("/")[0] for file in files]
    splits = sorted(name for name in set(subfolders) if name.lower() in _NOT_CLASSES)
    # One such name among others may be a class: `train` is also a vehicle.
    if len(splits) >= min(len(set(subfolders)), 2):
        raise InputError(
            f"the subfolders of {folder} ({', '.join(splits)}) are not classes.\n"
            f"Give one of them, such as {folder / splits[0]}."
        )
    return [name.strip() for name in subfolders]


def _find_label_file(
    folder: Path, files: list[str], label: str | None, notes: list[str], kind: FileKind
) -> Path | None:
    """Return the label file in the folder, if there is one, and add to `notes`."""
    tables = sorted(file for file in folder.iterdir() if file.name.lower() in _LABEL_FILES)
    if not tables:
        return None
    table = tables[0]
    if len(tables) > 1:
        raise InputError(
            f"{folder} has both {table.name} and {tables[1].name}.\nChoose one with --labels."
        )
    if label is None and all("/" in file for file in files):
        # Beside class folders, it is often a mere list of the classes.
        index = FileIndex(folder, files, table, kind)
        if not any(index.count_named(cells) for cells in text_columns(table)[1]):
            notes.append(f"{table.name} names no {kind.noun}, so the subfolders give the labels.")
            return None
    notes.append(f"The labels come from {table.name}.")
    return table
