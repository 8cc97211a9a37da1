"""Readers of array files: `.npy`, `.npz` and IDX. The content decides, not the name."""

import gzip
import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (
    ValueError,
    EOFError,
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


def read_inputs(path: Path) -> tuple[Array, Array | None]:
    """The inputs in a file, and the labels that come with them."""
    arrays = _read(path)
    if "x" in arrays:
        return arrays["x"], arrays.get("y")
    if len(arrays) != 1:
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'no arrays'}, but no array named x.\n"
            "Save the inputs as x and the labels as y: numpy.savez(path, x=..., y=...)."
        )
    return next(iter(arrays.values())), None


def read_labels(path: Path) -> Array:
    arrays = _read(path)
    if "y" not in arrays and len(arrays) != 1:
        raise InputError(f"{path} holds no array named y.\nSave the labels under that name.")
    return arrays["y"] if "y" in arrays else next(iter(arrays.values()))


def labels_beside(path: Path) -> Path | None:
    """The label file that goes with an IDX image file, by MNIST's naming."""
    stem, found = re.subn(r"images([-.])idx\d", r"labels\1idx1", path.name.removesuffix(".gz"))
    candidates = (path.with_name(stem + suffix) for suffix in ("", ".gz"))
    return next((file for file in candidates if found and file.is_file()), None)


def _read(path: Path) -> dict[str, Array]:
    with _reading(path), path.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        if magic == b"\x93NUMPY":
            return {"": np.load(path, mmap_mode="r")}
        if magic.startswith(b"PK"):
            with np.load(file) as archive:
                names = [name for name in "xy" if name in archive] if "x" in archive else archive
                arrays = {name: archive[name] for name in names}
            if all(isinstance(array, np.ndarray) for array in arrays.values()):
                return arrays
        else:
            stream = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
            if (array := _idx(stream)) is not None:
                return {"": array}
    what = "is not a data file that deepwitness reads" if magic else "is empty"
    raise InputError(f"{path} {what}.\nGive an .npz, .npy or IDX file.")


def _idx(file: IO[bytes] | gzip.GzipFile) -> Array | None:
    header = file.read(4)
    if len(header) < 4 or header[:2] != b"\0\0" or header[2] not in _IDX_TYPES:
        return None
    shape = struct.unpack(f">{header[3]}I", file.read(4 * header[3]))
    dtype = np.dtype(_IDX_TYPES[header[2]])
    body, expected = file.read(), math.prod(shape) * dtype.itemsize
    if len(body) != expected:
        raise ValueError(f"its header announces {expected:,} bytes, and {len(body):,} follow")
    return np.frombuffer(body, dtype).reshape(shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.\nCheck the path of the data.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder.\nGive an .npz, .npy or IDX file.") from None
    except PermissionError:
        raise InputError(f"{path} cannot be read: permission denied.") from None
    except (OSError, *_DAMAGE) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading those could run code.\n"
                "Save plain numeric arrays instead."
            ) from None
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}).\nSave or copy it again."
        ) from None
