"""The stored tests of a run, as a search sees them.

A test is held as a *point*: its input, or the parameters that the input is made from. A failure's
*outcome* numbers the way in which it is wrong, such as the wrong class.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.point_store import PointStore


class Failures(NamedTuple):
    """Those of some cases that fail, each with its outcome and its distance from its seed."""

    rows: Array
    outcomes: Array
    distances: Array


class Corpus:
    """The seeds and the generated tests, indexed in the order in which they were stored."""

    def __init__(self, expected: Array, can_fail: Array, centres: Tensor | None) -> None:
        """`centres` are the seeds' own points. Without them, no test's point is kept either."""
        self.expected = expected
        """Each seed's label. Without labels, it is the model's own answer for the seed."""
        self.can_fail = can_fail
        """Whether tests near each seed can fail. They cannot if they must keep a label that the
        model already gets wrong."""
        self.seed_of = np.zeros(0, dtype=np.int64)
        """For each test, the index of its seed."""
        self.seed_tests = np.full(len(expected), -1)
        """For each seed, its index among the tests."""
        self.failures: set[tuple[int, int]] = set()
        """The (seed, outcome) pairs that a stored failure shows."""
        self.first_failures = np.full(len(expected), -1)
        """For each seed, the index of its first failing test, or -1."""
        self.nearest_failure = np.full(len(expected), np.inf)
        """For each seed, the distance of its nearest stored failure."""
        self.set_aside = np.zeros(len(expected), dtype=bool)
        """For each seed, whether an input near it could be neither passed nor stored as a failure.
        Such an input failed only within rounding error or only in one runtime, or its outputs were
        not finite."""
        self._centres, self._points = centres, PointStore()
        self._places: list[int] = []
        """For each test, the index of its point in the store, or -1 for a seed."""

    def __len__(self) -> int:
        return len(self.seed_of)

    def points(self, tests: Array) -> Tensor:
        """Return the points of these tests."""
        assert self._centres is not None
        places = [self._places[test] for test in tests.tolist()]
        seeds = self.seed_of[tests[np.array(places) < 0]]
        centres = iter(self._centres[seeds].unbind() if len(seeds) else ())
        return torch.stack([next(centres) if at < 0 else self._points[at] for at in places])

    def broken(self) -> Array:
        """Return for each seed whether it has a stored failure."""
        return self.first_failures >= 0

    def add(self, points: Tensor, seeds: Array) -> Array:
        """Append tests, and return their indices. The first test of a seed is the seed itself."""
        tests = np.arange(len(self), len(self) + len(points))
        self.seed_of = np.concatenate([self.seed_of, seeds])
        distinct, first = np.unique(seeds, return_index=True)
        new = self.seed_tests[distinct] < 0
        self.seed_tests[distinct[new]] = tests[first[new]]
        if self._centres is not None:
            generated = np.flatnonzero(self.seed_tests[seeds] != tests)
            places = np.full(len(tests), -1)
            places[generated] = len(self._points) + np.arange(len(generated))
            self._places += places.tolist()
            if len(generated):
                self._points.extend(points if len(generated) == len(tests) else points[generated])
        return tests

    def add_failures(self, tests: Array, failures: Failures) -> None:
        """Record the failures among these tests, which have just been added."""
        failing = tests[failures.rows]
        seeds = self.seed_of[failing]
        self.failures.update(zip(seeds.tolist(), failures.outcomes.tolist(), strict=True))
        np.minimum.at(self.nearest_failure, seeds, failures.distances)
        distinct, first = np.unique(seeds, return_index=True)
        new = self.first_failures[distinct] < 0
        self.first_failures[distinct[new]] = failing[first[new]]
