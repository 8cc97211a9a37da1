"""Global robustness (Katz et al., 2017): anywhere in a domain, near inputs have near outputs.

A Lipschitz bound is tried first. Otherwise two copies of the network, on an input and on a changed
input, are verified together by branch and bound.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.lipschitz import largest_moves, rounding_error
from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.network import INPUT, Graph, Node
from deepwitness.graph.ops.activations import Clip
from deepwitness.graph.ops.joining import Add, Concatenate
from deepwitness.graph.ops.shaping import Select
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.attempt import Attempt
from deepwitness.verification.problem import Problem
from deepwitness.verification.questions import FALSIFIED, PROVED, UNKNOWN, Answer, Question, box_of
from deepwitness.verification.robustness import output_graph


@dataclass(frozen=True)
class GlobalRobustness(Question):
    """Asks whether near inputs have near outputs throughout the box from `lower` to `upper`."""

    mode = "global"

    lower: list[float]
    upper: list[float]
    radii: list[float]
    """How far the two inputs may differ in each feature."""
    tolerance: float
    """How far their outputs may differ."""

    def failing(self, model: LoadedModel, witnesses: Tensor) -> Array:
        first, second = witnesses.flatten(1).double().numpy()
        domain = box_of(model, self.lower, self.upper)[[0, 0]]
        inside = domain.holds(witnesses.to(domain.device)).all()
        change = np.abs(np.subtract(*model.original_outputs(Batch(witnesses)))).max()
        near = (np.abs(first - second) <= self.radii).all()
        return np.full(2, bool(inside and near and change > self.tolerance))

    def settle(self, model: GraphModel, budget: Budget, answer: Answer) -> None:
        graph, domain = output_graph(model), box_of(model, self.lower, self.upper)
        radii = box_of(model, self.radii, self.radii, torch.float64).lower.minimum(domain.width)
        ends = domain.lower.double(), domain.upper.double()
        changes = largest_moves(graph, radii, ends) + 2 * rounding_error(graph, ends)
        if changes.max() <= self.tolerance:
            answer.verdict = PROVED
            return

        def confirm(points: Tensor) -> Tensor:
            failing = torch.zeros(len(points), dtype=torch.bool)
            for row, (first, change) in enumerate(points):
                second = domain.clamp((first + change)[None])[0]
                # Rounding the sum may have taken it just beyond the radius.
                over = (second.double() - first).abs() > radii[0]
                pair = torch.stack([first, second.nextafter(first).where(over, second)]).cpu()
                if self.failing(model, pair).all():
                    answer.witnesses, failing[row] = list(pair), True
                    answer.figures["pair"] = pair.flatten(1).tolist()
            return failing

        def excess_change(_: Tensor, outputs: Tensor) -> Tensor:
            # One direction is enough, since the two inputs may change places.
            return torch.sub(*outputs.chunk(2, -1)) - self.tolerance

        answer.verdict = UNKNOWN
        sides = torch.stack([domain.lower, -radii], 1), torch.stack([domain.upper, radii], 1)
        box, clauses = Box(sides[0].float(), sides[1].float()), torch.arange(model.outputs)[:, None]
        problem = Problem(_two_copies(graph, domain), box, excess_change, clauses, Box(*sides))
        attempt = Attempt(problem)
        for candidates in attempt.run(budget):
            candidates.confirmed[:] = confirm(candidates.points)
        if attempt.falsified.any() or attempt.proved.all():
            answer.verdict = FALSIFIED if attempt.falsified.any() else PROVED
        else:
            answer.reason = budget.stop_reason or attempt.reason


def _two_copies(graph: Graph, domain: Box) -> Graph:
    """Return a graph from an input and a change to the outputs for it and for the changed input."""
    source = graph.nodes[INPUT]
    shape = source.shape
    input_and_change = torch.arange(2 * source.size).view(2, *shape)
    nodes = [
        replace(source, shape=(2, *shape)),
        *(Node(Select(indices), (INPUT,), shape) for indices in input_and_change),
        Node(Add(), (1, 2), shape),
        Node(Clip(domain.lower[0], domain.upper[0]), (3,), shape),
    ]
    outputs = []
    for start in (1, 4):  # These nodes hold the input, and the changed input.
        new_index = {INPUT: start}
        for index in graph.ancestors([graph.output])[1:]:
            node, new_index[index] = graph.nodes[index], len(nodes)
            nodes.append(
                replace(node, operands=tuple(new_index[operand] for operand in node.operands))
            )
        outputs.append(new_index[graph.output])
    nodes.append(Node(Concatenate(0), tuple(outputs), (2 * graph.nodes[graph.output].size,)))
    return Graph(tuple(nodes), len(nodes) - 1)
