"""Counts the votes of randomised smoothing around each input, here or on workers.

The suite stores the inputs as cases, and the counts in a *claim*. It stores no proof and no region,
so nothing that reads those can take a certificate for a statement about the user's own model.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from deepwitness.cluster.arguments import TimeLeft
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.engine.session import SAVE_SECONDS, ProgressBar
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.options.proofs import SMOOTHING
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.smoothing import SmoothingPlan
from deepwitness.suite.records import Case
from deepwitness.suite.writer import Writer
from deepwitness.verification.smoothing.certify import Certify, Votes

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool


def store_inputs(setup: Setup, answers: Array, expected: Array, writer: Writer) -> None:
    """Store each input as a case, with the answer that the user's own model gives it."""
    size, is_wrong = setup.model.batch_size, setup.model.task.differs(answers, expected)
    for start in range(0, len(setup.data), size):
        batch = setup.data.model_batch(start, start + size)
        cases = [
            Case.of_seed(row + 1, row, expected[row], answers[row], is_wrong[row])
            for row in range(start, start + len(batch))
        ]
        context = {name: to_numpy(values) for name, values in batch.context.items()}
        writer.add_cases(cases, batch.inputs.numpy(), context)


def claim_of(plan: SmoothingPlan, votes: dict[int, Votes]) -> dict[str, Any]:
    return {
        "mode": SMOOTHING,
        "question": plan.certify.describe(),
        "eps": plan.eps,
        "votes": {str(row): asdict(votes[row]) for row in sorted(votes)},
    }


def count_votes(
    plan: SmoothingPlan,
    setup: Setup,
    expected: Array,
    votes: dict[int, Votes],
    *,
    budget: Budget,
    writer: Writer,
    pool: "WorkerPool | None",
    progress_bar: ProgressBar,
) -> None:
    """Add to the earlier `votes`, and store them however the run ends. A step is one input."""
    draws = plan.certify.draws
    waiting = [r for r in range(len(expected)) if r not in votes or votes[r].drawn < draws]
    rows = waiting[: budget.max_steps]
    # The bar shows the share of the steps that are done.
    budget.max_steps = len(rows)

    def save(stop_reason: str | None) -> None:
        with writer.batch():
            writer.describe(claim=claim_of(plan, votes))
            writer.update_run(budget.steps, budget.elapsed, stop_reason)

    jobs = (
        (row, setup.data.model_batch(row, row + 1), np.asarray(expected[row]), votes.get(row))
        for row in rows
    )
    if pool is None:
        counts = _count_here(plan.certify, setup.model, jobs, budget)
    else:
        with budget.limit.paused():
            pool.send((plan.certify, setup.model))
        counts = _count_on_workers(pool, jobs, budget)
    budget.restart()
    last_save = time.perf_counter()
    try:
        for row, count in counts:
            votes[row] = count
            budget.steps += count.drawn == draws
            progress_bar(budget, [], None)
            if time.perf_counter() > last_save + SAVE_SECONDS:
                save(None)
                last_save = time.perf_counter()
    except KeyboardInterrupt:
        save("interrupted")
    except InputError as error:
        save("error")
        raise InputError(
            f"{error}\nThe suite is kept, and --resume continues it. If the model refuses inputs "
            "outside the valid range, let it clip them, since noise takes them there."
        ) from error
    else:
        if budget.steps < len(rows):
            save("budget")
        else:
            save("complete" if rows == waiting else "max-steps")


_Jobs = Iterator[tuple[int, Batch, Array, Votes | None]]
"""Each input's position, the input itself, its expected answer, and its earlier count."""


def _count_here(
    certify: Certify, model: LoadedModel, jobs: _Jobs, budget: Budget
) -> Iterator[tuple[int, Votes]]:
    for row, seed, expected, earlier in jobs:
        if budget.expired:
            return
        for count in certify.count(model, row, seed, expected, budget, earlier):
            yield row, count


def _count_on_workers(
    pool: "WorkerPool", jobs: _Jobs, budget: Budget
) -> Iterator[tuple[int, Votes]]:
    def next_task() -> tuple[int, tuple[Any, ...]] | None:
        job = None if budget.expired else next(jobs, None)
        return job and (job[0], (job, TimeLeft(budget.remaining)))

    for _, counts in pool.map(_count_on_worker, next_task):
        yield from counts


def _count_on_worker(
    shared: tuple[Certify, LoadedModel], _cache: dict[Any, Any], job: Any, seconds: float
) -> list[tuple[int, Votes]]:
    """Return the last count around one input, or nothing if the time allowed none."""
    return list(deque(_count_here(*shared, iter([job]), Budget(seconds)), maxlen=1))
