"""Defines an exported program, as it is read from either a `.pt2` file or an object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepwitness.core.errors import InputError
from deepwitness.models.pytorch.interpreter import Block, InterpretedModule, Variable
from deepwitness.models.pytorch.nested import leaves

METADATA_CHECK = "_assert_tensor_metadata"
"""This operator is left out, because it ties a program to its example's dtype and device."""


@dataclass(frozen=True)
class Axis:
    """An axis of the input. It has the `example` size or, if free, any from `least` to `most`."""

    example: int
    free: bool = False
    least: float = 0
    most: float = float("inf")


@dataclass(frozen=True)
class ProgramInput:
    name: str
    axes: list[Axis]
    dtype: torch.dtype

    def example(self, count: int, generator: torch.Generator) -> Tensor:
        """Return a batch to try the program on: random values in 0..1, or else ones."""
        shape = (count, *(axis.example for axis in self.axes[1:]))
        if not self.dtype.is_floating_point:
            return torch.ones(shape, dtype=self.dtype)
        return torch.rand(shape, generator=generator).to(self.dtype)

    def check(self, shape: Sequence[int]) -> None:
        """Refuse sizes that were not exported, whose branches may be missing from the graph."""
        if len(shape) != len(self.axes):
            raise ValueError(f"it was exported for {len(self.axes)} axes, not {len(shape)}")
        for index, (size, axis) in enumerate(zip(shape, self.axes, strict=True)):
            if not axis.free and size != axis.example:
                raise ValueError(f"axis {index} was exported with size {axis.example}, not {size}")
            # Export assumes a size of at least 2 without needing it. The bounds of the batch axis
            # are ignored, since they only say how the model was meant to be deployed.
            if index and (size > axis.most or max(size, 2) < axis.least):
                raise ValueError(
                    f"axis {index} was exported for sizes {axis.least:g} to {axis.most:g}, "
                    f"not {size}"
                )


@dataclass(frozen=True)
class Program:
    """A `torch.export` graph as a `block` of operator calls, with its weights and its inputs."""

    block: Block
    weights: dict[Variable, Tensor]
    inputs: list[ProgramInput]
    notes: list[str]

    @property
    def batch_axis(self) -> Axis:
        return self.inputs[0].axes[0]


class ExportedModule(InterpretedModule):
    """Runs a program as a module, on inputs of the shapes that it was exported for."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.block, program.weights)
        self.inputs = program.inputs
        device = next((weight.device for weight in program.weights.values()), None)
        for index, entry in enumerate(self.inputs):
            # A buffer, so that the input's type follows `.double()` as the weights do.
            like = torch.zeros((), dtype=entry.dtype, device=device)
            self.register_buffer(f"like_{index}", like, persistent=False)

    def forward(self, inputs: Any) -> Any:
        tensors = leaves(inputs)
        for entry, tensor in zip(self.inputs, tensors, strict=True):
            entry.check(tensor.shape)
        return self.run(self.placed(tensors))

    def placed(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return the inputs in the types that were exported, and on the weights' device."""
        placed = []
        for index, tensor in enumerate(tensors):
            like = self.get_buffer(f"like_{index}")
            is_like = (tensor.dtype, tensor.device) == (like.dtype, like.device)
            cast = tensor if is_like else tensor.to(like)
            # Export drops the calls of `contiguous` that its example did not need.
            placed.append(cast if cast.is_contiguous() else cast.contiguous())
        return placed


def input_names(placeholders: list[str | None], arguments: Sequence[str] | None) -> list[str]:
    """Return the names of the tensor inputs, given None for each constant among the placeholders.

    These are the names of the `arguments` of `forward`, unless one of those is a container.
    """
    names = arguments if arguments and len(arguments) == len(placeholders) else placeholders
    return [str(name) for name, placeholder in zip(names, placeholders, strict=True) if placeholder]


def check_inputs(name: object, inputs: Sequence[Any], tensors: int) -> None:
    """Refuse a program unless all its `inputs` are tensors. `tensors` is how many of them are."""
    if not tensors or len(inputs) != tensors:
        raise InputError(
            f"{name} takes {len(inputs)} inputs, of which {tensors} are tensors, and deepwitness "
            "gives a model only tensors.\nExport a module that wraps it and fixes the others."
        )


def output_container(context: Any, children: list[Any]) -> Any:
    """Return outputs as a dict if the `context` of their pytree node has keys, else as a tuple."""
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # A dataclass lists its filled fields, and then its empty ones.
    if isinstance(context, list) and len(context) == len(children):
        return dict(zip(context, children, strict=True))
    return tuple(children)
