"""Translates the layers that join several tensors.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, and returns its forward function.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import zip_longest

import torch
from torch import Tensor

from deepwitness.models.keras.layer import Forward, Layer, feature_axis
from deepwitness.models.keras.spec import LayerSpec, Translator
from deepwitness.models.pytorch.nested import leaves


def check_broadcast(layer: Layer, tensors: list[Tensor]) -> None:
    """Check the size of the result, since two small tensors can broadcast to a huge one."""
    axes = zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
    layer.check_size([max(sizes) for sizes in axes][:-1])


def concatenate(layer: Layer, tensors: list[Tensor], axis: int = 0) -> Tensor:
    layer.check_size([sum(x.shape[1:].numel() for x in tensors)])
    return torch.cat(tensors, feature_axis(axis, tensors[0].dim()))


def _concatenate(spec: LayerSpec) -> Forward:
    axis = spec["axis"]
    return lambda layer, inputs: concatenate(layer, leaves(inputs), axis)


def _elementwise(join: Callable[[Tensor, Tensor], Tensor], spec: LayerSpec) -> Forward:
    average = spec.kind == "Average"

    def run(layer: Layer, inputs: list[Tensor]) -> Tensor:
        rank = max(x.dim() for x in leaves(inputs))
        # Keras adds the missing axes after the batch axis, not before it.
        tensors = [
            x if x.dim() == rank else x[:, *[None] * (rank - x.dim())] for x in leaves(inputs)
        ]
        check_broadcast(layer, tensors)
        joined: Tensor = reduce(join, tensors)
        return joined / len(tensors) if average else joined

    return run


_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Average": operator.add,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Multiply": operator.mul,
    "Subtract": operator.sub,
}
LAYERS: dict[str, Translator] = {
    "Concatenate": _concatenate,
    **{kind: partial(_elementwise, join) for kind, join in _JOINS.items()},
}
