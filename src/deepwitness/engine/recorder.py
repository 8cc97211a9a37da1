"""Choosing the cases that add coverage, and storing which requirements each of them covers.

A *case* is a stored input, and a requirement's *witness* is the first case that covers it. `Hits`
pairs rows of a batch with the requirements that they meet. A `Trace` holds a batch's neuron values.
"""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState, Hits
from deepwitness.core.trace import Trace
from deepwitness.suite.records import Case, Progress, Witness
from deepwitness.suite.writer import Writer

MISSING_KEPT = 50
"""A suite describes this many of each layer's open requirements."""


class Recorder:
    """Keeps the coverage in memory and the suite in step. A criterion's id is its index in
    `coverages`."""

    def __init__(self, coverages: Sequence[CoverageState], writer: Writer) -> None:
        self.coverages = coverages
        self.writer = writer

    def add_witnesses(self, cases: list[Case], trace: Trace, rows: Array, hits: list[Hits]) -> None:
        """Store what each of the cases for these rows of a batch is the first to cover."""
        case_ids = np.array([case.id for case in cases])
        case_of_row = dict(zip(rows.tolist(), case_ids.tolist(), strict=True))
        for criterion, (coverage, criterion_hits) in enumerate(
            zip(self.coverages, hits, strict=True)
        ):
            first_hits = coverage.add_tests(trace, rows, case_ids, criterion_hits).hits
            for row, indices in first_hits.by_row().items():
                for partner, requirements in _by_partner(first_hits[indices]):
                    witness = Witness(criterion, case_of_row[row], requirements, partner)
                    self.writer.add_witness(witness)


def _by_partner(hits: Hits) -> Iterator[tuple[int | None, Array]]:
    """Yield the requirements of one test, grouped by the earlier test that each pairs it with."""
    if hits.partners is None:
        yield None, np.sort(hits.requirements)
        return
    for partner in np.unique(hits.partners).tolist():
        yield partner, np.sort(hits.requirements[hits.partners == partner])


def progress(
    coverages: Sequence[CoverageState], series: str, seconds: float, inputs: int
) -> list[Progress]:
    """Return a point of the coverage curve for each criterion."""
    return [
        Progress(criterion, series, seconds, inputs, coverage.covered.count())
        for criterion, coverage in enumerate(coverages)
    ]


def record_missing(coverages: Sequence[CoverageState], writer: Writer) -> None:
    """Put some open requirements into words, so that a report can name them without the model."""
    for index, coverage in enumerate(coverages):
        criterion, closed = coverage.criterion, coverage.closed
        spans = zip(criterion.starts.tolist(), criterion.starts[1:].tolist(), strict=False)
        descriptions = {
            requirement: criterion.describe(requirement)
            for start, stop in spans
            for requirement in closed.first_absent(start, stop, MISSING_KEPT).tolist()
        }
        writer.set_missing(index, descriptions)
        writer.add_notes(criterion.notes)


def pairs_among(coverages: Sequence[CoverageState], trace: Trace, eligible: Array) -> list[int]:
    """Return the rows of a batch that cover something new as pairs with each other."""
    rows, paired_rows = np.flatnonzero(eligible), []
    for coverage in coverages:
        if coverage.criterion.takes_pairs and len(rows):
            # A new state knows no earlier test, so it finds only pairs within the batch.
            batch_only = coverage.criterion.new_coverage()
            batch_only.covered |= coverage.covered
            hits = batch_only.add_tests(trace, rows, rows).hits
            assert hits.partners is not None
            paired_rows += np.union1d(hits.rows, hits.partners).tolist()
    return paired_rows


def greedy_picks(
    hits: list[Hits], eligible: Array, taken: Sequence[int] = ()
) -> Iterator[tuple[int, int]]:
    """Yield the eligible row that adds the most coverage, with its gain, again and again. The rows
    `taken` count as chosen already."""
    # Offsets give the requirements of all criteria one numbering.
    sizes = [int(criterion_hits.requirements.max(initial=-1)) + 1 for criterion_hits in hits]
    offsets = np.cumsum([0, *sizes])
    joined = Hits.join(
        [Hits(h.rows, h.requirements + o) for h, o in zip(hits, offsets, strict=False)]
    )
    ids = {row: joined.requirements[indices] for row, indices in joined.by_row().items()}
    done = np.zeros(offsets[-1], dtype=bool)
    for row in taken:
        done[ids.pop(row, [])] = True
    # A gain only ever shrinks, so a row needs counting again only when it comes to the top.
    heap = [(-len(gain), row) for row, gain in ids.items() if eligible[row]]
    heapq.heapify(heap)
    while heap:
        bound, row = heapq.heappop(heap)
        gain = ids[row] = ids[row][~done[ids[row]]]
        if len(gain) == -bound:
            done[gain] = True
            yield row, len(gain)
        elif len(gain):
            heapq.heappush(heap, (-len(gain), row))


def greedy_cover(hits: list[Hits], eligible: Array, taken: Sequence[int] = ()) -> Array:
    """Return the rows `taken`, and then a few more that together cover all that the eligible rows
    do."""
    picks = (row for row, _ in greedy_picks(hits, eligible, taken))
    return np.array([*taken, *picks], dtype=np.int64)
