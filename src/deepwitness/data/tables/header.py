"""Finding where a table starts in a text file, and whether it starts with a header.

A *value* is a cell that holds a number or the name of an image file, and a *word* is other text. A
header shows itself mostly by having words above values.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from deepwitness.core.errors import InputError
from deepwitness.data.tables.cells import NUMBERS, TEXTS, CellKind, cell_kind, is_image_name
from deepwitness.data.tables.columns import plain
from deepwitness.data.tables.records import Record
from deepwitness.data.tables.sheet import listed

MISTAKE_CHANCE = 0.02
"""A first row of words is a header only if data would look like it with at most this chance."""

_USUAL_NAME = re.compile(
    r"(.* )?(label|class|target|category|file|filename|path|image|id|name)(s|es)?|y (true|test)"
)
_COMMENT = re.compile(r"(#+|%|//)\s")


@dataclass(frozen=True)
class Layout:
    start: int
    """This many records stand above the table, as titles or comments."""
    width: int
    """The table has this many columns, without empty ones at the end."""
    has_header: bool


def find_layout(name: str, records: Sequence[Record], known_names: Collection[str]) -> Layout:
    """Judge a file by its first records. `known_names` are the columns that options name."""
    sample = _Sample(name, records, known_names)
    first_full = next((row for row, (_, cells) in enumerate(records) if sample.is_full(cells)), 0)
    if sample.width == 1 and (header := sample.find_single_name()):
        return Layout(header, 1, has_header=True)
    above = (cells for _, cells in records[:first_full] if not _is_comment(cells))
    if all(sum(map(_is_value, cells)) < 2 for cells in above) and sample.is_header(first_full):
        return Layout(first_full, sample.width, has_header=True)
    # With no header to mark the start, a line that is skipped could be a damaged row.
    not_titles = (row for row in range(first_full) if not sample.is_title(row, first_full))
    start = next(not_titles, first_full)
    has_header = sample.is_header(start)
    if not has_header and start and sample.is_commented_header(start - 1):
        return Layout(start - 1, sample.width, has_header=True)
    return Layout(start, sample.width, has_header)


def has_width(cells: Sequence[str], width: int) -> bool:
    """Return whether a row has this many cells, apart from empty ones at its end."""
    return len(cells) >= width and not any(cells[width:])


class _Sample:
    """A file's first records. Their later half is taken to be rows of data."""

    def __init__(self, name: str, records: Sequence[Record], known_names: Collection[str]) -> None:
        self.name, self.records = name, records
        # An index is no evidence: `--label 0` must not make a header of a row that holds a 0.
        self.known_names = {plain(text) for text in known_names if cell_kind(text.strip()) in TEXTS}
        body = [record.cells for record in records[len(records) // 2 :]]
        lengths = Counter(map(len, body))
        usual = max(lengths, key=lambda length: (lengths[length], length))
        self.width = max(_filled_width(cells) for _, cells in records if len(cells) == usual)
        rows = (cells[: self.width] for cells in body if len(cells) == usual)
        columns = list(enumerate(zip(*rows, strict=True)))
        self.filled_columns = [column for column, cells in columns if any(cells)]
        self.value_columns = {
            column
            for column, cells in columns
            if sum(map(_is_value, cells)) >= max(sum(map(_is_word, cells)), 1)
        }

    def is_full(self, cells: Sequence[str]) -> bool:
        """Return whether a row fills the table's columns. The first may be an unnamed index."""
        if not has_width(cells, self.width) or _is_comment(cells):
            return False
        return all(cells[column] for column in self.filled_columns if column > 0)

    def find_single_name(self) -> int | None:
        """Return the row that names a table's only column, if a title stands above it.

        A title has one cell too, so only a known name shows which row is the header.
        """
        names = {"label", "labels", "class", "target", *self.known_names}
        cells = [plain(record.cells[0]) for record in self.records]
        rows = [row for row, cell in enumerate(cells) if cell in names]
        if len(rows) != 1 or rows[0] > 3 or any(map(_is_value, cells[: rows[0]])):
            return None
        # A class may be called `target`, so a blank line above or numbers below must confirm it.
        row = rows[0]
        is_set_off = self.records[row].line - self.records[0].line > row
        return row if is_set_off or all(map(_is_value, cells[row + 1 :] or [""])) else None

    def is_title(self, row: int, first_full: int) -> bool:
        """Return whether a record above the first full row is a comment or a short title."""
        line, cells = self.records[row]
        filled = [cell for cell in cells if cell]
        if _is_comment(cells) or (cells[0].startswith("#") and not has_width(cells, self.width)):
            return True
        if not _is_word(filled[0]) or any(filled[0] in below for below in self._rows_below(row)):
            return False
        blank_line_follows = self.records[first_full].line - line > first_full - row
        if blank_line_follows:
            return len(filled) <= 2
        return len(filled) == 1 and self.width > 2

    def is_commented_header(self, row: int) -> bool:
        """Return whether a record is a header behind a `#`, as `numpy.savetxt` writes it."""
        cells = self.records[row].cells
        return self.width > 1 and cells[0].startswith("#") and all(cells) and self.is_header(row)

    def is_header(self, row: int) -> bool:
        """Return whether a record names the columns, and refuse the file if that is doubtful."""
        if not has_width(self.records[row].cells, self.width):
            return False
        cells, below = self.records[row].cells[: self.width], self._rows_below(row)
        if any(map(is_image_name, cells)):
            return False
        if any(plain(cell.lstrip("#")) in self.known_names for cell in cells):
            return True
        if not below:
            return not any(map(_is_value, cells))
        if _counts_up(cells) and not _counts_up(below[0]):
            return self._is_numbered_header(row, cells, below)
        columns = [Counter(map(plain, column)) for column in zip(*below, strict=True)]
        votes_for = votes_against = 0
        for column, cell in enumerate(cells):
            if column in self.value_columns:
                votes_for += _is_word(cell)
                votes_against += _is_value(cell)
            else:
                votes_against += bool(cell) and plain(cell) in columns[column]
        if votes_for or votes_against or self.value_columns:
            return votes_for > votes_against or cells == ["", "0"]  # pandas's header of a Series.
        return self._is_text_header(row, cells, columns)

    def _is_numbered_header(self, row: int, cells: list[str], below: list[list[str]]) -> bool:
        """Judge a row like 0,1,2 or label,0,1,2, which pandas writes for columns without names."""
        numbered = [column for column, cell in enumerate(cells) if cell.isdecimal()]
        from_zero = cells[numbered[0]] == "0"
        if len(numbered) >= 10 or any(_is_word(cells[column]) for column in self.value_columns):
            return True
        columns_without_integers = sum(
            all(cell_kind(other[column]) is not CellKind.PLAIN for other in below)
            for column in numbered
        )
        enough_evidence = len(below) >= 8 or (from_zero and len(numbered) >= 3)
        if columns_without_integers >= 2 and enough_evidence:
            return True
        if from_zero and not cells[0] and all(other[0] for other in below):
            return True
        words = [column for column, cell in enumerate(cells) if _is_word(cell)]
        compared = words or numbered
        recurs = any(all(other[column] == cells[column] for column in compared) for other in below)
        if not recurs and (from_zero or len(numbered) >= (3 if words else 5)):
            raise self._undecided(row)
        return False

    def _is_text_header(self, row: int, cells: list[str], columns: list[Counter[str]]) -> bool:
        """Judge a row of words above words, none of which comes again in its column."""
        if _has_usual_name(cells):
            return True
        if self.width == 1:
            # A header that is mistaken for data makes one label too many, which is refused later.
            return cells[0] in ("0", "y") and len(columns[0]) > 1
        # Good and Turing's estimate of the chance that a row brings a new value in every column.
        chance = math.prod(
            (list(column.values()).count(1) + 1) / (column.total() + 1) for column in columns
        )
        if chance > MISTAKE_CHANCE:
            raise self._undecided(row)
        return True

    def _rows_below(self, row: int) -> list[list[str]]:
        """Return the later rows, without copies of a likely header, which would make it data."""
        top = self.records[row].cells
        could_be_names = self.value_columns or (self.width > 1 and _has_usual_name(top))
        header = top if could_be_names and not any(map(_is_value, top)) else None
        rows = (cells for _, cells in self.records[row + 1 :] if cells != header)
        return [cells[: self.width] for cells in rows if has_width(cells, self.width)]

    def _undecided(self, row: int) -> InputError:
        line, cells = self.records[row]
        return InputError(
            f"{self.name}, line {line} could be a header or a row of data: {listed(cells)}.\n"
            "Start the file with a header of words, and name one of them with --label or --ignore."
        )


def _is_value(cell: str) -> bool:
    return cell_kind(cell) in NUMBERS or is_image_name(cell)


def _is_word(cell: str) -> bool:
    return cell_kind(cell) in TEXTS and not is_image_name(cell)


def _has_usual_name(cells: Sequence[str]) -> bool:
    return any(_USUAL_NAME.fullmatch(plain(cell)) for cell in cells)


def _is_comment(cells: Sequence[str]) -> bool:
    return bool(_COMMENT.match(cells[0])) and not _is_value(cells[-1])


def _filled_width(cells: Sequence[str]) -> int:
    return max(count for count, cell in enumerate(cells, 1) if cell)


def _counts_up(cells: Sequence[str]) -> bool:
    """Return whether a row's numbers go up in ones. A label column may start again at 0."""
    numbers = [cell for cell in cells if cell_kind(cell) in NUMBERS]
    if len(numbers) > 2 and numbers[0] == numbers[-1] == "0":
        numbers.pop()
    if len(numbers) < 2 or not all(cell.isdecimal() for cell in numbers):
        return False
    return all(int(cell) == int(numbers[0]) + step for step, cell in enumerate(numbers))
