"""Setting the workers up for a session, and having them run its seeds before those are stored."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from deepwitness.core import lazy_inputs
from deepwitness.core.arrays import NamedArrays
from deepwitness.core.budget import Budget
from deepwitness.core.model import Prediction
from deepwitness.core.progress import Bar, Count
from deepwitness.data.rows import Rows
from deepwitness.engine import data_shards
from deepwitness.engine.job import Job
from deepwitness.engine.merging import adopt_seeds
from deepwitness.engine.session import Session
from deepwitness.engine.shards import Shard, WorkerSetup, seed_inputs, shard_of, take_results
from deepwitness.engine.worker_log import JudgedSeeds, SeedLog, failures_among
from deepwitness.preparation.worker_data import share_data

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool


def set_workers_up(job: Job, pool: "WorkerPool") -> WorkerSetup:
    """Send the workers all that they need except the seeds, and return that."""
    share_data(pool, job.setup.data)
    # Each worker of a search needs all seeds.
    are_too_many = seed_inputs(job.region).numel() > lazy_inputs.MOST_AT_ONCE
    setup = WorkerSetup.of(job, job.generates_tests and are_too_many and not pool.reads_files)
    with job.setup.time_limit.paused():  # Loading the model on the workers is a part of start-up.
        pool.send(setup)
    return setup


def attach_workers(session: Session, job: Job, pool: "WorkerPool", setup: WorkerSetup) -> None:
    session.pool, session.worker_setup = pool, setup
    if setup.is_final:
        session.store_seeds_elsewhere = partial(_store_seeds, prediction=job.prediction)


def _store_seeds(session: Session, prediction: Prediction) -> None:
    """Store the seeds that the suite lacks, which are the last ones, unless they are few."""
    assert session.pool is not None
    batch_size, total = session.model.batch_size, len(session.predictions)
    missing = range(int((session.corpus.seed_tests >= 0).sum()), total)
    if not missing or len(missing) < data_shards.FEWEST_BATCHES * batch_size:
        return

    writer, first_id = session.writer, session.writer.next_case

    def arguments(rows: slice) -> tuple[Any, ...]:
        shard = shard_of(session, np.arange(rows.start, rows.stop))
        outputs = {name: values[rows] for name, values in prediction.outputs.items()}
        numbering = first_id + rows.start - missing.start, rows.start, session.region_id
        return *shard, outputs, numbering, writer.first_referred_row - rows.start

    values_per_seed = seed_inputs(session.search.region).shape[1:].numel()
    most = lazy_inputs.IN_MEMORY_VALUES // values_per_seed
    shards = data_shards.map_rows(session.pool, _run_seeds, arguments, missing, batch_size, most)
    with Bar() as bar:
        for rows, judged in shards:
            adopt_seeds(session, judged, np.arange(rows.start, rows.stop))
            bar.move(Count("storing", rows.stop, total, "seeds"))


def _run_seeds(
    setup: WorkerSetup,
    _cache: dict[Any, Any],
    shard: Shard,
    rows: Rows | None,
    outputs: NamedArrays,
    numbering: tuple[int, int, int],
    first_referred_row: float,
) -> JudgedSeeds:
    log = SeedLog(*numbering)
    log.first_referred_row = first_referred_row
    session = setup.new_session(shard, rows, Budget(), log, outputs)
    session.store_seeds()
    results = take_results(session)
    failures, most_damage = failures_among(results.cases), session.judge.damage.most
    return JudgedSeeds(log.rows, failures, most_damage, replace(results, batches=[]))
