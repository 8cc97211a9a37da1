"""Activation functions. What enters a hidden one is a neuron."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.graph.ops.base import Guards, Interval, Op
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.linear import Scale

LEAK = 0.1
"""The slope that gradient search pretends a flat piece has, so that it can leave a plateau."""


class Activation(Op):
    name: str

    def leaky(self, operand: Tensor) -> Tensor:
        """The same values, with a gradient of at least `LEAK` on flat pieces."""
        return self(operand)

    def local(self) -> tuple[Kernel, Op]:
        return Kernel(), self


@dataclass(frozen=True)
class Relu(Activation):
    """A ReLU, or with a `slope` below zero a leaky one."""

    slope: float = 0.0
    name: str = "relu"

    def __call__(self, *operands: Tensor) -> Tensor:
        (operand,) = operands
        return functional.leaky_relu(operand, self.slope) if self.slope else operand.relu()

    def leaky(self, operand: Tensor) -> Tensor:
        if abs(self.slope) >= LEAK:
            return self(operand)
        result: Tensor = _LeakingRelu.apply(operand, self)  # type: ignore[no-untyped-call]
        return result

    def interval(self, *operands: Interval) -> Interval:
        ((lower, upper),) = operands
        ends = self(lower), self(upper)
        # With a negative slope the least value is at the kink.
        kink = self(torch.zeros_like(lower).clamp(lower, upper))
        return torch.minimum(*ends).minimum(kink), torch.maximum(*ends)

    def freeze(self, *operands: Tensor) -> tuple[Op, Guards]:
        point = operands[0][0]
        active = point > 0
        one = torch.ones_like(point)
        guards = Guards(
            torch.arange(point.numel())[:, None],
            torch.where(active, one, -one).reshape(-1, 1),
            point.new_zeros(point.numel()),
        )
        return Scale(torch.where(active, one, self.slope), point.new_zeros(())), guards


class _LeakingRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operand: Tensor, op: Relu) -> Tensor:
        context.save_for_backward(operand)
        return op(operand)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (operand,) = context.saved_tensors
        return torch.ops.aten.leaky_relu_backward(gradients[0], operand, LEAK, False), None


@dataclass(frozen=True)
class Clip(Activation):
    """ReLU6, hard tanh and their like. An end may be infinite."""

    low: float
    high: float
    name: str = "clip"

    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0].clamp(self.low, self.high)

    def leaky(self, operand: Tensor) -> Tensor:
        clipped = self(operand)
        excess = operand - clipped
        return clipped + LEAK * (excess - excess.detach())

    def freeze(self, *operands: Tensor) -> tuple[Op, Guards]:
        point = operands[0][0]
        inside = (point > self.low) & (point < self.high)
        flat = point.reshape(-1)
        index = torch.arange(len(flat))
        one = torch.ones_like(flat)
        # Each neuron stays on its side of both ends.
        signs = torch.cat([one.where(flat > self.low, -one), one.where(flat >= self.high, -one)])
        offsets = -signs * torch.cat([one * self.low, one * self.high])
        guards = Guards(torch.cat([index, index])[:, None], signs[:, None], offsets)
        return Scale(inside.to(point.dtype), self(point).masked_fill(inside, 0)), guards


@dataclass(frozen=True)
class Smooth(Activation):
    """An increasing curve, such as the sigmoid. An LP cannot look past one."""

    piecewise_linear: ClassVar[bool] = False

    function: Callable[[Tensor], Tensor]
    name: str

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.function(operands[0])


SIGMOID = Smooth(torch.sigmoid, "sigmoid")
TANH = Smooth(torch.tanh, "tanh")
