"""Parquet files and pandas DataFrames as sheets."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.errors import InputError, extra, first_line
from deepwitness.core.limits import check_unpacked
from deepwitness.data.tables.sheet import Cells, Chunk, Sheet, chunk_rows


def frame_sheet(frame: Any, name: str, verbatim: bool) -> Sheet:
    names = [str(column).strip() for column in frame.columns]

    def cells(series: Any, place: int) -> Cells:
        if (values := np.asarray(series)).dtype.kind in "biuf":
            return values
        pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
        return _text(
            (None if missing else value for value, missing in pairs), name, names[place], verbatim
        )

    def chunks(places: Sequence[int]) -> Iterator[Chunk]:
        size = chunk_rows(len(places))
        for start in range(0, len(frame), size):
            part = frame.iloc[start : start + size]
            rows = range(start, start + len(part))
            yield rows, {place: cells(part.iloc[:, place], place) for place in places}

    _check_size(name, len(frame), names)
    return Sheet(name, names, chunks, lambda **_: frame)


def parquet_sheet(path: Path, verbatim: bool) -> Sheet:
    with extra("parquet", f"Reading {path}"):
        import pyarrow.parquet
        from pyarrow import types

    @contextmanager
    def opened() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(
                path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as file:
                yield file
        except InputError:
            raise
        except Exception as error:  # Arrow's own classes, and several of Python's.
            raise InputError(
                f"{path} is truncated or damaged ({first_line(error)}).\nSave or copy it again."
            ) from None

    with opened() as file:
        schema, metadata = file.schema_arrow, file.metadata
        names, count = [name.strip() for name in schema.names], metadata.num_rows
        index = list((schema.pandas_metadata or {}).get("index_columns", ()))
        stored = sum(metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
    # A run of equal values takes next to no room even before compression.
    check_unpacked(path, max(stored, count * len(names)), path.stat().st_size)

    def cells(array: Any, place: int) -> Cells:
        if types.is_integer(array.type) or types.is_floating(array.type):
            return np.asarray(array.to_numpy(zero_copy_only=False))
        array.validate(full=True)
        return _text(array.to_pylist(), str(path), names[place], verbatim)

    def chunks(places: Sequence[int]) -> Iterator[Chunk]:
        start = 0
        with opened() as file:
            for batch in file.iter_batches(chunk_rows(len(names)), use_threads=False):
                rows = range(start, start := start + len(batch))
                if rows:
                    yield rows, {place: cells(batch.column(place), place) for place in places}
            if start != count:
                raise ValueError(f"it announces {count:,} rows, and holds {start:,}")

    def frame(**_: Any) -> Any:
        with extra("sklearn", "A table for a scikit-learn estimator"):
            import pandas  # noqa: F401
        with opened() as file:
            # pandas' metadata would move the columns of the index, and so change the places.
            return file.read().replace_schema_metadata().to_pandas()

    _check_size(str(path), count, names)
    return Sheet(str(path), names, chunks, frame, row_names=index)


def _check_size(name: str, rows: int, names: Sequence[str]) -> None:
    if rows <= 0 or not names:
        raise InputError(f"{name} is empty.\nGive a table with at least one row and one column.")


def _text(values: Iterable[object], name: str, column: str, verbatim: bool) -> list[str]:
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
