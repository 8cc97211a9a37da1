"""The earlier tests of a pair criterion, in arrays that grow."""

import tempfile
import weakref

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState, Hits, NewCoverage
from deepwitness.core.trace import Trace
from deepwitness.criteria.compiled import pair_search
from deepwitness.criteria.compiled.pair_search import EMPTY, WORD, Groups, Memory
from deepwitness.criteria.parts.pairs import Pairs

_GROUPS = weakref.WeakKeyDictionary[Pairs, Groups]()
"""A search makes a ledger for each batch of pairs."""


class PairLedger(CoverageState):
    """It keeps the signs of each test that shows something new. A criterion that compares values
    also needs those, and has them in a temporary file."""

    depends_on_order = True
    criterion: Pairs

    def __init__(self, criterion: Pairs) -> None:
        super().__init__(criterion)
        if criterion not in _GROUPS:
            _GROUPS[criterion] = _groups(criterion)
        self._groups, width = _GROUPS[criterion], len(criterion.involved)
        self._names = np.zeros(0, dtype=np.int64)
        self._memory = Memory(
            used=np.zeros(4, dtype=np.int64),
            signs=np.zeros((0, -(-width // 8)), dtype=np.uint8),
            roots=np.full(len(self._groups.salts), EMPTY, dtype=np.int32),
            forks=np.zeros((0, 3), dtype=np.int32),
            hashes=np.zeros(0, dtype=np.uint64),
            heads=np.zeros(0, dtype=np.int32),
            members=np.zeros((0, 2), dtype=np.int32),
            table=np.zeros(0, dtype=np.int32),
        )
        if any(criterion.by_value):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def hits(self, trace: Trace) -> Hits:
        return self._search(trace, np.arange(len(trace)), commit=False).hits

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        return self._search(trace, rows, commit=True, names=names)

    def _search(
        self, trace: Trace, rows: Array, commit: bool, names: Array | None = None
    ) -> NewCoverage:
        criterion = self.criterion
        self._reserve(len(rows) + 1)
        found, kept = pair_search.search(
            criterion.read(trace)[rows],
            self._groups,
            self._memory,
            self._values(),
            criterion.by_value,
            criterion.change,
            self.covered.packed,
            commit,
        )
        if names is not None:
            self._names = np.append(self._names, names[kept])
        hits = Hits(rows[found[:, 0]], found[:, 1], self._names[found[:, 2]])
        return NewCoverage(hits, np.sort(rows[kept]))

    def _values(self) -> Array:
        """Mapped anew each time, so that the pages that a batch has touched are let go."""
        if not any(self.criterion.by_value):
            return np.zeros((0, 0), dtype=np.float32)
        shape = len(self._memory.signs), len(self.criterion.involved)
        return np.asarray(np.memmap(self._file, np.float32, "r+", shape=shape))

    def _reserve(self, tests: int) -> None:
        memory, entries = self._memory, tests * len(self._groups.salts)
        stored, forks, patterns, members = memory.used.tolist()
        table = memory.table
        hashes = _grown(memory.hashes, patterns + entries)
        if 2 * (patterns + entries) > len(table):
            table = pair_search.tabulate(
                hashes[:patterns], 1 << (2 * (patterns + entries)).bit_length()
            )
        self._memory = memory._replace(
            signs=_grown(memory.signs, stored + tests),
            forks=_grown(memory.forks, forks + entries),
            hashes=hashes,
            heads=_grown(memory.heads, patterns + entries),
            members=_grown(memory.members, members + entries),
            table=table,
        )


def _grown(array: Array, length: int) -> Array:
    if length <= len(array):
        return array
    larger = np.zeros((length + length // 2, *array.shape[1:]), dtype=array.dtype)
    larger[: len(array)] = array
    return larger


def _groups(criterion: Pairs) -> Groups:
    found, involved = criterion.decisions, criterion.involved
    order = np.argsort(found.set_of, kind="stable")
    sharing = np.split(order, np.flatnonzero(np.diff(found.set_of[order])) + 1)
    groups = [all_[start : start + WORD] for all_ in sharing for start in range(0, len(all_), WORD)]
    conditions = [found.sets[found.set_of[group[0]]] for group in groups]
    rng = np.random.default_rng(0)
    return Groups(
        condition_starts=np.cumsum([0, *map(len, conditions)]),
        conditions=np.searchsorted(involved, np.concatenate(conditions)).astype(np.uint32),
        decision_starts=np.cumsum([0, *map(len, groups)]),
        decisions=np.searchsorted(involved, found.neurons[order]).astype(np.uint32),
        first_ids=found.first_ids[order],
        keys=rng.integers(2**64, size=max(map(len, conditions)), dtype=np.uint64),
        salts=rng.integers(2**64, size=len(groups), dtype=np.uint64),
    )
