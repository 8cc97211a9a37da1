"""Opening a CSV, TSV or other delimited text file as a `Sheet`.

A `Sheet` offers a table's column names, and its cells as text that is not yet interpreted.
"""

import io
import marshal
import re
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError, first_line
from deepwitness.data.rows import scratch_file
from deepwitness.data.tables.columns import plain
from deepwitness.data.tables.header import Layout, find_layout, has_width
from deepwitness.data.tables.records import BLANKS, Record, Records, count_widths, find_separator
from deepwitness.data.tables.sheet import Chunk, Sheet, chunk_rows, counted, quoted
from deepwitness.data.text_files import encoding_notes, find_encoding, read_lines

_SUMMARY = re.compile(
    r"((grand |sub-? ?)?totals?|sum|summe|gesamt|totale|totaal|mean|average)(:| \(.*)?", re.I
)
"""A row of totals or averages starts with such a cell."""


def delimited_sheet(path: Path, known_names: Collection[str], verbatim: bool) -> Sheet:
    """Find a file's separator and header. `known_names` are the columns that options name."""
    name, encoding = str(path), find_encoding(path)
    lines = _first_lines(read_lines(path, encoding))
    separator = find_separator(lines) if lines else ","
    widest = max(count_widths(lines, separator), default=1)
    records = Records(name, partial(read_lines, path, encoding), separator, widest, verbatim)
    sample = list(islice(records.read(len(lines) + 8), len(lines))) if lines else []
    if not sample:
        raise InputError(f"{name} is empty.\nSave or export the table again.")
    layout = find_layout(name, sample, known_names)
    top = sample[layout.start]
    first_row = layout.start + 1 if layout.has_header else layout.start

    def parse() -> Iterator[Record]:
        return _checked_rows(name, islice(records.read(), first_row, None), top, layout)

    def frame(**options: Any) -> Any:
        import pandas

        body = islice(read_lines(path, encoding), sample[first_row].line - 1, None)
        try:
            return pandas.read_csv(
                io.StringIO("".join(body)),
                sep=r"\s+" if separator == BLANKS else separator,
                header=None,
                usecols=range(layout.width),
                low_memory=False,
                **options,
            )
        except ValueError as error:
            raise InputError(
                f"pandas cannot read {name} ({first_line(error)}).\n"
                "Save it again with DataFrame.to_csv, or pass the data frame."
            ) from None

    chunks = _ParsedOnce(parse, chunk_rows(layout.width)).chunks
    notes = encoding_notes(path, encoding) + _layout_notes(path.name, top, layout)
    return Sheet(name, _column_names(top, layout), chunks, frame, notes, separator)


class _ParsedOnce:
    """Keeps the rows in a temporary file, since parsing is slow and a table is read twice."""

    def __init__(self, parse: Callable[[], Iterator[Record]], chunk_size: int) -> None:
        self._parse, self._chunk_size = parse, chunk_size
        self._file = scratch_file()
        weakref.finalize(self, self._file.close)

    def chunks(self, indices: Sequence[int]) -> Iterator[Chunk]:
        for start, stop in pairwise(self._offsets):
            self._file.seek(start)
            lines, columns = marshal.loads(self._file.read(stop - start))
            yield lines, {index: columns[index] for index in indices}

    @cached_property
    def _offsets(self) -> list[int]:
        """Parse and store all rows on first use, and return the boundaries of their chunks."""
        rows, offsets = self._parse(), [self._file.tell()]
        while chunk := list(islice(rows, self._chunk_size)):
            lines, cells = zip(*chunk, strict=True)
            self._file.write(marshal.dumps((lines, list(zip(*cells, strict=False)))))
            offsets.append(self._file.tell())
        return offsets


def _first_lines(lines: Iterable[str]) -> list[str]:
    """Return the first 200 lines that are not blank, or as few as 20 if they are long."""
    sample, characters = [], 0
    for line in filter(str.strip, lines):
        sample.append(line)
        characters += len(line)
        if len(sample) == 200 or (len(sample) >= 20 and characters > 2**17):
            break
    return sample


def _column_names(top: Record, layout: Layout) -> list[str]:
    if not layout.has_header:
        return [str(index) for index in range(layout.width)]
    header = top.cells[: layout.width]
    header[0] = re.sub(r"^#+\s*(?=\w)", "", header[0])
    return [cell or f"Unnamed: {index}" for index, cell in enumerate(header)]


def _layout_notes(name: str, top: Record, layout: Layout) -> list[str]:
    notes = []
    if layout.start:
        notes.append(f"What stands above line {top.line} of {name} is skipped as a title.")
    if not layout.has_header:
        notes.append(f"{name} has no header, so its columns are numbered from 0.")
        if len(top.cells) > layout.width:
            notes.append(f"Empty columns at the end of {name} are not counted.")
    elif any(cell.isdecimal() for cell in top.cells):
        notes.append(f"Line {top.line} of {name} holds numbers, but was read as the header.")
    return notes


def _checked_rows(
    name: str, records: Iterable[Record], top: Record, layout: Layout
) -> Iterator[Record]:
    """Yield the records, and refuse a ragged row, a repeated header or a last row of totals."""
    width = layout.width
    last_name = top.cells[:width][-1].lower()
    summaries: Counter[str] = Counter()
    last_rows: deque[tuple[int, str]] = deque(maxlen=3)
    for record in records:
        line, cells = record
        if not has_width(cells, width):
            raise InputError(
                f"{name}, line {line} has {counted(len(cells), 'cell')}, starting with "
                f"{quoted(cells[0])}, but the table has {counted(width, 'column')}.\n"
                "Complete or delete the line, or put quotes around cells that hold a separator."
            )
        if layout.has_header and cells[width - 1].lower() == last_name and _repeats(cells, top):
            raise InputError(f"{name}, line {line} repeats the header.\nDelete that line.")
        first_cell = next(filter(None, cells))
        if width > 1 and _SUMMARY.fullmatch(first_cell):
            summaries[first_cell] += 1
        last_rows.append((line, first_cell))
        yield record
    if not last_rows:
        raise InputError(f"{name} has a header, but no rows.\nSave or export the table again.")
    for line, first_cell in last_rows:
        # A category that happens to have such a name comes more than once, or further up.
        count = summaries[first_cell]
        if count == 1 or (count and first_cell.lower().startswith("sub")):
            raise InputError(
                f"{name}, line {line} starts with {quoted(first_cell)}, and looks like a summary "
                "of the rows above.\nDelete that line, or move it up if it is data."
            )


def _repeats(cells: Sequence[str], header: Record) -> bool:
    pairs = zip(cells, header.cells, strict=False)
    return all(plain(cell.lstrip("\ufeff")) == plain(name) for cell, name in pairs)
