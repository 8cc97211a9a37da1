"""Listing the input files in a folder, with labels from a label file or from class subfolders."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data.folders.label_file import (
    IMAGES,
    FileIndex,
    FileKind,
    first_and_count,
    read_label_file,
)
from deepwitness.data.labels import is_number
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
    labels: list[str] | None
    label_names: tuple[str, ...]
    """These are all labels or class folders, sorted, whether or not a file has them."""
    notes: list[str]


def list_files(path: Path, label_file: Path | None, label: str | None, kind: FileKind) -> Listing:
    """List the files of one kind in a folder, or the one at `path`. `label` names a column."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some errors)
        raise InputError(f"{path} does not exist.\nCheck the path of the data.")
    subfolders: list[str] = []
    notes: list[str] = []
    single_file = not path.is_dir()
    folder = path.parent if single_file else path
    if single_file:
        files = [path.name]
    else:
        files, subfolders, notes = _walk(folder, kind)
        label_file = label_file or _find_label_file(folder, files, label, notes, kind)
    if label_file is not None:
        index = FileIndex(folder, files, label_file, kind)
        labels, names = read_label_file(label_file, label, index, single_file, notes)
        if all(map(is_number, names)):
            names = set()  # Unlike the names of folders, these are plain numbers.
    elif label is not None:
        raise InputError(
            f"--label {label} names a column, but {path} has no label file.\n"
            "Pass one with --labels, or leave --label out."
        )
    elif any("/" in file for file in files):
        labels = _labels_from_subfolders(folder, files, kind)
        names = {name.strip() for name in subfolders}
    else:
        labels, names = None, set()
    return Listing(folder, files, labels, tuple(sorted(names)), notes)


def _walk(root: Path, kind: FileKind) -> tuple[list[str], list[str], list[str]]:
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
