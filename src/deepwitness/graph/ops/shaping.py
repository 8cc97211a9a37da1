"""Operators that move values without changing them. Axes do not count the batch axis."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array, Shape
from deepwitness.graph.ops.base import Op


class Move(Op):
    """An operator whose every result is one value of its operand."""


@dataclass(frozen=True)
class Reshape(Move):
    shape: Shape

    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0].reshape(len(operands[0]), *self.shape)


@dataclass(frozen=True)
class Transpose(Move):
    order: tuple[int, ...]

    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0].permute(0, *(axis + 1 for axis in self.order))


@dataclass(frozen=True, eq=False)
class Select(Move):
    indices: Tensor
    """Flat indices into the operand, in the shape of the result."""

    def __call__(self, *operands: Tensor) -> Tensor:
        (operand,) = operands
        chosen = operand.flatten(1).index_select(1, self.indices.reshape(-1).to(operand.device))
        return chosen.reshape(len(chosen), *self.indices.shape)


@dataclass(frozen=True)
class Turn:
    """A pending transpose: a change of axis order that has not been carried out yet.

    `shape` is that of the values before it, without the axes of size 1.
    """

    shape: Shape
    order: tuple[int, ...]

    @property
    def result(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def inverse(self) -> "Turn":
        return Turn(self.result, tuple(np.argsort(self.order).tolist()))

    def __call__(self, values: Tensor) -> Tensor:
        return Transpose(self.order)(Reshape(self.shape)(values))

    def then(self, other: "Turn") -> "Turn | None":
        """Return this turn followed by another, or None if the two cancel."""
        order = tuple(self.order[axis] for axis in other.order)
        return None if list(order) == sorted(order) else Turn(self.shape, order)

    def origins(self, indices: Array) -> Array:
        """Return the flat indices in the operand from which these of the result come."""
        position = np.unravel_index(indices, self.result)
        origins = np.ravel_multi_index(
            [position[axis] for axis in np.argsort(self.order)], self.shape
        )
        return np.asarray(origins)

    def ends_in_channels(self, shape: Shape) -> bool:
        """Return whether it moves the first axis last, and so gives `shape`."""
        moved = self.order == (*range(1, len(self.order)), 0)
        return (
            moved and shape[0] == 1 < shape[-1] and self.result == tuple(s for s in shape if s > 1)
        )
