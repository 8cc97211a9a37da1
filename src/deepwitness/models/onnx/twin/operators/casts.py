"""Operators that change the type of values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from deepwitness.models.onnx.twin import element_types as types
from deepwitness.models.onnx.twin.registry import operator


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    name = types.type_name(to)
    if name in types.HALF_FLOATS or name in types.NARROW_FLOATS:
        rounding = partial(types.round_to_float, element_type=to, saturate=bool(saturate))
        return straight_through(x.float(), rounding)
    if name == "FLOAT8E8M0":
        return _power_of_two(x.float(), bool(saturate), round_mode)
    limits = types.integer_range(to)
    if limits is not None and limits[1] < torch.iinfo(torch.int8).max:
        # PyTorch has no type this narrow, so the values are wrapped around here.
        low, high = limits
        if x.is_floating_point():  # Out of range, the standard's own cases have 0.
            x = x.round().where((x.round() >= low) & (x.round() <= high), 0)
        x = (x.long() - low) % (high - low + 1) + low
    return x.to(types.held_dtype(to))


@operator("CastLike")
def cast_like(
    x: Tensor, like: Tensor, *, to: int = 0, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return cast(x, to=to or types.element_type_of(like), saturate=saturate, round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int, source: int = 0) -> Tensor:
    stored = helper.tensor_dtype_to_np_dtype(source or types.element_type_of(x))
    bits = np.asarray(x.detach().cpu().numpy().astype(stored))
    return types.as_tensor(bits.view(helper.tensor_dtype_to_np_dtype(to))).to(x.device)


def straight_through(x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `rounding(x)` with the gradient of `x`.

    This is the straight-through estimator of Bengio, Léonard and Courville (2013). The code that
    watches PyTorch's calls for neurons sees it as one call, and so takes no clamp in it for a ReLU.
    """
    if has_torch_function((x,)):
        result: Tensor = handle_torch_function(straight_through, (x,), x, rounding)
    else:
        result = _StraightThrough.apply(x, rounding)  # type: ignore[no-untyped-call]
    return result


# That code goes by a call's name. Like `to`, this one keeps its operand's values, up to rounding.
straight_through.__name__ = "to"


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """Round to the type that has only an exponent, from -127 to 127."""
    fraction, exponent = torch.frexp(x.abs())
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": fraction > 1}
    powers = torch.exp2((exponent - 1 + rounds_up[round_mode]).float())
    powers = torch.where(x.isfinite() & (x != 0), powers, x.abs())
    limited = powers.clamp(2.0**-127, 2.0**127)
    return limited if saturate else limited.where(limited == powers, torch.nan)
