"""*Curves*: activation functions that provers do not split into linear pieces, such as tanh.

They are bounded by intervals, and by tangents and chords where their curvature is known.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.base import Interval, Lines
from deepwitness.graph.ops.rounding import ROUNDING, magnitude

BISECTIONS = 10
"""Limits the search for the point at which a tangent touches the curve."""
ALLOWANCE = 1e-8
"""Raises each line, to cover the curve's own rounding and the small jump in a softplus."""


@dataclass(frozen=True)
class Curve(Activation):
    """A function that falls until `lowest_at`, and rises from there on."""

    piecewise_linear: ClassVar[bool] = False

    function: Callable[[Tensor], Tensor]
    name: str
    lowest_at: float = -math.inf
    """It is NaN for a function of another form, on which intervals then prove nothing."""
    bend: float = math.nan
    """The function is convex up to here, and concave from here on. NaN means no such point."""
    slope: float = math.inf
    """A bound on the size of its derivative."""
    constants: float = 1.0
    """The size of the constants inside it, such as the 1 in `exp(x) - 1`. Their rounding remains
    where the result itself is near zero."""

    @property
    def steepest(self) -> float:
        return self.slope

    @property
    def rising(self) -> Activation | None:
        return self if self.lowest_at == -math.inf else None

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.function(operands[0])

    def interval(self, *operands: Interval) -> Interval:
        least, most = self._exact_interval(*operands[0])
        absolute = self._absolute_error(operands[0])
        return least - ROUNDING * least.abs() - absolute, most + ROUNDING * most.abs() + absolute

    def rounding_error(self, *operands: Interval) -> Tensor:
        results = self._exact_interval(*operands[0])
        return ROUNDING * magnitude(results) + self._absolute_error(operands[0])

    def _exact_interval(self, lower: Tensor, upper: Tensor) -> Interval:
        if self.lowest_at == -math.inf:
            return self(lower), self(upper)
        least = self(torch.full_like(lower, self.lowest_at).clamp(lower, upper))
        # Adding `0 * least` makes the upper bound NaN too, for a function of unknown form.
        return least, torch.maximum(self(lower), self(upper)) + 0 * least

    def _absolute_error(self, operand: Interval) -> Tensor | float:
        """A curve with a dip, such as GELU, multiplies the error of a gate by its operand."""
        gated = 0.0 if self.lowest_at == -math.inf else magnitude(operand)
        return ROUNDING * (self.constants + gated)

    def relax(self, lower: Tensor, upper: Tensor) -> Lines:
        if math.isnan(self.bend):
            return super().relax(lower, upper)
        slope, offset = _above(lambda x: -self.function(-x), -self.bend, -upper, -lower)
        return Lines(slope, -offset, *_above(self.function, self.bend, lower, upper))


def _above(
    function: Callable[[Tensor], Tensor], bend: float, lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the slope and offset of a line that lies above the function between the bounds.

    It is a tangent on the concave side that clears the lower end, and touches as near to the middle
    as it can. Where there is no such tangent, it is the chord.
    """

    def tangent(at: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            at = at.detach().requires_grad_()
            values = function(at)
            (slope,) = torch.autograd.grad(values.sum(), at)
        return slope, values.detach() - slope * at.detach()

    def clears(at: Tensor) -> Tensor:
        slope, offset = tangent(at)
        return (slope * lower + offset >= start) | (lower >= bend)

    start, end = function(lower), function(upper)
    near, far = ((lower + upper) / 2).clamp(min=bend).minimum(upper), upper
    touches = (upper > bend) & clears(far)
    far = near.where(clears(near), far)
    for _ in range(BISECTIONS if (touches & (far > near)).any() else 0):
        middle = (near + far) / 2
        good = clears(middle)
        near, far = near.where(good, middle), middle.where(good, far)
    slope, offset = tangent(far)
    chord = ((end - start) / (upper - lower)).nan_to_num(0, 0, 0)
    slope = slope.where(touches, chord)
    offset = offset.where(touches, torch.maximum(start - chord * lower, end - chord * upper))
    return slope, offset + ALLOWANCE * (1 + offset.abs())


def curve(
    function: Callable[[Tensor], Tensor],
    name: str,
    rising: bool,
    convex: bool = False,
    slope: float = math.inf,
) -> Curve:
    """Return a curve from what is known of its form. `slope` bounds its derivative."""
    bend = math.inf if rising and convex else math.nan
    return Curve(function, name, -math.inf if rising else math.nan, bend, abs(slope))


def elu(alpha: float = 1.0, scale: float = 1.0, name: str = "elu") -> Curve:
    rising, slope = min(alpha, scale) >= 0, scale * max(abs(alpha), 1)
    op = curve(lambda x: scale * functional.elu(x, alpha), name, rising, alpha <= 1, slope)
    return replace(op, constants=abs(scale * alpha))


def celu(alpha: float = 1.0) -> Curve:
    function, slope = partial(functional.celu, alpha=alpha), 1 if alpha > 0 else math.inf
    op = curve(function, "celu", rising=True, convex=alpha > 0, slope=slope)
    return replace(op, constants=abs(alpha))


def hard_sigmoid(slope: float = 1 / 6, offset: float = 0.5) -> Curve:
    op = curve(lambda x: (x * slope + offset).clamp(0, 1), "hardsigmoid", slope >= 0, False, slope)
    return replace(op, constants=abs(offset))


def softplus(beta: float = 1.0, threshold: float = 20.0) -> Curve:
    # At the threshold it drops to a straight line, by less than 1e-8 from the default on.
    function = partial(functional.softplus, beta=beta, threshold=threshold)
    rising, slope = beta > 0 and threshold >= 20, 1 if threshold >= 20 else math.inf
    op = curve(function, "softplus", rising, convex=beta >= 1, slope=slope)
    return replace(op, constants=1 / abs(beta))


def gelu(approximate: str = "none") -> Curve:
    lowest_at = -0.7524614221 if approximate == "tanh" else -0.7517915247
    return Curve(partial(functional.gelu, approximate=approximate), "gelu", lowest_at, slope=1.13)


SIGMOID = Curve(torch.sigmoid, "sigmoid", bend=0, slope=0.25)
TANH = Curve(torch.tanh, "tanh", bend=0, slope=1)
ERF = Curve(torch.erf, "erf", bend=0, slope=1.1284)
SOFTSIGN = Curve(functional.softsign, "softsign", bend=0, slope=1)
SELU = elu(1.6732632423543772, 1.0507009873554805, "selu")
SILU = Curve(functional.silu, "silu", -1.2784645428, slope=1.1)
MISH = Curve(functional.mish, "mish", -1.1924312145, slope=1.09)
HARD_SWISH = Curve(functional.hardswish, "hardswish", -1.5, slope=1.5)
SQUARE = Curve(torch.square, "square", 0, bend=math.inf)
