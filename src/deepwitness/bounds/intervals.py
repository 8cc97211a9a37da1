"""Proofs by interval arithmetic that no allowed input meets a goal."""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.region import Region
from deepwitness.models.graph_model import GraphModel

METHOD = "intervals"


def unreachable(
    model: GraphModel, region: Region, seeds: Array, goals: Goals, budget: Budget
) -> Array:
    """Which goals are out of reach from every one of the seeds. None, if time runs out first."""
    remaining = np.arange(len(goals))
    start, size = 0, 1
    while start < len(seeds) and len(remaining):
        if budget.expired:
            return np.zeros(len(goals), dtype=bool)
        box = region.box(seeds[start : start + size])
        # The first seeds rule most goals out, and the later ones stop at a shallow layer.
        bounds = model.intervals((box.lower, box.upper), int(goals.layer[remaining].max()))
        proved = np.zeros(len(goals), dtype=bool)
        for layer, pair in enumerate(bounds):
            chosen = remaining[goals.layer[remaining] == layer]
            lower, upper = (side.numpy()[:, goals.neuron[chosen]] for side in pair)
            outside = (upper <= goals.lower[chosen]) | (lower >= goals.upper[chosen])
            proved[chosen] = (outside & np.isfinite(lower) & np.isfinite(upper)).all(0)
        remaining = np.flatnonzero(proved)
        start += size
        size = min(2 * size, max(model.batch_size // 4, 1))
    return np.isin(np.arange(len(goals)), remaining)
