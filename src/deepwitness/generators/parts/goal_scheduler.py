"""Decides which coverage goals of a layer to try next, from which test, and for how long.

A goal is a range for one neuron, and its *slack* is negative while the neuron is outside it. The
search's `frontier` holds the open goals, with the stored tests closest to each. Its `epoch` changes
when the goals are renumbered.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box, per_row
from deepwitness.core.frontier import CLOSEST
from deepwitness.core.generator import Search

FIRST_STEPS = 4
MOST_STEPS = 32
"""A first attempt takes `FIRST_STEPS` gradient steps, and each retry that many more, up to this."""
SEED_SHARE = 0.25
"""This share of the retries starts from a random seed."""


class GoalScheduler:
    """One method's record of its attempts at the goals of one layer.

    Many open goals are unreachable without being proved so. Retries therefore go to the goals that
    earlier attempts came nearest to, and grow longer.
    """

    def __init__(self, layer: int) -> None:
        self.layer, self._epoch = layer, 0
        self.attempts = np.zeros(0, dtype=np.int32)
        self._best_slack = torch.zeros(0)

    def choose(self, search: Search, count: int) -> Array:
        """Return up to `count` open goals, the most promising first."""
        frontier = search.frontier
        if self._epoch != frontier.epoch:
            self._epoch = frontier.epoch
            self.attempts = np.zeros(len(frontier.goals), dtype=np.int32)
            self._best_slack = torch.full_like(frontier.slack[:, 0], -torch.inf)
        goals = frontier.open_in(self.layer)
        if not len(goals):
            return goals
        gap = self._best_slack[goals].maximum(frontier.slack[goals, 0]).abs().clamp(max=1e30)
        attempts = search.tensor(self.attempts[goals] + 1e-3)
        expected_work = (gap + 0.1 * gap.median() + 1e-12) * attempts
        return np.asarray(goals[to_numpy(expected_work.argsort(stable=True)[:count])])

    def steps(self, goals: Array) -> int:
        return int(min(FIRST_STEPS * (1 + np.median(self.attempts[goals])), MOST_STEPS))

    def parents(self, search: Search, goals: Array) -> Array:
        """Return the stored test to start each goal from. At first that is the closest one.

        A retry takes any of the closest, or any seed, whose region may be the one that holds the
        goal.
        """
        frontier, rng = search.frontier, search.rng
        retry = self.attempts[goals] > 0
        rank = rng.integers(CLOSEST, size=len(goals)) * retry
        rank *= to_numpy(frontier.slack[goals, rank].isfinite())
        seeds = search.corpus.seed_tests[search.random_seeds(len(goals))]
        from_seed = retry & (rng.random(len(goals)) < SEED_SHARE)
        return np.where(from_seed, seeds, to_numpy(frontier.closest[goals, rank]))

    def perturb_starts(self, search: Search, goals: Array, starts: Tensor, box: Box) -> Tensor:
        """Move a retry's start part of the way to a random corner, off the last local optimum."""
        share = search.rng.random(len(goals), dtype=np.float32) * (self.attempts[goals] > 0)
        weight = per_row(search.tensor(share), starts)
        return torch.lerp(starts, box.random_corners(search.rng), weight)

    def record(self, goals: Array, slack: Tensor) -> None:
        """Count an attempt at each goal, and note the best slack that it reached."""
        self.attempts[goals] += 1
        indices = torch.as_tensor(goals, device=slack.device)
        self._best_slack.scatter_reduce_(0, indices, slack, "amax")
