"""The coverage that plain random sampling reaches, measured beside a search for comparison."""

import time

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState
from deepwitness.core.generator import Search
from deepwitness.engine.recorder import progress
from deepwitness.suite.records import Progress

SHARE = 0.04
"""The baseline gets this share of the search's work."""


class Baseline:
    """Samples random corners of the region, with its own clock and coverage. It stores no tests."""

    def __init__(self, search: Search, coverages: list[CoverageState]) -> None:
        self._search, self._rng = search, search.rng.spawn(1)[0]
        self._coverages = [coverage.criterion.new_coverage() for coverage in coverages]
        self._seconds, self._inputs, self._work = 0.0, 0, 0.0
        seeds, size = search.corpus.seed_tests, search.model.batch_size
        has_only_seeds = len(search.corpus) == len(seeds)
        remembers_tests = any(coverage.depends_on_order for coverage in coverages)
        if (has_only_seeds and not remembers_tests) or not coverages:
            for copy, coverage in zip(self._coverages, coverages, strict=True):
                copy.covered |= coverage.covered
        else:
            # A resumed suite holds generated tests too, and the baseline starts from the seeds.
            for start in range(0, len(seeds), size):
                tests = seeds[start : start + size]
                self._observe(search.corpus.points(tests), search.corpus.seed_of[tests])

    def points(self) -> list[Progress]:
        """Return the baseline's current point of the coverage curve, for each criterion."""
        return progress(self._coverages, "random", self._seconds, self._inputs)

    def keep_up(self) -> list[Progress]:
        """Sample until the baseline has had its share of the work, and return its new points of the
        coverage curve."""
        search, size = self._search, self._search.model.batch_size
        points: list[Progress] = []
        cost = search.model.cost().of(size)
        while self._coverages and not search.budget.expired:
            # Only the first batch runs ahead of the share, so that a short run has a baseline too.
            if self._work and self._work + cost > SHARE * search.budget.work:
                break
            started = time.perf_counter()
            seeds = self._rng.integers(len(search.corpus.expected), size=size)
            self._observe(search.region.sample(seeds, self._rng), seeds)
            self._seconds += time.perf_counter() - started
            self._inputs += size
            self._work += cost
            points += self.points()
        return points

    def _observe(self, points: Tensor, seeds: Array) -> None:
        """Run points of these seeds' regions, and add what they cover."""
        trace = self._search.model.run(self._search.batch(points, seeds))
        for coverage in self._coverages:
            coverage.measure(trace, np.arange(len(points)))
