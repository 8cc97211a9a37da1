"""Relaxes a max pool together with its ReLU, as one maximum of several *members*.

Member 0 is the constant zero, and the others are the values of a window. Give them any *shares*
that are not negative and add up to 1. Their mean with these shares lies below the maximum. Let the
*lead* of `k` over `j` be an upper bound on how far member `k` can exceed member `j`. Then

    maximum <= mean + max over k of (the mean of the leads of k).

Neighbours in a feature map move together, so their leads are far smaller than their ranges suggest.
A tournament of ReLUs makes use of that only in its first round, and adds up a gap in every round.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from deepwitness.bounds.relaxed_graph import OWN_ERROR, Name, Relaxed, Value, size_of
from deepwitness.bounds.row_weights import RowWeights
from deepwitness.bounds.tables import Tables
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import RELU, Relu
from deepwitness.graph.ops.kernel import Kernel, Pair
from deepwitness.graph.ops.pooling import MaxPool
from deepwitness.graph.speedups import pooling_first

MOST_VALUES = 4
"""A pool with larger windows stays a tournament, since each pair of its values needs two leads."""
SHARE_STEPS = 24
"""The steps that seek the first shares, which make the gap between the two lines smallest."""
SHARE_RATE = 0.1
"""Adam's learning rate for the shares of each row."""
LEAST_SHARE = 1e-6
"""Keeps the sum of the shares from being zero."""


class RectifiedPool(MaxPool):
    """A max pool whose results are at least zero."""

    def __call__(self, *operands: Tensor) -> Tensor:
        return super().__call__(*operands).relu()


def with_rectified_pools(graph: Graph) -> Graph:
    """Rectify each small max pool that only ReLUs read. Those are then linear."""
    graph = pooling_first(graph)
    nodes = list(graph.nodes)
    used = [graph.nodes[index] for index in graph.ancestors([graph.output])]
    for index, node in enumerate(graph.nodes):
        op = node.op
        if type(op) is not MaxPool or op.kernel.padded or op.fan_in > MOST_VALUES:
            continue
        readers = [reader.op for reader in used if index in reader.operands]
        if readers and all(reader == Relu() for reader in readers):
            nodes[index] = replace(node, op=RectifiedPool(op.kernel))
    return Graph(tuple(nodes), graph.output)


def offsets_of(kernel: Kernel) -> list[Pair]:
    """Return the place of each value in a window."""
    tops, lefts = (range(0, kernel.extent(axis), kernel.dilation[axis]) for axis in (0, 1))
    return list(itertools.product(tops, lefts))


def members_of(kernel: Kernel, maps: Tensor) -> Tensor:
    """Return each window's members, in the shape (boxes, members, channels, height, width)."""
    for axis in 0, 1:
        maps = maps.unfold(2 + axis, kernel.extent(axis), kernel.stride[axis])
    values = [maps[..., y, x] for y, x in offsets_of(kernel)]
    return torch.stack([torch.zeros_like(values[0]), *values], 1)


def leads_between(kernel: Kernel, operand: Value) -> Tensor:
    """Return the leads that the operand's bounds give, with an axis for `k` and one for `j`."""
    lower, upper = (members_of(kernel, side) for side in operand.bounds)
    leads = upper[:, :, None] - lower[:, None]
    leads.diagonal(dim1=1, dim2=2).zero_()
    return leads


def can_win(leads: Tensor) -> Tensor:
    """Mark the members that do not always lie below another."""
    return ~(leads < 0).any(2)


@dataclass(frozen=True)
class RelaxedPool(Relaxed):
    """A rectified pool. In place of slopes it has shares, which need not add up to 1 yet.

    Its tables hold the members side by side, as if they were more channels.
    """

    kernel: Kernel
    rate: ClassVar[float] = SHARE_RATE

    @classmethod
    def with_leads(cls, name: Name, kernel: Kernel, operand: Value, leads: Tensor) -> "RelaxedPool":
        references = members_of(kernel, operand.reference)
        reference, is_rival = references.amax(1), can_win(leads)
        # Each lead and each member is at most twice the largest size.
        errors = operand.error + 4 * OWN_ERROR * size_of(operand)
        margin = members_of(kernel, errors).amax(1) * is_rival[:, 1:].any(1)
        leads = leads.where(is_rival[:, :, None], 0)
        tables = Tables(
            slope=_first_shares(leads, is_rival).flatten(1, 2),
            is_free=is_rival.flatten(1, 2),
            operand=(references - reference[:, None]).flatten(1, 2),
            leads=leads.flatten(1, 3),
            margin=margin + OWN_ERROR * reference,
        )
        return cls(name, RELU, operand, reference, margin, tables, kernel)

    @property
    def slopes_per_value(self) -> int:
        return 1 + math.prod(self.kernel.size)

    def first_slopes(self, weights: RowWeights) -> Tensor:
        return self._read("slope", weights).expand(*weights.values.shape[:4], -1, -1)

    def reached(self, weights: RowWeights) -> RowWeights:
        count = math.prod(self.kernel.size)
        return self._spread(weights, weights.values[..., None, :].expand(-1, -1, -1, -1, count, -1))

    def substitute(self, weights: RowWeights, alphas: Tensor | None) -> tuple[RowWeights, Tensor]:
        shares = self._read("slope", weights) if alphas is None else alphas
        # Outside the map, and only there, no member can win. All tables are zero there.
        shares = (shares + LEAST_SHARE) * self._read("is_free", weights)
        shares = shares / shares.sum(-2, keepdim=True).clamp(min=LEAST_SHARE / 2)
        leads = torch.unflatten(self._read("leads", weights), -2, (shares.shape[-2], -1))
        gap = (leads * shares[..., None, :, :]).sum(-2).amax(-2)
        mean = (shares * self._read("operand", weights)).sum(-2)
        values, margin = weights.values, self._read("margin", weights)[..., 0, :]
        constant = values * mean + values.relu() * gap + values.abs() * margin
        passed = self._spread(weights, values[..., None, :] * shares[..., 1:, :])
        return passed, constant.flatten(2).sum(2)

    def _read(self, name: str, weights: RowWeights) -> Tensor:
        """Return a table in the shape (boxes, rows, height, width, members, channels)."""
        table, (height, width, channels) = self.tables.read(name, weights), weights.values.shape[2:]
        return table.view(*table.shape[:2], height, width, -1, channels)

    def _spread(self, weights: RowWeights, terms: Tensor) -> RowWeights:
        terms = torch.unflatten(terms, -2, self.kernel.size)
        return weights.spread(terms, self.kernel, self.operand.shape)


def _first_shares(leads: Tensor, is_rival: Tensor) -> Tensor:
    """Return shares for which the largest mean lead is small, by multiplicative updates."""
    leads = (leads / leads.amax((1, 2), keepdim=True)).float().nan_to_num_(0, 0, 0).clamp_(min=0)
    logits = torch.zeros_like(leads[:, 0]).masked_fill_(~is_rival, -torch.inf)
    for step in range(SHARE_STEPS):
        gaps = (leads * logits.softmax(1)[:, None]).sum(2)
        worst = (gaps * (4 + 2 * step)).masked_fill_(~is_rival, -torch.inf).softmax(1)
        logits -= (leads * worst[:, :, None]).sum(1)
    return logits.softmax(1)
