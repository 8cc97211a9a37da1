"""Inputs and lists of ids as bytes. Nothing here unpickles."""

import io
import zlib

import numpy as np

from deepwitness.core.arrays import Array

INPUT_ENCODING = "npy+zlib"


def encode_input(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return zlib.compress(buffer.getbuffer(), 1)


def decode_input(encoding: str, blob: bytes) -> Array:
    if encoding != INPUT_ENCODING:
        raise ValueError(f"an input has the unknown encoding {encoding!r}")
    array: Array = np.load(io.BytesIO(zlib.decompress(blob)), allow_pickle=False)
    return array


def encode_ids(ids: Array) -> bytes:
    differences = ids.astype("<i8")
    differences[1:] -= ids[:-1]
    return zlib.compress(differences.tobytes(), 1)


def decode_ids(blob: bytes) -> Array:
    return np.frombuffer(zlib.decompress(blob), "<i8").cumsum()
