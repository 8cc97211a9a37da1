"""What plain random sampling reaches, measured beside the search. It stores no tests."""

import time

import numpy as np

from deepwitness.campaign.recorder import progress
from deepwitness.core.criterion import Ledger
from deepwitness.core.generator import Search
from deepwitness.suite.records import Progress

SHARE = 0.04
"""Of the search's work."""


class Baseline:
    """Random corners of the region, on a clock and with ledgers of their own."""

    def __init__(self, ledgers: list[Ledger], rng: np.random.Generator) -> None:
        """Starts from what `ledgers` hold now."""
        self._ledgers = [Ledger(ledger.criterion) for ledger in ledgers]
        for own, ledger in zip(self._ledgers, ledgers, strict=True):
            own.covered |= ledger.covered
        self._rng = rng
        self._seconds, self._inputs, self._work = 0.0, 0, 0.0

    def keep_up(self, search: Search) -> list[Progress]:
        """Sample until the baseline has had its share. The points are for the coverage curve."""
        points: list[Progress] = []
        size = search.model.batch_size
        while self._work < SHARE * search.budget.work and not search.budget.expired:
            started = time.perf_counter()
            seeds = self._rng.integers(len(search.corpus.expected), size=size)
            trace = search.model.run(search.region.sample(seeds, self._rng))
            for ledger in self._ledgers:
                ledger.covered[ledger.criterion.hits(trace, ~ledger.covered).requirements] = True
            self._seconds += time.perf_counter() - started
            self._inputs += size
            self._work += search.model.cost().of(size)
            points += progress(self._ledgers, "random", self._seconds, self._inputs)
        return points
