"""`Sheet`: a table's cells before they are interpreted, whatever kind of source they come from."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array

Cells: TypeAlias = Sequence[str] | Array
"""A column's cells are stripped text, or numbers where the source stores them as such."""
Chunk: TypeAlias = tuple[Sequence[int], Mapping[int, Cells]]
"""A chunk of rows is the line number of each, and the cells of some columns by their indices."""

_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")


@dataclass(frozen=True)
class Sheet:
    name: str
    names: list[str]
    """These are the columns' names, or their indices as text if there is no header."""
    chunks: Callable[[Sequence[int]], Iterator[Chunk]]
    """This reads the columns with the given indices, from the first row on."""
    frame: Callable[..., Any]
    """This returns the whole table as a DataFrame. A text file takes `read_csv`'s options."""
    notes: Sequence[str] = ()
    separator: str = ""
    """This is empty unless the source is a text file."""
    index_names: Sequence[str] = ()
    """The source itself declares these columns to be its row index."""

    @property
    def short_name(self) -> str:
        return PurePath(self.name).name

    @property
    def has_names(self) -> bool:
        return not all(self.names[index].isdigit() for index in self.data_columns)

    @property
    def data_columns(self) -> list[int]:
        """Return the indices of all columns but a row index that pandas wrote."""
        return [
            index
            for index, name in enumerate(self.names)
            if not _PANDAS_INDEX.fullmatch(name) and name not in self.index_names
        ]

    def describe_cell(self, line: int, column: int) -> str:
        row = f"line {line}" if self.separator else f"row {line} (from 0)"
        return f"{self.name}, {row}, column {self.names[column]!r}"


def chunk_rows(width: int) -> int:
    """Return the rows in a chunk. Narrow tables have a limit too: a column can be many features."""
    return min(max(2**17 // max(width, 1), 16), 2048)


def as_text(cells: Cells) -> Sequence[str]:
    if isinstance(cells, np.ndarray):
        return ["" if cell == "nan" else cell for cell in cells.astype(str).tolist()]
    return cells


def quoted(cell: str) -> str:
    """Return a cell as a message shows it."""
    return repr(cell if len(cell) <= 40 else cell[:37] + "...") if cell else "nothing"


def listed(names: Sequence[str]) -> str:
    """Return up to eight names for a message, and the number of the others."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
