"""The open goals, and for each the stored tests that come closest to it."""

from collections.abc import Sequence

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState
from deepwitness.core.goals import Goals
from deepwitness.core.trace import Trace

CLOSEST = 4
"""How many tests are remembered for each goal."""
MOST_GOALS = 2**20
SAMPLED_GOALS = 2**16
"""Of a criterion with more than the most, so many open goals are held at one time."""
PATIENCE = 64
"""They are drawn anew when half are closed, or after so many refreshes."""


class Frontier:
    """The goals of all criteria in one list. The campaign writes it, and generators read it."""

    def __init__(self, coverages: Sequence[CoverageState], layers: int) -> None:
        self.coverages, self._layers = coverages, layers
        self._parts = [(coverage, Goals.join([])) for coverage in coverages]
        self._rng, self._age = np.random.default_rng(0), 0
        self.epoch = 0
        """It rises when the list is made anew, and indices into it lose their meaning."""
        self._gather()

    @property
    def has_open(self) -> bool:
        """Whether any requirement is open, with a goal here or without."""
        return any(coverage.has_open for coverage in self.coverages)

    @property
    def closed(self) -> int:
        return sum(coverage.closed.count() for coverage in self.coverages)

    @property
    def criteria(self) -> Array:
        """For each goal, the index of its criterion."""
        return np.repeat(np.arange(len(self._parts)), [len(goals) for _, goals in self._parts])

    def open_in(self, layer: int) -> Array:
        goals = self._by_layer[layer]
        return np.asarray(goals[self.open[goals]])

    def refresh(self) -> None:
        """Catch up with the ledgers."""
        self._age += 1
        closed = [coverage.closed[goals.requirement] for coverage, goals in self._parts]
        self.open = ~np.concatenate([np.zeros(0, dtype=bool), *closed])
        for coverage, own in zip(self.coverages, closed, strict=True):
            if _is_sampled(coverage) and len(own) and (own.mean() > 0.5 or self._age > PATIENCE):
                self._gather()
                return

    def rank(self, trace: Trace, rows: Array, tests: Array) -> None:
        """Take note of new `tests`, which are the `rows` of `trace`."""
        for layer in range(len(self._by_layer)):
            chosen = self.open_in(layer)
            if not len(chosen):
                continue
            goals = self.goals[chosen]
            if 3 * len(rows) > len(trace):  # Whole columns are far quicker to gather.
                values = trace.values(layer, goals.neuron)[rows]
            else:
                values = trace.values(layer, goals.neuron, rows[:, None])
            slack = goals.slack(values)
            nearer = slack.amax(0).numpy() > self.slack[chosen, -1]
            chosen = chosen[nearer]
            both = torch.cat([torch.from_numpy(self.slack[chosen]), slack.T[nearer]], dim=1)
            best, order = (result.numpy() for result in both.topk(CLOSEST))
            earlier = np.take_along_axis(self.closest[chosen], order.clip(max=CLOSEST - 1), 1)
            self.closest[chosen] = np.where(
                order < CLOSEST, earlier, tests[(order - CLOSEST).clip(min=0)]
            )
            self.slack[chosen] = best

    def _gather(self) -> None:
        ends = np.cumsum([0, *(len(goals) for _, goals in self._parts)])
        closest, slack = [np.zeros((0, CLOSEST), np.int64)], [np.zeros((0, CLOSEST), np.float32)]
        for index, (coverage, goals) in enumerate(self._parts):
            if self.epoch and not _is_sampled(coverage):
                closest.append(self.closest[ends[index] : ends[index + 1]])
                slack.append(self.slack[ends[index] : ends[index + 1]])
                continue
            goals = coverage.criterion.goals(
                self._drawn(coverage) if _is_sampled(coverage) else None
            )
            self._parts[index] = coverage, goals
            closest.append(np.zeros((len(goals), CLOSEST), dtype=np.int64))
            slack.append(np.full((len(goals), CLOSEST), -np.inf, dtype=np.float32))
        self.goals = Goals.join([goals for _, goals in self._parts])
        self.closest: Array = np.concatenate(closest)
        """Indices into the corpus, closest first."""
        self.slack: Array = np.concatenate(slack)
        """The slack of each of those tests; minus infinity where there are fewer tests."""
        closed = [coverage.closed[goals.requirement] for coverage, goals in self._parts]
        self.open = ~np.concatenate([np.zeros(0, dtype=bool), *closed])
        self._by_layer = [np.flatnonzero(self.goals.layer == i) for i in range(self._layers)]
        self.epoch, self._age = self.epoch + 1, 0

    def _drawn(self, coverage: CoverageState) -> Array:
        still_open = np.flatnonzero(~coverage.closed.mask())
        count = min(SAMPLED_GOALS, len(still_open))
        return np.sort(self._rng.choice(still_open, count, replace=False))


def _is_sampled(coverage: CoverageState) -> bool:
    return coverage.criterion.has_neuron_goals and (coverage.criterion.total or 0) > MOST_GOALS
