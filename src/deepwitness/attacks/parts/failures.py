"""The record of the nearest failure that an attack has found for each seed of its batch.

The *grid* is the set of values that the data can take, such as the 256 levels of a pixel.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.space import Space
from deepwitness.core.arrays import Array


class NearestPerSeed:
    """Holds one tensor for each seed: the one that was offered with the smallest distance."""

    def __init__(self, count: int, like: Tensor) -> None:
        self.values = like.new_zeros((count, *like.shape[1:]), dtype=torch.float32)
        self.distances = np.full(count, np.inf)

    def offer(self, slots: Array, values: Tensor, distances: Array) -> None:
        """Keep each value that is nearer than the one in its slot, which is its seed's row."""
        rows = np.flatnonzero(distances < self.distances[slots])
        if not len(rows):
            return
        # A slot may come twice, and on a GPU either assignment could stand, so only one is made.
        rows = rows[np.argsort(-distances[rows], kind="stable")][::-1]
        rows = rows[np.unique(slots[rows], return_index=True)[1]]
        self.values[slots[rows]] = values[rows].float()
        self.distances[slots[rows]] = distances[rows]


class BestFailures:
    """Holds each seed's nearest failure, both as the attack found it and as a valid input."""

    def __init__(self, seeds: Array, space: Space) -> None:
        self.seeds = np.unique(seeds)
        self.changes = NearestPerSeed(len(self.seeds), space.box.lower)
        """The smallest failing perturbations. They may lie off the grid and beyond the radius."""
        self.points = NearestPerSeed(len(self.seeds), space.centres)
        """The nearest failing points that lie in the region and on the grid."""

    def slots(self, seeds: Array) -> Array:
        """Return the rows of `changes` and `points` that belong to these seeds."""
        return np.asarray(np.searchsorted(self.seeds, seeds))

    def failures(self) -> tuple[Array, Tensor]:
        """Return the seeds that have a failure within the region, and those failures."""
        broken = np.isfinite(self.points.distances)
        return self.seeds[broken], self.points.values[np.flatnonzero(broken)]
