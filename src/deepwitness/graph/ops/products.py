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

LEAST_RADIUS = 1e-5
"""An operand's radius counts as at least this share of its size."""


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

    def suited(self, *operands: Interval) -> Op:
        return _Balanced(*_centre_and_radius(operands[0]), *_centre_and_radius(operands[1]))

    def local(self) -> tuple[Kernel, Op]:
        return Kernel(), self


@dataclass(frozen=True, eq=False)
class _Balanced(Multiply):
    """A product whose two squares are of operands scaled to the range from -1 to 1.

    The relaxation is then off by the product of the radii at most, as McCormick's is. Otherwise the
    square of the larger radius would decide. Any centres and positive radii give the same function.
    """

    first_centre: Tensor
    first_radius: Tensor
    second_centre: Tensor
    second_radius: Tensor

    def in_parts(self, step: Callable[..., T], shape: Shape, *operands: T) -> T:
        a, b = operands
        a_centre, a_radius = self.first_centre, self.first_radius
        b_centre, b_radius = self.second_centre, self.second_radius
        a_unit = step(scaling(1 / a_radius, -a_centre / a_radius), a)
        b_unit = step(scaling(1 / b_radius, -b_centre / b_radius), b)
        curved = step(scaling(a_radius * b_radius), super().in_parts(step, shape, a_unit, b_unit))
        by_a, by_b = step(scaling(b_centre, -a_centre * b_centre), a), step(scaling(a_centre), b)
        return step(Add(), step(Add(), by_a, by_b), curved)


def _centre_and_radius(bounds: Interval) -> tuple[Tensor, Tensor]:
    """Return the middle and half the width of the hull of a batch of bounds. The radius is never so
    small that dividing by it would magnify rounding errors much."""
    lower, upper = bounds[0].detach().amin(0), bounds[1].detach().amax(0)
    centre, radius = ((lower + upper) / 2).nan_to_num(0, 0, 0), (upper - lower) / 2
    return centre, radius.nan_to_num(1, 1, 1).maximum(LEAST_RADIUS * centre.abs()).clamp(min=1e-12)


def _error(size: Tensor) -> Tensor:
    return with_underflow(sum_error(1) * size)
