"""Criteria that count distinct things, and have no total."""

import hashlib
from collections.abc import Sequence

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState, Criterion, Hits, NewCoverage
from deepwitness.core.trace import Trace


class Counting(Criterion):
    groups: dict[str, int] | None = None

    def parts(self, trace: Trace) -> list[Array]:
        """For each layer, a row per input. Inputs count as one if all their rows are equal."""
        raise NotImplementedError

    def new_coverage(self) -> CoverageState:
        return Tree(self)


class Tree(CoverageState):
    """Inputs that agree up to a layer share a node there. Leaves get ids as they are first met."""

    depends_on_order = True
    criterion: Counting

    def __init__(self, criterion: Counting) -> None:
        super().__init__(criterion)
        self.levels: list[dict[tuple[int, bytes], int]] = []
        """For each layer: from a node of the one before and a digest of this one's row, a node."""

    def hits(self, trace: Trace) -> Hits:
        unseen: dict[Sequence[bytes], int] = {}
        rows, ids = [], []
        for row, path in enumerate(self._paths(trace)):
            node: int | None = 0
            for level, digest in zip(self.levels, path, strict=True):
                node = None if node is None else level.get((node, digest))
            if node is None:
                rows.append(row)
                ids.append(unseen.setdefault(path, len(self.levels[-1]) + len(unseen)))
        return Hits(np.array(rows, dtype=np.int64), np.array(ids, dtype=np.int64))

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        paths = self._paths(trace)
        kept: list[int] = []
        before = len(self.levels[-1])
        for row in rows.tolist():
            node = 0
            for level, digest in zip(self.levels, paths[row], strict=True):
                node = level.setdefault((node, digest), len(level))
            if node == before + len(kept):
                kept.append(row)
        firsts = Hits(np.array(kept, dtype=np.int64), before + np.arange(len(kept)))
        self.covered.add(firsts.requirements)
        return NewCoverage(firsts, np.sort(firsts.rows))

    def _paths(self, trace: Trace) -> list[tuple[bytes, ...]]:
        parts = [np.ascontiguousarray(part) for part in self.criterion.parts(trace)]
        self.levels = self.levels or [{} for _ in parts]
        return [
            tuple(hashlib.blake2b(row, digest_size=16).digest() for row in rows)
            for rows in zip(*parts, strict=True)
        ]
