"""Finding for each picture the label file, or the entry of a COCO file, that bears its name."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from itertools import product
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
    since they change when a data set is copied, or where another split has the same picture names.
    """
    ours = [_Name.of(picture.absolute().as_posix()) for picture in pictures]
    theirs = [_Name.of(name) for name in names]
    our_stems, their_stems = _by_stem(ours), _by_stem(theirs)
    ending, folder_distance = _common_ending(ours, their_stems), cache(_folder_distance)
    paired: list[int | None] = [None] * len(pictures)
    namesake = None
    for stem, rows in our_stems.items():
        distances = {
            (row, index): (
                folder_distance(ours[row].folders, theirs[index].folders),
                ours[row].file != theirs[index].file,
            )
            for row, index in product(rows, their_stems.get(stem + ending, ()))
        }
        least, owners = min(distances.values(), default=None), dict[int, int]()
        for row, index in (pair for pair, distance in distances.items() if distance == least):
            if (earlier := paired[row]) is not None:
                raise InputError(
                    f"{origin} has several labels for {pictures[row]}: {names[earlier]} and "
                    f"{names[index]}.\nGive only the labels of these pictures."
                )
            if owners.setdefault(index, row) != row:
                raise InputError(
                    f"{names[index]} in {origin} could belong to {pictures[owners[index]]} or to "
                    f"{pictures[row]}.\nGive each picture a name of its own."
                )
            if (other := _namesake(pictures[row], theirs[index])) is None:
                paired[row] = index
            namesake = namesake or other
    if namesake and all(index is None for index in paired):
        raise InputError(
            f"{origin} labels {namesake}, which is in another split than {pictures[0]}.\n"
            "Give the labels of these pictures."
        )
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


def _by_stem(names: Sequence[_Name]) -> dict[str, list[int]]:
    by_stem: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        by_stem.setdefault(name.stem, []).append(index)
    return by_stem


def _folder_distance(ours: tuple[str, ...], theirs: tuple[str, ...]) -> int:
    """Return how many folders only one of two paths has. It is the same for all true pairs."""
    return len(ours) + len(theirs) - 2 * (Counter(ours) & Counter(theirs)).total()


def _namesake(picture: Path, label: _Name) -> Path | None:
    """Return the picture of the same name in the label's split, if that is another split."""
    theirs = next(filter(split_of, label.folders[:2]), None)
    for folder in picture.absolute().parents[:2] if theirs else ():
        if split_of(folder.name) not in (None, split_of(str(theirs))):
            other = folder.with_name(str(theirs)) / picture.absolute().relative_to(folder)
            return other if other.exists() else None
    return None
