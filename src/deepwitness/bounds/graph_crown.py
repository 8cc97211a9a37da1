"""CROWN on the graph itself, for a batch of boxes (Zhang et al., 2018; Xu et al., 2020).

One walk over the graph gives every value its interval, and encloses each activation between two
lines. Just before that, the neurons that are *wanted*, and whose interval leaves them nonlinear,
get tighter bounds from a backward pass over their receptive fields. Without any, this is CROWN-IBP.
A *row* is an affine function of the graph's flat inputs and outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from deepwitness.bounds.affine_walk import BUDGET, GaveUpError
from deepwitness.bounds.flat_network import WEIGHT_ERROR
from deepwitness.bounds.output_rows import OutputRows
from deepwitness.bounds.relaxed_graph import (
    OWN_ERROR,
    Inputs,
    Name,
    Node,
    Relaxed,
    RelaxedGraph,
    Rows,
    Value,
    size_of,
)
from deepwitness.bounds.row_weights import RowWeights, Tap
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.graph.network import INPUT, Graph
from deepwitness.graph.ops.activations import RELU, Activation
from deepwitness.graph.ops.base import Interval, Op
from deepwitness.graph.ops.joining import Add
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.linear import scaling
from deepwitness.graph.ops.pooling import MaxPool
from deepwitness.graph.ops.rounding import LARGEST, magnitude
from deepwitness.graph.speedups import pooling_first

COST = 20
"""The work of one walk, in forward passes."""
Neurons = dict[Name, Tensor]
"""A mask or a number for each neuron of each activation, in each box."""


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
    ) -> None:
        """`known` holds the `neuron_bounds` of an earlier walk on the same graph and boxes. With
        `steps`, the bounds of the wanted neurons are optimised."""
        self.relaxed = RelaxedGraph(Inputs.of(box), budget)
        origin, sides = self.relaxed.inputs.origin, (box.lower.double(), box.upper.double())
        self.relaxed.nodes.append(Node(None, (), tuple(origin.shape[1:])))
        # A real input may be rounded to float32.
        self.first = Value(INPUT, origin, WEIGHT_ERROR * magnitude(sides), sides)
        graph = pooling_first(graph.on(box.device))
        walk = _Walk(self.relaxed, known or {}, wanted or {}, steps)
        self.last = graph.walk(self.first, walk, [graph.output])[graph.output]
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


@dataclass
class _Walk:
    """Applies the model's operators to `Value`s, and adds their parts to the relaxed graph."""

    relaxed: RelaxedGraph
    known: dict[Name, Interval]
    wanted: Neurons
    steps: int
    neuron_bounds: dict[Name, Interval] = field(default_factory=dict)
    sizes: list[Tensor] = field(default_factory=list)
    _name: Name = (0, 0)
    _has_fixed_parts: bool = True
    """Whether the operator's activations stand for the same functions in every walk."""

    def __call__(self, op: Op, *operands: Value) -> Value:
        self._name = self._name[0] + 1, 0
        self._has_fixed_parts = op.piecewise_linear or isinstance(op, Activation)
        result = self._exact(op, *operands)
        if isinstance(op, Activation) and isinstance(own := self.relaxed.nodes[-1].op, Relaxed):
            operands = (own.operand,) if own.op is op else operands  # Its bounds may be tighter.
        error = op.rounding_error(*(operand.bounds for operand in operands))
        return result if error is None else replace(result, error=result.error + error)

    @staticmethod
    def largest(value: Value) -> Tensor:
        return torch.maximum(*map(torch.abs, value.bounds)).flatten(1).amax(1)

    def _exact(self, op: Op, *operands: Value) -> Value:
        """Apply an operator, or one of its parts, without its own rounding but in its bounds."""
        intervals = [operand.bounds for operand in operands]
        if isinstance(op, MaxPool) and not op.kernel.padded:
            result: Value | None = self._tournament(op.kernel, *operands)
        else:
            result = op.suited(*intervals).in_parts(self._exact, operands[0].shape, *operands)
        if result is not None:
            (least, most), (lower, upper) = op.interval(*intervals), result.bounds
            if (error := op.rounding_error(*intervals)) is not None:
                lower, upper = lower - error, upper + error
            result = replace(result, bounds=(least.fmax(lower), most.fmin(upper)))
        elif isinstance(op, Activation):
            result = self._activate(op, *operands)
        else:
            errors = [operand.error + OWN_ERROR * size_of(operand) for operand in operands]
            least, most = op.interval(*((-error, error) for error in errors))
            reference = op(*(operand.reference for operand in operands))
            node = self._add(op, operands, reference)
            result = Value(node, reference, (most - least) / 2, op.interval(*intervals))
        self.sizes.append(self.largest(result))
        return result

    def _add(self, op: Op | Relaxed, operands: Sequence[Value], result: Tensor) -> int:
        nodes = self.relaxed.nodes
        nodes.append(Node(op, tuple(value.node for value in operands), tuple(result.shape[1:])))
        return len(nodes) - 1

    def _tournament(self, kernel: Kernel, operand: Value) -> Value:
        """Compute a max pool by `a + relu(b - a)`, from parts that keep the rows' windows."""
        members = [self._exact(tap, operand) for tap in _taps(kernel)]
        while len(members) > 1:
            a, b, *members = members
            lead = self._exact(Add(), b, self._exact(scaling(-1), a))
            larger = self._exact(Add(), a, self._exact(RELU, lead))
            lower, upper = map(torch.maximum, a.bounds, b.bounds)
            members.append(replace(larger, bounds=(lower, upper)))
        return members[0]

    def _activate(self, op: Activation, operand: Value) -> Value:
        name = self._name = self._name[0], self._name[1] + 1
        lower, upper = operand.bounds
        if name in self.known:
            lower, upper = lower.fmax(self.known[name][0]), upper.fmin(self.known[name][1])
        operand = replace(operand, bounds=(lower, upper))
        if name in self.wanted and self.wanted[name].shape == lower.shape:
            operand = self._tightened(op, operand, self.wanted[name])
        if self._has_fixed_parts:
            self.neuron_bounds[name] = operand.bounds
        relaxed = Relaxed.of(name, op, operand)
        node, error = self._add(relaxed, [operand], lower), torch.zeros_like(lower)
        return Value(node, relaxed.reference, error, op.interval(operand.bounds))

    def _tightened(self, op: Activation, operand: Value, wanted: Tensor) -> Value:
        """Bound first the side that may show a ReLU to be linear. One that is always off needs no
        lower bound."""
        lower, upper = (side.flatten(1).clone() for side in operand.bounds)
        chosen = wanted.flatten(1)
        if op is RELU:
            chosen = chosen & ~(lower >= 0)
        reference = operand.reference.flatten(1)
        error = (operand.error + OWN_ERROR * size_of(operand)).flatten(1)
        first_signs = 1 - 2 * (reference > 0).to(reference)
        for signs in first_signs, -first_signs:
            if op is RELU:
                chosen = chosen & ~(upper <= 0)
            count = int(chosen.sum(1).max())
            # Boxes with fewer such neurons fill their rows with others.
            neurons = chosen.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
            maxima = torch.full_like(reference, math.inf)
            for chunk in self.relaxed.chunks(count):
                if self.relaxed.budget.expired:
                    raise GaveUpError(BUDGET)
                part = neurons[:, chunk]
                weights = RowWeights.of_neurons(part, signs.gather(1, part), operand.shape)
                maxima.scatter_(1, part, self._maxima({operand.node: weights}))
            ends = reference + signs * (maxima + error)
            upper = upper.fmin(ends.where(signs > 0, math.inf))
            lower = lower.fmax(ends.where(signs < 0, -math.inf))
        shape = operand.reference.shape
        return replace(operand, bounds=(lower.view(shape), upper.view(shape)))

    def _maxima(self, rows: Rows) -> Tensor:
        if not self.steps:
            return self.relaxed.maxima(rows)
        never = self.relaxed.inputs.origin.new_full((), -math.inf)
        return self.relaxed.optimised_maxima(rows, self.steps, never)


def _taps(kernel: Kernel) -> list[Tap]:
    """Return an operator for each member of an unpadded kernel, which takes it from all windows."""
    tops, lefts = (range(0, kernel.extent(axis), kernel.dilation[axis]) for axis in (0, 1))
    return [
        Tap(Kernel(stride=kernel.stride, before=(-y, -x), after=(y - tops[-1], x - lefts[-1])))
        for y in tops
        for x in lefts
    ]
