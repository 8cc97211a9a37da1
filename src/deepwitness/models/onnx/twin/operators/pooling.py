"""Pooling over windows and over whole feature maps.

The keyword `outputs` counts a node's outputs. `geometry` holds its strides, dilations and padding.
"""

import math
from typing import Any

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.operators.convolutions import by_rank
from deepwitness.models.onnx.twin.operators.windows import Window, padded
from deepwitness.models.onnx.twin.registry import operator

MANY_CHANNELS = 16
"""With this many, a CPU finds a map's maxima several times as fast if the channels come last."""


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    outputs: int,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **geometry: Any,
) -> tuple[Tensor, ...]:
    window = Window.of(x.shape[2:], kernel_shape, **geometry)
    pool, values = by_rank("max_pool", x), x if x.is_floating_point() else x.float()
    layout = window.kernel, window.strides
    if outputs == 1 and _pytorch_pads(window):
        if x.is_cpu and x.dim() == 4 and x.shape[1] >= MANY_CHANNELS:
            values = values.contiguous(memory_format=torch.channels_last)
        largest = pool(values, *layout, window.before, window.dilations, bool(ceil_mode))
        return (largest.to(x.dtype).contiguous(),)
    after = _padding_after(x, window, ceil_mode)
    values = padded(values, window.before, after, -math.inf)
    largest, where = pool(values, *layout, 0, window.dilations, return_indices=True)
    if outputs == 1:
        return (largest.to(x.dtype),)
    positions = torch.arange(x.numel(), device=x.device)
    if storage_order:  # The indices then count in column-major order.
        turned = positions.reshape(*x.shape[:2], *reversed(x.shape[2:]))
        positions = turned.permute(0, 1, *reversed(range(2, x.dim())))
    positions = padded(positions.reshape(x.shape), window.before, after).flatten(2)
    return largest.to(x.dtype), positions.gather(2, where.flatten(2)).reshape(where.shape)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **geometry: Any,
) -> Tensor:
    window = Window.of(x.shape[2:], kernel_shape, **geometry)
    fits = all(size >= width for size, width in zip(x.shape[2:], window.kernel, strict=True))
    if _pytorch_pads(window) and window.spans == window.kernel and fits:
        options = window.before, bool(ceil_mode), bool(count_include_pad)
        return by_rank("avg_pool", x)(x, window.kernel, window.strides, *options)
    after = _padding_after(x, window, ceil_mode)
    counted = padded(x.new_ones(1, 1, *x.shape[2:]), window.before, window.after, count_include_pad)
    overhang = [total - pad for total, pad in zip(after, window.after, strict=True)]
    if count_include_pad and any(overhang) and window.spans != window.kernel:
        # ONNX Runtime and the standard's own cases divide these windows by different counts.
        raise UnsupportedFormError("with a dilated window that counts padding beyond the edge")
    counts = _sums(padded(counted, [0] * len(after), overhang), window)
    return _sums(padded(x, window.before, after), window) / counts


@operator("LpPool")
def lp_pool(
    x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, p: int = 2, **geometry: Any
) -> Tensor:
    window = Window.of(x.shape[2:], kernel_shape, **geometry)
    views = window.views(padded(x, window.before, _padding_after(x, window, ceil_mode)))
    return _norms(views, p, list(range(x.dim(), views.dim())), keepdim=False)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _norms(x, p, list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x.abs()


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    **geometry: Any,
) -> Tensor:
    window = Window.of(x.shape[2:], kernel_shape, **geometry)
    sizes = [
        (size - 1) * window.strides[axis] + kernel_shape[axis] - window.before[axis] - after
        for axis, (size, after) in enumerate(zip(x.shape[2:], window.after, strict=True))
    ]
    shape = output_shape or [*x.shape[:2], *sizes]
    flat = x.new_zeros(math.prod(shape)).scatter(0, indices.reshape(-1), x.reshape(-1))
    return flat.reshape(shape)


def _pytorch_pads(window: Window) -> bool:
    """Return whether PyTorch's pooling takes this padding, so that no padded copy is needed."""
    is_small = all(2 * pad <= k for pad, k in zip(window.before, window.kernel, strict=True))
    return is_small and window.before == window.after


def _padding_after(x: Tensor, window: Window, ceil_mode: int) -> list[int]:
    if not ceil_mode:
        return window.after
    return [sum(parts) for parts in zip(window.after, window.overhang(x.shape[2:]), strict=True)]


def _sums(x: Tensor, window: Window) -> Tensor:
    return window.views(x).sum(list(range(-len(window.kernel), 0)))


def _norms(x: Tensor, p: int, axes: list[int], keepdim: bool) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, p, axes, keepdim)
    return norms
