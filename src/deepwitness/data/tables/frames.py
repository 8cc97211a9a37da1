"""Opening a pandas DataFrame or a Parquet file as a `Sheet`.

A `Sheet` offers a table's column names, and reads its cells a chunk of rows at a time. With
`verbatim`, the blanks and line ends within a cell are kept.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.errors import InputError, first_line
from deepwitness.core.limits import check_unpacked
from deepwitness.data.tables.sheet import Cells, Chunk, Sheet, chunk_rows


def frame_sheet(frame: Any, name: str, verbatim: bool) -> Sheet:
    names = [str(column).strip() for column in frame.columns]
    _refuse_empty(name, len(frame), names)

    def cells(series: Any, index: int) -> Cells:
        if (numbers := np.asarray(series)).dtype.kind in "biuf":
            return numbers
        pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
        values = (None if is_missing else value for value, is_missing in pairs)
        return _text_cells(values, name, names[index], verbatim)

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        size = chunk_rows(len(indices))
        for start in range(0, len(frame), size):
            chunk = frame.iloc[start : start + size]
            rows = range(start, start + len(chunk))
            yield rows, {index: cells(chunk.iloc[:, index], index) for index in indices}

    return Sheet(name, names, chunks, lambda **_: frame)


def parquet_sheet(path: Path, verbatim: bool) -> Sheet:
    from pyarrow import types

    with _open_parquet(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
        names = [name.strip() for name in schema.names]
        index_names = list((schema.pandas_metadata or {}).get("index_columns", ()))
        row_groups = map(metadata.row_group, range(file.num_row_groups))
        stored_bytes = sum(group.total_byte_size for group in row_groups)
    count = metadata.num_rows
    # A run of equal values takes next to no room even before compression.
    check_unpacked(path, max(stored_bytes, count * len(names)), path.stat().st_size)
    _refuse_empty(str(path), count, names)

    def cells(array: Any, index: int) -> Cells:
        if types.is_integer(array.type) or types.is_floating(array.type):
            return np.asarray(array.to_numpy(zero_copy_only=False))
        array.validate(full=True)
        return _text_cells(array.to_pylist(), str(path), names[index], verbatim)

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        rows = range(0)
        with _open_parquet(path) as file:
            for batch in file.iter_batches(chunk_rows(len(names)), use_threads=False):
                rows = range(rows.stop, rows.stop + len(batch))
                if rows:
                    yield rows, {index: cells(batch.column(index), index) for index in indices}
            if rows.stop != count:
                raise ValueError(f"it announces {count:,} rows, and holds {rows.stop:,}")

    def frame(**_: Any) -> Any:
        with _open_parquet(path) as file:
            # With its metadata, pandas would take the row index out and so shift the columns.
            return file.read().replace_schema_metadata().to_pandas()

    return Sheet(str(path), names, chunks, frame, index_names=index_names)


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # Arrow raises its own classes, and several of Python's.
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}).\nSave or copy it again."
        ) from None


def _refuse_empty(name: str, rows: int, names: Sequence[str]) -> None:
    if rows <= 0 or not names:
        raise InputError(f"{name} is empty.\nGive a table with at least one row and one column.")


def _text_cells(values: Iterable[object], name: str, column: str, verbatim: bool) -> list[str]:
    cells = []
    for value in values:
        if isinstance(value, list | tuple | dict | set | bytes | np.ndarray):
            raise InputError(
                f"{name}, column {column!r} holds {type(value).__name__} values.\n"
                "Give each number or word a column of its own, or leave it out with --ignore."
            )
        text = "" if value is None else str(value)
        cells.append(text if verbatim else " ".join(text.split()))
    return cells
