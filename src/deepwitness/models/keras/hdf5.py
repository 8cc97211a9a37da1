"""Reads HDF5 files in a child process, because libhdf5 can hang or crash on a damaged one."""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core import limits
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.models.keras.errors import damaged

SECONDS = 20.0
BYTES_PER_SECOND = 2e6
"""The child process may take `SECONDS`, and one more for every `BYTES_PER_SECOND` of the file."""

_SCRIPT = Path(__file__).with_name("hdf5_process.py")


@dataclass(frozen=True)
class Contents:
    attributes: dict[str, dict[str, Any]]
    """Each group's attributes as text or lists of text, by its path. The root's path is empty."""
    arrays: dict[str, Array | None]
    """The data sets by their path. None stands for one that does not hold plain numbers."""


def read_hdf5(name: object, content: bytes, file_size: int, skip: str) -> Contents:
    """Read the HDF5 file in `content`, without the paths that match the pattern `skip`.

    `name` and `file_size` are those of the user's file, whose size limits what is unpacked.
    """
    output = _run(name, content, limits.unpacked_limit(file_size), skip)
    # The child writes one line of JSON, and then the bytes of the arrays that the line lists.
    offset = output.index(b"\n") + 1
    header = json.loads(output[:offset])
    limits.check_unpacked(name, header.get("unpacked", 0), file_size)
    if "outside" in header:
        raise InputError(
            f"{name} has {header['outside']}, which Keras never writes and deepwitness does not "
            "follow.\nSave the model again with model.save()."
        )
    arrays: dict[str, Array | None] = dict.fromkeys(header["others"])
    for path, dtype, shape in header["arrays"]:
        array = np.frombuffer(output, dtype, math.prod(shape), offset)
        arrays[path] = array.reshape(shape)
        offset += array.nbytes
    return Contents(header["attributes"], arrays)


def _run(name: object, content: bytes, limit: int, skip: str) -> bytes:
    seconds = SECONDS + len(content) / BYTES_PER_SECOND
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(_SCRIPT), str(limit), skip],
            input=content,
            capture_output=True,
            timeout=seconds,
            # "::" keeps libhdf5 from loading the filter plug-ins that a file asks for.
            env=os.environ | {"HDF5_PLUGIN_PRELOAD": "::"},
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise damaged(name, f"the HDF5 library was still reading after {seconds:.0f} s") from None
    if child.returncode:
        messages = child.stderr.decode(errors="replace").strip().splitlines()
        crash = f"the HDF5 library ended with code {child.returncode}"
        raise damaged(name, messages[-1][:300] if messages else crash)
    return child.stdout
