"""Operators that join two or more branches of a network."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepwitness.graph.ops.base import Interval, Op
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.rounding import magnitude, sum_error


@dataclass(frozen=True)
class Add(Op):
    """The sum of two values of one shape, as in a residual connection."""

    error: float = sum_error(2)
    """The rounding error, as a share of the operands' magnitudes."""

    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0] + operands[1]

    def interval(self, *operands: Interval) -> Interval:
        (a_lower, a_upper), (b_lower, b_upper) = operands
        return (
            a_lower + b_lower - self.error * (a_lower.abs() + b_lower.abs()),
            a_upper + b_upper + self.error * (a_upper.abs() + b_upper.abs()),
        )

    def rounding_error(self, *operands: Interval) -> Tensor:
        return self.error * (magnitude(operands[0]) + magnitude(operands[1]))

    def local(self) -> tuple[Kernel, Op]:
        return Kernel(), self


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int
    """The axis along which to join. It does not count the batch axis."""

    def __call__(self, *operands: Tensor) -> Tensor:
        return torch.cat(operands, self.axis + 1)

    def local(self) -> tuple[Kernel, Op] | None:
        return (Kernel(), self) if self.axis == 0 else None
