"""K-multisection neuron coverage (Ma et al., DeepGauge, 2018)."""

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import CoverageState, Hits, Learned, NewCoverage
from deepwitness.core.goals import Goals
from deepwitness.core.model import Model
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace, in_memory_order
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts.neurons import memory_order
from deepwitness.criteria.parts.ranges import Ranged


@CRITERIA.register("kmnc")
class Multisection(Ranged):
    """Each of `k` equal sections of each neuron's range on the training data holds some `v`.

    Sections are half-open, and the last is closed. A range of one value has it in the first.
    """

    def __init__(self, model: Model, *, k: int = 100) -> None:
        require_parameter(1 <= k < 2**31, "kmnc:k", "from 1 to two billion", k)
        super().__init__(model, "kmnc", k)
        self._tables: dict[tuple[int, tuple[int, ...]], tuple[Array, ...]] = {}

    def fit(self, learned: Learned) -> None:
        super().fit(learned)
        self._spans = []
        for (low, high), fences in zip(self.extremes, self.fences, strict=True):
            span = high.astype(np.float64) - low
            self._spans.append(np.where(span > fences[1] - high, span, 0))
        if constant := sum(int((span == 0).sum()) for span in self._spans):
            self.note(
                f"{constant:,} of the neurons have one value on all training data, so only the "
                "first of their sections can be covered."
            )

    def new_coverage(self) -> CoverageState:
        return _MarkingLedger(self)

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        return self.sweep(trace, covered, np.arange(len(trace)), mark=False)

    def sweep(self, trace: Trace, covered: Bits, rows: Array, mark: bool) -> Hits:
        from deepwitness.criteria.compiled.sections import sweep

        # Room for the most that there can be. Only the part that is used takes memory.
        room = len(rows) * sum(layer.size for layer in self.layers)
        found, ids, count = np.empty(room + 1, np.int16), np.empty(room + 1, np.int64), 0
        for layer in range(len(self.layers)):
            values, axes = in_memory_order(trace.layer(layer, activated=True))
            table = self._table(layer, axes)
            count = sweep(values, rows, table, self.each, covered.packed, mark, found, ids, count)
        return Hits(found[:count], ids[:count])

    def goals(self, requirements: Array | None = None) -> Goals:
        return self.goals_by_layer(
            requirements, lambda *place: self.entering(place[0], *self._ends(*place))
        )

    def describe(self, requirement: int) -> str:
        layer, place = self.locate(requirement)
        neuron, section = divmod(place, self.each)
        low, high = self._ends(layer, np.array([neuron]), np.array([section]))
        ends = f"{low[0]:.4g} to {high[0]:.4g}" if low <= high else "which is empty"
        return f"{super().describe(requirement)} in section {section}, {ends}"

    def _ends(self, layer: int, neurons: Array, sections: Array) -> tuple[Array, Array]:
        low, span = self.extremes[layer][0, neurons], self._spans[layer][neurons]
        fences, last = self.fences[layer][:, neurons], (sections == self.each - 1) | (span == 0)
        lower = np.where(sections == 0, fences[0], low + span * sections / self.each)
        upper = np.where(last, fences[1], low + span * (sections + 1) / self.each)
        empty = (span == 0) & (sections > 0)
        return np.where(empty, np.inf, lower), np.where(empty, -np.inf, upper)

    def _table(self, layer: int, axes: tuple[int, ...]) -> tuple[Array, ...]:
        """What the sweep needs of each neuron, in the order in which values lie in memory."""
        if (layer, axes) not in self._tables:
            order = memory_order(self.layers[layer], axes)
            span = self._spans[layer][order]
            self._tables[layer, axes] = (
                self.extremes[layer][0, order].astype(np.float64),
                np.where(span > 0, span, np.inf),
                *np.ascontiguousarray(self.fences[layer][:, order]),
                self.starts[layer] + order * self.each,
            )
        return self._tables[layer, axes]


class _MarkingLedger(CoverageState):
    """Nearly every input covers thousands of new sections, so the sweep marks them as it goes."""

    criterion: Multisection

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        firsts = self.criterion.sweep(trace, self.covered, rows, mark=True)
        kept = np.zeros(len(trace), dtype=bool)
        kept[firsts.rows] = True
        return NewCoverage(firsts, np.flatnonzero(kept))
