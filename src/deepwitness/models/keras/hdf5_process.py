"""A stand-alone script that turns an HDF5 file on standard input into plain data.

Its arguments are the most bytes to unpack, and a pattern of paths to leave out. It writes one line
of JSON, and then the bytes of the arrays that the line lists.
"""

import io
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

import h5py
import numpy as np

_NEEDED_ATTRIBUTES = re.compile(
    r"model_config|training_config|keras_version|backend|(layer|weight)_names\d*"
)


class _OutsideError(Exception):
    """The file links to content elsewhere, perhaps in another file. The message names the link."""


def dump(content: bytes, limit: int, skip: str, out: IO[bytes]) -> None:
    arrays: list[Any] = []
    try:
        with h5py.File(io.BytesIO(content), "r") as file:
            header, arrays = _read(file, limit, re.compile(skip))
    except _OutsideError as error:
        header = {"outside": str(error)}
    out.write(json.dumps(header).encode() + b"\n")
    for array in arrays:
        out.write(array.tobytes())


def _read(file: Any, limit: int, skip: re.Pattern[str]) -> tuple[dict[str, Any], list[Any]]:
    """Return the JSON header and the arrays, or only the unpacked size if that is too large."""
    objects = dict(_walk(file, skip))
    datasets = {path: item for path, item in objects.items() if isinstance(item, h5py.Dataset)}
    for path, item in datasets.items():
        if item.external or item.is_virtual:
            kind = "a virtual data set" if item.is_virtual else "external storage"
            raise _OutsideError(f"{kind} at {path}")
    unpacked = sum(map(_unpacked_bytes, datasets.values()))
    if unpacked > limit:
        return {"unpacked": unpacked}, []
    numeric = {path: item for path, item in datasets.items() if item.dtype.kind in "fiub"}
    arrays = {path: np.asarray(item[()], item.dtype) for path, item in numeric.items()}
    header = {
        "attributes": {
            path: {
                key: _text(item.attrs[key])
                for key in item.attrs
                if _NEEDED_ATTRIBUTES.fullmatch(key)
            }
            for path, item in objects.items()
            if isinstance(item, h5py.Group)
        },
        "arrays": [(path, array.dtype.str, array.shape) for path, array in arrays.items()],
        "others": [path for path in datasets if path not in numeric],
    }
    return header, list(arrays.values())


def _walk(file: Any, skip: re.Pattern[str]) -> Iterator[tuple[str, Any]]:
    pending, seen = [("", file["/"])], set()
    while pending:
        path, item = pending.pop()
        yield path, item
        if not isinstance(item, h5py.Group):
            continue
        if item.id in seen:
            raise _OutsideError(f"a second link to a group at {path}")
        seen.add(item.id)
        for key in item:
            child_path = f"{path}/{key}" if path else key
            link = item.get(key, getlink=True)
            if not isinstance(link, h5py.HardLink):
                kind = "an external" if isinstance(link, h5py.ExternalLink) else "a symbolic"
                raise _OutsideError(f"{kind} link at {child_path}")
            if not skip.search(child_path):
                pending.append((child_path, item[key]))


def _unpacked_bytes(dataset: Any) -> int:
    """Return the memory that reading takes. A chunk is unpacked whole, however small its data."""
    values = max(math.prod(dataset.shape or ()), math.prod(dataset.chunks or ()))
    return int(values * max(dataset.dtype.itemsize, 4))  # Weights are converted to float32.


def _text(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_text(item) for item in value.ravel()]
    return value.decode() if isinstance(value, bytes) else str(value)


if __name__ == "__main__":
    dump(sys.stdin.buffer.read(), int(sys.argv[1]), sys.argv[2], sys.stdout.buffer)
