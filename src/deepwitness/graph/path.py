"""The affine network that one input's activation pattern selects, which is called its *path*.

A piecewise linear network is affine as long as no neuron changes its sign and no max pool its
winner. The linear conditions for that are the path's *guards*. Concolic test generation solves
linear programs (LPs) over them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepwitness.core.tolerances import MARGIN
from deepwitness.graph.network import INPUT, Graph
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Guards


@dataclass(frozen=True)
class Path:
    """The network up to a target node, frozen at a point. It is exact wherever the guards hold."""

    graph: Graph
    point: Tensor
    """The input, of the shape (1, *input shape), in float64."""
    values: dict[int, Tensor]
    """Each node's result at the point."""
    guards: list[tuple[int, Guards]]
    """The conditions on the results of nodes, earliest node first."""

    def firm(self) -> "Path":
        """Return a copy whose guards must hold by a margin, but by no more than at the point.

        An LP's solution lies on edges, where another runtime may see the other sign.
        """
        tightened = []
        for node, guards in self.guards:
            margins = guards.evaluate(self.values[node]).clamp(0, MARGIN)
            tightened.append((node, replace(guards, offsets=guards.offsets - margins)))
        return replace(self, guards=tightened)

    def coefficients(self, node: int, indices: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient of `sum(weights * result[indices])` for each row: (rows, features).

        They are computed in float32, like the model, which is several times faster. The values that
        they are added to stay in float64, so ties between equal neurons stay ties.
        """
        indices, weights = indices.to(self.point.device), weights.to(self.point.device)
        with torch.enable_grad():
            copies = self.point.float().expand(len(indices), *self.point.shape[1:]).requires_grad_()
            result = self.graph.run(copies, [node])[node].flatten(1)
            (gradient,) = torch.autograd.grad((result.gather(1, indices) * weights).sum(), copies)
        return gradient.flatten(1).double()


def is_piecewise_linear(graph: Graph, target: int) -> bool:
    return all(graph.nodes[index].op.piecewise_linear for index in graph.ancestors([target]))


def follow(
    graph: Graph, point: Tensor, target: int, flips: Mapping[int, Tensor] | None = None
) -> Path:
    """Return the path of one input, with every sign and max-pool winner before `target` frozen.

    `flips` maps some nodes to the flat indices of results that are to have the other sign.
    """
    nodes = list(graph.on(point.device).nodes)
    values = {INPUT: point.double()[None]}
    guards = []
    for index in graph.ancestors([target])[1:]:
        node = nodes[index]
        operands = [values[operand] for operand in node.operands]
        frozen_at = operands
        if flips and isinstance(node.op, Activation) and node.operands[0] in flips:
            flat, flipped = operands[0].reshape(-1), flips[node.operands[0]]
            # Only the sign matters to `freeze`.
            opposite = torch.where(flat[flipped] > 0, -1e-30, 1e-30).double()
            frozen_at = [flat.index_put((flipped,), opposite).reshape(operands[0].shape)]
        piece, conditions = node.op.freeze(*frozen_at)
        nodes[index] = replace(node, op=piece)
        values[index] = piece(*operands)
        if conditions is not None:
            guards.append((node.operands[0], conditions))
    return Path(Graph(tuple(nodes), target), values[INPUT], values, guards)
