"""The product of two values that both depend on the input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from deepwitness.core.arrays import Shape
from deepwitness.graph.ops.base import Interval, Op, T
from deepwitness.graph.ops.curves import SQUARE
from deepwitness.graph.ops.joining import Add
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.linear import scaling
from deepwitness.graph.ops.rounding import magnitude, sum_error, with_underflow


@dataclass(frozen=True)
class Multiply(Op):
    """The product of two values of one shape, as in a gate."""

    piecewise_linear: ClassVar[bool] = False

    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0] * operands[1]

    def interval(self, *operands: Interval) -> Interval:
        corners = torch.stack([a * b for a in operands[0] for b in operands[1]])
        lower, upper = corners.amin(0), corners.amax(0)
        return lower - _error(lower.abs()), upper + _error(upper.abs())

    def rounding_error(self, *operands: Interval) -> Tensor:
        return _error(magnitude(operands[0]) * magnitude(operands[1]))

    def in_parts(self, step: Callable[..., T], shape: Shape, *operands: T) -> T:
        """Compute the product as `((a + b) ** 2 - (a - b) ** 2) / 4`."""
        a, b = operands
        plus, minus = (step(SQUARE, step(Add(), a, c)) for c in (b, step(scaling(-1), b)))
        return step(Add(), step(scaling(0.25), plus), step(scaling(-0.25), minus))

    def local(self) -> tuple[Kernel, Op]:
        return Kernel(), self


def _error(size: Tensor) -> Tensor:
    return with_underflow(sum_error(1) * size)
