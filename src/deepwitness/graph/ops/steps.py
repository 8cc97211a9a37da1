"""Functions that rise in steps: the sign, and rounding to whole numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Interval, Lines
from deepwitness.graph.ops.rounding import FLOAT32, magnitude

SMALLEST = torch.finfo(torch.float32).tiny
"""A runtime may take a number of a smaller size for zero."""


@dataclass(frozen=True)
class Step(Activation):
    """A function that never decreases, and is constant between its jumps. It does not round."""

    piecewise_linear: ClassVar[bool] = False

    function: Callable[[Tensor], Tensor]
    name: str
    below: float = math.inf
    """How far a result can lie below its operand. `above` is how far it can lie above."""
    above: float = math.inf
    limit: float = math.inf
    """Operands of this size prove nothing, since the result's type may not hold them."""

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.function(operands[0])

    @property
    def steepest(self) -> float:
        return math.inf

    def interval(self, *operands: Interval) -> Interval:
        """A real input reaches the model as the nearest float32, which may lie beyond a jump."""
        ((lower, upper),) = operands
        lower, upper = lower.minimum(_as_held(lower)), upper.maximum(_as_held(upper))
        known = magnitude((lower, upper)) < self.limit
        return self(lower).where(known, math.nan), self(upper).where(known, math.nan)

    def relax(self, lower: Tensor, upper: Tensor) -> Lines:
        """Return horizontal lines, or lines of slope 1 where those lie closer together."""
        least, most = self.interval((lower, upper))
        climbs = most - least > self.below + self.above
        slope = climbs.to(lower.dtype)
        return Lines(
            slope,
            least.masked_fill(climbs, -self.below),
            slope,
            most.masked_fill(climbs, self.above),
        )


def _as_held(values: Tensor) -> Tensor:
    return values.float().to(values).masked_fill(values.abs() < SMALLEST, 0)


SIGN = Step(torch.sign, "sign")
POSITIVE = Step(lambda x: x.sign().relu(), "positive")
"""It is 1 for an operand above 0, and 0 for any other."""
FLOOR = Step(torch.floor, "floor", 1, 0)
CEILING = Step(torch.ceil, "ceil", 0, 1)
ROUND = Step(torch.round, "round", 0.5, 0.5)
TRUNCATE = Step(torch.trunc, "trunc", 1, 1)
TO_INTEGER = Step(torch.trunc, "integer", 1, 1, limit=1 / FLOAT32)
"""A cast to an integer type of at least 32 bits."""
WHOLE = Step(torch.round, "whole", 0.5, 0.5, limit=1 / FLOAT32)
"""It follows a sum that is known to be a whole number, and takes its rounding allowance away."""
