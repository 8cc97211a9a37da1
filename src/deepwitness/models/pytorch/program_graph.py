"""Defines an exported program, as it is read from either a `.pt2` file or an object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepwitness.core.errors import InputError
from deepwitness.models.pytorch.interpreter import Block, InterpretedModule, Variable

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
class Program:
    block: Block
    weights: dict[Variable, Tensor]
    axes: list[Axis]
    dtype: torch.dtype
    notes: list[str]


class ExportedModule(InterpretedModule):
    like: Tensor

    def __init__(self, program: Program) -> None:
        super().__init__(program.block, program.weights)
        self.axes = program.axes
        device = next((weight.device for weight in program.weights.values()), None)
        # A buffer, so that the input's type follows `.double()` as the weights do.
        like = torch.zeros((), dtype=program.dtype, device=device)
        self.register_buffer("like", like, persistent=False)

    def forward(self, inputs: Tensor) -> Any:
        self._check(inputs.shape)
        if inputs.dtype != self.like.dtype:
            inputs = inputs.to(self.like.dtype)
        # Export drops the calls of `contiguous` that its example did not need.
        return self.run(inputs if inputs.is_contiguous() else inputs.contiguous())

    def _check(self, shape: Sequence[int]) -> None:
        """Refuse sizes that were not exported, whose branches may be missing from the graph."""
        if len(shape) != len(self.axes):
            raise ValueError(f"it was exported for {len(self.axes)} axes, not {len(shape)}")
        for index, (size, axis) in enumerate(zip(shape, self.axes, strict=True)):
            if not axis.free and size != axis.example:
                raise ValueError(f"axis {index} was exported with size {axis.example}, not {size}")
            # Export assumes a size of at least 2 without needing it, and a batch's bounds are
            # those of a deployment.
            if index and (size > axis.most or max(size, 2) < axis.least):
                raise ValueError(
                    f"axis {index} was exported for sizes {axis.least:g} to {axis.most:g}, "
                    f"not {size}"
                )


def check_inputs(name: object, inputs: Sequence[Any], tensors: int) -> None:
    if len(inputs) != 1 or tensors != 1:
        raise InputError(
            f"{name} takes {len(inputs)} inputs, of which {tensors} are tensors, and deepwitness "
            "gives a model one tensor.\nExport a module that wraps it and fixes the others."
        )


def output_container(context: Any, children: list[Any]) -> Any:
    """Return outputs as a dict if the `context` of their pytree node has keys, else as a tuple."""
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]  # A dataclass lists its filled fields, and then its empty ones.
    if isinstance(context, list) and len(context) == len(children):
        return dict(zip(context, children, strict=True))
    return tuple(children)
