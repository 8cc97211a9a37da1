"""K-multisection neuron coverage (Ma et al., DeepGauge, 2018).

A `Trace` holds the layers' values for a batch, and a *hit* is a row of it that meets an open
requirement. A *goal* states a requirement as inequalities, for a search to aim at.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import CoverageState, Hits, Learned, NewCoverage
from deepwitness.core.goals import Goals
from deepwitness.core.model import Model
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.criteria import CRITERIA
from deepwitness.criteria.parts.neurons import memory_order
from deepwitness.criteria.parts.ranges import RangeCriterion


@CRITERIA.register("kmnc")
class Multisection(RangeCriterion):
    """Each neuron's activation falls into each of `k` equal sections of its range on the training
    data.

    Sections are half-open, and the last is closed. A range of a single value lies in the first.
    """

    def __init__(self, model: Model, *, k: int = 100) -> None:
        require_parameter(1 <= k < 2**31, "kmnc:k", "from 1 to two billion", k)
        super().__init__(model, "kmnc", k)
        self._k = k
        self._tables: dict[tuple[int, tuple[int, ...]], tuple[Array, ...]] = {}

    def fit(self, learned: Learned) -> None:
        super().fit(learned)
        self._widths = []
        for (low, high), widened in zip(self.extremes, self.widened_extremes, strict=True):
            width, rounding = high.astype(np.float64) - low, widened[1] - high
            self._widths.append(np.where(width > rounding, width, 0))
        if constant := sum(int((width == 0).sum()) for width in self._widths):
            self.note(
                f"{constant:,} of the neurons have one value on all training data, so only the "
                "first of their sections can be covered."
            )

    def new_coverage(self) -> CoverageState:
        return _SectionCoverage(self)

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        if trace.pre_activations[0].is_cpu:
            return self.sweep(trace, covered, np.arange(len(trace)), mark=False)
        located = (self._sections_on_device(trace, layer) for layer in range(len(self.layers)))
        ids = torch.cat([ids.where(~covered.contains(ids), -1) for ids in located], 1)
        rows, columns = (ids >= 0).nonzero().unbind(1)
        return Hits(*to_numpy(torch.stack([rows, ids[rows, columns]])))

    def _sections_on_device(self, trace: Trace, layer: int) -> Tensor:
        """Return the id of each value's section, or -1 if it has none, shape (inputs, neurons).

        This is the arithmetic of the compiled sweep, in PyTorch.
        """
        values = trace.layer(layer, activated=True).flatten(1)
        table = self._table(layer, tuple(range(len(self.layers[layer].shape))))
        # The arrays are converted only on the first call.
        arrays = (a.astype(np.int64) if a.dtype == np.uint32 else a for a in table[:5])
        low, width, lowest, highest, first_ids = self.uploaded(layer, arrays, values.device)
        sections = (values - low.double()).mul_(self._k).div_(width).clamp_(0, self._k - 1)
        inside = (values >= lowest) & (values <= highest)
        return (first_ids + sections.long()).where(inside, -1)

    def sweep(self, trace: Trace, covered: Bits, rows: Array, mark: bool) -> Hits:
        """Return the open sections that these rows hit. With `mark`, also set them `covered`."""
        from deepwitness.criteria.compiled.sections import sweep

        # There is room for the most hits possible. Only the part that is used takes memory.
        room = len(rows) * sum(layer.size for layer in self.layers) + 1
        hit_rows, ids, count = np.empty(room, np.int16), np.empty(room, np.int64), 0
        for layer in range(len(self.layers)):
            values, axes = trace.in_memory_order(layer, activated=True)
            table = self._table(layer, axes)
            count = sweep(values, rows, table, self._k, covered.packed, mark, hit_rows, ids, count)
        covered.changed()
        return Hits(hit_rows[:count], ids[:count])

    def mark(self, trace: Trace, covered: Bits) -> Array:
        """Set the sections that the rows hit `covered`, and return the rows that were first."""
        if not trace.pre_activations[0].is_cpu:
            return self._mark_on_device(trace, covered)
        from deepwitness.criteria.compiled.sections import mark

        adds_coverage = np.zeros(len(trace), dtype=bool)
        for layer in range(len(self.layers)):
            values, axes = trace.in_memory_order(layer, activated=True)
            mark(values, self._table(layer, axes), self._k, covered.packed, adds_coverage)
        covered.changed()
        return np.flatnonzero(adds_coverage)

    def _mark_on_device(self, trace: Trace, covered: Bits) -> Array:
        """Bring back only the bits, since a list of the hits may be larger than the layers."""
        is_first_row = []
        for layer in range(len(self.layers)):
            ids, rows = self._sections_on_device(trace, layer).sort(dim=0, stable=True)
            is_first = (ids >= 0) & ~covered.contains(ids)
            is_first[1:] &= ids[1:] != ids[:-1]
            covered.add_on_device(ids, is_first)
            is_first_row.append(torch.zeros_like(is_first).scatter_(0, rows, is_first).any(1))
        if len(first_rows := np.flatnonzero(to_numpy(torch.stack(is_first_row).any(0)))):
            covered.fetch()
        return first_rows

    def goals(self, requirements: Array | None = None) -> Goals:
        def bounds(layer: int, neurons: Array, sections: Array) -> tuple[Array, Array]:
            return self.pre_activation_bounds(layer, *self._section_ends(layer, neurons, sections))

        return self.goals_by_layer(requirements, bounds)

    def describe(self, requirement: int) -> str:
        layer, index = self.locate(requirement)
        neuron, section = divmod(index, self._k)
        low, high = self._section_ends(layer, np.array([neuron]), np.array([section]))
        ends = f"{low[0]:.4g} to {high[0]:.4g}" if low <= high else "which is empty"
        return f"{super().describe(requirement)} in section {section}, {ends}"

    def _section_ends(self, layer: int, neurons: Array, sections: Array) -> tuple[Array, Array]:
        low, width = self.extremes[layer][0, neurons], self._widths[layer][neurons]
        lowest, highest = self.widened_extremes[layer][:, neurons]
        is_last = (sections == self._k - 1) | (width == 0)
        lower = np.where(sections == 0, lowest, low + width * sections / self._k)
        upper = np.where(is_last, highest, low + width * (sections + 1) / self._k)
        is_empty = (width == 0) & (sections > 0)
        return np.where(is_empty, np.inf, lower), np.where(is_empty, -np.inf, upper)

    def _table(self, layer: int, axes: tuple[int, ...]) -> tuple[Array, ...]:
        """Return each neuron's range and first requirement id, in the values' order in memory."""
        if (layer, axes) not in self._tables:
            order = memory_order(self.layers[layer].shape, axes)
            width = np.where(self._widths[layer] > 0, self._widths[layer], np.inf)[order]
            # Where float32 might overflow or underflow, a NaN makes the sweep use float64.
            is_usual = ((width > 1e-20) & (width < 1e30)) | (width == np.inf)
            assert self.starts[-1] <= 2**32
            self._tables[layer, axes] = (
                self.extremes[layer][0, order],
                width,
                *np.ascontiguousarray(self.widened_extremes[layer][:, order]),
                (self.starts[layer] + order * self._k).astype(np.uint32),
                np.where(is_usual, self._k / width, np.nan).astype(np.float32),
            )
        return self._tables[layer, axes]


class _SectionCoverage(CoverageState):
    """Marks sections during the sweep, since nearly every input covers thousands of new ones."""

    criterion: Multisection

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        if not trace.pre_activations[0].is_cpu:
            return super().add_tests(trace, rows, names, hits)
        first_hits = self.criterion.sweep(trace, self.covered, rows, mark=True)
        adds_coverage = np.zeros(len(trace), dtype=bool)
        adds_coverage[first_hits.rows] = True
        return NewCoverage(first_hits, np.flatnonzero(adds_coverage))

    def measure(self, trace: Trace, names: Array) -> Array:
        return self.criterion.mark(trace, self.covered)
