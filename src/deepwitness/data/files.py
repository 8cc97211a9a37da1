"""Readers of array files: `.npy`, `.npz` and IDX. The content decides, not the name."""

import errno
import gzip
import io
import math
import re
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from deepwitness.core import limits
from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.rows import FileRows, Rows, scratch_file

_ANY_DATA = "Give an .npz, .npy, IDX, CSV or Parquet file, an image, or a folder of images."
_AN_ARRAY = "Give an .npz, .npy or IDX file."
_NPY = b"\x93NUMPY"
_NPY_HEADER_BYTES = 2**14
_STEP_BYTES = 2**20
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    IndexError,
    MemoryError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_inputs(path: Path) -> tuple[Rows, Array | None]:
    """The inputs in a file, which stay on disk, and the labels that come with them."""
    with _arrays(path, _ANY_DATA) as arrays:
        if "x" in arrays:
            return arrays["x"](), _whole(arrays["y"]()) if "y" in arrays else None
        if len(arrays) != 1:
            raise InputError(
                f"{path} holds {', '.join(arrays) or 'no arrays'}, but no array named x.\n"
                "Save the inputs as x and the labels as y: numpy.savez(path, x=..., y=...)."
            )
        return next(iter(arrays.values()))(), None


def read_labels(path: Path) -> Array:
    with _arrays(path, _AN_ARRAY) as arrays:
        if "y" not in arrays and len(arrays) != 1:
            raise InputError(f"{path} holds no array named y.\nSave the labels under that name.")
        return _whole(arrays["y" if "y" in arrays else next(iter(arrays))]())


def read_named(path: Path, name: str) -> Array | None:
    """Return the array of this name in an `.npz` file, or None if the file has none."""
    with _arrays(path, _AN_ARRAY) as arrays:
        return _whole(arrays[name]()) if name in arrays else None


def labels_beside(path: Path) -> Path | None:
    """The label file that goes with an IDX image file, by MNIST's naming."""
    stem, found = re.subn(r"images([-.])idx\d", r"labels\1idx1", path.name.removesuffix(".gz"))
    candidates = (path.with_name(stem + suffix) for suffix in ("", ".gz"))
    return next((file for file in candidates if found and file.is_file()), None)


@contextmanager
def _arrays(path: Path, remedy: str) -> Iterator[dict[str, Callable[[], Rows]]]:
    """A reader for each array in a file, so that only those that are wanted get unpacked."""
    with _reading(path), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        magic = file.read(len(_NPY))
        file.seek(0)
        stream = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
        if magic == _NPY:
            yield {"": lambda: _npy(path, path.open("rb"))}
            return
        if magic.startswith(b"PK"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            names = archive.namelist()
            if "x.npy" in names or all(name.endswith(".npy") for name in names):
                yield {n.removesuffix(".npy"): partial(_member, path, archive, n) for n in names}
                return
        elif header := _idx_header(stream):
            yield {"": partial(_idx, path, stream, *header)}
            return
        what = "is not a data file that deepwitness reads" if magic else "is empty"
        raise InputError(f"{path} {what}.\n{remedy}")


def _member(path: Path, archive: zipfile.ZipFile, name: str) -> Rows:
    member = archive.getinfo(name)
    # Python unpacks the other methods without a bound on memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is not compressed as NumPy does it")
    with archive.open(member) as stream:
        return _npy(path, _unpack(path, stream, member.file_size))


def _npy(path: Path, file: IO[bytes]) -> Rows:
    with _closing_on_error(file), warnings.catch_warnings(action="ignore"):
        # From a copy, since NumPy would allocate as much as the header says that it is long.
        start = io.BytesIO(file.read(_NPY_HEADER_BYTES))
        if np.lib.format.read_magic(start) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(start)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(start)
        if dtype.hasobject:
            raise InputError(
                f"{path} holds Python objects, and loading those could run code.\n"
                "Save plain numeric arrays instead."
            )
        if dtype.shape or not dtype.itemsize:
            raise ValueError(f"its values are of type {dtype}")
    return _rows(file, start.tell(), shape, dtype, fortran)


def _idx_header(stream: IO[bytes] | gzip.GzipFile) -> tuple[Shape, np.dtype[Any]] | None:
    start = stream.read(4)
    if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in _IDX_TYPES:
        return None
    return struct.unpack(f">{start[3]}I", stream.read(4 * start[3])), np.dtype(_IDX_TYPES[start[2]])


def _idx(path: Path, body: IO[bytes] | gzip.GzipFile, shape: Shape, dtype: np.dtype[Any]) -> Rows:
    if isinstance(body, gzip.GzipFile):
        return _rows(_unpack(path, body, math.prod(shape) * dtype.itemsize), 0, shape, dtype)
    return _rows(path.open("rb"), body.tell(), shape, dtype)


def _unpack(path: Path, stream: IO[bytes] | gzip.GzipFile, announced: int) -> IO[bytes]:
    """Copy a stream to a scratch file. Reading to its end is what verifies the checksum."""
    limits.check_unpacked(path, announced, path.stat().st_size)
    with _closing_on_error(scratch_file()) as file:
        while part := stream.read(_STEP_BYTES):
            file.write(part)
            if file.tell() > announced:
                raise ValueError(f"its header announces {announced:,} bytes, and more follow")
        file.seek(0)
        return file


def _rows(
    file: IO[bytes], offset: int, shape: Shape, dtype: np.dtype[Any], fortran: bool = False
) -> Rows:
    """The array that fills a file from `offset` on. It takes the file over."""
    with _closing_on_error(file):
        announced, size = math.prod(shape) * dtype.itemsize, file.seek(0, io.SEEK_END) - offset
        if size != announced:
            raise ValueError(f"its header announces {announced:,} bytes, and {size:,} follow")
        np.broadcast_to(False, shape)  # Refuses negative sizes and too many axes.
    if size and shape and not fortran:
        return FileRows(file, offset, shape, dtype)
    with file:
        if size and shape:
            # A row is spread over the whole file.
            return np.asarray(np.memmap(file, dtype, "r", offset, shape, "F"))
        file.seek(offset)
        return np.frombuffer(file.read(), dtype).reshape(shape)


def _whole(rows: Rows) -> Array:
    return np.array(rows[:] if rows.shape else rows)


@contextmanager
def _closing_on_error(file: IO[bytes]) -> Iterator[IO[bytes]]:
    try:
        yield file
    except BaseException:
        file.close()
        raise


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} does not exist.\nCheck the path of the data.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder.\n{_AN_ARRAY}") from None
    except PermissionError:
        raise InputError(f"{path} cannot be read: permission denied.") from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise InputError(
                f"there is no room to unpack {path}.\nSet TMPDIR to a folder on a larger disk."
            ) from None
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}).\nSave or copy it again."
        ) from None
