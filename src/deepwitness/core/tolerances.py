"""How far from a threshold a value must lie for runtimes and batch sizes to agree on its side."""

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array

MARGIN = 1e-4
"""Runtimes disagree on values of ordinary size within about a tenth of this."""


def neuron_margin(magnitude: float) -> float:
    """For a layer with this mean absolute value. Float32 errors grow with it."""
    return MARGIN * max(1.0, magnitude / 10)


def score_scale(scores: Array | Tensor) -> float:
    """The usual size of the two leading scores. A masked class's huge one says nothing of it."""
    return float(np.abs(np.sort(np.asarray(scores), axis=1)[:, -2:]).max(1).mean())


def close(ours: Array, theirs: Array, share: float) -> bool:
    """Whether two batches of scores agree, to a share of each score and of their usual size."""
    return ours.shape == theirs.shape and np.allclose(
        ours, theirs, rtol=share, atol=share * score_scale(theirs) + 1e-6
    )
