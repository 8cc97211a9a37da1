"""Finding for each picture the label file, or the entry of a COCO file, that bears its name."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from deepwitness.core.errors import InputError
from deepwitness.data.folders.label_file import IMAGES, first_and_count, normalised_path

_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?[_-]?\d*", re.IGNORECASE)
_ENDING = re.compile(r"[_.-][A-Za-z][\w.-]*")


class _Name(NamedTuple):
    folders: tuple[str, ...]
    """The innermost folder comes first."""
    file: str
    stem: str

    @classmethod
    def of(cls, path: str) -> "_Name":
        file, *folders = reversed(PurePosixPath(normalised_path(path)).parts or [""])
        return cls(tuple(folders), file, IMAGES.suffix.sub("", file))


def pair_names(pictures: Sequence[Path], names: Sequence[str], origin: Path) -> list[int | None]:
    """Return for each picture the index of its name, or None if it has none.

    Pictures and names are paired by their stems. Folders decide only where a stem is repeated,
    since they change when a data set is copied.
    """
    entries = [_Name.of(name) for name in names]
    by_stem: dict[str, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        by_stem[entry.stem].append(index)
    own_names = [_Name.of(picture.absolute().as_posix()) for picture in pictures]
    ending = _common_ending(own_names, by_stem.keys())
    claims: dict[int, list[tuple[tuple[int, ...], int]]] = defaultdict(list)
    for row, name in enumerate(own_names):
        indices = by_stem.get(name.stem + ending, [])
        ranked = sorted(((_closeness(name, entries[i]), i) for i in indices), reverse=True)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise InputError(
                f"{origin} has several labels for {pictures[row]}: {names[ranked[1][1]]} and "
                f"{names[ranked[0][1]]}.\nGive only the labels of these pictures."
            )
        if ranked:
            claims[ranked[0][1]].append((ranked[0][0], row))
    paired: list[int | None] = [None] * len(pictures)
    for index, claimants in claims.items():
        (closeness, row), *others = sorted(claimants, reverse=True)
        if others and others[0][0] == closeness:
            raise InputError(
                f"{names[index]} in {origin} could belong to {pictures[others[0][1]]} or to "
                f"{pictures[row]}.\nGive each picture a name of its own."
            )
        _require_same_split(own_names[row], entries[index], pictures[row], origin)
        paired[row] = index
    return paired


def pair_files(pictures: Sequence[Path], files: Sequence[Path], origin: Path) -> list[Path | None]:
    """Return each picture's label file, such as `a.txt` or `a.jpg.txt` for `a.jpg`, or None."""
    names = [file.absolute().with_suffix("").as_posix() for file in files]
    return [None if at is None else files[at] for at in pair_names(pictures, names, origin)]


def require_all(
    pictures: Sequence[Path], paired: Sequence[object], origin: Path, noun: str
) -> None:
    """Refuse pictures that have been `paired` with nothing. `noun` says what they lack."""
    if missing := [
        str(file) for file, label in zip(pictures, paired, strict=True) if label is None
    ]:
        raise InputError(
            f"{origin} has no {noun} for {first_and_count(missing)}.\n"
            "Give the labels of these pictures, or remove the pictures that have none."
        )


def surplus_notes(origin: Path, labelled: int, pictures: int) -> list[str]:
    """Return a note if the labels cover more pictures than the data has."""
    if labelled <= pictures:
        return []
    return [f"{origin.name} labels {labelled:,} pictures, of which the data has {pictures:,}."]


def split_of(folder: str) -> str | None:
    """Return `train`, `val` or `test` for a folder with a name such as `val2017`."""
    return found[1].lower() if (found := _SPLIT.fullmatch(folder)) else None


def _common_ending(pictures: Sequence[_Name], stems: Collection[str]) -> str:
    """Return what the labels add to the pictures' stems, if anything, as in `a_mask.png`."""
    if any(picture.stem in stems for picture in pictures):
        return ""
    first = pictures[0].stem
    endings = [stem.removeprefix(first) for stem in stems if stem.startswith(first)]
    endings = [ending for ending in endings if _ENDING.fullmatch(ending)]
    return endings[0] if len(endings) == 1 else ""


def _closeness(picture: _Name, label: _Name) -> tuple[int, ...]:
    shared = set(picture.folders) & set(label.folders)
    innermost = takewhile(bool, map(eq, picture.folders, label.folders))
    return len(shared), sum(innermost), picture.file == label.file


def _require_same_split(name: _Name, label: _Name, picture: Path, origin: Path) -> None:
    """Refuse the labels of another split, whose files are often numbered in the same way."""
    ours, theirs = (set(map(split_of, each.folders[:2])) - {None} for each in (name, label))
    if ours and theirs and not ours & theirs:
        raise InputError(
            f"{picture} is in the split {ours.pop()}, but its label in {origin} is in the split "
            f"{theirs.pop()}.\nGive the labels of these pictures."
        )
