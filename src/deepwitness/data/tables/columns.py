"""A table's columns, the features that the model sees for them, and finding a column by name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, unknown_name

Value: TypeAlias = str | int | float | bool | None
"""This is the content of a cell. None is a missing value."""

MISSING = "?"
"""This is the name of a missing value."""


@dataclass(frozen=True)
class Column:
    """A column of numbers is one feature. One of text is a one-hot feature per category."""

    name: str
    """This is the name in the header, or the column's index if there is none."""
    place: int
    """This is the column's index in the file, from 0. Labels and ignored columns count too."""
    categories: tuple[str, ...] = ()
    values: tuple[Value, ...] = ()
    """A scikit-learn estimator is given this cell for each category."""
    dtype: str = ""
    """A scikit-learn estimator is given the column with this pandas type."""
    gaps: bool = False
    """If numbers are missing, a second feature is 1 in the rows that lack one."""

    @property
    def features(self) -> list[str]:
        if self.gaps:
            return [self.name, f"{self.name}={MISSING}"]
        return [f"{self.name}={category}" for category in self.categories] or [self.name]

    def cell(self, features: Array) -> Any:
        """Return the category or number that one row's features stand for, or "" for a gap."""
        if self.categories:
            code = features.argmax()
            value = self.values[code] if self.values else self.categories[code]
            # To an estimator " Private" is not "Private", so its text keeps its padding.
            if isinstance(value, str):
                return value
            return "" if value is None else self.categories[code]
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
    """Return the indices of each column's features."""
    starts = accumulate((len(column.features) for column in columns), initial=0)
    return [range(start, stop) for start, stop in pairwise(starts)]


def stored_columns(data: dict[str, Any]) -> tuple[Column, ...]:
    """Return the columns in a suite's description of its data."""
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
    """Return a name without the differences that people do not mean: case, padding, underscores."""
    return " ".join(name.replace("_", " ").split()).casefold()


def matching(query: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the names that equal the query, or else do so in their `plain` form."""
    for normalised in (str.strip, plain):
        key = normalised(query)
        if indices := [index for index, name in enumerate(names) if normalised(name) == key]:
            return indices
    return []


def find_column(query: str, names: Sequence[str], flag: str) -> int:
    """Return the index of the column that the option `flag` gives by its name or its index."""
    indices = matching(query, names)
    if len(indices) == 1:
        return indices[0]
    if indices:
        raise InputError(
            f"{flag} {query} could mean columns {' or '.join(map(str, indices))}.\n"
            "Give the column's index, counting from 0."
        )
    try:
        return range(len(names))[int(query)]
    except (ValueError, IndexError):
        raise unknown_name(f"column for {flag}", query, names) from None
