"""Writing ONNX nodes that do to a whole batch what a TFLite operator does to one call's tensors.

A TFLite model is usually fixed to a batch of one, and its reshapes say so. So every computed tensor
gets a batch axis of its own in front, and no rule needs to know which axis was the model's batch.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deepwitness.core.arrays import Array, Shape


@dataclass(frozen=True)
class Value:
    """An ONNX tensor of the shape (N, *shape), which depends on the model's inputs."""

    name: str
    shape: Shape
    origin: "Value | None" = None
    """The value that this one is only a reshape of."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


Operand: TypeAlias = Value | Array


class Writer:
    """Collects nodes and constants. Shapes and axes are given as TFLite has them."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.source = ""
        """The name of the TFLite tensor that is being computed, which its nodes are named after."""
        self._uses: Counter[str] = Counter()

    def node(self, kind: str, operands: Sequence[Any], shape: Shape, **attributes: Any) -> Value:
        """Add one ONNX node as it is. An operand is a value, a constant, or None if left out."""
        inputs = [self._name(operand) for operand in operands]
        output = f"value {len(self.nodes)}"
        name = self.source if self.source.endswith(kind) else f"{self.source}/{kind}"
        self._uses[name] += 1
        name += f"_{self._uses[name]}" if self._uses[name] > 1 else ""
        self.nodes.append(helper.make_node(kind, inputs, [output], name, **attributes))
        return Value(output, tuple(shape))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """Return a value in another shape. If that holds fewer values, the batch takes the rest."""
        origin, shape = value.origin or value, tuple(shape)
        if origin.shape == shape:
            return origin
        return replace(self.node("Reshape", [origin, [-1, *shape]], shape), origin=origin)

    def elementwise(self, kind: str, *operands: Any, **attributes: Any) -> Value:
        """Add a node whose operands broadcast against each other."""
        shape = np.broadcast_shapes(*map(_shape, operands))
        merged = _merged_axes(shape)
        aligned = []
        for operand in operands:
            missing_axes = len(shape) - len(_shape(operand))
            sizes = ((1,) * missing_axes + _shape(operand))[merged:]
            if isinstance(operand, Value):
                aligned.append(self.reshape(operand, sizes))
            else:
                aligned.append(operand.reshape(sizes) if np.ndim(operand) else operand)
        return self.reshape(self.node(kind, aligned, shape[merged:], **attributes), shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        shape = tuple(value.shape[axis] for axis in order)
        merged = _merged_axes(value.shape) if order[0] == 0 else 0
        perm = [0, *(axis + 1 - merged for axis in order[merged:])]
        inner = self.reshape(value, value.shape[merged:])
        return self.reshape(self.node("Transpose", [inner], shape[merged:], perm=perm), shape)

    def along(self, kind: str, value: Value, axis: int, *operands: Any, **attributes: Any) -> Value:
        """Add a node that keeps the shape, and takes the axis as an attribute."""
        inner, (axis,) = self._around(value, [axis])
        result = self.node(kind, [inner, *operands], inner.shape, axis=axis, **attributes)
        return self.reshape(result, value.shape)

    def reduce(self, kind: str, value: Value, axes: Sequence[int]) -> Value:
        """Reduce some axes, which are kept with the size 1."""
        axes = sorted({axis % value.ndim for axis in axes})
        if not axes:
            return value
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
        inner, moved = self._around(value, axes)
        return self.reshape(self.node(kind, [inner, moved], shape[-inner.ndim :]), shape)

    def take(self, value: Value, axis: int, positions: Array) -> Value:
        """Return the entries at these positions along one axis."""
        if np.array_equal(positions, np.arange(value.shape[axis])):
            return value
        axis %= value.ndim
        shape = (*value.shape[:axis], len(positions), *value.shape[axis + 1 :])
        inner, (moved,) = self._around(value, [axis])
        if (np.diff(positions) == 1).all():
            ends = [int(positions[0])], [int(positions[-1]) + 1]
            result = self.node("Slice", [inner, *ends, [moved]], shape[-inner.ndim :])
        else:
            indices = positions.astype(np.int64)
            result = self.node("Gather", [inner, indices], shape[-inner.ndim :], axis=moved)
        return self.reshape(result, shape)

    def pad(self, value: Value, widths: Array, fill: Array) -> Value:
        """Pad with a constant. `widths` has a row (before, after) for each axis."""
        shape = tuple((widths.sum(1) + value.shape).tolist())
        inner, _ = self._around(value, np.flatnonzero(widths.any(1)).tolist())
        pads = np.vstack([[0, 0], widths[-inner.ndim :]]).T.ravel().tolist()
        return self.reshape(self.node("Pad", [inner, pads, fill], shape[-inner.ndim :]), shape)

    def concatenate(self, operands: Sequence[Operand], axis: int) -> Value:
        computed = next(operand for operand in operands if isinstance(operand, Value))
        axis %= computed.ndim
        shape = list(computed.shape)
        shape[axis] = sum(operand.shape[axis] for operand in operands)
        values = [self.batched(operand, computed) for operand in operands]
        inner, moved = zip(*(self._around(value, [axis]) for value in values), strict=True)
        joined = self.node("Concat", inner, tuple(shape[-inner[0].ndim :]), axis=moved[0][0])
        return self.reshape(joined, shape)

    def batched(self, operand: Operand, like: Value) -> Value:
        """Return an operand as a value. A constant is repeated for each row of the batch."""
        if isinstance(operand, Value):
            return operand
        rows = self.node("Shape", [like], (), end=1)
        sizes = self.node("Concat", [rows, list(operand.shape)], (), axis=0)
        return self.node("Expand", [operand[None], sizes], operand.shape)

    def slide(
        self, kind: str, value: Value, operands: Sequence[Any], shape: Shape, **attributes: Any
    ) -> Value:
        """Add a convolution or a pooling. `value` and the result's `shape` are channels last."""
        maps, result = value.shape[1:], shape[1:]
        front = [0, len(maps), *range(1, len(maps))]
        back = np.argsort(front).tolist()
        inner = self.node("Transpose", [self.reshape(value, maps)], (), perm=front)
        inner = self.node(kind, [inner, *operands], (), **attributes)
        return self.reshape(self.node("Transpose", [inner], result, perm=back), shape)

    def _around(self, value: Value, axes: Sequence[int]) -> tuple[Value, list[int]]:
        """Return a value for a node that works on some axes, and ONNX's numbers of those."""
        axes = [axis % value.ndim for axis in axes]
        merged = 0 if 0 in axes else _merged_axes(value.shape)
        return self.reshape(value, value.shape[merged:]), [axis + 1 - merged for axis in axes]

    def _name(self, operand: Any) -> str:
        if operand is None or isinstance(operand, Value):
            return operand.name if operand else ""
        array = np.array(operand, np.int64) if isinstance(operand, list) else np.asarray(operand)
        self.constants.append(numpy_helper.from_array(array, f"constant {len(self.constants)}"))
        return str(self.constants[-1].name)


def _shape(operand: Any) -> Shape:
    return () if operand is None else tuple(operand.shape)


def _merged_axes(shape: Shape) -> int:
    """Return 1 if a first axis of size 1 can be merged with the batch, and else 0.

    Layers then keep their usual shapes, and the reshapes between two operators cancel.
    """
    return int(len(shape) > 1 and shape[0] == 1)
