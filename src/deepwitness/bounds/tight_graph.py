"""A relaxed graph with tighter relaxations than CROWN's, in the two places where those lose most.

The first layer of ReLUs is bounded by its hull over the input box (`relu_sums`), and a max pool
together with its ReLU (`rectified_pools`). Neither is a pair of lines around a unit, so such a
graph gives only bounds: it cannot be flattened for branch and bound, and has no certificate.
A *row* is a linear function of how far a node's values deviate from their references.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from deepwitness.bounds.affine_walk import BUDGET, GaveUpError
from deepwitness.bounds.first_layer import FirstLayer
from deepwitness.bounds.graph_walk import Walk
from deepwitness.bounds.rectified_pools import (
    RectifiedPool,
    RelaxedPool,
    can_win,
    leads_between,
    members_of,
    offsets_of,
)
from deepwitness.bounds.relaxed_graph import OWN_ERROR, Name, RelaxedGraph, Rows, Value, size_of
from deepwitness.bounds.relu_sums import ReluSums
from deepwitness.bounds.row_weights import RowWeights
from deepwitness.bounds.tables import dot
from deepwitness.bounds.windows import Window
from deepwitness.graph.network import CALL_COST
from deepwitness.graph.ops.activations import RELU
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.kernel import Kernel, Pair

ROUNDS = 3
"""The rounds that fit the first layer's slopes. A pass that goes on from another takes one."""
PULLS, LOWER_SLOPES = (-1, 0), (-1, 1)
"""The names under which the first layer keeps its choices from one pass to the next."""


@dataclass
class TightGraph(RelaxedGraph):
    """A relaxed graph whose backward passes end on the first layer's hull, where they can."""

    _first: FirstLayer | None = None

    def maxima(self, rows: Rows, alphas: dict[Name, Tensor] | None = None) -> Tensor:
        if (first := self._first_layer(rows)) is None:
            return super().maxima(rows, alphas)
        weights, constant = self.backward(rows, self.substitution(alphas), first.node)
        if weights is None:
            return torch.as_tensor(constant).nan_to_num(math.inf, math.inf, math.inf)
        kept = {} if alphas is None else alphas
        with torch.no_grad():
            sums, own = self._sums(first, weights)
            if PULLS in kept and kept[LOWER_SLOPES].shape == sums.weights.shape:
                rounds, slopes = 1, sums.fitted(1, kept[PULLS], kept[LOWER_SLOPES])
            else:
                rounds, slopes = ROUNDS, sums.fitted(ROUNDS)
            bound, pulls = sums.bound(slopes)
            kept[PULLS], kept[LOWER_SLOPES] = pulls, slopes.lower
        self.budget.spend((rounds + 2) * (sums.cost + CALL_COST))
        highest = sums.maxima(bound).view(own.shape) + own + constant
        if (flat := weights.flat).requires_grad:  # Add zero, with the bound's gradient.
            results = sums.relaxed_results(slopes, pulls).view(flat.shape)
            results -= first.tables.read("reference", weights)
            highest = highest + dot(flat - flat.detach(), results)
        return highest.nan_to_num(math.inf, math.inf, math.inf)

    def is_sum_of_relus(self, node: int) -> bool:
        """Return whether this node, the graph's last, is affine in the first layer's ReLUs."""
        return self._first_layer([node]) is not None and len(self.activations) == 1

    def relu_sums(self, rows: Rows) -> tuple[ReluSums, Tensor]:
        """Return `FirstLayer.sums` for rows that read only the first layer."""
        first = self._first_layer(rows)
        assert first is not None
        weights, constant = self.backward(rows, self.substitution(None), first.node)
        assert weights is not None
        sums, own = self._sums(first, weights)
        return sums, own + constant

    def _sums(self, first: FirstLayer, weights: RowWeights) -> tuple[ReluSums, Tensor]:
        """Return `FirstLayer.sums`, and let the next chunk of rows allow for their width."""
        sums, own = first.sums(weights)
        self.widest = max(self.widest, sums.layer.widest)
        return sums, own

    def _first_layer(self, nodes: Collection[int]) -> FirstLayer | None:
        """Return the first layer, if every path from these nodes to the input crosses its ReLUs."""
        if self.inputs.radius < math.inf:  # The hull is that of a box.
            return None
        self._first = self._first or FirstLayer.after(*self._last_boxes(nodes), self.nodes)
        if self._first is None:
            return None
        later_nodes = self.nodes[self._first.node + 1 :]
        operands = [operand for later in later_nodes for operand in later.operands]
        is_skipped = min([*nodes, *operands]) < self._first.node
        return None if is_skipped else self._first


class TightWalk(Walk):
    """A walk that relaxes each rectified pool as a whole. Its neurons are the pool's operands."""

    def _in_parts(self, op: Op, *operands: Value) -> Value | None:
        if not isinstance(op, RectifiedPool):
            return super()._in_parts(op, *operands)
        (operand,), kernel = operands, op.kernel
        name = self._name = self._name[0], self._name[1] + 1
        if (wanted := self.wanted.get(name)) is not None:
            operand = self._tightened(RELU, operand, wanted)
        leads = leads_between(kernel, operand)
        if wanted is not None:
            self._tighten_leads(leads, kernel, operand, members_of(kernel, wanted))
        relaxed = RelaxedPool.with_leads(name, kernel, operand, leads)
        node = self._add(relaxed, [operand], relaxed.reference)
        error = torch.zeros_like(relaxed.reference)
        return Value(node, relaxed.reference, error, op.interval(operand.bounds))

    def _tighten_leads(self, leads: Tensor, kernel: Kernel, operand: Value, wanted: Tensor) -> None:
        """Tighten in place the leads between the wanted values that can both be the maximum."""
        references = members_of(kernel, operand.reference)
        errors = members_of(kernel, operand.error + OWN_ERROR * size_of(operand))
        for (k, ahead), (j, behind) in itertools.permutations(enumerate(offsets_of(kernel), 1), 2):
            is_rival = can_win(leads) & wanted
            chosen = (is_rival[:, k] & is_rival[:, j]).flatten(1)
            count = int(chosen.sum(1).max())
            # Boxes with fewer such windows fill their rows with others.
            pooled = chosen.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
            maxima = torch.full_like(references[:, 0], math.inf).flatten(1)
            for chunk in self.relaxed.chunks(count):
                if self.relaxed.budget.expired:
                    raise GaveUpError(BUDGET)
                part = pooled[:, chunk]
                results = RowWeights.of_neurons(part, leads.new_ones(part.shape), leads.shape[3:])
                weights = _differences(results, kernel, ahead, behind, operand)
                maxima.scatter_(1, part, self._maxima({operand.node: weights}))
            constant = references[:, k] - references[:, j] + errors[:, k] + errors[:, j]
            leads[:, k, j] = leads[:, k, j].fmin(maxima.view(constant.shape) + constant)


def _differences(
    results: RowWeights, kernel: Kernel, ahead: Pair, behind: Pair, operand: Value
) -> RowWeights:
    """Return for each of a pool's `results` the difference of two values of its window."""
    assert results.window is not None
    top, left = map(min, ahead, behind)
    height, width = (abs(a - b) + 1 for a, b in zip(ahead, behind, strict=True))
    pattern = results.values.new_zeros(height, width, 1)
    pattern[ahead[0] - top, ahead[1] - left].fill_(1)
    pattern[behind[0] - top, behind[1] - left].fill_(-1)
    window = Window(results.window.positions, kernel.stride, (top, left))
    return RowWeights(results.values * pattern, operand.shape, window)
