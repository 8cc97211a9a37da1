"""Records around which seeds each coverage goal has been ruled out.

A *goal* is a range in which one neuron's value must lie, and a *pair* is a goal around one seed.
"""

import numpy as np

from deepwitness.core.arrays import Array

DESPAIR = 8
"""A goal that the screening has missed by the share `m` is worth `exp(-DESPAIR * m)` of one that it
has only just missed, since the work of branching grows exponentially with the miss."""


class GoalPairs:
    """A goal is proved unreachable once none of its pairs is left."""

    def __init__(self, seeds: int, goals: int) -> None:
        self.open = np.ones(goals, dtype=bool)
        """Marks the goals that are still to be decided."""
        self.proved = np.zeros(goals, dtype=bool)
        self.is_left = np.ones((seeds, goals), dtype=bool)
        """Marks the pairs that have not been ruled out. Only `rule_out` changes it."""
        self.seeds_left = np.full(goals, seeds)
        self.misses = np.zeros(goals)
        """For each goal, the most that a bound has missed it by. That is a share of the bound's
        distance from the neuron's value at the seed."""

    def rule_out(self, seeds: Array, goals: Array) -> None:
        """Record distinct pairs as ruled out. Another prover may have ruled some out before."""
        new = goals[self.is_left[seeds, goals]]
        self.is_left[seeds, goals] = False
        np.subtract.at(self.seeds_left, new, 1)
        proved = new[self.open[new] & (self.seeds_left[new] == 0)]
        self.proved[proved], self.open[proved] = True, False

    def shares(self, goals: Array | slice, despair: float = DESPAIR) -> Array:
        """Return what it is worth to work on each goal around one of the seeds that it has left."""
        worths = self.open[goals] * np.exp(-despair * self.misses[goals])
        return np.asarray(worths / np.maximum(self.seeds_left[goals], 1))

    def worths(self, seeds: Array, goals: Array, despair: float = DESPAIR) -> Array:
        """Return what it is worth to work on each of these pairs."""
        return np.asarray(self.shares(goals, despair) * self.is_left[seeds, goals])
