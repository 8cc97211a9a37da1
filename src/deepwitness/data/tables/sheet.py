"""What every kind of table is turned into: named columns of cells, a chunk at a time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array

Cells: TypeAlias = Sequence[str] | Array
"""Stripped text without line breaks, or numbers where the source stores them as such."""
Chunk: TypeAlias = tuple[Sequence[int], Mapping[int, Cells]]
"""The line of each row, and the cells of the wanted columns by their places."""

_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")


@dataclass(frozen=True)
class Sheet:
    name: str
    names: list[str]
    """Without a header, the places as text."""
    chunks: Callable[[Sequence[int]], Iterator[Chunk]]
    """Reads the columns at the given places, from the start."""
    frame: Callable[..., Any]
    """Returns the whole table as a pandas DataFrame. A text file takes `read_csv`'s options."""
    notes: Sequence[str] = ()
    separator: str = ""
    """Empty unless the source is a text file."""
    row_names: Sequence[str] = ()
    """Columns that the source itself declares to be its index."""

    @property
    def title(self) -> str:
        """The name, short enough for notes."""
        return PurePath(self.name).name

    @property
    def named(self) -> bool:
        return not all(self.names[place].isdigit() for place in self.places)

    @property
    def places(self) -> list[int]:
        """Of all columns but an index that pandas wrote."""
        return [
            place
            for place, name in enumerate(self.names)
            if not _INDEX.fullmatch(name) and name not in self.row_names
        ]

    def where(self, line: int, place: int) -> str:
        row = f"line {line}" if self.separator else f"row {line} (from 0)"
        return f"{self.name}, {row}, column {self.names[place]!r}"


def chunk_rows(width: int) -> int:
    """Narrow tables have a limit too, since one column can become many features."""
    return min(max(2**17 // max(width, 1), 16), 2048)


def as_text(cells: Cells) -> Sequence[str]:
    if isinstance(cells, np.ndarray):
        return ["" if cell == "nan" else cell for cell in cells.astype(str).tolist()]
    return cells


def quoted(cell: str) -> str:
    """A cell as a message shows it."""
    return repr(cell if len(cell) <= 40 else cell[:37] + "...") if cell else "nothing"


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
