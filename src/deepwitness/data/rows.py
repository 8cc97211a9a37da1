"""`Rows`: inputs that are read a slice at a time, so that a large data set needs little memory."""

import io
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError, data_changed, first_line
from deepwitness.core.progress import tracked

CHUNK_BYTES = 2**24
"""This limits the size of the slices that `chunks` yields."""
IN_MEMORY_BYTES = 2**26
"""A scratch file moves to disk beyond this size."""


class Rows(Protocol):
    """The part of an array's interface that a data set needs. A NumPy array has it."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class ComputedRows:
    """Rows that a function computes each time that they are asked for."""

    shape: Shape
    dtype: np.dtype[Any]
    compute: Callable[[slice], Array]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice, /) -> Array:
        return self.compute(rows)


class FileRows:
    """A C-ordered array in an open file, which it then owns.

    Unlike a memory map, it leaves nothing that it has read in the process's memory. It refuses to
    read on once the user's file has been written to.
    """

    def __init__(self, file: IO[bytes], offset: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.file, self.offset = file, offset
        self.shape, self.dtype = shape, dtype
        self._lock = threading.Lock()
        is_users_file = isinstance(file, io.BufferedReader)
        self._version = version_of(file.fileno()) if is_users_file else None
        weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(len(self))
        count, size = max(stop - start, 0), row_bytes(self)
        with self._lock:
            self.file.seek(self.offset + start * size)
            content = self.file.read(count * size)
        if self._version is not None and version_of(self.file.fileno()) != self._version:
            raise data_changed(self.file.name)
        return np.frombuffer(content, self.dtype).reshape(count, *self.shape[1:])


def version_of(file: int | os.PathLike[str]) -> tuple[int, int]:
    """Return a file's size and the time of its last change, which writing to it alters."""
    status = os.stat(file)  # noqa: PTH116  It may be a descriptor.
    return status.st_size, status.st_mtime_ns


class _ScratchFile(tempfile.SpooledTemporaryFile[bytes]):
    def write(self, content: Any) -> int:
        try:
            size = super().write(content)
            self.flush()
        except OSError as error:
            raise InputError(
                f"the data cannot be kept in a temporary file ({first_line(error)}).\n"
                "Set TMPDIR to a folder on a larger disk."
            ) from None
        return size

    def close(self) -> None:
        with suppress(OSError):  # Closing tries once more to write what did not fit.
            super().close()


def scratch_file() -> IO[bytes]:
    """Return a temporary file that stays in memory while it is small, and vanishes when closed."""
    return _ScratchFile(IN_MEMORY_BYTES)


def spool(batches: Iterable[Array], row_shape: Shape, dtype: np.dtype[Any]) -> FileRows:
    """Collect batches in a scratch file."""
    file, count = scratch_file(), 0
    try:
        for batch in batches:
            file.write(np.ascontiguousarray(batch, dtype).tobytes())
            count += len(batch)
    except BaseException:
        file.close()
        raise
    return FileRows(file, 0, (count, *row_shape), dtype)


def take(rows: Rows, indices: Array) -> Array:
    """Return the rows with these indices. Neighbours are read together."""
    if isinstance(rows, np.ndarray):
        return rows[indices]
    if not len(indices):
        return rows[0:0]
    ends = np.flatnonzero(np.diff(indices) != 1)
    firsts, lasts = indices[np.r_[0, ends + 1]].tolist(), indices[np.r_[ends, -1]].tolist()
    runs = [rows[first : last + 1] for first, last in zip(firsts, lasts, strict=True)]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def reordered(rows: Rows, indices: Array) -> Rows:
    """Return the rows with these indices, without reading any yet."""
    shape = len(indices), *rows.shape[1:]
    return ComputedRows(shape, rows.dtype, Reordering(rows, indices))


@dataclass(frozen=True)
class Reordering:
    """Computes the rows that `reordered` returns."""

    rows: Rows
    indices: Array

    def __call__(self, part: slice) -> Array:
        return take(self.rows, self.indices[part])


def row_bytes(rows: Rows) -> int:
    return math.prod(rows.shape[1:]) * rows.dtype.itemsize


def chunks(rows: Rows) -> Iterator[tuple[int, Array]]:
    """Yield all rows in order, in slices of bounded size, each with the index of its first row."""
    size = max(CHUNK_BYTES // max(row_bytes(rows), 1), 1)
    for start in tracked(range(0, len(rows), size), "reading"):
        yield start, rows[start : start + size]
