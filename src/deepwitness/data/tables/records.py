"""Splitting the lines of a delimited text file into records, which are rows of text cells.

pandas does the parsing. Each record keeps its line number and its own number of cells, so that a
message can point to a row that is too short or too long.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from deepwitness.core.errors import InputError, first_line
from deepwitness.data.tables.cells import IMAGE_SUFFIX, NUMBERS, cell_kind

BLANKS = " "
"""As a separator, this stands for any run of blanks."""
CHUNK_CELLS = 2**19
"""This limits the cells that are parsed at once. Each column of a chunk has a fixed cost."""
SPARE_CELLS = 8
"""A row may have this many more cells than the file's first rows, as stray separators give it."""

_SEPARATOR_LINE = re.compile(r'"?sep=([,;\t|:])"?[,;\s]*', re.IGNORECASE)  # Excel's `sep=;`.
_IMAGE_AND_LABEL = re.compile(rf'([^,;\t|"]*?{IMAGE_SUFFIX}) +([^,;|\s].*)')


class Record(NamedTuple):
    line: int
    """The record starts on this line, counted from 1."""
    cells: list[str]


def find_separator(lines: Sequence[str]) -> str:
    """Return the separator that splits most of a file's first lines into equally many cells."""
    if declared := _SEPARATOR_LINE.fullmatch(lines[0]):
        return declared[1]
    if sum(bool(_IMAGE_AND_LABEL.match(line)) for line in lines) * 2 >= len(lines):
        return BLANKS
    # The comma loses a tie, because decimal commas can split lines evenly too.
    even_lines = {
        separator: max(count_widths(lines, separator).values(), default=0) for separator in "\t;|,"
    }
    best = max(even_lines, key=even_lines.__getitem__)
    if even_lines[best] * 3 >= len(lines):
        return best
    # Words with blanks between them are one label, so only numbers show that blanks separate.
    numeric = sum(sum(cell_kind(word) in NUMBERS for word in line.split()) >= 2 for line in lines)
    return BLANKS if numeric * 2 >= len(lines) else ","


def count_widths(lines: Sequence[str], separator: str) -> Counter[int]:
    """Count the rows that a separator splits, by their number of cells."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # Parsing reports it, with the line.
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths.update(len(cells) for cells in rows if len(cells) > 1)
    return widths


@dataclass(frozen=True)
class Records:
    """The records of one file that are not blank, with their cells stripped."""

    name: str
    read_lines: Callable[[], Generator[str, None, None]]
    separator: str
    width: int
    """This is the greatest number of cells among the file's first rows."""
    verbatim: bool
    """This keeps the line ends within a cell, as texts need it."""

    def read(self, chunk_size: int | None = None) -> Iterator[Record]:
        """Yield the records from the start. pandas parses `chunk_size` rows at a time."""
        if self.separator == BLANKS:
            records = (_split_at_blanks(*numbered) for numbered in enumerate(self.read_lines(), 1))
        else:
            with closing(self.read_lines()) as lines:
                start = 2 if _SEPARATOR_LINE.fullmatch(next(lines)) else 1
            records = self._parse(start, chunk_size or min(CHUNK_CELLS // self.width + 16, 2048))
        return (record for record in records if any(record.cells))

    def _parse(self, start: int, chunk_size: int) -> Generator[Record, None, None]:
        """Yield the records from line `start` on."""
        import pandas

        with closing(self.read_lines()) as lines:
            # From long first rows pandas would infer an index, so it is given two blank ones.
            stream = _LineStream(chain("\n\n", islice(lines, start - 1, None)))
            line = start - 2
            # Only this engine keeps missing and empty cells apart, and refuses stray quotes.
            chunks = pandas.read_csv(
                stream,
                engine="python",
                sep=self.separator,
                names=range(self.width + SPARE_CELLS),
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=chunk_size,
            )
            try:
                for chunk in chunks:
                    for row in chunk.to_numpy().tolist():
                        cells = row[: row.index(None)] if row[-1] is None else row
                        line_ends = "".join(cells).count("\n")
                        if line_ends:
                            cells = self._with_line_ends(line, cells)
                        yield Record(line, list(map(str.strip, cells)))
                        line += 1 + line_ends
            except (pandas.errors.ParserError, csv.Error) as error:
                if chunk_size > 1:  # pandas does not say on which line the faulty row starts.
                    yield from self._parse(max(line, start), chunk_size=1)
                raise self._error(line, first_line(error)) from None

    def _with_line_ends(self, line: int, cells: list[str]) -> list[str]:
        """Return the cells of a row of several lines, unless two stray quotes joined whole rows."""
        lines = self.separator.join(cells).split("\n")
        are_rows = all(text.count(self.separator) == len(cells) - 1 for text in lines)
        # Prose has commas and semicolons of its own.
        if are_rows and (self.separator == "\t" or not self.verbatim):
            raise self._error(line, f"it joins the rows up to line {line + len(lines) - 1}")
        return cells if self.verbatim else [" ".join(cell.split()) for cell in cells]

    def _error(self, line: int, cause: str) -> InputError:
        if too_long := re.search(r"saw (\d+)", cause):
            return InputError(
                f"{self.name}, line {line} has {too_long[1]} cells, far more than the first rows.\n"
                "Delete the line, or put quotes around cells that hold a separator."
            )
        return InputError(
            f"{self.name}, line {line}: a quotation mark is unbalanced or out of place ({cause}).\n"
            'Put marks around a whole cell only, and write a mark within one as "".'
        )


class _LineStream(io.TextIOBase):
    """Lines as the file object that pandas asks for."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return next(self._lines, "")


def _split_at_blanks(number: int, line: str) -> Record:
    """Split a line at blanks, except within quotes or in `my cat.jpg red fox`."""
    if pair := _IMAGE_AND_LABEL.fullmatch(line.strip()):
        return Record(number, list(pair.groups()))
    return Record(number, [cell.strip('"') for cell in re.findall(r'"[^"]*"(?!\S)|\S+', line)])
