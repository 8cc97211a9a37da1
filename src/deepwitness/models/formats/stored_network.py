"""`StoredNetwork`, which the readers of Keras, NNet, RLV and PyTorch files return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from deepwitness.models.inputs import ModelInput


@dataclass(frozen=True)
class StoredNetwork:
    """A file's network as a PyTorch module, which is then imported like any other."""

    module: nn.Module
    """It takes one batched tensor, or for several `inputs` a list in their order, with None for an
    optional one that is left out. Its weights are buffers or parameters."""
    shape: tuple[int | None, ...] | None
    """The shape of one input, with None for a free axis; None if the file does not say."""
    batch: int | None = None
    """The number of inputs that the module must be given, if that is fixed."""
    notes: list[str] = field(default_factory=list)
    low_precision: str | None = None
    """The type that the file's own runtime computes in, if that is coarser than float32."""
    task: str | None = None
    """What the file's loss was made for: `classification`, `multilabel` or `regression`."""
    original: Callable[[Any], Any] | None = None
    """The model in its own runtime, if that is at hand. It then confirms each failure.
    It takes the same argument as the module."""
    inputs: tuple[ModelInput, ...] = ()
    """The inputs, if the file names them."""
    output_aliases: dict[str, str] = field(default_factory=dict)
    """Maps further names that `--output` accepts to the outputs' own names."""
