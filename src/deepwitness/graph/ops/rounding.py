"""How far the operators that a user runs in float32 can be from exact arithmetic.

A proof is made in float64, and lets each operator's result be off by as much as these bounds say.
"""

import math

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array

FLOAT32 = 2.0**-24
FLOAT64 = 2.0**-53
"""The unit roundoff of each type: the largest relative error of one rounding."""

SPARE_ROUNDINGS = 8
"""The roundings that a sum is allowed beyond one for each term. They cover a constant that is
itself computed, such as a batch norm's scale, and a division that is done as a product with the
reciprocal."""

IMPORT_ERROR = 2 * FLOAT32
"""The relative error that comes from storing the graph's constants in float32."""

UNDERFLOW = 2.0**-100
"""An absolute bound on what a sum loses when its terms are too small for float32, which happens
below 2 ** -126."""

ROUNDING = 1e-6
"""The error of a function such as a sigmoid or a softmax, relative to the values that it works
with. Runtimes approximate these to within a few roundings, and this allows sixteen."""

LARGEST = torch.finfo(torch.float32).max * IMPORT_ERROR
"""A bound beyond this proves nothing. A sum may overflow although its terms cancel, but the bound
on its rounding error is then at least this large."""


def sum_error(terms: int, roundoff: float = FLOAT32) -> float:
    """Return the error of a sum of products, as a share of the sum of their absolute values.

    The bound holds for any order of summation, with or without fused multiply-adds (Higham,
    Accuracy and Stability of Numerical Algorithms, section 3.1).
    """
    return IMPORT_ERROR + math.expm1((terms + SPARE_ROUNDINGS) * roundoff)


def adds_exactly(values: Array) -> bool:
    """Return whether any sum of these values, such as those of a mask, is exact in float32."""
    is_small = np.abs(values).sum(dtype=np.float64) <= 1 / FLOAT32
    return bool(is_small and (values == values.round()).all())


def with_underflow(error: Tensor) -> Tensor:
    """Add the error of underflow, except where all terms are exactly zero."""
    return error.add(error.detach().sign(), alpha=UNDERFLOW)


def magnitude(bounds: tuple[Tensor, Tensor]) -> Tensor:
    """Return the largest absolute value between a lower and an upper bound."""
    return torch.maximum(-bounds[0], bounds[1])
