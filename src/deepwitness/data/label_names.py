"""Comparing labels with the names of a model's classes, however they are spelled."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from deepwitness.data.tables.columns import plain

_WORDNET_ID = re.compile(r"(n\d{8})[,:\s]\s*(.+)")
ASK_FOR_CLASSES = (
    "List all classes with --classes, in the order of the model's outputs: as a,b,c, or in a file "
    "with one class a line."
)


def is_number(text: str) -> bool:
    return "_" not in text and _parse_number(text) is not None


def class_key(name: str) -> str:
    """Return what two spellings of one label have in common, such as `>50K.` and ` >50k`."""
    text = plain(unicodedata.normalize("NFKC", name)).removesuffix(".")
    number = _parse_number({"true": "1", "false": "0"}.get(text, text))
    return text if number is None else repr(number)


def _parse_number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


def places(labels: list[str], names: Sequence[str]) -> list[int | None]:
    """Return each label's index among the names, or None if it matches none or several."""
    return [match[0] if len(match) == 1 else None for match in closest_names(labels, names)]


def closest_names(labels: list[str], names: Sequence[str]) -> list[list[int]]:
    """Return for each label the indices of the names that it matches most closely.

    A name may start with a WordNet id and list synonyms, as in `n01440764 tench, Tinca tinca`. A
    match in the same case is closer than one in another, since ImageNet has both `Cardigan`, a dog,
    and `cardigan`. After that, a first name is closer than a later synonym.
    """
    whole, first, later = zip(*map(_aliases, names), strict=True) if names else ((), (), ())
    levels = [
        (key, _index_by_key(key, aliases))
        for key, aliases in (
            (composed, whole),
            (composed, first),
            (composed, later),
            (class_key, first),
            (class_key, later),
        )
    ]
    return [
        next((sorted(index[key(label)]) for key, index in levels if key(label) in index), [])
        for label in labels
    ]


def _aliases(name: str) -> tuple[list[str], list[str], list[str]]:
    """Return three lists of a name's spellings, from the closest match to the loosest.

    They are the whole name with and without its id, those and the first synonym, and the other
    synonyms.
    """
    with_id = _WORDNET_ID.fullmatch(name)
    whole = [name, *with_id.groups()] if with_id else [name]
    first, *later = whole[-1].split(", ")
    return whole, [*whole, first], later


def _index_by_key(key: Callable[[str], str], aliases: Iterable[list[str]]) -> dict[str, set[int]]:
    by_key: dict[str, set[int]] = {}
    for index, spellings in enumerate(aliases):
        for spelling in spellings:
            by_key.setdefault(key(spelling), set()).add(index)
    return by_key


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def decomposed(name: str) -> str:
    """Return the name as macOS stores it, with each accent after its letter."""
    return unicodedata.normalize("NFD", name)


def natural_key(name: str) -> list[str | int]:
    """Return a key that sorts `class2` before `class10`."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)]


def are_numbered_names(names: Sequence[str]) -> bool:
    """Return whether the names only number the outputs, as `0` or `LABEL_0` do."""
    return all(
        class_key(re.sub(r"^LABEL_", "", name)) == class_key(str(index))
        for index, name in enumerate(names)
    )
