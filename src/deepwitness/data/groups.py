"""Dividing inputs into groups by the cells of a column, for `--by`."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.tables.cells import NUMBERS, CellKind, cell_kind, to_numbers

EMPTY = "(empty)"
MOST_NUMBERS = 20
"""A numeric column with more values is cut into bins."""
BINS = 5
MOST_GROUPS = 1000


@dataclass(frozen=True)
class Grouping:
    """Named groups of inputs. They overlap if an input can have several classes."""

    column: str
    names: list[str]
    members: Array
    """Shape (2, K): the positions of inputs, and below each the index of a group that it is in."""

    @classmethod
    def of_codes(cls, column: str, names: Sequence[str], codes: Array) -> Self:
        """Return the groups for one index into `names` per input, without those that are empty."""
        present, groups = np.unique(codes, return_inverse=True)
        members = np.stack([np.arange(len(codes)), groups]).astype(np.int64)
        return cls(column, [names[code] for code in present], members)


def group_cells(column: str, cells: Sequence[str], commas_are_decimal: bool = False) -> Grouping:
    """Return a group for each value, or bins of about equal size for numbers with many values.

    `commas_are_decimal` settles a column whose cells all read both ways, as 1,250 does.
    """
    counts = Counter(cells)
    kinds = {cell: cell_kind(cell) for cell in counts}
    filled = [cell for cell, _ in counts.most_common() if kinds[cell] is not CellKind.GAP]
    numbers = [cell for cell in filled if kinds[cell] in NUMBERS]
    is_numeric = all(kinds[cell] in NUMBERS | {CellKind.NO_VALUE} for cell in filled)
    present = set(kinds.values())
    if numbers and is_numeric and not {CellKind.POINT, CellKind.COMMA} <= present:
        has_commas = commas_are_decimal and CellKind.POINT not in present
        mark = "," if CellKind.COMMA in present or has_commas else "."
        names, codes = _by_number(numbers, to_numbers(numbers, mark), counts)
    else:
        names, codes = _by_text(filled)
    if len(names) > MOST_GROUPS:
        raise InputError(
            f"--by {column} has {len(names):,} different values, and the limit is "
            f"{MOST_GROUPS:,}.\nName a column whose values repeat."
        )
    of_inputs = np.array([codes.get(cell, len(names)) for cell in cells])
    return Grouping.of_codes(column, [*names, EMPTY], of_inputs)


def combined(groupings: Sequence[Grouping]) -> Grouping:
    """Return a group for each combination of these columns' groups that occurs."""
    codes = np.stack([grouping.members[1] for grouping in groupings], axis=1)
    combinations, of_inputs = np.unique(codes, axis=0, return_inverse=True)
    names = [
        " & ".join(grouping.names[code] for grouping, code in zip(groupings, row, strict=True))
        for row in combinations
    ]
    column = " & ".join(grouping.column for grouping in groupings)
    return Grouping.of_codes(column, names, of_inputs.ravel())


def _by_text(cells: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Return the groups' names, and each cell's group. The commonest spelling comes first."""
    keys = {cell: _plain(cell) for cell in cells}
    name_by_key: dict[str, str] = {}
    for cell, key in keys.items():
        name_by_key.setdefault(key, cell)
    code_by_key = {key: code for code, key in enumerate(sorted(name_by_key))}
    names = [name_by_key[key] for key in code_by_key]
    return names, {cell: code_by_key[key] for cell, key in keys.items()}


def _plain(cell: str) -> str:
    """Return a cell without what differs between spellings: case, spaces and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).removesuffix(".")


def _by_number(
    cells: Sequence[str], values: Array, counts: Counter[str]
) -> tuple[list[str], dict[str, int]]:
    """Return the groups' names, and each cell's group. A bin is named by its extreme cells."""
    distinct, first_cells, groups = np.unique(values, return_index=True, return_inverse=True)
    names = [cells[index].removesuffix(".0") for index in first_cells]
    if len(distinct) > MOST_NUMBERS:
        sizes = np.bincount(groups, [counts[cell] for cell in cells])
        bins = _bins(sizes.tolist())
        ends = [np.flatnonzero(bins == index)[[0, -1]] for index in range(bins[-1] + 1)]
        names = [
            names[low] if low == high else f"{names[low]} to {names[high]}" for low, high in ends
        ]
        groups = bins[groups]
    return names, dict(zip(cells, groups.tolist(), strict=True))


def _bins(sizes: Sequence[float]) -> Array:
    """Return the bin of each value, given how often each occurs, in ascending order of value.

    A bin takes its share of the inputs that are left, so one very common value, such as 0, does not
    leave the others without bins.
    """
    bins, current, filled, left = [], 0, 0.0, math.fsum(sizes)
    for size in sizes:
        if filled and current < BINS - 1 and filled + size / 2 > left / (BINS - current):
            current, filled, left = current + 1, 0.0, left - filled
        filled += size
        bins.append(current)
    return np.array(bins)
