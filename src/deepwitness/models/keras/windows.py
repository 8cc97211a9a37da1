"""Handles the data layout and the padding for convolutions, pooling and padding layers.

`spec` holds a layer's stored options, and `rank` is its number of spatial axes.
"""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from deepwitness.models.keras.layer import Layer, with_axis_order
from deepwitness.models.keras.spec import LayerSpec

Margins = list[tuple[int, int]]
"""The padding before and after, for each spatial axis."""
InLayout = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]


def channels_last(spec: LayerSpec) -> bool:
    return bool(spec.choice("data_format", "channels_last", "channels_first") == "channels_last")


def spatial_axes(spec: LayerSpec, rank: int) -> range:
    first = 1 if channels_last(spec) else 2
    return range(first, first + rank)


def check_rank(x: Tensor, rank: int) -> None:
    # PyTorch would take a tensor with one axis too few for a single, unbatched input.
    if x.dim() != rank + 2:
        raise ValueError(f"it takes {rank + 2} axes with the batch, and is given {x.dim()}")


def layout(spec: LayerSpec, rank: int) -> InLayout:
    """Return a helper that applies a channels-first function to a tensor in the layer's layout."""
    order = [0, rank + 1, *range(1, rank + 1)] if channels_last(spec) else list(range(rank + 2))

    def apply(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        check_rank(x, rank)
        return with_axis_order(x, order, function)

    return apply


def padding_margins(padding: str, x: Tensor, spans: list[int], strides: list[int]) -> Margins:
    """Return the padding of a channels-first tensor for windows of the sizes `spans`.

    As in Keras, `same` padding of an odd length has its extra value at the end.
    """
    if padding != "same":
        return [(span - 1 if padding == "causal" else 0, 0) for span in spans]
    axes = zip(x.shape[2:], spans, strides, strict=True)
    totals = [max(span - (size % stride or stride), 0) for size, span, stride in axes]
    return [(total // 2, total - total // 2) for total in totals]


def padded_shape(x: Tensor, margins: Margins) -> list[int]:
    sizes = zip(x.shape[2:], margins, strict=True)
    return [x.shape[1], *(size + sum(margin) for size, margin in sizes)]


def pad(layer: Layer, x: Tensor, margins: Margins, value: float = 0.0) -> Tensor:
    layer.check_size(padded_shape(x, margins))
    amounts = [amount for margin in reversed(margins) for amount in margin]
    return functional.pad(x, amounts, value=value) if any(amounts) else x
