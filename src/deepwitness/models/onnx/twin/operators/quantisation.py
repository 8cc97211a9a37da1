"""Quantising and dequantising, with a gradient that passes straight through the rounding.

PyTorch's integers have no gradients, so quantised values are whole numbers in float32. The gradient
stops where a value saturates, as it does at the ReLU that the saturation often stands for.

The keyword `rounds` is false in a run that leaves quantised values unrounded. Operators named
`fused.` are not ONNX's: only deepwitness's own rewriting makes them.
"""

from collections.abc import Callable
from functools import partial

import torch
from onnx import TensorProto
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from deepwitness.models.onnx.twin import element_types as types
from deepwitness.models.onnx.twin.operators.casts import straight_through
from deepwitness.models.onnx.twin.registry import operator

Parameter = Tensor | float
"""A scale or a zero point."""
ROUNDED_ACTIVATION = "fused.RoundedActivation"


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    rounds: bool,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if not output_dtype:
        output_dtype = (
            TensorProto.UINT8 if zero_point is None else types.element_type_of(zero_point)
        )
    steps = x / _spread(scale, x, axis, block_size)
    zero = 0.0 if zero_point is None else _spread(zero_point, x, axis, block_size)
    if limits := types.integer_range(output_dtype):
        return _to_integers(steps, zero, *limits, rounds)
    rounding = partial(types.round_to_float, element_type=output_dtype, saturate=bool(saturate))
    return straight_through(steps + zero, rounding) if rounds else steps + zero


@operator("DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Parameter,
    zero_point: Parameter | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    centred = x.float()
    if isinstance(zero_point, Tensor) or zero_point:
        centred = centred - _spread(zero_point, x, axis, block_size)
    if not isinstance(scale, Tensor) and scale == 1:
        return centred
    return centred * _spread(scale, x, axis, block_size)


@operator("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor, *, rounds: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values on 256 steps over their own range, with that scale and zero point.

    The scale has no gradient: dequantising undoes it, so that only the rounding depends on it.
    """
    ends = torch.cat([*(end.reshape(1) for end in x.detach().aminmax()), x.new_zeros(1)])
    least, most = ends.aminmax()
    scale = (most - least) / 255
    scale = scale + (scale == 0)
    zero_point = (-least / scale).round()
    # The range holds every value, so what the rounding of the zero point cuts off is rounding too.
    rounding = partial(_rounded_bytes, zero_point=zero_point)
    steps = straight_through(x / scale, rounding) if rounds else x / scale + zero_point
    return steps, scale, zero_point.to(torch.uint8)


@operator("fused.DynamicRounding")
def dynamically_rounded(x: Tensor, *, rounds: bool) -> Tensor:
    """Return the values that are left after dynamic quantisation."""
    return dequantise(*quantise_dynamically(x, rounds=rounds))


@operator("fused.Centred")
def centred(x: Tensor, zero_point: Tensor | None = None, *, axis: int) -> Tensor:
    """Return quantised values less their zero point."""
    return dequantise(x, 1, zero_point, axis=axis)


@operator(ROUNDED_ACTIVATION)
def rounded_activation(
    x: Tensor,
    *,
    rounds: bool,
    exact: Callable[[Tensor], Tensor],
    rounded: Callable[[], list[Tensor]],
) -> Tensor:
    """Return the values of an activation that is written out with rounding between its parts.

    Its neurons and its gradient are those of the `exact` function.
    """
    return straight_through(exact(x), lambda _: rounded()[0]) if rounds else exact(x)


def _rounded_bytes(steps: Tensor, zero_point: Tensor) -> Tensor:
    return (steps.round() + zero_point).clamp(0, 255)


def _to_integers(steps: Tensor, zero_point: Parameter, low: int, high: int, rounds: bool) -> Tensor:
    """Round, shift and saturate in one call.

    The code that watches PyTorch's calls for neurons would otherwise take the clamp for a ReLU.
    """
    if has_torch_function((steps,)):
        operands = steps, zero_point, low, high, rounds
        result: Tensor = handle_torch_function(_to_integers, (steps,), *operands)
        return result
    whole = straight_through(steps, torch.round) if rounds else steps
    return (whole + zero_point).clamp(low, high)


# That code goes by a call's name, and this one marks a call that keeps its operand's values.
_to_integers.__name__ = straight_through.__name__


def _spread(parameter: Parameter, x: Tensor, axis: int, block_size: int) -> Parameter:
    """Return a scale or a zero point in a shape that broadcasts with `x`."""
    if not isinstance(parameter, Tensor):
        return parameter
    parameter = parameter.float()
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if parameter.dim() > 1:
        return parameter
    return parameter.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
