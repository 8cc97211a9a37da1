"""Operators that move values without changing them. Axes do not count the batch axis."""

from dataclasses import dataclass

from torch import Tensor

from deepwitness.core.arrays import Shape
from deepwitness.graph.ops.base import Op


class Move(Op):
    """Each value of the result is one value of the operand."""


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
        chosen = operands[0].flatten(1).index_select(1, self.indices.reshape(-1))
        return chosen.reshape(len(chosen), *self.indices.shape)
