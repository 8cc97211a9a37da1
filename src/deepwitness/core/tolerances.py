"""How far from a threshold a value must lie for runtimes and batch sizes to agree on its side."""

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array

MARGIN = 1e-4
"""Runtimes disagree on values of ordinary size within about a tenth of this."""


def neuron_margin(magnitude: float) -> float:
    """Return the margin for a layer with this mean absolute value, since float32 errors grow with
    it."""
    return MARGIN * max(1.0, magnitude / 10)


def score_sizes(scores: Array | Tensor) -> Array:
    """Return the larger magnitude of each row's two best scores. Masked classes do not count."""
    leading = np.sort(np.asarray(scores), axis=1)[:, -2:]
    return np.asarray(np.abs(np.nan_to_num(leading, neginf=0)).max(1))


def score_scale(scores: Array | Tensor) -> float:
    """Return the usual size of the leading scores, which a few huge rows do not change."""
    return lower_median(score_sizes(scores))


def lower_median(values: Array) -> float:
    return float(np.quantile(values, 0.5, method="lower"))


def rounding_error(values: Array) -> Array:
    """Return the size of a few float32 steps at each value."""
    return np.asarray(5e-7 * np.abs(values))


def close(ours: Array, theirs: Array, share: float) -> bool:
    """Return whether two batches of scores agree, to a share of each score and of its row's size.

    A row of small scores may come from large terms that cancel, so it is allowed the usual size.
    """
    if ours.shape != theirs.shape:
        return False
    sizes = np.maximum(score_sizes(theirs), score_scale(theirs))[:, None]
    return bool(np.isclose(ours, theirs, rtol=share, atol=share * sizes + 1e-6).all())
