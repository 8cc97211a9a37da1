"""Translates maximum and average pooling over `rank` spatial axes, in windows or globally.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, and returns its forward function.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.keras import windows
from deepwitness.models.keras.layer import Forward, Layer
from deepwitness.models.keras.spec import LayerSpec, Translator

_Pools = dict[int, Callable[..., Tensor]]
_MAX: _Pools = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}
_MEAN: _Pools = {1: functional.avg_pool1d, 2: functional.avg_pool2d, 3: functional.avg_pool3d}


def _windowed(rank: int, spec: LayerSpec) -> Forward:
    sizes = spec.sizes("pool_size", rank)
    strides = spec.sizes("strides", rank, sizes)
    padding = spec.choice("padding", "valid", "same")
    in_layout = windows.layout(spec, rank)
    is_max = spec.kind.startswith("Max")

    def pool(layer: Layer, x: Tensor) -> Tensor:
        margins = windows.padding_margins(padding, x, sizes, strides)
        if is_max:
            return _MAX[rank](windows.pad(layer, x, margins, -math.inf), sizes, strides)
        mean = _MEAN[rank](windows.pad(layer, x, margins), sizes, strides)
        if not any(before or after for before, after in margins):
            return mean
        # Keras leaves the padding out of the count.
        ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
        return mean / _MEAN[rank](windows.pad(layer, ones, margins), sizes, strides)

    return lambda layer, x: in_layout(x, partial(pool, layer))


def _global_max(rank: int, spec: LayerSpec) -> Forward:
    in_layout, keepdims = windows.layout(spec, rank), spec.get("keepdims", False)

    def run(layer: Layer, x: Tensor) -> Tensor:
        pooled = in_layout(x, lambda x: _MAX[rank](x, list(x.shape[2:])))
        return pooled if keepdims else pooled.flatten(1)

    return run


def _global_average(rank: int, spec: LayerSpec) -> Forward:
    axes, keepdims = list(windows.spatial_axes(spec, rank)), bool(spec.get("keepdims", False))

    def run(layer: Layer, x: Tensor) -> Tensor:
        windows.check_rank(x, rank)
        return x.mean(axes, keepdims)

    return run


_KINDS = {
    "Max": _windowed,
    "Average": _windowed,
    "GlobalMax": _global_max,
    "GlobalAverage": _global_average,
}
LAYERS: dict[str, Translator] = {
    f"{kind}Pooling{rank}D": partial(translator, rank)
    for kind, translator in _KINDS.items()
    for rank in (1, 2, 3)
}
