"""CROWN on the graph itself, for a batch of boxes (Zhang et al., 2018; Xu et al., 2020).

One walk over the graph gives every value its interval, and encloses each activation between two
lines. Just before that, the neurons that are *wanted*, and whose interval leaves them nonlinear,
get tighter bounds from a backward pass over their receptive fields. Without any, this is CROWN-IBP.
A *row* is an affine function of the graph's flat inputs and outputs.
"""

import math

import torch
from torch import Tensor

from deepwitness.bounds.flat_network import WEIGHT_ERROR
from deepwitness.bounds.forward_walk import ForwardWalk, most_generators
from deepwitness.bounds.graph_walk import Neurons, Walk
from deepwitness.bounds.output_rows import OutputRows
from deepwitness.bounds.rectified_pools import with_rectified_pools
from deepwitness.bounds.relaxed_graph import (
    OWN_ERROR,
    Name,
    Node,
    Relaxed,
    RelaxedGraph,
    Rows,
    Value,
    size_of,
)
from deepwitness.bounds.row_weights import RowWeights
from deepwitness.bounds.tables import Inputs, Tables
from deepwitness.bounds.tight_graph import TightGraph, TightWalk
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.network import INPUT, Graph
from deepwitness.graph.ops.base import Interval
from deepwitness.graph.ops.rounding import LARGEST, magnitude
from deepwitness.graph.ops.steps import Step
from deepwitness.graph.speedups import pooling_first

COST = 20
"""The work of one walk, in forward passes."""


class GraphBounds:
    """The result of one walk."""

    def __init__(
        self,
        graph: Graph,
        box: Box,
        budget: Budget,
        known: dict[Name, Interval] | None = None,
        wanted: Neurons | None = None,
        steps: int = 0,
        forward: bool = False,
        tight: bool = False,
    ) -> None:
        """`known` holds the `neuron_bounds` of an earlier walk on the same graph and boxes. With
        `steps`, the bounds of the wanted neurons are optimised. With `forward`, the walk also
        carries a zonotope, which needs a single box. With `tight`, it makes a `TightGraph`."""
        assert not (forward and tight)  # Only a tight walk can relax a rectified pool.
        self.relaxed = (TightGraph if tight else RelaxedGraph)(Inputs.of(box), budget)
        origin, sides = self.relaxed.inputs.origin, (box.lower.double(), box.upper.double())
        self.relaxed.nodes.append(Node(None, (), tuple(origin.shape[1:])))
        # A real input may be rounded to float32.
        self.first = Value(INPUT, origin, WEIGHT_ERROR * magnitude(sides), sides)
        graph = (with_rectified_pools if tight else pooling_first)(graph.on(box.device))
        walk = (TightWalk if tight else Walk)(self.relaxed, known or {}, wanted or {}, steps)
        first = self.first
        if forward:
            walk = ForwardWalk(self.relaxed, known or {}, wanted or {}, steps)
            first = walk.start(first, most_generators(graph))
        self.last = graph.walk(first, walk, [graph.output])[graph.output]
        budget.spend(COST * graph.cost([graph.output]).of(len(origin)))
        self.neuron_bounds = walk.neuron_bounds
        self.fits = torch.stack([walk.largest(self.last), *walk.sizes]).amax(0) < LARGEST
        """Marks the boxes in which no value can overflow float32. The others have no bounds."""

    def split(self, rows: OutputRows) -> tuple[Rows, Tensor, Tensor]:
        """Return the rows' weights on the nodes, their references, and their rounding errors."""
        sizes = (math.prod(value.shape) for value in (self.first, self.last))
        on_inputs, on_outputs, reference = rows.matrices(*sizes)
        weights: Rows = {}
        error = OWN_ERROR * reference.abs()
        for value, matrix in (self.first, on_inputs), (self.last, on_outputs):
            if matrix is None:
                continue
            part = RowWeights.whole(matrix, value.shape)
            weights[value.node] = weights[value.node] + part if value.node in weights else part
            allowed = value.error + OWN_ERROR * size_of(value)
            reference = reference + (matrix @ value.reference.flatten(1)[..., None])[..., 0]
            error = error + (matrix.abs() @ allowed.flatten(1)[..., None])[..., 0]
        return weights, reference, error

    def upper_bounds(self, rows: OutputRows, steps: int = 0) -> Tensor:
        """Return an upper bound on each row, with up to `steps` of optimising it to below 0.

        A row that the budget leaves no time for gets infinity.
        """
        bounds = self.first.reference.new_full((len(self.fits), len(rows)), math.inf)
        for chunk in self.relaxed.chunks(len(rows)):
            if self.relaxed.budget.expired:
                break
            weights, reference, error = self.split(rows[chunk])
            constant = reference + error
            maxima = self.relaxed.maxima(weights)
            if steps:
                enough = -constant - 1e-3 * maxima.abs()  # Float32 must not end the search early.
                maxima = maxima.minimum(self.relaxed.optimised_maxima(weights, steps, enough))
            bounds[:, chunk] = maxima + constant
        bounds = bounds.nan_to_num(math.inf, math.inf, math.inf)
        return bounds.masked_fill(~self.fits[:, None], math.inf)

    def needed(self, rows: OutputRows) -> Neurons:
        """Return the neurons that the rows depend on. No proof rests on this being complete."""
        needed: Neurons = {}

        def visit(relaxed: Relaxed, weights: RowWeights) -> tuple[RowWeights, Tensor]:
            if isinstance(relaxed.op, Step):  # Nothing is gained before one that cannot jump.
                jumps = Tables(jumps=torch.ne(*relaxed.op.interval(relaxed.operand.bounds)))
                weights = weights.scaled(weights.flat * jumps.read("jumps", weights))
            weights = relaxed.reached(weights)
            needed[relaxed.name] = weights.in_own_order()[:, 0] != 0
            # With a slope of 1, the two paths through a max pool would cancel.
            return weights.scaled(weights.flat / math.sqrt(2)), weights.flat.new_zeros(())

        self.relaxed.backward(self.split(rows.mixed())[0], visit)
        return needed

    def tightening_work(self, wanted: Neurons) -> float:
        """Estimate the work for each box of one backward pass for each wanted, nonlinear neuron."""
        total, budget = 0.0, self.relaxed.budget
        for relaxed in self.relaxed.activations:
            if relaxed.name in wanted:
                operand, spent = relaxed.operand, []
                for count in 1, 2:  # The difference leaves out the work of the calls.
                    signs, before = operand.reference.new_ones(len(self.fits), count), budget.work
                    weights = RowWeights.of_neurons(0 * signs.long(), signs, operand.shape)
                    self.relaxed.maxima({operand.node: weights})
                    spent.append(budget.work - before)
                total += (spent[1] - spent[0]) * int((relaxed.is_unit & wanted[relaxed.name]).sum())
        return total / len(self.fits) ** 2
