"""A fixed sample of the neurons, for criteria that would otherwise have too many requirements."""

from collections.abc import Sequence

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import Sample

DEFAULT_SIZE = 1000


def draw(sizes: Sequence[int], count: int | None) -> list[Array]:
    """Draw `count` neurons, or all, from layers of these sizes. Return each layer's, sorted.

    Stored suites depend on this draw, and NumPy promises never to change the legacy generator's.
    """
    starts = np.cumsum([0, *sizes])
    chosen = np.arange(starts[-1])
    if count is not None and count < len(chosen):
        chosen = np.sort(np.random.RandomState(0).permutation(len(chosen))[:count])
    by_layer = np.split(chosen, np.searchsorted(chosen, starts[1:-1]))
    return [neurons - start for neurons, start in zip(by_layer, starts, strict=False)]


def describe_sample(requirement_counts: Array, population: int) -> Sample | None:
    """Describe a sample of neurons with this many requirements each. A whole population is None.

    The last figure is Kish's effective sample size.
    """
    if len(requirement_counts) == population:
        return None
    weights = requirement_counts.astype(np.float64)
    return Sample(len(weights), population, float(weights.sum() ** 2 / (weights**2).sum()))
