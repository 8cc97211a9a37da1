"""The coverage state of an MC/DC criterion, which remembers earlier tests to pair new ones with.

This file owns the arrays and makes them grow. `pair_search` reads and fills them. A *decision* is a
neuron, and its *conditions* are those that it is computed from. Decisions with the same conditions
form a *group*, which has a tree of *forks* whose leaves are the sign *patterns* seen so far. A
pattern's *members* are tests that have it.
"""

import tempfile
import weakref

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState, Hits, NewCoverage
from deepwitness.core.trace import Trace
from deepwitness.criteria.compiled import pair_search
from deepwitness.criteria.compiled.pair_search import EMPTY, GROUP_SIZE, Groups, History
from deepwitness.criteria.mcdc import PairCriterion

_GROUPS = weakref.WeakKeyDictionary[PairCriterion, Groups]()
"""The groups are cached, since a search makes a new coverage state for each batch of pairs."""


class PairCoverage(CoverageState):
    """Keeps the neurons' signs for each test that a later one could form a new pair with.

    A criterion that compares values needs those too, and keeps them in a temporary file.
    """

    depends_on_order = True
    criterion: PairCriterion

    def __init__(self, criterion: PairCriterion) -> None:
        super().__init__(criterion)
        if criterion not in _GROUPS:
            _GROUPS[criterion] = _group_decisions(criterion)
        self._groups = _GROUPS[criterion]
        self._test_ids = np.zeros(0, dtype=np.int64)
        self._history = History(
            used=np.zeros(4, dtype=np.int64),
            signs=np.zeros((0, (len(criterion.involved) + 7) // 8), dtype=np.uint8),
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
        return self._search(trace, np.arange(len(trace)), None).hits

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        return self._search(trace, rows, names)

    def _search(self, trace: Trace, rows: Array, test_ids: Array | None) -> NewCoverage:
        """Find the new pairs of these rows. With `test_ids`, also add the rows as tests."""
        self._reserve(len(rows) + 1)
        pairs, remembered = pair_search.search(
            self.criterion.pre_activations(trace)[rows],
            self._groups,
            self._history,
            self._stored_values(),
            self.criterion.by_value,
            self.criterion.change,
            self.covered.packed,
            test_ids is not None,
        )
        if test_ids is not None:
            self._test_ids = np.append(self._test_ids, test_ids[remembered])
        hits = Hits(rows[pairs[:, 0]], pairs[:, 1], self._test_ids[pairs[:, 2]])
        return NewCoverage(hits, np.sort(rows[remembered]))

    def _stored_values(self) -> Array:
        """Map the file anew, so that the pages which the last batch touched are released."""
        if not any(self.criterion.by_value):
            return np.zeros((0, 0), dtype=np.float32)
        shape = len(self._history.signs), len(self.criterion.involved)
        return np.asarray(np.memmap(self._file, np.float32, "r+", shape=shape))

    def _reserve(self, new_tests: int) -> None:
        """Make room for more tests. In each group, a test may add a fork, pattern and member."""
        history, new_entries = self._history, new_tests * len(self._groups.salts)
        tests, forks, patterns, members = history.used.tolist()
        most_patterns, table = patterns + new_entries, history.table
        hashes = _grown(history.hashes, most_patterns)
        if 2 * most_patterns > len(table):
            table = pair_search.hash_table(hashes[:patterns], 1 << (2 * most_patterns).bit_length())
        self._history = history._replace(
            signs=_grown(history.signs, tests + new_tests),
            forks=_grown(history.forks, forks + new_entries),
            hashes=hashes,
            heads=_grown(history.heads, most_patterns),
            members=_grown(history.members, members + new_entries),
            table=table,
        )


def _grown(array: Array, length: int) -> Array:
    if length <= len(array):
        return array
    larger = np.zeros((length + length // 2, *array.shape[1:]), dtype=array.dtype)
    larger[: len(array)] = array
    return larger


def _group_decisions(criterion: PairCriterion) -> Groups:
    """Split the decisions into groups of up to `GROUP_SIZE` that have the same conditions."""
    decisions, involved = criterion.decisions, criterion.involved
    order = np.argsort(decisions.set_indices, kind="stable")
    groups = [
        same_set[start : start + GROUP_SIZE]
        for same_set in np.split(order, np.flatnonzero(np.diff(decisions.set_indices[order])) + 1)
        for start in range(0, len(same_set), GROUP_SIZE)
    ]
    conditions = [decisions.conditions_of(group[0]) for group in groups]
    rng = np.random.default_rng(0)
    return Groups(
        condition_starts=np.cumsum([0, *map(len, conditions)]),
        conditions=np.searchsorted(involved, np.concatenate(conditions)).astype(np.uint32),
        decision_starts=np.cumsum([0, *map(len, groups)]),
        decisions=np.searchsorted(involved, decisions.neurons[order]).astype(np.uint32),
        first_ids=decisions.first_ids[order],
        keys=rng.integers(2**64, size=max(map(len, conditions)), dtype=np.uint64),
        salts=rng.integers(2**64, size=len(groups), dtype=np.uint64),
    )
