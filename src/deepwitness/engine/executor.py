"""Running work on *shards*, which are groups of seeds, in this process or on Dask workers.

Each shard gets an equal share of the time that is left. If time remains at the end, the seeds that
ran out of it get another turn.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deepwitness.cluster.arguments import TimeLeft
from deepwitness.core import heap
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.errors import extra
from deepwitness.core.lazy_inputs import IN_MEMORY_VALUES
from deepwitness.core.time_limit import TimeLimit
from deepwitness.data.rows import Rows
from deepwitness.engine.merging import merge_results
from deepwitness.engine.pacing import Pacer
from deepwitness.engine.seed_states import SeedStates
from deepwitness.engine.session import Session
from deepwitness.engine.shards import Shard, WorkerSetup, seed_inputs, shard_of, take_results
from deepwitness.engine.worker_log import WorkerResults
from deepwitness.options.runtime import MachineOptions

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool

STOP_REASONS = "budget", "max-steps", "queries", "complete"
"""Where shards stop for different reasons, the first of these is reported."""
FEWEST_SHARDS_PER_WORKER, MOST_SHARDS_PER_WORKER = 4, 16
AMPLE_SHARD = 128
"""While shards keep this many seeds, having more of them shortens the wait for the last one."""
MOST_SHARDS = 1024
"""Each shard costs the coordinator time, so many workers get only the fewest each."""
WORTH_ANOTHER_TURN = 0.05
"""The share of the time limit that must be left for another turn."""


class ShardOutcome(NamedTuple):
    stop_reason: str
    unfinished: Array
    """The seeds that more time could help."""


ShardWork = Callable[[Session, Array], ShardOutcome]
"""Works on some seeds of a session. It must be picklable, to be sent to workers."""


@contextmanager
def open_pool(options: MachineOptions) -> Iterator["WorkerPool | None"]:
    """Yield the workers that the options ask for. Local ones start while the model loads."""
    if not options.uses_workers:
        yield None
        return
    with extra("cluster", "running on workers"):
        from deepwitness.cluster.pool import connect
    with connect(options.scheduler, options.workers or 1) as pool:
        yield pool


def map_seeds(
    session: Session,
    work: ShardWork,
    seeds: Array,
    largest_shard: int | None = None,
    share_time: bool = True,
) -> str:
    """Do the work on shards of the seeds, and return the stop reason.

    Unless they `share_time`, each shard may take all of the time that is left.
    """
    budget, pool, reasons = session.budget, session.pool, {"complete"}
    if pool is not None:  # A shard's inputs travel in one message, and stay in a worker's memory.
        fitting = max(IN_MEMORY_VALUES // seed_inputs(session.search.region).shape[1:].numel(), 1)
        largest_shard = min(largest_shard or fitting, fitting)
    while len(seeds):
        count = _count_shards(len(seeds), largest_shard, pool)
        shards, outcomes = deque(np.array_split(seeds, count)), []
        if pool is not None:
            outcomes = _map_on_workers(session, pool, work, shards, share_time)
        while pool is None and shards:
            share = 1 / len(shards) if share_time else 1
            with budget.share(share), session.halving_on_lack_of_memory():
                outcomes.append(work(session, shards[0]))
                shards.popleft()
            session.save()
            heap.trim()
            while shards and budget.expired:
                outcomes.append(ShardOutcome("budget", shards.popleft()))
        reasons = (reasons - {"budget"}) | {outcome.stop_reason for outcome in outcomes}
        out_of_time = [unfinished for reason, unfinished in outcomes if reason == "budget"]
        seeds = np.concatenate([seeds[:0], *out_of_time])
        if count == 1 or budget.remaining <= WORTH_ANOTHER_TURN * budget.seconds:
            break
    return min(reasons, key=STOP_REASONS.index)


def _count_shards(seeds: int, largest_shard: int | None, pool: "WorkerPool | None") -> int:
    count = math.ceil(seeds / (largest_shard or seeds))
    if pool is None:
        return count
    workers = pool.size
    ample = min(seeds // AMPLE_SHARD, MOST_SHARDS) // workers
    per_worker = min(max(ample, FEWEST_SHARDS_PER_WORKER), MOST_SHARDS_PER_WORKER)
    return min(max(count, per_worker * workers), seeds)


def _map_on_workers(
    session: Session, pool: "WorkerPool", work: ShardWork, shards: deque[Array], share_time: bool
) -> list[ShardOutcome]:
    """Run the shards on workers, and merge their results. One that never started is out of time."""
    budget, outcomes, upkeep = session.budget, [], Pacer()
    running: dict[object, Array] = {}

    def next_task() -> tuple[object, tuple[Any, ...]] | None:
        if not shards or budget.expired:
            return None
        turns = math.ceil((len(shards) + pool.busy) / pool.size) if share_time else 1
        key = object()
        running[key] = shards.popleft()
        shard, rows = shard_of(session, running[key])
        time_left = TimeLeft(budget.remaining), TimeLeft(budget.limit.remaining)
        return key, (work, shard, rows, 1 / turns, budget.max_steps, *time_left)

    for key, report in pool.map(_work_on_shard, next_task):
        seeds = running.pop(key)
        if report is None:
            outcomes.append(ShardOutcome("budget", seeds))
            continue
        results, states, steps, outcome = report
        merge_results(session, results, seeds, only_failures=True)
        session.states[seeds] = states
        budget.steps = max(budget.steps, steps)
        outcomes.append(ShardOutcome(outcome.stop_reason, seeds[outcome.unfinished]))
        if upkeep.is_due():
            with upkeep.timing():
                session.save()
                session.show_progress()
    return outcomes + [ShardOutcome("budget", seeds) for seeds in shards]


def _work_on_shard(
    setup: WorkerSetup,
    _cache: dict[Any, Any],
    work: ShardWork,
    shard: Shard,
    rows: Rows | None,
    share: float,
    max_steps: int | None,
    seconds_of_stage: float,
    seconds_of_command: float,
) -> tuple[WorkerResults, SeedStates, int, ShardOutcome] | None:
    """Run on a worker, for a `share` of the time left. Return None if that allows no start."""
    if not setup.is_final:  # The coordinator's judge then measures the coverage.
        setup = replace(setup, criteria=())
    limit = TimeLimit.of_job(seconds_of_command, setup.model.device.most_inputs)
    budget, outcome = Budget(seconds_of_stage, max_steps, limit=limit), None
    if (session := setup.open_session(shard, rows, budget)) is None:
        return None
    limit.begin_stage()
    with budget.share(share):
        while outcome is None:
            with session.halving_on_lack_of_memory():
                outcome = work(session, np.arange(len(shard.expected)))
    return take_results(session), session.states, budget.steps, outcome
