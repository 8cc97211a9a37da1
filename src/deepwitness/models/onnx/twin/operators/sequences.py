"""Sequences of tensors, held as lists, and optional values, held as None when they are absent."""

from typing import Any

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.registry import operator


@operator("SequenceConstruct", "SequenceEmpty")
def construct(*tensors: Tensor, dtype: int = 0) -> list[Tensor]:
    return list(tensors)


@operator("SequenceLength")
def length(sequence: list[Tensor]) -> Tensor:
    return torch.tensor(len(sequence))


@operator("SequenceAt")
def item_at(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[position]


@operator("SequenceInsert")
def insert(sequence: list[Tensor], tensor: Tensor, position: int | None = None) -> list[Tensor]:
    position = len(sequence) if position is None else position
    return [*sequence[:position], tensor, *sequence[position:]]


@operator("SequenceErase")
def erase(sequence: list[Tensor], position: int = -1) -> list[Tensor]:
    remaining = sequence.copy()
    del remaining[position]
    return remaining


@operator("ConcatFromSequence")
def join(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None:
        return list(torch.split(x, 1, axis) if keepdims else x.unbind(axis))
    return list(torch.split(x, split.tolist(), axis))


@operator("Optional", "OptionalGetElement")
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement")
def has_element(value: Any = None) -> Tensor:
    return torch.tensor(value is not None)
