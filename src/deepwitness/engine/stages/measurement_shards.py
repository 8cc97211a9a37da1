"""Measuring coverage on workers, with the same result as in one process.

A *shard* is a run of consecutive inputs. A worker reports which input of its shard is the first to
meet each requirement, and may leave out the requirements that earlier inputs have met. The main
process merges the shards in their order.
"""

import zlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deepwitness.core.arrays import Array, NamedArrays, narrowest, to_numpy
from deepwitness.core.checksums import Checksum
from deepwitness.core.criterion import CoverageState, Criterion, Hits
from deepwitness.data.dataset import Dataset
from deepwitness.engine.data_shards import map_batches
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.preparation.batches import answers_of, batch_for
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.worker_data import with_rows, without_rows

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool


class Measured(NamedTuple):
    """The result for the next consecutive inputs of the data."""

    answers: Array
    kept_rows: Array
    """The rows among them that add coverage."""
    kept_inputs: Array
    checksum: Checksum | None = None
    """The checksum of the inputs as the data holds them, if a worker has worked it out."""


@dataclass(frozen=True)
class _ShardReport:
    not_finite: Array
    """The rows whose scores are NaN or infinite."""
    answers: Array
    checksum: Checksum
    first_hits: list[Hits]
    notes: list[list[str]]
    """The model's notes, and then those of each criterion."""


def send_criteria(pool: "WorkerPool", setup: Setup, criteria: Sequence[Criterion]) -> None:
    pool.send((setup.model, criteria, without_rows(setup.data)))


def measure_on_workers(
    pool: "WorkerPool", setup: Setup, coverages: list[CoverageState], first_row: int
) -> Generator[Measured, None, None]:
    """Measure the data from `first_row` on, after `send_criteria`."""
    data = setup.data
    for start, report in map_batches(pool, _measure_shard, data, setup.model.batch_size, first_row):
        if len(report.not_finite):
            setup.require_finite(np.array([False]), start + int(report.not_finite[0]))
        is_kept = np.zeros(len(report.answers), dtype=bool)
        for coverage, hits in zip(coverages, report.first_hits, strict=True):
            new = hits[~coverage.covered[hits.requirements]]
            is_kept[new.rows] = True
            coverage.covered.add(new.requirements)
        all_notes = [setup.model.notes, *(coverage.criterion.notes for coverage in coverages)]
        for notes, worker_notes in zip(all_notes, report.notes, strict=True):
            notes += [note for note in worker_notes if note not in notes]
        rows = np.flatnonzero(is_kept)
        inputs = data.rows(start + rows).numpy() if len(rows) else np.zeros((0, 0), np.float32)
        yield Measured(report.answers, rows, inputs, report.checksum)


def _measure_shard(
    setup: tuple[LoadedModel, Sequence[Criterion], Dataset],
    cache: dict[Any, Any],
    start: int,
    rows_of_data: Array,
    context: NamedArrays,
) -> _ShardReport:
    """Run on a worker, which keeps its coverage for a later shard."""
    model, criteria, empty_data = setup
    data = with_rows(empty_data, rows_of_data, context)
    last_end, coverages = cache.pop(CoverageState, (start + 1, None))
    if start < last_end:  # The cached coverage includes later inputs, so it cannot be used.
        coverages = [criterion.new_coverage() for criterion in criteria]
    finite, answers = [], []
    hits_by_criterion: list[list[Hits]] = [[] for _ in criteria]
    for offset in range(0, len(data), model.batch_size):
        trace = model.run(batch_for(model, data, offset))
        assert trace.scores is not None
        finite.append(to_numpy(trace.scores.isfinite().all(1)))
        answers.append(answers_of(model, trace))
        rows = np.arange(len(trace))
        for coverage, criterion_hits in zip(coverages, hits_by_criterion, strict=True):
            hits = coverage.add_tests(trace, rows, start + offset + rows).hits
            criterion_hits.append(Hits(offset + hits.rows, hits.requirements))
    cache[CoverageState] = start + len(data), coverages
    # Narrow integers keep the report small.
    first_hits = [
        Hits(narrowest(hits.rows), narrowest(hits.requirements))
        for hits in map(Hits.join, hits_by_criterion)
    ]
    notes = [model.notes, *(criterion.notes for criterion in criteria)]
    checksum = Checksum(zlib.crc32(rows_of_data.tobytes()), rows_of_data.nbytes)
    not_finite = np.flatnonzero(~np.concatenate(finite))
    return _ShardReport(not_finite, np.concatenate(answers), checksum, first_hits, notes)
