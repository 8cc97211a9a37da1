"""A table's columns, and the features that the model sees for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, unknown_name

Value: TypeAlias = str | int | float | bool | None
"""The content of a cell. None is a missing value."""

MISSING = "?"
"""The name of a missing value."""


@dataclass(frozen=True)
class Column:
    """A number is one feature. Text is one feature per category, of which exactly one is 1."""

    name: str
    """The header's, or without a header the column's place in the file, from 0."""
    place: int
    """In the file, from 0. The label and ignored columns have places too."""
    categories: tuple[str, ...] = ()
    values: tuple[Value, ...] = ()
    """For a scikit-learn estimator: the cell that it is given for each category."""
    dtype: str = ""
    """For a scikit-learn estimator: the name of the column's type in pandas."""
    gaps: bool = False
    """Whether numbers are missing. A second feature is then 1 in the rows that lack one."""

    @property
    def features(self) -> list[str]:
        if self.gaps:
            return [self.name, f"{self.name}={MISSING}"]
        return [f"{self.name}={category}" for category in self.categories] or [self.name]

    def cell(self, features: Array) -> Any:
        """Return the category or number that one row's features stand for, or "" for a gap."""
        if self.categories:
            code = features.argmax()
            return "" if self.values and self.values[code] is None else self.categories[code]
        return "" if self.gaps and features[1] else features[0]


def as_value(cell: Any) -> Value:
    """Return a cell of a data frame in a form that JSON can hold."""
    if isinstance(cell, np.generic) and cell.dtype.kind in "biuf":
        cell = cell.item()
    if isinstance(cell, float):
        return None if math.isnan(cell) else cell
    if isinstance(cell, str | int):
        return cell
    return None if cell is None or str(cell) in ("<NA>", "NaT") else str(cell)


def feature_names(columns: Sequence[Column]) -> list[str]:
    return [feature for column in columns for feature in column.features]


def spans(columns: Sequence[Column]) -> list[range]:
    """The indices of each column's features."""
    found, start = [], 0
    for column in columns:
        found.append(range(start, start := start + len(column.features)))
    return found


def stored_columns(data: dict[str, Any]) -> tuple[Column, ...]:
    """From a suite's description of its data."""
    return tuple(
        Column(
            entry["name"],
            entry["place"],
            tuple(entry["categories"]),
            tuple(entry.get("values", ())),
            entry.get("dtype", ""),
            entry.get("gaps", False),
        )
        for entry in data.get("columns", ())
    )


def plain(name: str) -> str:
    """A name without the differences that people do not mean: case, padding and separators."""
    return " ".join(name.replace("_", " ").split()).casefold()


def matching(wanted: str, names: Sequence[str]) -> list[int]:
    """Return the places of the names that equal `wanted`, or else do so in their `plain` form."""
    for same in (str.strip, plain):
        key = same(wanted)
        if places := [place for place, name in enumerate(names) if same(name) == key]:
            return places
    return []


def find(wanted: str, names: Sequence[str], flag: str) -> int:
    """The place of the column that a user means: by its name, or else by its index from 0."""
    places = matching(wanted, names)
    if len(places) == 1:
        return places[0]
    if places:
        raise InputError(
            f"{flag} {wanted} could mean columns {' or '.join(map(str, places))}.\n"
            "Give the column's index, counting from 0."
        )
    try:
        return range(len(names))[int(wanted)]
    except (ValueError, IndexError):
        raise unknown_name(f"column for {flag}", wanted, names) from None
