"""Upper bounds for a large batch of boxes, in each of which only a few inputs can change.

Each operator is replaced by an affine map that is off by at most a known *error*, which covers its
curvature and its rounding. On the way forward, each value is an *affine form*: a centre, a slope
for each free input, and a radius that gathers the errors so far. That bounds the activations'
operands. One backward pass then says how much of each single error reaches a result, which is far
less than the radius. Since the errors shrink with the square of a box's width, small boxes get
nearly exact bounds.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import RELU, Activation
from deepwitness.graph.ops.base import Interval, Op
from deepwitness.graph.ops.products import Multiply
from deepwitness.graph.ops.rounding import FLOAT32, LARGEST, UNDERFLOW, magnitude
from deepwitness.graph.ops.shaping import Move

ALLOWANCE = 1e-12
"""The share of its terms by which a sum in float64 may be off."""


@dataclass(frozen=True)
class _Form:
    centre: Tensor
    """It has the shape (boxes, ...), and PyTorch records how it was computed."""
    slopes: Tensor
    """How far each free input moves the value, in the shape (boxes, free inputs, ...)."""
    radius: Tensor

    @cached_property
    def spread(self) -> Tensor:
        return self.slopes.abs().sum(1) + self.radius

    @cached_property
    def bounds(self) -> Interval:
        centre = self.centre.detach()
        return centre - self.spread, centre + self.spread


@dataclass(frozen=True)
class RowBounds:
    """What is known about some rows in each box."""

    upper: Tensor
    """It has the shape (boxes, rows), and is infinite where nothing is known."""
    at_centre: Tensor
    """An estimate of each row at the box's centre."""
    influence: Tensor
    """How much each input moves the activations' operands, in the shape (boxes, inputs)."""


def bound_rows(graph: Graph, lower: Tensor, upper: Tensor, rows: Tensor) -> RowBounds:
    """Bound affine functions of the inputs and outputs, in boxes with these flat corners.

    `rows` has the shape (boxes, rows, inputs + outputs + 1), with the constants last.
    """
    graph, shape = graph.on(lower.device), (len(lower), *graph.nodes[0].shape)
    half = (upper - lower) / 2
    widths, free = half.topk(max(int((half > 0).sum(1).max()), 1))
    slopes = half.new_zeros(*free.shape, half.shape[1]).scatter(
        2, free[..., None], widths[..., None]
    )
    # A real input reaches the model as the nearest float32.
    is_exact = (half == 0) & (lower == lower.float())
    rounding = (2 * FLOAT32 * magnitude((lower, upper)) + UNDERFLOW).masked_fill(is_exact, 0)
    step = _Step(torch.zeros_like(widths))
    with torch.enable_grad():
        centre = ((lower + upper) / 2).requires_grad_()
        first = _Form(
            centre.view(shape), slopes.view(*free.shape, *shape[1:]), rounding.view(shape)
        )
        last = graph.walk(first, step, [graph.output])[graph.output]
        values = torch.cat([centre, last.centre.flatten(1), torch.ones_like(half[:, :1])], 1)
        terms = rows * values[:, None]
        results = terms.sum(2)
        sums = [result.sum() for result in results.unbind(1)]
    places, errors = [centre, *step.places], [half + rounding, *step.errors]
    bounds = results.detach() + ALLOWANCE * terms.detach().abs().sum(2)
    for row, total in enumerate(sums):
        gains = torch.autograd.grad(total, places, retain_graph=True, materialize_grads=True)
        for gain, error in zip(gains, errors, strict=True):
            bounds[:, row] += (1 + ALLOWANCE) * (gain.abs() * error).flatten(1).sum(1)
    bounds = bounds.nan_to_num(math.inf, math.inf, math.inf)
    bounds[~(step.largest < LARGEST).expand(len(bounds))] = math.inf
    influence = torch.zeros_like(half).scatter(1, free, step.influence.nan_to_num(0, 0, 0))
    return RowBounds(bounds, results.detach(), influence)


class _Step:
    """Applies one operator after another to affine forms, and keeps their errors."""

    def __init__(self, influence: Tensor) -> None:
        self.places: list[Tensor] = []
        self.errors: list[Tensor] = []
        """The results that may be off, and by how much."""
        self.influence = influence
        self.largest = influence.new_zeros(1)
        """The largest magnitude of any value so far in each box, or NaN."""

    def __call__(self, op: Op, *operands: _Form) -> _Form:
        result = self._exact(op, *operands)
        if isinstance(op, Move):
            return result
        error = op.rounding_error(*(operand.bounds for operand in operands))
        result = result if error is None else self._off_by(result, error)
        self.largest = self.largest.maximum(magnitude(result.bounds).flatten(1).amax(1))
        return result

    def _exact(self, op: Op, *operands: _Form) -> _Form:
        if isinstance(op, Multiply):
            return self._product(*operands)
        result = op.in_parts(self._exact, tuple(operands[0].centre.shape[1:]), *operands)
        if result is not None:
            return result
        if isinstance(op, Activation):
            return self._activation(op, *operands)
        slopes = op(*(operand.slopes.flatten(0, 1) for operand in operands))
        slopes = slopes - op(*(torch.zeros_like(operand.radius[:1]) for operand in operands))
        least, most = op.interval(*((-operand.radius, operand.radius) for operand in operands))
        centre = op(*(operand.centre for operand in operands))
        return _Form(centre, slopes.reshape(len(centre), -1, *centre.shape[1:]), (most - least) / 2)

    def _product(self, a: _Form, b: _Form) -> _Form:
        at_a, at_b = a.centre.detach(), b.centre.detach()
        slopes = a.slopes * at_b[:, None] + b.slopes * at_a[:, None]
        radius = a.radius * at_b.abs() + b.radius * at_a.abs()
        return self._off_by(_Form(a.centre * b.centre, slopes, radius), a.spread * b.spread)

    def _activation(self, op: Activation, operand: _Form) -> _Form:
        """Enclose an activation between its upper line and one that is parallel to it."""
        lower, upper = operand.bounds
        lines = op.relax(lower, upper)
        slope, above = lines.upper_slope, lines.upper_offset
        tilt = lines.lower_slope - slope
        below = torch.minimum(tilt * lower, tilt * upper) + lines.lower_offset
        below = torch.zeros_like(below) if op is RELU else below
        error = (above - below) / 2 + ALLOWANCE * slope.abs() * magnitude(operand.bounds)
        shares = operand.slopes.abs() / operand.spread.clamp(min=UNDERFLOW)[:, None]
        self.influence += (shares * error[:, None]).flatten(2).sum(2)
        centre = slope * operand.centre + (above + below) / 2
        form = _Form(centre, slope[:, None] * operand.slopes, slope.abs() * operand.radius)
        return self._off_by(form, error)

    def _off_by(self, form: _Form, error: Tensor) -> _Form:
        # The view has a gradient of its own, even if the operator returned its operand.
        centre = form.centre.view_as(form.centre)
        self.places.append(centre)
        self.errors.append(error)
        return _Form(centre, form.slopes, form.radius + error)
