"""Recognises the PyTorch calls that are activation functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from deepwitness.graph.builder import clipping
from deepwitness.graph.ops import curves
from deepwitness.graph.ops.activations import Activation, Clip, Prelu, Relu


def activate(input: Tensor, op: Activation) -> Tensor:
    """Apply an activation so that a `TorchFunctionMode`, which finds neurons, sees one call.

    This is for activations that PyTorch lacks, or would compute in several calls.
    """
    if has_torch_function((input,)):
        result: Tensor = handle_torch_function(activate, (input,), input, op)
        return result
    return op(input)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Activation:
    low, high = (b.detach().cpu().double().numpy() if torch.is_tensor(b) else b for b in (min, max))
    return clipping(low, high)


def _prelu(input: Tensor, weight: Tensor) -> Activation:
    if weight.numel() == 1:
        return Relu(float(weight.detach()))
    return Prelu(slopes=weight.detach().cpu().reshape(-1, *[1] * (input.dim() - 2)))


def _threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Activation:
    if threshold == value:
        return _clamp(input, threshold)
    function = partial(functional.threshold, threshold=threshold, value=value)
    return curves.curve(function, "threshold", value <= threshold)


def _rrelu(input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, *_: Any, **__: Any) -> Relu:
    return Relu((lower + upper) / 2)


def _shrink(function: Callable[..., Tensor], name: str) -> Callable[..., Activation]:
    return lambda input, lambd=0.5: curves.Curve(lambda x: function(x, lambd), name)


def _fixed(op: Activation) -> Callable[..., Activation]:
    return lambda input, inplace=False: op


_ALIASES: dict[str, Callable[..., Activation]] = {
    "activate": lambda input, op: op,
    "celu": lambda input, alpha=1.0, inplace=False: curves.celu(alpha),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "elu": lambda input, alpha=1.0, scale=1.0, inplace=False: curves.elu(alpha, scale),
    "erf special_erf": _fixed(curves.ERF),
    "gelu": lambda input, approximate="none": curves.gelu(approximate),
    "hardshrink": _shrink(functional.hardshrink, "hardshrink"),
    "hardsigmoid": _fixed(curves.hard_sigmoid()),
    "hardswish": _fixed(curves.HARD_SWISH),
    "hardtanh": lambda input, min_val=-1, max_val=1, inplace=False: _clamp(input, min_val, max_val),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: Relu(negative_slope),
    "log_sigmoid": _fixed(curves.Curve(functional.logsigmoid, "logsigmoid")),
    "mish": _fixed(curves.MISH),
    "prelu": _prelu,
    "relu": _fixed(Relu()),
    "relu6": _fixed(Clip(0.0, 6.0)),
    "rrelu": _rrelu,
    "selu": _fixed(curves.SELU),
    "sigmoid special_expit": _fixed(curves.SIGMOID),
    "silu": _fixed(curves.SILU),
    "softplus": lambda input, beta=1.0, threshold=20.0: curves.softplus(beta, threshold),
    "softshrink": _shrink(functional.softshrink, "softshrink"),
    "softsign": _fixed(curves.SOFTSIGN),
    "tanh": _fixed(curves.TANH),
    "tanhshrink": _fixed(curves.Curve(lambda x: x - torch.tanh(x), "tanhshrink")),
    "threshold": _threshold,
}
ACTIVATIONS = {name: rule for names, rule in _ALIASES.items() for name in names.split()}
"""Maps a function's bare name to a rule that takes its arguments and returns the activation.
A bare name has no overload or outer underscores: `relu` for `aten.relu_.default`."""
