"""The record of the nearest failure that an attack has found for each seed of its batch."""

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.space import Space
from deepwitness.core.arrays import Array


class NearestPerSeed:
    """Holds one array for each seed: the one that was offered with the smallest distance."""

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self.values = np.zeros((count, *shape), dtype=np.float32)
        self.distances = np.full(count, np.inf)

    def offer(self, slots: Array, values: Tensor, distances: Array) -> None:
        rows = np.flatnonzero(distances < self.distances[slots])
        # Where a slot comes twice the last assignment stands, so the nearest goes last.
        rows = rows[np.argsort(-distances[rows], kind="stable")]
        self.values[slots[rows]] = values.detach().numpy()[rows]
        self.distances[slots[rows]] = distances[rows]


class BestFailures:
    def __init__(self, seeds: Array, space: Space) -> None:
        self.seeds = np.unique(seeds)
        self.changes = NearestPerSeed(len(self.seeds), tuple(space.box.lower.shape[1:]))
        """The smallest failing perturbations. They may lie off the grid and beyond the radius."""
        self.points = NearestPerSeed(len(self.seeds), tuple(space.centres.shape[1:]))
        """The nearest failing points that lie in the region and on the grid."""

    def slots(self, seeds: Array) -> Array:
        """Return the rows of `changes` and `points` that belong to these seeds."""
        return np.asarray(np.searchsorted(self.seeds, seeds))

    def failures(self) -> tuple[Array, Tensor]:
        """Return the seeds that have a failure within the region, and those failures."""
        broken = np.isfinite(self.points.distances)
        return self.seeds[broken], torch.from_numpy(self.points.values[broken])
