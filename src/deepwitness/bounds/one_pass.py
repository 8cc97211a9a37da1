"""Linear relaxation on the graph itself, with intervals for its neurons (CROWN-IBP).

It is looser than that of a flat network, but takes a few passes and no more memory than they do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepwitness.bounds.backward import summit
from deepwitness.bounds.flat import DOUBT
from deepwitness.bounds.terms import Frame, Term, walk
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Lines

BATCH_VALUES = 2**22
COST = 12
"""Of one row, in forward passes."""


def tops(
    graph: Graph, box: Box, rows: Callable[[Tensor, Tensor], Tensor], count: int, budget: Budget
) -> Tensor:
    """An upper bound on each of so many affine `rows` of the graph's flat inputs and outputs."""
    frame, found = Frame.of(box), torch.full((count,), math.inf, dtype=torch.float64)
    size = max(BATCH_VALUES // sum(node.size for node in graph.nodes), 1)
    for start in range(0, count, size):
        if budget.expired:
            break
        chosen = torch.arange(start, min(start + size, count))
        inputs = torch.zeros(len(chosen), len(frame.free), dtype=torch.float64, requires_grad=True)
        offsets = torch.zeros(len(chosen), dtype=torch.float64)
        with torch.enable_grad():
            points, allow_error = frame.points(inputs), partial(_allow_error, offsets)
            first, last = walk(graph, box, points, _Relaxing(offsets), allow_error)
            values = rows(first.value.flatten(1), last.value.flatten(1)).gather(1, chosen[:, None])
            slope, weights = torch.autograd.grad(values.sum(), [inputs, last.value])
        offsets += values.detach()[:, 0] + DOUBT * (weights.abs() * last.sizes).flatten(1).sum(1)
        found[chosen] = summit(slope, frame.lower, frame.upper, frame.radius)[0] + offsets
        budget.spend(COST * graph.cost([graph.output]).of(len(chosen)))
    return found.nan_to_num(math.inf, math.inf, math.inf)


def _allow_error(offsets: Tensor, value: Tensor, error: Tensor) -> None:
    """On the way back, add the most that an operator's rounding can contribute to each row."""

    def collect(weights: Tensor) -> None:
        offsets.add_(weights.abs().flatten(1) @ error.flatten())

    value.register_hook(collect)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Relaxing:
    offsets: Tensor

    def __call__(self, op: Activation, term: Term) -> Term:
        least, most = bounds = op.interval(term.bounds)
        lines, noise = op.relax(*term.bounds), DOUBT * term.sizes
        value = _Substitution.apply(term.value, lines, noise, self.offsets)  # type: ignore[no-untyped-call]
        return replace(term, value=value, bounds=bounds, sizes=torch.maximum(-least, most))


class _Substitution(torch.autograd.Function):
    """A unit's value is a variable that is zero. On the way back, the sign of its weight picks a
    line, whose slope is passed on and whose offset is collected."""

    @staticmethod
    def forward(
        context: Any, entering: Tensor, lines: Lines, noise: Tensor, offsets: Tensor
    ) -> Tensor:
        context.kept = entering.detach(), lines, noise, offsets
        return torch.zeros_like(entering)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        entering, lines, noise, offsets = context.kept
        rising, falling = gradients[0].clamp(min=0), gradients[0].clamp(max=0)
        passed = rising * lines.upper_slope + falling * lines.lower_slope
        parts = rising * lines.upper_offset + falling * lines.lower_offset + passed * entering
        offsets += (parts + passed.abs() * noise).flatten(1).sum(1)
        return passed, None, None, None
