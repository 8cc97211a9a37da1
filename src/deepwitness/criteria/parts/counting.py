"""The base of criteria that count the distinct patterns among the tests, and so have no total.

A `Trace` holds the layers' values for a batch, and a *hit* is a row of it that meets an open
requirement.
"""

import hashlib

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState, Criterion, Hits, NewCoverage
from deepwitness.core.trace import Trace


class CountingCriterion(Criterion):
    groups: dict[str, int] | None = None

    def layer_patterns(self, trace: Trace) -> list[Array]:
        """Return an array per layer, with a row per input. Inputs with equal rows count once."""
        raise NotImplementedError

    def new_coverage(self) -> CoverageState:
        return _PatternTrie(self)


class _PatternTrie(CoverageState):
    """Holds the patterns seen so far. Inputs that agree up to a layer share a node there.

    Each leaf is a covered requirement, and the leaves are numbered as they are first met.
    """

    depends_on_order = True
    criterion: CountingCriterion

    def __init__(self, criterion: CountingCriterion) -> None:
        super().__init__(criterion)
        self._levels: list[dict[tuple[int, bytes], int]] = []
        """Each layer's map from a parent node and the digest of a pattern to the child node."""

    def hits(self, trace: Trace) -> Hits:
        new_leaves: dict[tuple[bytes, ...], int] = {}
        rows, ids = [], []
        for row, path in enumerate(self._paths(trace)):
            node: int | None = 0
            for level, digest in zip(self._levels, path, strict=True):
                node = None if node is None else level.get((node, digest))
            if node is None:
                rows.append(row)
                ids.append(new_leaves.setdefault(path, len(self._levels[-1]) + len(new_leaves)))
        return Hits(np.array(rows, dtype=np.int64), np.array(ids, dtype=np.int64))

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        paths = self._paths(trace)
        new_rows: list[int] = []
        old_leaves = len(self._levels[-1])
        for row in rows.tolist():
            node = 0
            for level, digest in zip(self._levels, paths[row], strict=True):
                node = level.setdefault((node, digest), len(level))
            if node == old_leaves + len(new_rows):
                new_rows.append(row)
        new_hits = Hits(np.array(new_rows, dtype=np.int64), old_leaves + np.arange(len(new_rows)))
        self.covered.add(new_hits.requirements)
        return NewCoverage(new_hits, np.sort(new_hits.rows))

    def _paths(self, trace: Trace) -> list[tuple[bytes, ...]]:
        """Return each input's path through the trie, which is a digest per layer."""
        layers = [np.ascontiguousarray(rows) for rows in self.criterion.layer_patterns(trace)]
        self._levels = self._levels or [{} for _ in layers]
        return [
            tuple(hashlib.blake2b(pattern, digest_size=16).digest() for pattern in patterns)
            for patterns in zip(*layers, strict=True)
        ]
