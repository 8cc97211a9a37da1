"""Upper bounds by CROWN-IBP: one backward linear relaxation, on top of interval bounds.

That is looser than CROWN on every layer, but takes only a few passes. Each affine function of the
inputs and outputs that is bounded is called a *row*.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from deepwitness.bounds.affine_walk import OVERFLOW, GaveUpError
from deepwitness.bounds.graph_crown import GraphBounds
from deepwitness.bounds.output_rows import OutputRows
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.network import Graph


def upper_bounds(
    graph: Graph, box: Box, rows: Callable[[Tensor, Tensor], Tensor], count: int, budget: Budget
) -> Tensor:
    """Return an upper bound on each of `count` rows, within a batch of one box.

    A row that the budget leaves no time for gets infinity.
    """
    bounds = GraphBounds(graph, box, budget)
    if not bounds.fits.all():
        raise GaveUpError(OVERFLOW)
    return bounds.upper_bounds(OutputRows([rows], torch.arange(count, device=box.device)))[0]
