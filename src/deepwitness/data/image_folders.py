"""Which images a folder holds, and where their labels come from."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data.image_labels import IMAGES, FileKind, Index, from_table, some
from deepwitness.data.labels import is_number
from deepwitness.data.tables.reading import text_columns

_UNREAD = re.compile(r"\.(hei[cf]|avif|svg|jp2|jxl|dcm|exr|psd|tga|dng|cr2|nef)$", re.IGNORECASE)
_LABEL_FILES = ("labels.csv", "labels.tsv", "labels.txt")
_NOT_CLASSES = {"train", "training", "test", "testing", "val", "valid", "validation", "images"}


@dataclass(frozen=True)
class Found:
    folder: Path
    files: list[str]
    labels: list[str] | None
    label_names: tuple[str, ...]
    notes: list[str]


def find_images(
    path: Path, labels: Path | None, label: str | None, kind: FileKind = IMAGES
) -> Found:
    """The images in a folder, or the one at `path`, with their labels. Or another `kind`."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some errors)
        raise InputError(f"{path} does not exist.\nCheck the path of the data.")
    classes: list[str] = []
    notes: list[str] = []
    if single := not path.is_dir():
        folder, files = path.parent, [path.name]
    else:
        folder, (files, classes, notes) = path, _walk(path, kind)
        labels = labels or _own_label_file(folder, files, label, notes, kind)
    if labels is not None:
        texts, names = from_table(labels, label, Index(folder, files, labels, kind), single, notes)
        if all(map(is_number, names)):
            names = set()  # Unlike the names of folders, these are plain numbers.
    elif label is not None:
        raise InputError(
            f"--label {label} names a column, but {path} has no label file.\n"
            "Pass one with --labels, or leave --label out."
        )
    elif any("/" in file for file in files):
        texts, names = _from_folders(folder, files, kind), {name.strip() for name in classes}
    else:
        texts, names = None, set()
    return Found(folder, files, texts, tuple(sorted(names)), notes)


def _walk(root: Path, kind: FileKind) -> tuple[list[str], list[str], list[str]]:
    """The images, the top folders, and notes on what was passed over."""
    files, unread, links, classes = [], [], [], []
    queue, seen = [root], {root.resolve(), *root.resolve().parents}
    for folder in queue:  # Breadth first and links last, so that a folder keeps its real place.
        try:
            for entry in sorted(folder.iterdir(), key=lambda entry: (entry.is_symlink(), entry)):
                name = entry.relative_to(root).as_posix()
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    continue
                if entry.is_dir() and (real := entry.resolve()) not in seen:
                    seen.add(real)
                    queue.append(entry)
                    classes += [name] if folder == root else []
                elif entry.is_dir():
                    links.append(name)
                elif kind.names.search(name):
                    files.append(name)
                elif kind is IMAGES and _UNREAD.search(name):
                    unread.append(name)
        except OSError as error:
            raise InputError(f"{folder} cannot be read ({error.strerror}).") from None
    if not files:
        only = f" of a type that deepwitness reads, only {some(unread)}" if unread else ""
        raise InputError(
            f"{root} holds no {kind.noun}s{only}.\nGive a folder of {kind.formats} files."
        )
    passed = {"Images of a type that cannot be read": unread, "Links that repeat a folder": links}
    notes = [f"{what} are left out: {some(names)}." for what, names in passed.items() if names]
    files.sort(key=lambda file: (file.rpartition("/")[0].partition("/")[::2], file))
    return files, classes, notes


def _from_folders(folder: Path, files: list[str], kind: FileKind) -> list[str]:
    if loose := [file for file in files if "/" not in file]:
        raise InputError(
            f"{folder} has {kind.noun}s both in subfolders ({files[-1]}) and beside them "
            f"({some(loose)}).\nMove each into the folder of its class, or pass --labels FILE."
        )
    tops = [file.partition("/")[0] for file in files]
    splits = sorted(top for top in set(tops) if top.lower() in _NOT_CLASSES)
    # Among other names, one alone is a class: a train is also a vehicle.
    if len(splits) >= min(len(set(tops)), 2):
        raise InputError(
            f"the subfolders of {folder} ({', '.join(splits)}) are not classes.\n"
            f"Give one of them, such as {folder / splits[0]}."
        )
    return [top.strip() for top in tops]


def _own_label_file(
    folder: Path, files: list[str], label: str | None, notes: list[str], kind: FileKind
) -> Path | None:
    tables = sorted(file for file in folder.iterdir() if file.name.lower() in _LABEL_FILES)
    if not tables:
        return None
    if len(tables) > 1:
        raise InputError(
            f"{folder} has both {tables[0].name} and {tables[1].name}.\nChoose one with --labels."
        )
    if label is None and all("/" in file for file in files):
        # Beside class folders, it is often a mere list of the classes.
        index = Index(folder, files, tables[0], kind)
        if not any(index.named(cells) for cells in text_columns(tables[0], hint=None)[1]):
            notes.append(
                f"{tables[0].name} names no {kind.noun}, so the subfolders give the labels."
            )
            return None
    notes.append(f"The labels come from {tables[0].name}.")
    return tables[0]
