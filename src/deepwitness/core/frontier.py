"""The open goals of a search, and for each the stored tests that come closest to it."""

from collections.abc import Sequence

import numpy as np
import torch

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.criterion import CoverageState
from deepwitness.core.goals import Goals
from deepwitness.core.trace import Trace

CLOSEST = 4
"""How many tests are remembered for each goal."""
MOST_GOALS = 2**20
SAMPLED_GOALS = 2**16
"""For a criterion with more than `MOST_GOALS`, only a sample of this many open goals is held."""
PATIENCE = 64
"""The sample is drawn again when half of it is closed, or after this many refreshes."""


class Frontier:
    """The goals of all criteria in one list. The judge updates it, and generators read it."""

    def __init__(self, coverages: Sequence[CoverageState], layers: int) -> None:
        self.coverages, self._layers = coverages, layers
        self._parts = [(coverage, Goals.join([])) for coverage in coverages]
        self._rng, self._age = np.random.default_rng(0), 0
        self.epoch = 0
        """This rises whenever the list is rebuilt, which invalidates indices into it."""
        self._gather()

    @property
    def has_open(self) -> bool:
        """Return whether any requirement is open, including those that have no goal."""
        return any(coverage.has_open for coverage in self.coverages)

    @property
    def closed(self) -> int:
        """Return the number of requirements that are covered or unreachable."""
        return sum(coverage.closed.count() for coverage in self.coverages)

    @property
    def criteria(self) -> Array:
        """Return for each goal the index of its criterion."""
        return np.repeat(np.arange(len(self._parts)), [len(goals) for _, goals in self._parts])

    def open_in(self, layer: int) -> Array:
        """Return the indices of the open goals in one layer."""
        goals = self._by_layer[layer]
        return np.asarray(goals[self.open[goals]])

    def refresh(self) -> None:
        """Mark the goals as closed whose requirements have been covered or proved unreachable."""
        self._age += 1
        closed = [coverage.closed[goals.requirement] for coverage, goals in self._parts]
        self.open = ~np.concatenate([np.zeros(0, dtype=bool), *closed])
        for coverage, is_closed in zip(self.coverages, closed, strict=True):
            if (
                _is_sampled(coverage)
                and len(is_closed)
                and (is_closed.mean() > 0.5 or self._age > PATIENCE)
            ):
                self._gather()
                return

    def rank(self, trace: Trace, rows: Array, tests: Array) -> None:
        """Update each goal's closest tests with the new `tests`, which are these `rows` of the
        trace."""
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
            nearer = to_numpy(slack.amax(0)) > self.slack[chosen, -1]
            chosen = chosen[nearer]
            both = torch.cat(
                [torch.as_tensor(self.slack[chosen], device=slack.device), slack.T[nearer]], dim=1
            )
            best, order = map(to_numpy, both.topk(CLOSEST))
            earlier = np.take_along_axis(self.closest[chosen], order.clip(max=CLOSEST - 1), 1)
            self.closest[chosen] = np.where(
                order < CLOSEST, earlier, tests[(order - CLOSEST).clip(min=0)]
            )
            self.slack[chosen] = best

    def _gather(self) -> None:
        """Rebuild the list, with a new sample for each criterion that has too many goals."""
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
        """For each goal, the indices of its closest tests in the corpus, closest first."""
        self.slack: Array = np.concatenate(slack)
        """How far inside the goal each of those tests lies. It is minus infinity where there are
        too few tests."""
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
