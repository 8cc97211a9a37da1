"""Encoding inputs, arrays and sets of ids as the bytes that a suite stores. Nothing is pickled."""

import io
import zlib

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.bits import Bits

ARRAY = "npy+zlib"
PIXELS = "bytes/255"
"""This encoding has one byte for each value, which is that byte divided by 255 in float32."""
LARGEST_COMPRESSED = 2**20
"""Beyond this many bytes zlib only adds its checksum, since compressing would outlast the job."""


def encode_array(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return _compress(buffer.getbuffer())


def decode_array(blob: bytes) -> Array:
    array: Array = np.load(io.BytesIO(zlib.decompress(blob)), allow_pickle=False)
    return array


def encode_inputs(inputs: Array) -> list[tuple[str, bytes]]:
    """Return the name of the encoding, and the bytes, for each input of a batch."""
    pixels = (inputs * 255).round().clip(0, 255).astype(np.uint8)
    if np.array_equal(pixels / np.float32(255), inputs):
        return [(PIXELS, row.tobytes()) for row in pixels]
    return [(ARRAY, encode_array(row)) for row in inputs]


def decode_input(encoding: str, blob: bytes) -> Array:
    """Return an input as a flat array."""
    if encoding not in (ARRAY, PIXELS):
        raise ValueError(f"an input has the unknown encoding {encoding!r}")
    if encoding == PIXELS:
        return np.frombuffer(blob, np.uint8) / np.float32(255)
    return decode_array(blob).ravel()


def encode_ids(ids: Array) -> bytes:
    """Return ids as their compressed differences, which are small if the ids are sorted."""
    differences = ids.astype("<i8")
    differences[1:] -= ids[:-1]
    return zlib.compress(differences.tobytes(), 1)


def decode_ids(blob: bytes) -> Array:
    return np.frombuffer(zlib.decompress(blob), "<i8").cumsum()


def encode_bits(bits: Bits) -> bytes:
    return _compress(bits.packed.data)


def decode_bits(size: int, blob: bytes) -> Bits:
    packed = np.frombuffer(zlib.decompress(blob), np.uint8).copy()
    if len(packed) != (size + 7) // 8:
        raise ValueError("a set of requirements has the wrong size")
    return Bits(size, packed)


def _compress(content: memoryview) -> bytes:
    return zlib.compress(content, 1 if content.nbytes < LARGEST_COMPRESSED else 0)
