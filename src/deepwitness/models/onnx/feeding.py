"""Bringing a batch into the types and shapes in which ONNX Runtime and PyTorch take it.

A *feed* has each of the model's inputs by its name: the one that a search varies, and the others,
which are its *context*. The *twin* is the model's copy in PyTorch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.batch import Context
from deepwitness.models.onnx.twin.operators.casts import straight_through

Values = TypeVar("Values", Array, Tensor)

_READING_AS_NUMBERS = "Cast", "ConvInteger", "Dequantize", "MatMulInteger", "QLinear", "Shape"
"""The prefixes of the operators whose result stays the same if integers are held as floats."""


@dataclass(frozen=True)
class Feeder:
    """Makes the feeds of one model."""

    varied: str
    """The name of the input that a search varies."""
    dtype: np.dtype[Any]
    """The type that the file declares for that input."""
    unbatched: frozenset[str]
    """The inputs that have no batch axis."""
    integer_consumers: list[str]
    """The operators that compute with the varied input, if that holds integers."""

    def arrays(self, inputs: Array, context: NamedArrays) -> dict[str, Array]:
        """Return the feed for ONNX Runtime."""
        if self.dtype.kind != "f" and inputs.dtype.kind == "f":
            # The data was checked when the model was loaded, and tests are rounded to its levels.
            # Only made-up inputs and the steps of a search fall between whole numbers.
            limits = np.iinfo(self.dtype)
            inputs = inputs.astype(np.float64).round().clip(limits.min, limits.max)
        if inputs.dtype != self.dtype:
            with np.errstate(all="ignore"):
                inputs = inputs.astype(self.dtype)
        feed = self.without_batch_axes({self.varied: inputs, **context})
        return {name: np.asarray(values) for name, values in feed.items()}

    def tensors(self, inputs: Tensor, context: Context) -> dict[str, Tensor]:
        """Return the feed for the twin, which has the same values."""
        dtype: torch.dtype = getattr(torch, self.dtype.name)
        if self.dtype.kind != "f" and inputs.is_floating_point():
            limits = np.iinfo(self.dtype)
            inputs = straight_through(inputs, lambda x: x.round().clamp(limits.min, limits.max))
            if all(name.startswith(_READING_AS_NUMBERS) for name in self.integer_consumers):
                dtype = torch.float32  # Integers would have no gradient.
        elif dtype == torch.float16:
            inputs, dtype = straight_through(inputs, lambda x: x.half().float()), torch.float32
        feed = {self.varied: inputs.to(dtype)}
        for name, values in context.items():
            feed[name] = values.float() if values.dtype == torch.float16 else values
        return self.without_batch_axes(feed)

    def without_batch_axes(self, feed: Mapping[str, Values]) -> dict[str, Values]:
        return {name: rows[0] if name in self.unbatched else rows for name, rows in feed.items()}
