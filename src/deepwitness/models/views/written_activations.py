"""Recognising an activation function that a model writes out in elementary operations.

GPT-2 spells GELU out with `tanh`, and an ONNX export turns SiLU into `x * sigmoid(x)`. Such a
formula is recognised by its values at fixed points, so the order of its terms does not matter.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.graph.ops import curves
from deepwitness.graph.ops.activations import Activation, Relu

# Steps of 0.25, so that -1, 0 and 1 are among them, and then the tails and both sides of 0.
POINTS = torch.cat(
    [torch.linspace(-7, 7, 57, dtype=torch.float64), torch.tensor([-30, -0.01, 0.01, 30]).double()]
)
TOLERANCE = 5e-5
"""This allows for constants with four or five digits. The two forms of GELU differ by ten times
as much."""
MOST_ROOTS = 16
"""How many earlier tensors a value is followed from. GELU's formula has nine steps."""

_CUBIC_GAIN, _CUBIC_SHARE = math.sqrt(2 / math.pi), 0.044715
"""The tanh form of GELU applies tanh to `_CUBIC_GAIN * (x + _CUBIC_SHARE * x**3)`."""
_QUICK_GELU_GAIN = 1.702


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(_QUICK_GELU_GAIN * x)


_KNOWN = (
    curves.gelu(),
    curves.gelu("tanh"),
    curves.Curve(_quick_gelu, "gelu", curves.SILU.lowest_at / _QUICK_GELU_GAIN, slope=1.1),
    curves.SILU,
    curves.MISH,
    curves.HARD_SWISH,
    curves.hard_sigmoid(),
    curves.elu(),
    curves.SELU,
    curves.Curve(functional.logsigmoid, "logsigmoid"),
    curves.Curve(functional.tanhshrink, "tanhshrink"),
)


@dataclass(frozen=True)
class Formula:
    """A tensor as an elementwise function of one earlier tensor, its *root*."""

    values: Tensor = POINTS
    """What the function makes of `POINTS`."""
    calls: tuple[tuple[Hashable, Tensor], ...] = ()
    """The calls of activation functions within it, each with what enters it for `POINTS`."""


Formulas: TypeAlias = dict[Hashable, Formula]
"""A tensor's formula for each of its roots, the earliest first. The last root is the tensor."""


def follow(
    operands: Sequence[Formulas], function: Callable[..., Tensor], call: Hashable = None
) -> Formulas:
    """Return the formulas of an elementwise function's result, for the roots of all its operands.

    `call` identifies the function if it is an activation of its first operand.
    """
    shared = [root for root in operands[0] if all(root in other for other in operands)]
    formulas = {}
    for root in shared[-MOST_ROOTS:]:
        parts = [operand[root] for operand in operands]
        calls = dict(entry for part in parts for entry in part.calls)
        if call is not None:
            calls[call] = parts[0].values
        values = function(*(part.values.clone() for part in parts))
        formulas[root] = Formula(values, tuple(calls.items()))
    return formulas


def recognise(
    formulas: Formulas, operands: Sequence[Formulas], is_call: bool
) -> tuple[Hashable, Activation] | None:
    """Return the root and the activation function that a step has just completed, if any.

    `is_call` says that the step itself calls an activation function. It then completes nothing if
    it acts on the root or on another activation's result, since it is a layer of its own.
    """
    for root, formula in reversed(formulas.items()):
        if not formula.calls or not formula.values.is_floating_point():
            continue
        if is_call and (len(formula.calls) > 1 or _equal(operands[0][root].values, POINTS)):
            continue
        if any(_equal(operand[root].values, formula.values) for operand in operands):
            continue
        # A leaky ReLU may have any slope, which its value at -1 shows.
        slope = -float(formula.values[POINTS == -1])
        # Adding 0.0 turns a slope of -0.0 into 0.0.
        candidates = [(Relu(slope + 0.0), Relu(slope)(POINTS))] if abs(slope) < 1 else []
        for op, values in [*_known_values(), *candidates]:
            if _equal(formula.values, values):
                return root, op
    return None


def inverse(entering: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Return the function that gives a formula's root back from what enters a call within it.

    `entering` is what enters that call for `POINTS`.
    """
    if _equal(entering, _CUBIC_GAIN * (POINTS + _CUBIC_SHARE * POINTS**3)):
        return _undo_cubic
    offset = float(entering[POINTS == 0])
    gain = float(entering[POINTS == 1]) - offset
    is_affine = gain != 0 and _equal(entering, gain * POINTS + offset)
    return partial(_undo_affine, gain, offset) if is_affine else None


def _undo_affine(gain: float, offset: float, values: Tensor) -> Tensor:
    return values if (gain, offset) == (1, 0) else (values - offset) / gain


def _undo_cubic(values: Tensor) -> Tensor:
    """Solve the cubic by the identity sinh(3t) = 3 sinh(t) + 4 sinh(t)**3."""
    scale = 2 / math.sqrt(3 * _CUBIC_SHARE)
    return scale * torch.sinh(torch.asinh(values * (3 / (_CUBIC_GAIN * scale))) / 3)


@cache
def _known_values() -> list[tuple[Activation, Tensor]]:
    return [(op, op(POINTS)) for op in _KNOWN]


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first.double(), second.double(), rtol=TOLERANCE, atol=TOLERANCE)
