"""CSV, TSV and other delimited text as a sheet."""

import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError, extra, first_line
from deepwitness.data.columns import plain
from deepwitness.data.tables import text
from deepwitness.data.tables.header import Layout, find_layout, fits
from deepwitness.data.tables.records import BLANKS, Record, find_separator, read_records
from deepwitness.data.tables.sheet import Chunk, Sheet, chunk_rows, quoted

_SUMMARY = re.compile(
    r"((grand |sub-? ?)?totals?|sum|summe|gesamt|totale|totaal|mean|average)(:| \(.*)?", re.I
)


def delimited_sheet(path: Path, hints: Collection[str], verbatim: bool) -> Sheet:
    name, encoding = str(path), text.find_encoding(path)
    first = _first_lines(text.read_lines(path, encoding))
    separator = find_separator(first)

    def records() -> Iterator[Record]:
        return read_records(name, text.read_lines(path, encoding), separator, verbatim)

    sample = list(islice(records(), len(first)))
    if not sample:
        raise InputError(f"{name} is empty.\nSave or export the table again.")
    layout = find_layout(name, sample, hints)
    top = sample[layout.start]
    header = top.cells[: layout.width] if layout.headed else None

    def chunks(places: Sequence[int]) -> Iterator[Chunk]:
        rows = _checked(name, islice(records(), layout.start + layout.headed, None), top, layout)
        while part := list(islice(rows, chunk_rows(layout.width))):
            columns = list(zip(*(cells for _, cells in part), strict=False))
            yield [line for line, _ in part], {place: columns[place] for place in places}

    def frame(**options: Any) -> Any:
        with extra("sklearn", "A table for a scikit-learn estimator"):
            import pandas
        first_row = sample[layout.start + layout.headed].line
        lines = islice(text.read_lines(path, encoding), first_row - 1, None)
        try:
            return pandas.read_csv(
                io.StringIO("".join(lines)),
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

    notes = []
    if encoding == text.WINDOWS:
        notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
    if layout.start:
        notes.append(f"What stands above line {top.line} of {path.name} is skipped as a title.")
    if header is None:
        notes.append(f"{path.name} has no header, so its columns are numbered from 0.")
        if len(top.cells) > layout.width:
            notes.append(f"Empty columns at the end of {path.name} are not counted.")
        return Sheet(name, list(map(str, range(layout.width))), chunks, frame, notes, separator)
    if any(cell.isdecimal() for cell in header):
        notes.append(f"Line {top.line} of {path.name} holds numbers, but was read as the header.")
    header[0] = re.sub(r"^#+\s*(?=\w)", "", header[0])
    names = [cell or f"Unnamed: {place}" for place, cell in enumerate(header)]
    return Sheet(name, names, chunks, frame, notes, separator)


def _first_lines(lines: Iterable[str]) -> list[str]:
    """Enough that are not blank to judge the file by; fewer where they are long."""
    first, size = [], 0
    for line in filter(str.strip, lines):
        first.append(line)
        size += len(line)
        if len(first) == 200 or (len(first) >= 20 and size > 2**17):
            break
    return first


def _checked(name: str, records: Iterable[Record], top: Record, layout: Layout) -> Iterator[Record]:
    """The records, unless one of them is not a row of data."""
    width, last_name = layout.width, top.cells[: layout.width][-1].lower()
    summaries: Counter[str] = Counter()
    tail: deque[tuple[int, str]] = deque(maxlen=3)
    for record in records:
        line, cells = record
        if not fits(cells, width):
            raise InputError(
                f"{name}, line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, starting with "
                f"{quoted(cells[0])}, but the table has {width} column{'s' * (width > 1)}.\n"
                "Complete or delete the line, or put quotes around cells that hold a separator."
            )
        if layout.headed and cells[width - 1].lower() == last_name and _same(cells, top.cells):
            raise InputError(f"{name}, line {line} repeats the header.\nDelete that line.")
        leader = next(filter(None, cells))
        if width > 1 and _SUMMARY.fullmatch(leader):
            summaries[leader] += 1
        tail.append((line, leader))
        yield record
    if not tail:
        raise InputError(f"{name} has a header, but no rows.\nSave or export the table again.")
    for line, leader in tail:
        # A category that happens to have such a name comes more than once, or further up.
        if summaries[leader] == 1 or (summaries[leader] and leader.lower().startswith("sub")):
            raise InputError(
                f"{name}, line {line} starts with {quoted(leader)}, and looks like a summary of "
                "the rows above.\nDelete that line, or move it up if it is data."
            )


def _same(cells: Sequence[str], header: Sequence[str]) -> bool:
    pairs = zip(cells, header, strict=False)
    return all(plain(cell.lstrip("\ufeff")) == plain(name) for cell, name in pairs)
