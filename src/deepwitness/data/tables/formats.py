"""Finding which kind of table a source is, by its content, and opening it as a `Sheet`.

A `Sheet` offers a table's column names, and its cells before they are interpreted.
"""

from collections.abc import Collection
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data.tables.cells import is_image_name
from deepwitness.data.tables.delimited import delimited_sheet
from deepwitness.data.tables.frames import frame_sheet, parquet_sheet
from deepwitness.data.tables.sheet import Sheet, as_text
from deepwitness.data.text_files import first_bytes, is_text

PARQUET_SIGNATURE = b"PAR1"


def is_table(source: object) -> bool:
    """Return whether this is the path of a table, even of one that will be refused."""
    if not isinstance(source, Path) or is_image_name(source.name):
        return False
    try:
        start = first_bytes(source) if source.is_file() else b""
    except (OSError, ValueError):
        return False
    is_binary_table = start.startswith(PARQUET_SIGNATURE) or _is_workbook(source, start)
    return bool(start) and (is_binary_table or is_text(start))


def open_sheet(
    source: object,
    known_names: Collection[str],
    frame_name: str = "the DataFrame",
    verbatim: bool = False,
) -> Sheet:
    """Open a file or a data frame.

    `known_names` are the columns that options name, which help to find a header. `verbatim` keeps
    the blanks and line ends within a cell.
    """
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return frame_sheet(source, frame_name, verbatim)
    if not isinstance(source, Path):
        raise InputError(
            f"an object of type {type(source).__name__} is not a table.\n"
            "Give a CSV, TSV or Parquet file, or a pandas DataFrame."
        )
    start = first_bytes(source)
    if start.startswith(PARQUET_SIGNATURE):
        return parquet_sheet(source, verbatim)
    if _is_workbook(source, start):
        raise InputError(
            f"{source} is a spreadsheet's workbook, which deepwitness does not read.\n"
            'Save the sheet as "CSV UTF-8".'
        )
    if not is_text(start):
        raise InputError(
            f"{source} is neither text nor Parquet.\nSave the table as CSV in UTF-8, or as Parquet."
        )
    return delimited_sheet(source, known_names, verbatim)


def text_columns(
    source: object, label: str | None = None, verbatim: bool = False
) -> tuple[list[str], list[list[str]]]:
    """Return the names and the cells of a small table's columns, one of which may be `label`."""
    sheet = open_sheet(source, [label] if label else [], verbatim=verbatim)
    columns: dict[int, list[str]] = {index: [] for index in range(len(sheet.names))}
    for _, chunk in sheet.chunks(list(columns)):
        for index, cells in columns.items():
            cells += as_text(chunk[index])
    # A row index that only counts would pass for labels, but one of file names is needed.
    for index in columns.keys() - sheet.data_columns:
        if len(columns) > 1 and all(map(str.isdecimal, columns[index])):
            del columns[index]
    return [sheet.names[index] for index in columns], list(columns.values())


def _is_workbook(path: Path, start: bytes) -> bool:
    if start.startswith(b"PK\x03\x04"):
        return path.suffix.lower() in (".xlsx", ".xlsm", ".ods") or b"[Content_Types].xml" in start
    return start.startswith(b"\xd0\xcf\x11\xe0")  # The older .xls format.
