"""Defines the PyTorch module that stands for one Keras layer, and its checks on axes and sizes."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deepwitness.core import limits
from deepwitness.models.inputs import ModelInput
from deepwitness.models.keras.errors import UnsupportedError
from deepwitness.models.pytorch.nested import leaves, map_leaves

Forward = Callable[..., Any]
"""Computes a layer's output. It takes the `Layer`, and then the arguments of Keras's `call`."""


@dataclass(frozen=True)
class WeightSpec:
    """A weight that a layer expects from the file."""

    role: str
    """The name of its buffer, such as `kernel` or `bias`."""
    shape: tuple[int | None, ...] | None
    """The shape in the file, with None for whatever depends on the input."""
    convert: Callable[[Tensor], Tensor] | None
    """Converts it to PyTorch's layout."""
    trainable: bool
    folder: str
    """The folder that holds it in a `.keras` file, below the layer's own folder."""


class Layer(nn.Module):
    """A forward function with its weights as buffers, and its sublayers as submodules.

    `kind` is the layer's class in Keras, such as `Dense`, and `title` is its name there.
    """

    run: Forward

    def __init__(self, kind: str, title: str, trainable: bool) -> None:
        super().__init__()
        self.kind, self.title, self.trainable = kind, title, trainable
        self.weight_specs: list[WeightSpec] = []
        self.folders: dict[str, str] = {}
        """Maps each sublayer's name to the folder of its weights in a `.keras` file."""
        self.shape: tuple[int | None, ...] | None = None
        """The shape of one input, if the configuration states it."""
        self.inputs: tuple[ModelInput, ...] = ()
        """The inputs of a model or an input layer, if the configuration names them."""
        self.output_aliases: dict[str, str] = {}
        """Maps each output layer's name to its key, for a model that returns a dict."""
        self.call_count = 1
        """The number of layers that one call runs, this one included."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (self.weight_specs and self.kind != "Embedding") or "Pooling" in self.kind:
            args = map_leaves(_as_real, args)
        result = self.run(self, *args, **kwargs)
        for tensor in leaves(result):
            self.check_size(tensor.shape[1:])
        return result

    def extra_repr(self) -> str:
        return self.kind

    def add_sublayer(self, child: "Layer", folder: str) -> str:
        """Register a sublayer under a name that is valid and free, and return that name."""
        name = re.sub(r"[^\w-]", "_", child.title) or "_"
        while hasattr(self, name):
            name += f"_{len(self.folders)}"
        self.add_module(name, child)
        self.folders[name] = folder
        return name

    def sublayer(self, name: str) -> "Layer":
        child: Layer = getattr(self, name)
        return child

    def get_weight(self, role: str) -> Tensor:
        tensor: Tensor = getattr(self, role)
        return tensor

    def optional_weight(self, role: str) -> Tensor | None:
        return getattr(self, role, None)

    def checked_weight(self, role: str, shape: Iterable[int]) -> Tensor | None:
        """Return an optional weight after checking its shape, since a wrong one may broadcast."""
        tensor, expected = self.optional_weight(role), tuple(shape)
        if tensor is not None and tensor.shape != expected:
            raise ValueError(f"its {role} has the shape {tuple(tensor.shape)}, not {expected}")
        return tensor

    def check_size(self, shape: Iterable[int]) -> None:
        """Refuse a tensor of this shape per input if it is empty or too large.

        A layer whose options could make a huge tensor calls this before it allocates one.
        """
        values = math.prod(shape)
        limits.check_values(f"layer {self.title!r}", values)
        if values <= 0:
            raise ValueError("its output is empty")


def _as_real(item: Any) -> Any:
    """Cast an input of whole numbers for a layer that computes with it, as Keras does."""
    is_whole = isinstance(item, Tensor) and not item.is_floating_point()
    return item.to(torch.get_default_dtype()) if is_whole else item


def feature_axis(axis: int | None, rank: int) -> int:
    """Return an axis counted from the front. Refuse the batch axis, and None, which means all."""
    if axis is None or axis in (0, -rank):
        raise UnsupportedError("an operation along the batch axis")
    if not -rank < axis < rank:
        raise ValueError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def with_axis_order(x: Tensor, order: list[int], function: Callable[[Tensor], Tensor]) -> Tensor:
    """Permute the axes to `order`, apply the function, and permute the result back."""
    if order == sorted(order):
        return function(x)
    return function(x.permute(order)).permute([order.index(axis) for axis in sorted(order)])
