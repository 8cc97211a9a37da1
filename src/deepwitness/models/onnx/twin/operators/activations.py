"""Activation functions and softmaxes. Each is one PyTorch call, by which its neurons are found."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.graph.ops import curves
from deepwitness.graph.ops.activations import Prelu
from deepwitness.models.onnx.twin.gradients import with_finite_gradient
from deepwitness.models.onnx.twin.operators.casts import straight_through
from deepwitness.models.onnx.twin.registry import operator
from deepwitness.models.pytorch.activations import activate

# The lambdas give each function a signature, from which the registry reads its operands.
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Erf": lambda x: torch.erf(x).to(x.dtype),
    "HardSwish": lambda x: functional.hardswish(x),
    "Mish": lambda x: functional.mish(x),
    "Relu": lambda x: torch.relu(x),
    "Sigmoid": lambda x: torch.sigmoid(x),
    "Softplus": lambda x: functional.softplus(x),
    "Softsign": lambda x: functional.softsign(x),
    "Tanh": lambda x: torch.tanh(x),
}
for _name, _function in _FUNCTIONS.items():
    operator(_name)(_function)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.threshold(x, alpha, 0.0)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return activate(x, curves.elu(alpha, gamma, "selu"))


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activate(x, curves.hard_sigmoid(alpha, beta))


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    def shrunk(values: Tensor) -> Tensor:
        return torch.where(values.abs() > lambd, values - bias * values.sign(), 0)

    return activate(x, curves.curve(shrunk, "shrink", rising=bias <= lambd)).to(x.dtype)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor | float) -> Tensor:
    if isinstance(slope, Tensor):
        return activate(x, Prelu(slopes=slope))
    return functional.leaky_relu(x, slope)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        low, high = (end if end is None else torch.as_tensor(end).to(x) for end in (min, max))
        return x.clamp(low, high)
    return x if min is None and max is None else x.clamp(min, max)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if not x.numel():
        return x
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _softmax(x: Tensor, axis: int) -> Tensor:
    # A wholly masked row of attention gives NaN, which the model may replace afterwards.
    return with_finite_gradient(torch.softmax(x, axis))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    def refined(logarithms: Tensor) -> Tensor:
        # PyTorch rounds the logarithm of a probability near 1 to 0. The others still show it.
        is_likely = logarithms > -0.5
        others = logarithms.exp().masked_fill(is_likely, 0).sum(axis, keepdim=True)
        return torch.where(is_likely, torch.log1p(-others), logarithms)

    return straight_through(x.log_softmax(axis), refined)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Earlier opsets treat all axes from this one on as one.
        first = 1 if axis is None else axis
        rows = x.reshape(*x.shape[:first], math.prod(x.shape[first:]))
        return function(rows, -1).reshape(x.shape)

    return apply


operator("Softmax")(_along_axis(_softmax))
operator("LogSoftmax")(_along_axis(_log_softmax))
operator("Hardmax")(_along_axis(_hardmax))
