"""Proves a property of many small boxes at once, by halving them in large batches.

A learned index may have thousands of boxes, each with one input that can change. An attempt of its
own for each would spend its time on set-up. A *piece* is a part of one box.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.affine_forms import bound_rows
from deepwitness.core.budget import Budget
from deepwitness.graph.network import INPUT, Graph
from deepwitness.verification.unsafe import Unsafe

FEWEST_BOXES = 16
"""With fewer boxes than this, each gets an attempt of its own."""
MOST_FREE_INPUTS = 4
MOST_ROWS = 8
MOST_PIECES = 1024
"""A box that needs more pieces is left to a stronger prover."""
BATCH_VALUES = 2**21
COST = 20
"""The work of bounding one piece, in forward passes."""


class BoxSweep:
    """Works on those of the `boxes` that have few free inputs and rows, if there are many."""

    def __init__(
        self, graph: Graph, boxes: Sequence[Unsafe], outputs: int, device: torch.device
    ) -> None:
        self._graph, self._device = graph, device
        self.proved = np.zeros(len(boxes), dtype=bool)
        chosen = [index for index, box in enumerate(boxes) if _suits(box)]
        self._chosen = np.array(chosen if len(chosen) >= FEWEST_BOXES else [], dtype=int)
        self._boxes = [boxes[index] for index in self._chosen]
        self._outputs = outputs

    def run(self, budget: Budget) -> Iterator[Tensor]:
        """Mark boxes as proved while the result is iterated, and yield possible counterexamples."""
        size = max(BATCH_VALUES // sum(node.size for node in self._graph.nodes), 1)
        for start in range(0, len(self._boxes), size):
            if budget.stop_reason:
                return
            group = slice(start, start + size)
            yield from self._sweep(self._boxes[group], self._chosen[group], size, budget)

    def _sweep(
        self, boxes: list[Unsafe], indices: np.ndarray, size: int, budget: Budget
    ) -> Iterator[Tensor]:
        graph, cost = self._graph, self._graph.cost([self._graph.output])
        rows, members = (tensor.to(self._device) for tensor in _stacked(boxes, self._outputs))
        corners = np.array([[box.lower, box.upper] for box in boxes])
        waiting = torch.from_numpy(corners).to(self._device)
        owners = torch.arange(len(boxes), device=self._device)
        pieces = torch.ones_like(owners)
        while len(owners) and not budget.stop_reason:
            (lower, upper), owner = waiting[:size].unbind(1), owners[:size]
            bounds = bound_rows(graph, lower, upper, rows[owner])
            budget.spend(COST * cost.of(len(owner)))
            budget.steps += 1
            is_open = _some_clause(members[owner], bounds.upper >= 0)
            middle = (lower + upper) / 2
            if (suspect := _some_clause(members[owner], bounds.at_centre >= 0)).any():
                yield middle[suspect].float().view(-1, *graph.nodes[INPUT].shape)
            # The widest input wins a tie.
            column = (bounds.influence + 1e-30 * (upper - lower)).argmax(1, keepdim=True)
            cut = middle.gather(1, column)
            low = torch.stack([lower, upper.scatter(1, column, cut)], 1)[is_open]
            high = torch.stack([lower.scatter(1, column, cut), upper], 1)[is_open]
            waiting = torch.cat([waiting[size:], low, high])
            owners = torch.cat([owners[size:], owner[is_open], owner[is_open]])
            pieces += torch.bincount(owner[is_open], minlength=len(boxes))
            goes_on = pieces[owners] <= MOST_PIECES
            waiting, owners = waiting[goes_on], owners[goes_on]
        is_finished = torch.bincount(owners, minlength=len(boxes)) == 0
        self.proved[indices] = (is_finished & (pieces <= MOST_PIECES)).cpu().numpy()


def _suits(box: Unsafe) -> bool:
    is_small = max(len(box.rows), len(box.clauses)) <= MOST_ROWS
    return is_small and int((box.lower < box.upper).sum()) <= MOST_FREE_INPUTS


def _stacked(boxes: list[Unsafe], outputs: int) -> tuple[Tensor, Tensor]:
    """Return each box's rows, and which of them each clause has. Both are padded by repetition."""
    row_count = max(len(box.rows) for box in boxes)
    members = np.zeros((len(boxes), max(len(box.clauses) for box in boxes), row_count), dtype=bool)
    for clauses, box in zip(members, boxes, strict=True):
        for index, clause in enumerate(clauses):
            clause[box.clauses[index % len(box.clauses)]] = True
    rows = [box.matrix(outputs)[np.arange(row_count) % len(box.rows)] for box in boxes]
    return torch.from_numpy(np.array(rows)), torch.from_numpy(members)


def _some_clause(members: Tensor, holds: Tensor) -> Tensor:
    """Return for each piece whether all rows of one of its clauses hold."""
    return (holds[:, None] | ~members).all(2).any(1)
