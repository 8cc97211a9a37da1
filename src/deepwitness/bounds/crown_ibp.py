"""Upper bounds by CROWN-IBP: one backward linear relaxation, on the graph itself.

Interval bound propagation (IBP) bounds each neuron, and so gives two lines that enclose its
activation. One backward pass then replaces each activation by a line, as in CROWN. That is looser
than CROWN on every layer, but takes only a few passes, and no more memory than they do. Each affine
function of the inputs and outputs that is bounded is called a *row*.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepwitness.bounds.affine_walk import AffineValue, FreeInputs, walk
from deepwitness.bounds.crown import maximise_linear
from deepwitness.bounds.flat_network import WEIGHT_ERROR
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Lines

BATCH_VALUES = 2**22
"""Limits the memory of the rows that are bounded at one time."""
COST = 12
"""The work of bounding one row, in forward passes."""


def upper_bounds(
    graph: Graph, box: Box, rows: Callable[[Tensor, Tensor], Tensor], count: int, budget: Budget
) -> Tensor:
    """Return an upper bound on each of `count` affine `rows` of the flat inputs and outputs.

    A row that the budget leaves no time for gets infinity.
    """
    free_inputs = FreeInputs.of(box)
    bounds = free_inputs.lower.new_full((count,), math.inf)
    size = max(BATCH_VALUES // sum(node.size for node in graph.nodes), 1)
    for start in range(0, count, size):
        if budget.expired:
            break
        chosen = torch.arange(start, min(start + size, count), device=box.device)
        inputs = bounds.new_zeros(len(chosen), len(free_inputs.free)).requires_grad_()
        offsets = bounds.new_zeros(len(chosen))
        with torch.enable_grad():
            points, allow_error = free_inputs.points(inputs), partial(_allow_error, offsets)
            first, last = walk(graph, box, points, partial(_relax, offsets), allow_error)
            values = rows(first.value.flatten(1), last.value.flatten(1)).gather(1, chosen[:, None])
            slope, weights = torch.autograd.grad(values.sum(), [inputs, last.value])
        terms = (weights.abs() * last.sizes).flatten(1).sum(1)
        offsets += values.detach()[:, 0] + WEIGHT_ERROR * terms
        lower, upper = free_inputs.lower, free_inputs.upper
        bounds[chosen] = maximise_linear(slope, lower, upper, free_inputs.radius)[0] + offsets
        budget.spend(COST * graph.cost([graph.output]).of(len(chosen)))
    return bounds.nan_to_num(math.inf, math.inf, math.inf)


def _allow_error(offsets: Tensor, value: Tensor, error: Tensor) -> None:
    """On the way back, add the most that an operator's rounding can contribute to each row."""

    def collect(weights: Tensor) -> None:
        offsets.add_(weights.abs().flatten(1) @ error.flatten())

    value.register_hook(collect)  # type: ignore[no-untyped-call]


def _relax(offsets: Tensor, op: Activation, operand: AffineValue) -> AffineValue:
    """Return an activation's result, which the backward pass will replace by a line."""
    least, most = op.interval(operand.bounds)
    lines, error = op.relax(*operand.bounds), WEIGHT_ERROR * operand.sizes
    value = _Substitution.apply(operand.value, lines, error, offsets)  # type: ignore[no-untyped-call]
    return AffineValue(value, (least, most), torch.maximum(-least, most))


class _Substitution(torch.autograd.Function):
    """Makes an activation's result a variable that is zero. On the way back, the sign of its weight
    picks a line, whose slope is passed on and whose offset is added to `offsets`."""

    @staticmethod
    def forward(
        context: Any, operand: Tensor, lines: Lines, error: Tensor, offsets: Tensor
    ) -> Tensor:
        context.saved = operand.detach(), lines, error, offsets
        return torch.zeros_like(operand)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        operand, lines, error, offsets = context.saved
        positive, negative = gradients[0].clamp(min=0), gradients[0].clamp(max=0)
        passed = positive * lines.upper_slope + negative * lines.lower_slope
        constants = positive * lines.upper_offset + negative * lines.lower_offset + passed * operand
        offsets += (constants + passed.abs() * error).flatten(1).sum(1)
        return passed, None, None, None
