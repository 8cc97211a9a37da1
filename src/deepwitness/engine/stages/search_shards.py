"""A search on workers, split by requirements.

Each worker searches for its *shard*, or part, of the requirements, and for the failures of some
seeds. After each slice of time it reports to the *coordinator*, the process that the user started,
and learns what the others have found. If a worker dies, its shard starts again from that knowledge.
"""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any, cast
from uuid import UUID, uuid4

import numpy as np

from deepwitness.cluster.arguments import TimeLeft
from deepwitness.core.arrays import Array
from deepwitness.core.bits import Bits
from deepwitness.core.budget import Budget
from deepwitness.core.corpus import Corpus
from deepwitness.core.criterion import Criterion
from deepwitness.core.generator import Generator
from deepwitness.core.registry import Choice
from deepwitness.core.time_limit import TimeLimit
from deepwitness.data.rows import Rows
from deepwitness.engine.merging import merge_results
from deepwitness.engine.session import Session
from deepwitness.engine.shards import Shard, WorkerSetup, shard_of, take_results
from deepwitness.engine.stages.search_steps import LocalSearch
from deepwitness.engine.worker_log import WorkerResults

SHORTEST_SLICE, LONGEST_SLICE = 0.25, 3.0
"""A slice lasts a quarter of the time so far, within these seconds, or longer with many workers."""
BLOCKS_PER_SHARD = 4
"""Each layer's requirements are dealt out in blocks, since neighbours share windows and proofs."""


@dataclass(frozen=True, kw_only=True)
class _SliceRequest:
    index: int
    shard_count: int
    last_slice: UUID | None
    """The id of this shard's last report. A worker continues only from the state that made it."""
    generator: Choice[Generator]
    seeds: Shard | None
    """All seeds, if the worker has to start this shard's search. Otherwise it continues it."""
    covered: list[Bits]
    unreachable: list[Bits]
    failures: Array
    """The (seed, outcome) pairs that the shard has not been told of, shape (pairs, 2)."""
    slice_seconds: float
    max_steps: int | None


@dataclass(frozen=True, kw_only=True)
class _SliceReport:
    id: UUID
    results: WorkerResults
    attacked: Array
    steps: int
    work: float
    exhausted: bool
    proofs_finished: bool


class DistributedSearch:
    """The coordinator's side of the search. One step merges the results of one slice."""

    def __init__(self, session: Session, generator: Choice[Generator]) -> None:
        assert session.pool is not None
        self._session, self._generator, self._shard_count = session, generator, session.pool.size
        self._seeds = np.arange(len(session.predictions))
        self._waiting = list(range(self._shard_count))
        self._unstarted = set(self._waiting)
        self._steps_granted: dict[Hashable, int] = {}
        self._with_unfinished_proofs: set[int] = set()
        self._shortest_slice, self._finishing = session.pool.shortest_task, False
        self._last_slices: dict[int, UUID] = {}
        self._failures = _as_pairs(session.corpus.failures)
        """The pairs of `corpus.failures`, in the order in which they came."""
        self._failures_told = [0] * self._shard_count
        self._reports = session.pool.map(_search_slice, self._next_slice, on_result=self._requeue)

    def step(self) -> bool:
        """Merge the next report, and return False if no worker has anything left to try."""
        index, report = next(self._reports, (None, None))
        if report is not None:
            new = merge_results(self._session, report.results, self._seeds, only_failures=False)
            if new:
                self._failures = np.concatenate([self._failures, _as_pairs(new)])
            self._session.states.attacked[:] |= report.attacked
        return index is not None

    def finish(self) -> bool:
        """Wait for the running slices, and return whether all interval proofs finished."""
        self._finishing = True
        while self.step():
            pass
        return not self._with_unfinished_proofs

    def _next_slice(self) -> tuple[int, tuple[_SliceRequest, Any, TimeLeft]] | None:
        session, budget, max_steps = self._session, self._session.budget, None
        if self._finishing or not self._waiting or budget.expired:
            return None
        if budget.max_steps is not None:
            free_steps = budget.max_steps - budget.steps - sum(self._steps_granted.values())
            max_steps = math.ceil(free_steps / len(self._waiting))
            if max_steps <= 0:
                return None
        index = self._waiting.pop(0)
        self._steps_granted[index] = max_steps or 0
        seeds, rows = None, None
        if index in self._unstarted:
            seeds, rows = shard_of(session, self._seeds)
            self._failures_told[index] = 0
        seconds = min(max(budget.elapsed / 4, SHORTEST_SLICE), LONGEST_SLICE)
        request = _SliceRequest(
            index=index,
            shard_count=self._shard_count,
            last_slice=self._last_slices.get(index),
            generator=self._generator,
            seeds=seeds,
            covered=[coverage.covered for coverage in session.coverages],
            unreachable=[coverage.unreachable for coverage in session.coverages],
            failures=self._failures[self._failures_told[index] :],
            slice_seconds=max(seconds, self._shortest_slice),
            max_steps=max_steps,
        )
        self._unstarted.discard(index)
        self._failures_told[index] = len(self._failures)
        return index, (request, rows, TimeLeft(budget.remaining))

    def _requeue(self, index: int, report: _SliceReport | None) -> None:
        """Queue a shard's next slice at once, so that its worker need not wait for the merge."""
        del self._steps_granted[index]
        if report is None or not report.exhausted:
            self._waiting.append(index)
        if report is None:
            self._unstarted.add(index)
            self._with_unfinished_proofs.add(index)
            return
        self._last_slices[index] = report.id
        self._session.budget.steps += report.steps
        self._session.budget.spend(report.work / self._shard_count)
        if report.proofs_finished:
            self._with_unfinished_proofs.discard(index)
        else:
            self._with_unfinished_proofs.add(index)


def _search_slice(
    setup: WorkerSetup,
    cache: dict[Any, Any],
    request: _SliceRequest,
    rows: Rows | None,
    seconds_left: float,
) -> _SliceReport | None:
    """Search for one slice of time.

    Return None if this worker lacks the search to continue, or the time to start it.
    """
    key = LocalSearch, request.index
    last_slice, session, search = cache.pop(key, (None, None, None))
    if request.seeds is not None:
        limit = TimeLimit.of_job(math.inf, setup.model.device.most_inputs)
        session = setup.open_session(request.seeds, rows, Budget(seconds_left, limit=limit))
        if session is None:
            return None
        _keep_own_share(session, request)
        _catch_up(session, request)
        search = LocalSearch(session, request.generator)
    elif session is None or last_slice != request.last_slice:
        # After a repeated task, the search would count on tests that never reached the suite.
        return None
    else:
        session.budget.seconds = session.budget.elapsed + seconds_left
    cache[key] = (slice_id := uuid4()), session, search
    budget, clock, exhausted = session.budget, Budget(request.slice_seconds), False
    _catch_up(session, request)
    steps_before, work_before = budget.steps, budget.work
    while not (exhausted or budget.stop_reason or clock.expired):
        exhausted = not search.step()
    proofs_finished = search.finish() if budget.stop_reason else True
    return _SliceReport(
        id=slice_id,
        results=take_results(session),
        attacked=session.states.attacked & session.search.corpus.can_fail,
        steps=budget.steps - steps_before,
        work=budget.work - work_before,
        exhausted=exhausted,
        proofs_finished=proofs_finished,
    )


def _keep_own_share(session: Session, request: _SliceRequest) -> None:
    """Mark the other shards' requirements and seeds as settled, so that nothing works on them."""
    index, count = request.index, request.shard_count
    for coverage in session.coverages:
        coverage.unreachable.add(np.flatnonzero(_owners(coverage.criterion, count) != index))
    seeds = np.flatnonzero(session.corpus.can_fail)
    is_own = np.zeros(len(session.corpus.can_fail), dtype=bool)
    if len(seeds):  # With fewer seeds than shards, several shards share each.
        is_own[seeds[index % len(seeds) :: count]] = True
    # The judge keeps the whole corpus, since a test near another shard's seed can fail too.
    view = cast(Corpus, _CorpusOfShard(session.corpus, is_own))
    session.search = replace(session.search, corpus=view)


class _CorpusOfShard:
    """The corpus as a shard's generator sees it, in which only the shard's own seeds can fail."""

    def __init__(self, corpus: Corpus, can_fail: Array) -> None:
        self._corpus, self.can_fail = corpus, can_fail

    def broken(self) -> Array:
        """Return for each seed whether it has a failure, which another shard may have stored."""
        return np.isin(np.arange(len(self.can_fail)), [seed for seed, _ in self._corpus.failures])

    def __len__(self) -> int:
        return len(self._corpus)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._corpus, name)


def _as_pairs(failures: Collection[tuple[int, int]]) -> Array:
    return np.array(list(failures), dtype=np.int64).reshape(-1, 2)


def _owners(criterion: Criterion, shard_count: int) -> Array:
    """Return for each requirement the index of the shard that it belongs to."""
    owners = [np.zeros(0, dtype=np.int64)]
    for size in filter(None, (criterion.groups or {}).values()):
        blocks = np.arange(size) * min(BLOCKS_PER_SHARD * shard_count, size) // size
        owners.append(blocks % shard_count)
    return np.concatenate(owners)


def _catch_up(session: Session, request: _SliceRequest) -> None:
    """Take over the limit on steps, the coverage and the failures that the coordinator knows."""
    budget = session.budget
    budget.max_steps = None if request.max_steps is None else budget.steps + request.max_steps
    known = zip(session.coverages, request.covered, request.unreachable, strict=True)
    for coverage, covered, unreachable in known:
        if coverage.criterion.total is not None:  # A plain count has other ids in each process.
            coverage.covered |= covered
            coverage.unreachable |= unreachable
    session.corpus.failures.update(map(tuple, request.failures.tolist()))
    session.search.frontier.refresh()
