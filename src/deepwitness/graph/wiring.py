"""Keeps the builder's nodes, and tracks how a framework's tensors map to them.

A change of shape or of axis order adds no node until an operator needs it. Until then it is held as
a `Turn`, a pending transpose. So the transposes around each convolution of a channels-last model
cancel, and its receptive fields stay visible.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core import limits
from deepwitness.core.arrays import Array, Shape, shape_text
from deepwitness.graph.network import INPUT, Node
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.kernel import Pair
from deepwitness.graph.ops.linear import Convolution, Dense, Scale
from deepwitness.graph.ops.rounding import FLOAT32
from deepwitness.graph.ops.shaping import Move, Reshape, Select, Transpose, Turn


class UnsupportedError(Exception):
    """A form of an operator that the graph lacks. The message completes "Conv ..."."""


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input. Its node holds the same values, and has them in the same
    order once the pending transpose `turn` is applied."""

    node: int
    shape: Shape
    """The shape that the framework sees."""
    link: str | None = None
    """A final `softmax` or `log_softmax`, which is left out: the search works on logits."""
    turn: Turn | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def height_width(self) -> Pair:
        """The size of a (1, channels, [height,] width) map. One-dimensional maps have height 1."""
        if len(self.shape) not in (3, 4) or self.shape[0] != 1:
            raise UnsupportedError(f"on a tensor of shape {shape_text(self.shape)}")
        return pair(self.shape[2:], 1)

    @property
    def numbered(self) -> Array:
        """The flat index of each value. Whatever only moves values can be run on this instead."""
        return np.arange(self.size).reshape(self.shape)

    def reshaped(self, shape: Sequence[int]) -> "Value":
        if math.prod(shape) != self.size:
            raise UnsupportedError(f"from {shape_text(self.shape)} to {shape_text(tuple(shape))}")
        return replace(self, shape=tuple(shape))


def pair(values: Sequence[int], neutral: int) -> Pair:
    """Return a kernel's setting for both axes, from a setting for one or two."""
    if len(values) > 2:
        raise UnsupportedError("in more than two dimensions")
    *_, vertical, horizontal = neutral, neutral, *values
    return int(vertical), int(horizontal)


class Wiring:
    """The nodes of a graph that is being built, and the operations that only move values."""

    def __init__(self, input_shape: Shape) -> None:
        self._nodes = [Node(Reshape(input_shape), (), input_shape)]
        self.input = Value(INPUT, (1, *input_shape))
        self._views: dict[tuple[int, Turn | None, Shape | None], int] = {}
        self.source = ""
        """The framework's name for the operation that is being added."""
        self.roundoff = FLOAT32
        """The unit roundoff of the type in which the framework computes that operation."""
        self.low_precision: str | None = None
        """The name of a type that is coarser than float32, if the model computes anything in it."""

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        order = [axis % len(value.shape) for axis in order]
        shape = tuple(value.shape[axis] for axis in order)
        moved = [axis for axis in order if value.shape[axis] > 1]
        if moved == sorted(moved):
            return value.reshaped(shape)
        sizes = tuple(size for size in value.shape if size > 1)
        turn = Turn(sizes, tuple(map(sorted(moved).index, moved)))
        if value.turn is None or value.turn.result != sizes:
            return Value(self._view(value), shape, turn=turn)
        return replace(value, shape=shape, turn=value.turn.then(turn))

    def select(self, value: Value, indices: Array) -> Value:
        """Return the values at these flat indices, in the shape of `indices`."""
        limits.check_values("the model", indices.size)
        if np.array_equal(indices.ravel(), value.numbered.ravel()):
            return value.reshaped(indices.shape)
        if not indices.size:
            raise UnsupportedError("with an empty result")
        rows = indices[0] if indices.ndim > 1 and len(indices) == 1 else np.atleast_1d(indices)
        chosen = torch.from_numpy(rows.astype(np.int64))
        return Value(self._add(Select(chosen), self._view(value)), indices.shape)

    def _stored(self, value: Value) -> int:
        """Return a value's node as it is, for an operator to which the order does not matter."""
        if value.link is not None:
            raise UnsupportedError(f"after a {value.link}")
        return value.node

    def _view(self, value: Value, shape: Shape | None = None) -> int:
        """Return a node with the values in the framework's order, and in `shape` if one is
        given."""
        # Branches that read the same value must meet at one node, to share a receptive field.
        key = self._stored(value), value.turn, shape
        if key not in self._views:
            self._views[key] = self._lay_out(value, shape)
        return self._views[key]

    def _lay_out(self, value: Value, shape: Shape | None) -> int:
        """Add the nodes that carry out a value's pending transpose and reshape."""
        index = value.node
        node, turn = self._nodes[index], value.turn
        moves: list[Op] = []
        if turn is not None:
            if turn.shape != node.shape:
                moves.append(Reshape(turn.shape))
            moves.append(Transpose(turn.order))
        if shape not in (None, turn.result if turn else node.shape):
            moves.append(Reshape(shape or ()))
        if moves and isinstance(node.op, Scale) and self._is_raw(index):
            # Receptive fields are cut from the input once it has its layout, so that comes first.
            unmoved = node.op.weight, node.op.bias, node.op.merging_error
            constants = torch.stack([constant.expand(node.shape) for constant in unmoved])
            for move in moves:
                constants = move(constants)
            laid_out = self._view(
                replace(value, node=node.operands[0]), shape or constants[0].shape
            )
            weight, bias, error = map(_compact, constants)
            moved = replace(node.op, weight=weight, bias=bias, merging_error=error)
            return self._add(moved, laid_out)
        for move in moves:
            index = self._add(move, index)
        return index

    def _aligned(self, value: Value, constant: Any) -> Tensor:
        """Return a constant that broadcasts to a value, laid out for the value's node."""
        full = torch.tensor(np.broadcast_to(constant, value.shape), dtype=torch.float32)
        if value.turn is not None:
            full = full.reshape(value.turn.result).permute(*np.argsort(value.turn.order).tolist())
        return _compact(full.reshape(self._nodes[value.node].shape))

    def _add(self, op: Op, *operands: int, turn: Turn | None = None) -> int:
        """Append a node, and return its index. Running the operator on zeros gives its shape."""
        result = op(*(torch.zeros(1, *self._nodes[operand].shape) for operand in operands))
        self._nodes.append(Node(op, operands, tuple(result.shape[1:]), self.source, turn))
        return len(self._nodes) - 1

    def _open_terms(self, index: int) -> int:
        """Return the number of terms in the sum that a node's values come from, or 0 for none.

        That sum is a dense layer or a convolution, whose results have only been scaled and moved
        since. A runtime may fuse the next addition into it, which changes the rounding.
        """
        while index != INPUT and isinstance(self._nodes[index].op, Scale | Move):
            index = self._nodes[index].operands[0]
        op = self._nodes[index].op
        return op.fan_in if isinstance(op, Dense | Convolution) else 0

    def _is_raw(self, index: int) -> bool:
        """Return whether a node holds the input, which has only been scaled and laid out."""
        while index != INPUT and isinstance(self._nodes[index].op, Scale | Reshape | Transpose):
            index = self._nodes[index].operands[0]
        return index == INPUT


def _compact(constant: Tensor) -> Tensor:
    """Shrink to size 1 each axis along which a constant does not change."""
    for axis in range(constant.dim()):
        first = constant.narrow(axis, 0, 1)
        if (constant == first).all():
            constant = first
    return constant.clone(memory_format=torch.contiguous_format)
