"""The first pass over a table, which finds what each column holds and how numbers are written."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.data.tables.cells import NUMBERS, CellKind, cell_kind, digit_patterns
from deepwitness.data.tables.sheet import Cells, Sheet, as_text, quoted

MAX_CATEGORIES = 10_000
"""This limits the categories of one column."""


class Cell(NamedTuple):
    """A cell that a message can point to. Cells sort by their line."""

    line: int
    location: str
    text: str

    def __str__(self) -> str:
        return f"{self.location} holds {quoted(self.text)}"


@dataclass
class Profile:
    """What one column of one table holds."""

    sheet: Sheet
    index: int
    one_hot: bool
    """This is true if the user said that the column holds categories."""
    is_label: bool
    decimal_mark: str = "."
    kinds: Counter[CellKind] = field(default_factory=Counter)
    examples: dict[CellKind, Cell] = field(default_factory=dict)
    """This holds the first cell of each kind."""
    spellings: Counter[str] = field(default_factory=Counter)
    """This counts each text, unless the column holds numbers or too many different texts."""
    first_lines: dict[str, int] = field(default_factory=dict)
    """Each spelling comes first on this line."""

    @property
    def name(self) -> str:
        return self.sheet.names[self.index]

    @property
    def location(self) -> str:
        return f"{self.sheet.name}, column {self.name!r}"

    @property
    def one_hot_remedy(self) -> str:
        return f"Pass --one-hot {shlex.quote(self.name)}"

    def count(self, kinds: Collection[CellKind]) -> int:
        return sum(self.kinds[kind] for kind in kinds)

    def first(self, kinds: Collection[CellKind]) -> Cell | None:
        """Return the first cell that is of one of these kinds."""
        return min((cell for kind, cell in self.examples.items() if kind in kinds), default=None)

    def cell(self, line: int, text: str) -> Cell:
        return Cell(line, self.sheet.describe_cell(line, self.index), text)

    def add(self, lines: Sequence[int], cells: Cells) -> None:
        """Count a chunk of the column's cells, which come from these lines."""
        if isinstance(cells, np.ndarray) and not self.one_hot and np.isfinite(cells).all():
            self.kinds[CellKind.PLAIN] += len(cells)
            self.examples.setdefault(CellKind.PLAIN, self.cell(lines[0], str(cells[0])))
            return
        texts = as_text(cells)
        patterns = digit_patterns(texts)
        for pattern, count in Counter(patterns).items():
            kind = cell_kind(pattern)
            self.kinds[kind] += count
            if kind not in self.examples:
                row = patterns.index(pattern)
                self.examples[kind] = self.cell(lines[row], texts[row])
        has_room = self.is_label or len(self.spellings) <= MAX_CATEGORIES
        if has_room and (self.one_hot or NUMBERS.isdisjoint(self.kinds)):
            self.spellings.update(texts)
            for text, line in zip(texts, lines, strict=True):
                self.first_lines.setdefault(text, line)


Profiles: TypeAlias = Mapping[int, Profile]
"""These are one table's profiles, by the column's index in the training table if there is one."""


def fill_profiles(sheet: Sheet, profiles: Mapping[int, Profile]) -> list[str]:
    """Read a sheet into profiles that are keyed by its own column indices, and return notes."""
    for lines, columns in sheet.chunks(list(profiles)):
        for index, profile in profiles.items():
            profile.add(lines, columns[index])
    # A cell such as "1,2" among words says nothing about the numbers.
    numeric = [each for each in profiles.values() if each.count(NUMBERS) * 2 >= each.kinds.total()]
    decimal_mark, notes = _find_decimal_mark(sheet, numeric)
    for profile in profiles.values():
        profile.decimal_mark = decimal_mark
    return notes


def _find_decimal_mark(sheet: Sheet, profiles: Sequence[Profile]) -> tuple[str, list[str]]:
    """Return the decimal mark of a whole file and notes, or refuse a file that does not show it."""

    def first(kind: CellKind) -> Cell | None:
        return min(filter(None, (profile.first([kind]) for profile in profiles)), default=None)

    point, comma = first(CellKind.POINT), first(CellKind.COMMA)
    either_point, either_comma = first(CellKind.EITHER_POINT), first(CellKind.EITHER_COMMA)
    if point and comma:
        raise InputError(
            f"{comma}, but {point}: their decimal marks differ.\n"
            "Write every number with a decimal point, and without thousands separators."
        )
    if not point and not comma:
        # Semicolons are what spreadsheets write where the comma is the decimal mark.
        doubtful = either_point if sheet.separator == ";" else either_comma
        if doubtful:
            digits = doubtful.text.replace(",", ".")
            raise InputError(
                f"{doubtful}, which could be {digits} or {digits.replace('.', '')}, and no other "
                "number settles it.\n"
                "Remove the thousands separators, or add a 0 to the end if these are decimals."
            )
        comma = either_comma
    notes = [f"{sheet.short_name} has decimal commas, as in {comma.text}."] if comma else []
    if grouped := either_point if comma else either_comma:
        notes.append(
            f"In {sheet.short_name}, {grouped.text} is read as having a thousands separator."
        )
    return "," if comma else ".", notes
