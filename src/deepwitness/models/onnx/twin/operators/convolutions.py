"""Convolutions, their transposes, and the folding of columns into an image."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.operators.windows import Window, halves, padded
from deepwitness.models.onnx.twin.registry import operator


@operator("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    window = Window.of(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = window.before
    if window.before != window.after:
        x, padding = padded(x, window.before, window.after), [0] * len(padding)
    return by_rank("conv", x)(x, weight, bias, window.strides, padding, window.dilations, group)


@operator("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sizes, rank = x.shape[2:], x.dim() - 2
    window = Window.of(sizes, weight.shape[2:], strides, dilations, pads)
    extra, before, after = output_padding or [0] * rank, window.before, window.after
    if output_shape or auto_pad.startswith("SAME"):
        steps = window.strides
        full = [(sizes[i] - 1) * steps[i] + window.spans[i] + extra[i] for i in range(rank)]
        wanted = (
            output_shape[-rank:] if output_shape else [sizes[i] * steps[i] for i in range(rank)]
        )
        totals = [max(full[i] - wanted[i], 0) for i in range(rank)]
        cropped = halves(totals, more_after=auto_pad == "SAME_UPPER")
        before, after = cropped[:rank], cropped[rank:]
        if output_shape:
            extra = [extra[i] + max(wanted[i] - full[i], 0) for i in range(rank)]
    function = by_rank("conv_transpose", x)
    if before == after and all(e < s for e, s in zip(extra, window.strides, strict=True)):
        return function(x, weight, bias, window.strides, before, extra, group, window.dilations)
    result = function(x, weight, None, window.strides, 0, 0, group, window.dilations)
    result = padded(result, [-b for b in before], [extra[i] - after[i] for i in range(rank)])
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


@operator("Col2Im")
def columns_to_image(
    columns: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    window = Window.of(image_shape, block_shape, strides, dilations, pads)
    sizes = [sum(parts) for parts in zip(image_shape, window.before, window.after, strict=True)]
    positions = torch.arange(math.prod(sizes), device=columns.device).reshape(1, 1, *sizes)
    targets = window.views(positions).reshape(-1, math.prod(block_shape)).T.reshape(-1)
    values = columns.reshape(len(columns), -1, len(targets))
    image = values.new_zeros(*values.shape[:2], math.prod(sizes)).index_add(2, targets, values)
    before, after = ([-width for width in side] for side in (window.before, window.after))
    return padded(torch.unflatten(image, 2, sizes), before, after)


def by_rank(name: str, x: Tensor) -> Callable[..., Tensor]:
    """Return the function of `torch.nn.functional`, such as `conv2d`, for the rank of `x`."""
    if not 3 <= x.dim() <= 5:
        raise UnsupportedFormError(f"over {x.dim() - 2} axes")
    function: Callable[..., Tensor] = getattr(functional, f"{name}{x.dim() - 2}d")
    return function
