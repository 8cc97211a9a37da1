"""ONNX's branches and loops in PyTorch.

A *body*, which is a graph inside a node, arrives as a function from its inputs to a list of its
outputs. The keyword `outputs` is the number of the node's outputs.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import operator

Body = Callable[..., list[Any]]


@operator("If")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple(then_branch() if condition else else_branch())


@operator("Loop")
def loop(
    trips: int | None = None, condition: bool | None = None, *carried: Any, body: Body, outputs: int
) -> tuple[Any, ...]:
    """Return the final state, and then each further result of the body, stacked over the trips."""
    state, rows = list(carried), []
    # ONNX Runtime heeds the body's condition even where the node has none of its own.
    goes_on = torch.tensor(condition is None or condition)
    for trip in count() if trips is None else range(trips):
        if not goes_on:
            break
        goes_on, *results = body(torch.tensor(trip), goes_on, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    scanned = [_stacked([row[i] for row in rows], 0) for i in range(outputs - len(state))]
    return (*state, *scanned)


@operator("Scan")
def scan(
    *operands: Any,
    opset: int,
    outputs: int,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        state, rows = list(operands[:-num_scan_inputs]), []
        sequences = [
            x.unbind(_entry(scan_input_axes, i))[:: _step(scan_input_directions or directions, i)]
            for i, x in enumerate(operands[-num_scan_inputs:])
        ]
        for items in zip(*sequences, strict=True):
            results = body(*state, *items)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        for i in range(outputs - len(state)):
            ordered = [row[i] for row in rows][:: _step(scan_output_directions, i)]
            state.append(_stacked(ordered, _entry(scan_output_axes, i)))
        return state

    if opset >= 9:
        return tuple(run(operands))
    # In opset 8 the lengths come first, and every other operand has a batch axis.
    lengths, *batched = operands
    if lengths is not None:
        raise UnsupportedFormError("with sequence lengths")
    by_input = [run(row) for row in zip(*batched, strict=True)]
    return tuple(_stacked(results, 0) for results in zip(*by_input, strict=True))


def _entry(values: Sequence[int], index: int) -> int:
    return values[index] if values else 0


def _step(directions: Sequence[int], index: int) -> int:
    return -1 if _entry(directions, index) else 1


def _stacked(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if not tensors:
        return torch.zeros(0)
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    return torch.stack([tensor.to(device) for tensor in tensors], axis)
