"""The rules that translate to ONNX the TFLite operators that move, copy or interpolate values.

A rule gets a `Call`, which has the operator's options and the shape of its result, and then the
operands. An operand is a `Value` if it depends on the model's input, and otherwise an array.
`constant` refuses a `Value`, so a rule also calls it on an operand that it does not read.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.tflite.rules import Call, Rule, constant, integers
from deepwitness.models.tflite.writer import Operand, Value


def _reshape(call: Call, x: Value, shape: Any = None) -> Value:
    """Return the operand as it is, since every rule's result is reshaped afterwards."""
    constant(shape, "a shape")
    return x


def _take_each(call: Call, x: Value, positions: Iterable[Array]) -> Value:
    """Take some positions along each axis in turn."""
    for axis, along_axis in enumerate(positions):
        x = call.writer.take(x, axis, along_axis)
    return x


def _slice(call: Call, x: Value, begin: Any, size: Any) -> Value:
    constant(size, "a size")
    spans = zip(integers(begin, "a start"), call.shape, strict=True)
    return _take_each(call, x, (np.arange(start, start + length) for start, length in spans))


def _strided_slice(call: Call, x: Value, begin: Any, end: Any, strides: Any) -> Value:
    entries = zip(*(integers(part, "its bounds") for part in (begin, end, strides)), strict=True)
    spans: list[slice] = []
    ellipsis_at = None
    for entry, (start, stop, stride) in enumerate(entries):
        masks = "ellipsis", "newAxis", "shrinkAxis", "begin", "end"
        is_set = {mask: call.get(f"{mask}Mask") >> entry & 1 for mask in masks}
        if is_set["ellipsis"]:
            ellipsis_at = len(spans)
        elif is_set["newAxis"]:
            continue
        elif is_set["shrinkAxis"]:
            spans.append(slice(1) if is_set["begin"] else slice(start, start + 1 or None))
        else:
            last = start + stop if call.get("offset") else stop
            spans.append(
                slice(None if is_set["begin"] else start, None if is_set["end"] else last, stride)
            )
    gap = len(spans) if ellipsis_at is None else ellipsis_at
    spans[gap:gap] = [slice(None)] * (x.ndim - len(spans))
    pairs = zip(x.shape, spans, strict=True)
    return _take_each(call, x, (np.arange(size)[span] for size, span in pairs))


def _split(call: Call, x: Value, axis: int) -> list[Value]:
    lengths = [shape[axis] for shape in call.shapes]
    pieces = np.split(np.arange(x.shape[axis]), np.cumsum(lengths[:-1], dtype=int))
    return [call.writer.take(x, axis, positions) for positions in pieces]


def _unpack(call: Call, x: Value) -> list[Value]:
    axis = call.get("axis")
    return [call.writer.take(x, axis, np.array([index])) for index in range(x.shape[axis])]


def _pack(call: Call, *operands: Operand) -> Value:
    shape = list(call.shape)
    shape[call.get("axis")] = 1
    slabs = [
        call.writer.reshape(x, shape) if isinstance(x, Value) else x.reshape(shape)
        for x in operands
    ]
    return call.writer.concatenate(slabs, call.get("axis"))


def _gather(call: Call, x: Operand, indices: Operand) -> Value:
    axis = call.get("axis") % x.ndim
    if call.get("batchDims"):
        raise UnsupportedError("with batch dimensions")
    if isinstance(x, Value):
        return call.writer.take(x, axis, constant(indices, "indices").ravel())
    if axis:
        raise UnsupportedError("along another axis than a table's first")
    return call.writer.node("Gather", [x, indices], (*indices.shape, *x.shape[1:]))


def _gather_nd(call: Call, x: Operand, indices: Operand) -> Value:
    if indices.shape[-1] == 1 and not isinstance(x, Value):
        return _gather(call, x, indices)
    coordinates = constant(indices, "indices").reshape(-1, indices.shape[-1])
    assert isinstance(x, Value)
    indexed, rest = x.shape[: coordinates.shape[1]], x.shape[coordinates.shape[1] :]
    rows = call.writer.reshape(x, (math.prod(indexed), *rest))
    return call.writer.take(rows, 0, np.asarray(np.ravel_multi_index(coordinates.T, indexed)))


def _repeat(call: Call, x: Value, counts: Any) -> Value:
    """Tile or broadcast a value up to the shape of the result."""
    constant(counts, "a shape")
    x = call.writer.reshape(x, (1,) * (len(call.shape) - x.ndim) + x.shape)
    pairs = zip(x.shape, call.shape, strict=True)
    return _take_each(call, x, (np.arange(size) % period for period, size in pairs))


def _reverse(call: Call, x: Value, axes: Any) -> Value:
    for axis in integers(axes, "axes"):
        x = call.writer.take(x, axis, np.arange(x.shape[axis])[::-1])
    return x


def _pad(call: Call, x: Value, widths: Any, fill: Any = None) -> Value:
    value = 0 if fill is None else constant(fill, "a value").item()
    return call.writer.pad(x, constant(widths, "widths"), call.number(value))


def _mirror_pad(call: Call, x: Value, widths: Any) -> Value:
    mode: Any = "symmetric" if call.get("mode") else "reflect"
    pairs = zip(x.shape, constant(widths, "widths"), strict=True)
    return _take_each(call, x, (np.pad(np.arange(size), width, mode) for size, width in pairs))


def _space_to_depth(call: Call, x: Value) -> Value:
    (batch, height, width, channels), block = x.shape, call.get("blockSize")
    blocks = call.writer.reshape(
        x, (batch, height // block, block, width // block, block, channels)
    )
    return call.writer.transpose(blocks, (0, 1, 3, 2, 4, 5))


def _depth_to_space(call: Call, x: Value) -> Value:
    block = call.get("blockSize")
    blocks = call.writer.reshape(x, (*x.shape[:3], block, block, call.shape[3]))
    return call.writer.transpose(blocks, (0, 1, 3, 2, 4, 5))


def _space_to_batch(call: Call, x: Value, block: Any, widths: Any) -> Value:
    blocks = integers(block, "a block")
    axes = len(blocks)
    padded = _pad(call, x, np.pad(constant(widths, "widths"), ((1, x.ndim - 1 - axes), (0, 0))))
    sides = [size for pair in zip(call.shape[1:], blocks, strict=False) for size in pair]
    split = call.writer.reshape(padded, (x.shape[0], *sides, math.prod(x.shape[axes + 1 :])))
    within_block, of_block = range(2, 2 * axes + 1, 2), range(1, 2 * axes, 2)
    return call.writer.transpose(split, (*within_block, 0, *of_block, 2 * axes + 1))


def _batch_to_space(call: Call, x: Value, block: Any, crops: Any) -> Value:
    blocks, writer = integers(block, "a block"), call.writer
    axes = len(blocks)
    sides, rest = x.shape[1 : axes + 1], math.prod(x.shape[axes + 1 :])
    split = writer.reshape(x, (*blocks, call.shape[0], *sides, rest))
    interleaved = [each for axis in range(axes) for each in (axes + 1 + axis, axis)]
    moved = writer.transpose(split, (axes, *interleaved, 2 * axes + 1))
    x = writer.reshape(moved, (call.shape[0], *np.multiply(sides, blocks).tolist(), rest))
    for axis, (start, _) in enumerate(constant(crops, "crops"), start=1):
        x = writer.take(x, axis, start + np.arange(call.shape[axis]))
    return x


def _source_positions(call: Call, size: int, resized: int) -> Array:
    """Return where each pixel of a resized axis falls in the original, in float32 as in LiteRT.

    With half-pixel centres, a pixel's own centre is at its index plus one half.
    """
    aligned = call.get("alignCorners") and resized > 1
    scale = np.float32(size - aligned) / np.float32(resized - aligned)
    offset = np.float32(0.5 if call.get("halfPixelCenters") else 0)
    return np.asarray((np.arange(resized, dtype=np.float32) + offset) * scale)


def _resize_nearest(call: Call, x: Value, size: Any) -> Value:
    constant(size, "a size")
    for axis in (1, 2):
        positions = _source_positions(call, x.shape[axis], call.shape[axis])
        nearest = np.floor(positions + (0.5 if call.get("alignCorners") else 0)).astype(int)
        x = call.writer.take(x, axis, nearest.clip(max=x.shape[axis] - 1))
    return x


def _resize_bilinear(call: Call, x: Value, size: Any) -> Value:
    constant(size, "a size")
    writer = call.writer
    for axis in (1, 2):
        last = x.shape[axis] - 1
        positions = _source_positions(call, x.shape[axis], call.shape[axis])
        positions = (positions - (0.5 if call.get("halfPixelCenters") else 0)).clip(0, last)
        before = np.floor(positions)
        share = (positions - before).reshape(-1, *[1] * (3 - axis))
        terms = [
            writer.elementwise("Mul", writer.take(x, axis, pixels.astype(int)), weights)
            for pixels, weights in ((before, 1 - share), ((before + 1).clip(max=last), share))
        ]
        x = writer.elementwise("Add", *terms)
    return x


RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")

MOVES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": _repeat,
    "CONCATENATION": lambda call, *operands: call.writer.concatenate(operands, call.get("axis")),
    "DEPTH_TO_SPACE": _depth_to_space,
    "EMBEDDING_LOOKUP": lambda call, ids, table: _gather(call, table, ids),
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RESIZE_BILINEAR": _resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
    "REVERSE_V2": _reverse,
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": lambda call, axis, x: _split(call, x, *integers(axis, "an axis")),
    "SPLIT_V": lambda call, x, sizes, axis: _split(call, x, *integers(axis, "an axis")),
    "STRIDED_SLICE": _strided_slice,
    "TILE": _repeat,
    "TRANSPOSE": lambda call, x, order: call.writer.transpose(
        x, [axis % x.ndim for axis in integers(order, "an order")]
    ),
    "UNPACK": _unpack,
}
