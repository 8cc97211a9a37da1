"""Opening a data set's rows again in another process, provided that it sees the very same files.

A file counts as the same if its inode, its size and its two times of change are. A copy has
another inode, and writing to a file changes the times, so a path alone is never trusted.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import data_changed
from deepwitness.data.decoded_rows import DecodedRows
from deepwitness.data.pictures.image_files import PictureFiles
from deepwitness.data.rows import ComputedRows, FileRows, Reordering, Rows, reordered

Stamp: TypeAlias = tuple[int, int, int, int]


def reference_to(rows: Rows) -> Callable[[], Rows] | None:
    """Return a picklable function that opens these rows, or raises an error if the files differ.

    Return None for rows that are in memory or in a temporary file.
    """
    if isinstance(rows, FileRows) and isinstance(name := getattr(rows.file, "name", None), str):
        stamp = _stamp(os.fstat(rows.file.fileno()))
        return partial(
            _open_array, Path(name).absolute(), stamp, rows.offset, rows.shape, rows.dtype
        )
    if isinstance(rows, DecodedRows) and isinstance(files := rows.decode, PictureFiles):
        here = Path.cwd()
        files = replace(files, paths=[here / path for path in files.paths])
        return _StampedPictures(files, [_stamp(path.stat()) for path in files.paths]).open
    if isinstance(rows, ComputedRows) and isinstance(order := rows.compute, Reordering):
        reference = reference_to(order.rows)
        return reference and partial(_open_reordered, reference, order.indices)
    return None


def _open_reordered(reference: Callable[[], Rows], indices: Array) -> Rows:
    return reordered(reference(), indices)


def _open_array(path: Path, stamp: Stamp, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Rows:
    _require_same(path, stamp)
    return FileRows(path.open("rb"), offset, shape, dtype)


@dataclass(frozen=True)
class _StampedPictures:
    files: PictureFiles
    stamps: list[Stamp]

    def open(self) -> Rows:
        return DecodedRows(self._decode, len(self.stamps), self._decode(0))

    def _decode(self, row: int) -> Array:
        _require_same(self.files.paths[row], self.stamps[row])
        return self.files(row)


def _stamp(status: os.stat_result) -> Stamp:
    # The device's number is left out, since each machine numbers a network's disk in its own way.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_same(path: Path, stamp: Stamp) -> None:
    if not path.is_file() or _stamp(path.stat()) != stamp:
        raise data_changed(path)
