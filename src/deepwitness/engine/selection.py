"""Ranking inputs, and choosing a few that cover as much as all of them.

A `Trace` holds a batch's neuron values and scores. *Hits* pair its rows with the open requirements
that they meet.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.box_task import BoxTask
from deepwitness.core.criterion import CoverageState, Criterion
from deepwitness.core.progress import Bar, Count, tracked
from deepwitness.core.task import Task
from deepwitness.core.trace import Trace
from deepwitness.engine.recorder import greedy_picks
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.oracles.departure import own_margins

EXACT_UP_TO = 2000
SLACK = 0.8
"""Among more than `EXACT_UP_TO` inputs, the next pick need only add this share of what the best one
might. The exact order could take a pass over all inputs for each pick."""


@dataclass(frozen=True)
class Pool:
    """The inputs to choose from, which can be read in any order."""

    model: LoadedModel
    count: int
    read: Callable[[Array], Batch]

    def run(self, rows: Array) -> Trace:
        return self.model.run(self.read(rows).to(self.model.device.home))

    def traces(self, rows: Array | None = None) -> Iterator[tuple[Array, Trace]]:
        """Yield batches of these rows, or of all, each with its trace."""
        rows = np.arange(self.count) if rows is None else rows
        size = self.model.batch_size
        for start in tracked(range(0, len(rows), size), "running the model"):
            waiting = rows[start : start + size]
            while len(batch := waiting[: self.model.batch_size]):
                if (trace := self.run_if_it_fits(batch)) is not None:
                    waiting = waiting[len(batch) :]
                    yield batch, trace

    def run_if_it_fits(self, rows: Array) -> Trace | None:
        """Return the trace. If memory runs out, halve the model's batch size and return None."""
        try:
            return self.run(rows)
        except Exception as error:
            self.model.device.halve_batches(error)
        return None

    def enter(self, rows: Array, coverages: Sequence[CoverageState]) -> None:
        """Count these rows as tests."""
        for batch, trace in self.traces(rows):
            for coverage in coverages:
                coverage.add_tests(trace, np.arange(len(batch)), batch)


def margins(task: Task, trace: Trace) -> Array:
    """Return by how much each input's best class leads the second.

    In another task, return by how much its scores must move for its own answer to fail. Nearly
    every picture has a box at some threshold, so a detector's margin sums up all its boxes.
    """
    assert trace.scores is not None
    if isinstance(task, BoxTask):
        errors = task.expected_errors(task.answers(to_numpy(trace.scores)))
        return np.asarray(1 / (1 + errors))
    if not task.has_classes:
        return own_margins(task, trace.scores).astype(np.float64)
    first, second = to_numpy(trace.scores.topk(2).values).astype(np.float64).T
    return np.asarray(first - second)


def by_added_coverage(pool: Pool, coverages: Sequence[CoverageState]) -> Iterator[tuple[int, int]]:
    """Yield the input that adds the most coverage, with its gain, until none adds anything.

    No input's requirements are kept in memory. A gain only ever shrinks, so the last one seen is an
    upper bound, and only the inputs with the highest bounds are run again.
    """
    bounds, slack = np.full(pool.count, np.inf), 1 if pool.count <= EXACT_UP_TO else SLACK
    for _ in _while_any(bounds):
        size = pool.model.batch_size
        order = np.argsort(-bounds, kind="stable")[: size + 1]
        # The rival is the highest bound outside this batch, or 0 if no input is outside it.
        rows, rival = order[:size], bounds[order[size:]].sum()
        rows = np.sort(rows[bounds[rows] > 0])
        if (trace := pool.run_if_it_fits(rows)) is None:
            continue
        hits = [coverage.hits(trace) for coverage in coverages]
        bounds[rows] = sum(
            np.bincount(criterion_hits.rows, minlength=len(rows)) for criterion_hits in hits
        )
        picks, best_unpicked_gain = [], 0
        for row, gain in greedy_picks(hits, np.ones(len(rows), dtype=bool)):
            if gain < slack * rival:
                best_unpicked_gain = gain
                break
            picks.append(row)
            yield int(rows[row]), gain
        bounds[rows] = bounds[rows].clip(max=best_unpicked_gain)
        bounds[rows[picks]] = 0
        for coverage, criterion_hits in zip(coverages, hits, strict=True):
            coverage.add_tests(trace, np.array(picks, dtype=np.int64), rows[picks], criterion_hits)


def _while_any(bounds: Array) -> Iterator[None]:
    """Yield until all bounds are 0, and show how many inputs have had their first run."""
    with Bar() as bar:
        while bounds.any():
            has_run = np.isfinite(bounds)
            activity, done = ("ranked", bounds == 0) if has_run.all() else ("measured", has_run)
            bar.move(Count(activity, done.sum(), len(bounds), "inputs"))
            yield


def minimal(pool: Pool, criteria: Sequence[Criterion], required: Array) -> Array:
    """Return the `required` rows, and a few others with which they cover as much as the pool."""
    chosen = set(required.tolist())
    if paired := [criterion.new_coverage() for criterion in criteria if criterion.takes_pairs]:
        # A test may be worth nothing until its partner is there, so pairs are taken as they come.
        others = np.setdiff1d(np.arange(pool.count), required)
        for rows, trace in pool.traces(np.concatenate([required, others])):
            for coverage in paired:
                firsts = coverage.add_tests(trace, np.arange(len(rows)), rows).hits
                assert firsts.partners is not None
                chosen.update(rows[firsts.rows].tolist(), firsts.partners.tolist())
    if single := [criterion.new_coverage() for criterion in criteria if not criterion.takes_pairs]:
        pool.enter(np.array(sorted(chosen), dtype=np.int64), single)
        chosen.update(row for row, _ in by_added_coverage(pool, single))
    return np.array(sorted(chosen), dtype=np.int64)
