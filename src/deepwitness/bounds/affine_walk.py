"""The walk over a graph on which `lowering` rests.

It breaks each operator into affine maps, plain ReLUs and smooth activations. PyTorch records the
affine maps, and the caller decides what becomes of each activation, which is called a *unit*. Every
value also carries interval bounds, and every operator reports its rounding error.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepwitness.core.box import Box
from deepwitness.core.norms import ON_GRID, L2Box
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Interval, Op
from deepwitness.graph.ops.rounding import LARGEST, magnitude
from deepwitness.graph.speedups import pooling_first

BUDGET, MEMORY, OVERFLOW = "budget", "memory", "overflow"
"""The reasons for which a prover gives up."""


class GaveUpError(Exception):
    """A prover cannot go on. The only argument is the reason, such as `MEMORY`."""


@dataclass(frozen=True)
class FreeInputs:
    """The inputs that can change within a box, as offsets from an `origin` in it."""

    origin: Tensor
    free: Tensor
    """Their flat indices among all of the graph's inputs."""
    units: Tensor
    """The length of one unit of each offset. `lower`, `upper` and the L2 `radius` are in these."""
    lower: Tensor
    upper: Tensor
    radius: float
    steps: Tensor
    """The spacing of the grid that each lies on, or 0 for none."""

    @classmethod
    def of(cls, box: Box) -> "FreeInputs":
        """Describe a batch of one box. An L1 or L0 ball is replaced by the box around it."""
        lower, upper = box.lower.double().ravel(), box.upper.double().ravel()
        steps = torch.full_like(lower, 1 / box.levels if box.levels else 0)
        steps[box.features.whole] = 1
        origin, units, radius = (lower + upper) / 2, torch.ones_like(lower), math.inf
        if isinstance(box, L2Box):
            origin, radius = box.centres.double().ravel(), box.radius * ON_GRID
            units = units * box.units.ravel()
        free = (lower < upper).nonzero()[:, 0]
        lower, upper, steps = (
            x[free] / units[free] for x in (lower - origin, upper - origin, steps)
        )
        return cls(origin.view(box.lower.shape), free, units[free], lower, upper, radius, steps)

    def points(self, inputs: Tensor) -> Tensor:
        """Return the graph's inputs for a batch of offsets."""
        points = self.origin.view(1, -1).repeat(len(inputs), 1)
        points = points.index_add(1, self.free, inputs * self.units)
        return points.view(-1, *self.origin.shape[1:])


@dataclass(frozen=True)
class AffineValue:
    """An affine function of the inputs and the units, which PyTorch has recorded."""

    value: Tensor
    """Its value where all inputs and units are zero."""
    bounds: Interval
    sizes: Tensor
    """A bound on the magnitudes that were summed for it since the last units. PyTorch may have
    recorded this too, as an affine function of the magnitudes of those units."""


def walk(
    graph: Graph,
    box: Box,
    points: Tensor,
    activate: Callable[[Activation, AffineValue], AffineValue],
    allow_error: Callable[[Tensor, Tensor], None],
    watch: Callable[[Op, AffineValue], None] = lambda *_: None,
) -> tuple[AffineValue, AffineValue]:
    """Run the graph on `points`, and return the affine values of its input and its output.

    `activate` gets each plain ReLU and smooth activation, and `watch` sees the result of each
    affine operator. `allow_error` gets the value of each operator that rounds, and a bound on its
    rounding error. The caller must let the value be off by that much, before it merges any two
    operators.
    """
    graph, sides = pooling_first(graph.on(box.device)), (box.lower.double(), box.upper.double())
    first = AffineValue(points, sides, magnitude(sides))
    step = _Step(activate, allow_error, watch)
    return first, graph.walk(first, step, [graph.output])[graph.output]


@dataclass(frozen=True)
class _Step:
    """One step of the walk. As a closure it would refer to itself, and so keep its caller's tensors
    alive after the walk."""

    activate: Callable[[Activation, AffineValue], AffineValue]
    allow_error: Callable[[Tensor, Tensor], None]
    watch: Callable[[Op, AffineValue], None]

    def __call__(self, op: Op, *operands: AffineValue) -> AffineValue:
        """Apply one of the model's operators, with its rounding."""
        result = self._exact(op, *operands)
        error = op.rounding_error(*(_rounding_bounds(op, operand) for operand in operands))
        if error is None:
            return result
        # The view has a gradient of its own, even if the operator returned its operand.
        value = result.value.view_as(result.value)
        self.allow_error(value, error)
        return replace(result, value=value)

    def _exact(self, op: Op, *operands: AffineValue) -> AffineValue:
        """Apply an operator, or one of its parts. The value is exact, and the bounds are not."""
        bounds = op.interval(*(operand.bounds for operand in operands))
        suited = op.suited(*(operand.bounds for operand in operands))
        result = suited.in_parts(self._exact, tuple(operands[0].value.shape[1:]), *operands)
        if result is not None:
            error = op.rounding_error(*(operand.bounds for operand in operands))
            if error is not None:
                lower, upper = result.bounds
                result = replace(result, bounds=(lower - error, upper + error))
        elif isinstance(op, Activation):
            result = self.activate(op, *operands)
        else:
            least, most = op.interval(*((-operand.sizes, operand.sizes) for operand in operands))
            result = AffineValue(
                op(*(operand.value for operand in operands)), bounds, torch.maximum(-least, most)
            )
            self.watch(op, result)
        bounds = bounds[0].fmax(result.bounds[0]), bounds[1].fmin(result.bounds[1])
        if not torch.maximum(bounds[0].abs(), bounds[1].abs()).max() < LARGEST:
            raise GaveUpError(OVERFLOW)
        return replace(result, bounds=bounds)


def _rounding_bounds(op: Op, operand: AffineValue) -> Interval:
    """Return the bounds to compute a rounding error from. Recorded sizes are preferred, since with
    them the error shrinks when the region is split."""
    if op.piecewise_linear and operand.sizes.requires_grad:
        return -operand.sizes, operand.sizes
    return operand.bounds
