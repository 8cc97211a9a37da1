"""The record of the most damaging point that the attacks have found for each seed.

A *point* is an input, or the parameters that one is made from. Its *damage* is a number from 0 to 1
that a `GradedTask` gives its answer, and that rises as the task's metric falls.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array


class MostDamaging:
    """Holds each seed's most damaging point, until the judge has seen it."""

    def __init__(self, damage: Array, attacked: Array, can_fail: Array) -> None:
        """`damage` is the most that each seed has had so far. The others are masks of the seeds."""
        self.damage, self._attacked, self.can_fail = damage.copy(), attacked, can_fail
        self.sought = np.zeros(len(damage), dtype=bool)
        """Whether an attack has looked for the seed's most damaging point."""
        self._unjudged: dict[int, Tensor] = {}

    @property
    def can_rise(self) -> Array:
        """Return a mask of the attacked seeds that have something left to lose."""
        return np.asarray(self._attacked & (self.damage < 1))

    def offer(self, seeds: Array, points: Tensor, damage: Array) -> None:
        """Keep each point that does more damage than its seed has had. Seeds may repeat."""
        for row, seed in enumerate(seeds.tolist()):
            if damage[row] > self.damage[seed]:
                self.damage[seed], self._unjudged[seed] = damage[row], points[row].clone()

    def take_unjudged(self) -> tuple[Array, Tensor]:
        """Return the seeds whose points are new since the last call, and those points."""
        seeds, points = list(self._unjudged), list(self._unjudged.values())
        self._unjudged = {}
        return np.array(seeds, dtype=np.int64), torch.stack(points) if points else torch.zeros(0)
