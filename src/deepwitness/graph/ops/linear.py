"""Operators with weights: dense layers, convolutions, and scaling by constants."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.graph.ops.base import Interval, Op
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.rounding import FLOAT32, magnitude, sum_error, with_underflow


@dataclass(frozen=True, eq=False)
class Weighted(Op):
    """An operator that is linear in its operand, its weight and its bias."""

    weight: Tensor
    bias: Tensor
    roundoff: float = field(default=FLOAT32, kw_only=True)
    """The unit roundoff of the type in which the user's model computes it."""

    @abstractmethod
    def apply(self, operand: Tensor, weight: Tensor, bias: Tensor) -> Tensor: ...

    def __call__(self, *operands: Tensor) -> Tensor:
        (operand,) = operands
        return self.apply(operand, self.weight.to(operand.dtype), self.bias.to(operand.dtype))

    def interval(self, *operands: Interval) -> Interval:
        ((lower, upper),) = operands
        weight, bias = self.weight.to(lower.dtype), self.bias.to(lower.dtype)
        centre = self.apply((lower + upper) / 2, weight, bias)
        radius = self._deviation((upper - lower) / 2, magnitude((lower, upper)))
        return centre - radius, centre + radius

    def rounding_error(self, *operands: Interval) -> Tensor:
        return self._deviation(0.0, magnitude(operands[0]))

    def _deviation(self, spread: Tensor | float, sizes: Tensor) -> Tensor:
        """Return how far the result moves by rounding, and by a move of `spread` in the operand."""
        share = sum_error(self._terms(sizes), self.roundoff)
        weight, bias = self.weight.to(sizes.dtype).abs(), self._bias_error(share, sizes.dtype)
        return with_underflow(self.apply(spread + share * sizes, weight, bias))

    def _terms(self, sizes: Tensor) -> int:
        """Return how many products one value of the result adds up."""
        return self.fan_in

    def _bias_error(self, share: float, dtype: torch.dtype) -> Tensor:
        return share * self.bias.to(dtype).abs()


@dataclass(frozen=True, eq=False)
class Dense(Weighted):
    """A matrix product on the last axis. `weight` is (outputs, inputs)."""

    def apply(self, operand: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(operand, weight, bias)

    @property
    def fan_in(self) -> int:
        return self.weight.shape[1]

    def _terms(self, sizes: Tensor) -> int:
        """Adding a zero is exact, and after a ReLU most operands are always zero."""
        return int(sizes.count_nonzero(-1).max())


@dataclass(frozen=True, eq=False)
class Convolution(Weighted):
    """A 2-D convolution. `weight` is (outputs, inputs / groups, height, width)."""

    kernel: Kernel
    groups: int = 1

    def apply(self, operand: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        kernel, padding = self.kernel, self.kernel.before
        if kernel.before != kernel.after:
            operand, padding = kernel.pad(operand), (0, 0)
        return functional.conv2d(
            operand, weight, bias, kernel.stride, padding, kernel.dilation, self.groups
        )

    def local(self) -> tuple[Kernel, Op]:
        return self.kernel, replace(self, kernel=self.kernel.unpadded())

    @property
    def fan_in(self) -> int:
        return self.weight[0].numel()


@dataclass(frozen=True, eq=False)
class Scale(Weighted):
    """`operand * weight + bias`, element by element, with constants that broadcast."""

    merging_error: Tensor = field(default_factory=lambda: torch.zeros(()), kw_only=True)
    """Rounding that `bias` does not show: that of constants which cancelled when they were merged
    into it, and of a runtime that merges it into the sum of the layer before."""

    def apply(self, operand: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.addcmul(bias, operand, weight)

    def local(self) -> tuple[Kernel, Op] | None:
        constants = self.weight, self.bias, self.merging_error
        per_position = any(size > 1 for constant in constants for size in constant.shape[-2:])
        return None if per_position else (Kernel(), self)

    def _bias_error(self, share: float, dtype: torch.dtype) -> Tensor:
        return super()._bias_error(share, dtype) + self.merging_error.to(dtype)


def scaling(weight: float | Tensor, bias: float | Tensor = 0.0) -> Scale:
    return Scale(*(torch.as_tensor(value, dtype=torch.float64) for value in (weight, bias)))
