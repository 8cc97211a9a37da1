"""Running every input under each condition at each severity, into a suite of its own.

A *step* runs one batch of inputs under all conditions, the cheap ones first. The inputs come in a
random order and the first batches are small, so a run that ends early has measured a fair sample.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deepwitness.cluster.arguments import TimeLeft
from deepwitness.conditions.chosen import code_array
from deepwitness.conditions.corruptions import CORRUPTIONS
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.time_limit import TimeLimit
from deepwitness.data.dataset import Dataset
from deepwitness.engine.session import ProgressBar
from deepwitness.engine.stages.stress_batch import Bench, Measured, Seeds, measure_batch
from deepwitness.engine.stages.stress_job import StressJob
from deepwitness.engine.stages.stress_store import StressStore
from deepwitness.models.probing import PROBES
from deepwitness.models.views.links import LABELS
from deepwitness.replays.resume_check import check_same_job
from deepwitness.reports.duration import ReportDuration
from deepwitness.suite.folders import resumed_folder
from deepwitness.suite.reader import Suite
from deepwitness.suite.stress_record import FINDING
from deepwitness.suite.writer import Writer, exclusive, package_versions, writing

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool

BATCH_VALUES = 2**19
"""A batch's inputs hold about this many values, within the next two limits. The first batch
has at most the fewest."""
FEWEST_IN_BATCH, MOST_IN_BATCH = 8, 1024
SLOWEST = "elastic_transform", "fog", "snow", "motion_blur", "zoom_blur", "glass_blur"
"""These conditions come last in a step, in this order."""


def stress_inputs(
    job: StressJob,
    folder: Path,
    budget: Budget,
    pool: "WorkerPool | None",
    progress_bar: ProgressBar,
) -> InputError | None:
    """Measure into a new or a resumed suite, and return the error that has ended the run, if any.

    Ctrl-C ends it quietly. The suite says why it ended.
    """
    setup, options = job.setup, job.options
    resumed = resumed_folder(options) is not None
    with exclusive(folder), ExitStack() as stack:
        earlier = stack.enter_context(Suite(folder)) if resumed else None
        if earlier is not None:
            check_resumable(job, earlier)
        settings = options.recorded() | package_versions()
        with writing(folder, "stress", settings, resumed) as writer:
            order = _random_order(setup.data, options.random_seed)
            store = StressStore(job, writer, order, earlier)
            stack.close()
            if options.budget is not None:
                _keep_time_for_report(job, store, writer, budget.limit)
            try:
                stop_reason = _measure(job, store, budget, pool, progress_bar)
            except KeyboardInterrupt:
                stop_reason = "interrupted"
            except InputError as error:
                warning = f"Warning: the run ended early, because {first_line(error)}."
                store.finish(budget.steps, budget.elapsed, "error", [warning])
                return error
            if setup.not_run and stop_reason != "interrupted":
                stop_reason = "budget"
            store.finish(budget.steps, budget.elapsed, stop_reason, [])
    return None


def _keep_time_for_report(
    job: StressJob, store: StressStore, writer: Writer, limit: TimeLimit
) -> None:
    duration, inputs = ReportDuration.of(job.setup.data), len(job.answers)
    limit.reserve = lambda: duration.seconds(inputs, writer.next_case, store.failures)
    limit.begin_stage()


def check_resumable(job: StressJob, suite: Suite) -> None:
    """Refuse a suite that was made from another model, other data or other conditions."""
    plan = suite.findings.get(FINDING, {})
    same = {
        "set of inputs or labels": plan.get("checksum") == job.checksum,
        "--conditions": plan.get("conditions") == list(job.names),
        "--range or kind of feature": job.region is None
        or job.region.describe() in suite.regions.values(),
    }
    check_same_job(suite, "stress", {"random_seed": job.options.random_seed}, job.setup.model, same)


def _batch_limits(data: Dataset) -> list[int]:
    """Return where each batch starts, and the end. The batches double until they are full."""
    fitting = max(BATCH_VALUES // math.prod(data.shape), FEWEST_IN_BATCH)
    full = min(2 ** (fitting.bit_length() - 1), MOST_IN_BATCH)
    first = min(full // FEWEST_IN_BATCH, FEWEST_IN_BATCH)
    doubling = (first * 2**power for power in range((full // first).bit_length() - 1))
    starts = [0, *doubling, *range(full, len(data), full)]
    return [*(start for start in starts if start < len(data)), len(data)]


def _random_order(data: Dataset, random_seed: int) -> Array:
    """Return the rows in a random order. Within a batch they ascend, which is faster to read."""
    order = np.random.default_rng(random_seed).permutation(len(data))
    return np.concatenate([np.sort(order[a:b]) for a, b in pairwise(_batch_limits(data))])


def _measure(
    job: StressJob,
    store: StressStore,
    budget: Budget,
    pool: "WorkerPool | None",
    progress_bar: ProgressBar,
) -> str:
    """Run and store what is still to do, and return the stop reason."""
    shown = Budget(budget.remaining, max_steps=len(job.names) * len(job.answers))
    for seeds, name, measured in _results(job, _batches(job, store, budget), budget, pool):
        # After a batch that ran out of time, a worker's later ones would leave a gap.
        if measured is not None and store.done[name] == seeds.position:
            store.add(seeds, name, measured)
        shown.steps = sum(store.done.values())
        progress_bar(shown, [], store.failures)
    if all(inputs == len(job.answers) for inputs in store.done.values()):
        return "complete"
    return "budget" if budget.expired else budget.stop_reason or "budget"


def _batches(job: StressJob, store: StressStore, budget: Budget) -> Iterator[tuple[Seeds, str]]:
    """Yield each batch with each condition that it has yet to be run under, within the budget."""
    data = job.setup.data
    names = sorted(job.names, key=lambda name: (name in CORRUPTIONS, _slowness(name)))
    for start, stop in pairwise(_batch_limits(data)):
        if not (missing := [name for name in names if store.done[name] <= start]):
            continue
        if budget.stop_reason:
            return
        budget.steps += 1
        rows = store.order[start:stop]
        codes = None if job.region is None else code_array(job.region.codes[rows])
        batch, can_fail = data.model_rows(rows), store.can_fail[rows]
        seeds = Seeds(start, rows, batch, codes, job.expected[rows], can_fail)
        for name in missing:
            if budget.expired:
                return
            yield seeds, name


def _slowness(name: str) -> int:
    return SLOWEST.index(name) if name in SLOWEST else -1


def _results(
    job: StressJob,
    batches: Iterator[tuple[Seeds, str]],
    budget: Budget,
    pool: "WorkerPool | None",
) -> Iterator[tuple[Seeds, str, Measured | None]]:
    """Yield the result of each batch in order, from the workers if there are any."""
    model = job.setup.model
    if job.conditions is None:
        return
    first_inputs = job.setup.data.model_batch(0, min(PROBES, model.batch_size))
    bench = Bench(model, job.conditions, model.original_scores(first_inputs))
    # A model that answers with names numbers them as they come, which only one process can do.
    if pool is None or (model.link == LABELS and model.class_names):
        for seeds, name in batches:
            yield seeds, name, measure_batch(bench, {}, seeds, name, budget.remaining)
        return
    with budget.limit.paused():
        pool.send(bench)
    running: dict[tuple[int, str], Seeds] = {}

    def next_batch() -> tuple[tuple[int, str], tuple[Seeds, str, TimeLeft]] | None:
        for seeds, name in batches:
            running[seeds.position, name] = seeds
            return (seeds.position, name), (seeds, name, TimeLeft(budget.remaining))
        return None

    for key, measured in pool.map(measure_batch, next_batch, per_worker=2, in_order=True):
        yield running.pop(key), key[1], measured
