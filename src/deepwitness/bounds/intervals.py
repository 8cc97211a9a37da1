"""Proves by interval arithmetic that no allowed input meets a goal.

A *goal* states a coverage requirement as a range in which one neuron's value must lie. It is
unreachable if the neuron's interval misses that range in the region of every seed.
"""

import numpy as np
import torch

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.goals import Goals
from deepwitness.core.region import Region
from deepwitness.models.views.graph_model import GraphModel

METHOD = "intervals"
COST = 10
"""The work of bounding one box, in forward passes."""


def excluded(model: GraphModel, boxes: Box, goals: Goals) -> Array:
    """Return a mask of the shape (boxes, goals) that is true where no input in the box meets the
    goal."""
    proved = np.zeros((len(boxes.lower), len(goals)), dtype=bool)
    if model.low_precision:
        return proved
    bounds = model.intervals((boxes.lower, boxes.upper), int(goals.layer.max()))
    for layer, pair in enumerate(bounds):
        chosen = goals.layer == layer
        neurons, least, most = (
            torch.as_tensor(values[chosen], device=boxes.device)
            for values in (goals.neuron, goals.lower, goals.upper)
        )
        lower, upper = (side.index_select(1, neurons) for side in pair)
        outside = (upper <= least) | (lower >= most)
        proved[:, chosen] = to_numpy(outside & lower.isfinite() & upper.isfinite())
    return proved


class IntervalProof:
    """A proof around every seed, made a few seeds at a time so that a search can run beside it."""

    def __init__(self, model: GraphModel, region: Region, seeds: int, goals: Goals) -> None:
        self._model, self._region, self._seeds = model, region, seeds
        self._done = 0
        self.goals = goals
        """The goals that no seed so far can reach. Once the proof has finished, they are
        unreachable."""

    @property
    def finished(self) -> bool:
        return self._done == self._seeds or not len(self.goals)

    def advance(self) -> float:
        """Take the next seeds, and return the work that they took."""
        size = int(np.clip(self._done, 1, max(self._model.batch_size // 4, 1)))
        seeds = np.arange(self._done, min(self._done + size, self._seeds))
        # The first seeds rule most goals out, so the later ones often stop at a shallow layer.
        deepest = int(self.goals.layer.max())
        proved = excluded(self._model, self._region.box(seeds), self.goals)
        self.goals = self.goals[np.asarray(proved.all(0))]
        self._done += len(seeds)
        return COST * self._model.cost(deepest).of(len(seeds))

    def finish(self) -> Array:
        """Go through the remaining seeds, and return the ids of the unreachable requirements."""
        while not self.finished:
            self.advance()
        return self.goals.requirement
