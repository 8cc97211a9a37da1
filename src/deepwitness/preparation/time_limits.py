"""Starting the clock of `--budget`, and fitting a job's inputs and batches to it.

Before any search, every input is run twice and stored. If that alone would take most of the budget,
the job gets a random *sample* of the inputs, and the others count as not run.
"""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.gallery_task import GalleryTask
from deepwitness.core.model import Access
from deepwitness.core.source_rows import inputs_not_run
from deepwitness.core.time_limit import TimeLimit
from deepwitness.models.loader import sample_count
from deepwitness.models.probing import PROBES
from deepwitness.models.views.links import LABELS
from deepwitness.options.search import LimitOptions
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.worker_speed import WorkerSpeed, measure_workers
from deepwitness.suite.codec import encode_inputs
from deepwitness.suite.reader import Suite

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool

MOST_SHARE, MOST_SECONDS = 0.6, 2.0
"""All inputs are taken if that needs no more than this share of the budget, or these seconds."""
SAMPLE_SHARE, SAMPLE_SECONDS = 0.3, 1.0
"""Otherwise the sample is sized to need this share, or these seconds if that is more."""
STEP_SHARE, STEP_SECONDS = 0.04, 0.5
"""A step on one batch is to take at most this share of the budget, or these seconds."""
PASSES_PER_STEP = 3
LARGEST_BATCH = 512
TIMING_SECONDS = 0.25
"""No input is left out on the strength of a shorter measurement than this."""
BOOKKEEPING = 1.25
"""Storing inputs takes about this many times as long as running and encoding them."""
RECORD_SECONDS = 1e-4
"""Writing an input's record and counting it in the report take about this long, whatever it is."""
MOST_TIMINGS = 20
SLOWEST_WORKER = 16
"""Workers are not timed if the job would fit the budget though they were this many times slower."""

WorkersRun: TypeAlias = Literal["none", "a part", "all"]
"""How many of the seeds each worker runs before the first stage. For a search it runs all."""


@dataclass(frozen=True)
class Pace:
    """The seconds that one input takes."""

    one_pass: float
    """To run it in the model as a search does."""
    as_seed: float
    """To read it, run it in the original model and in ours, and store it."""
    reading: float = 0.0
    """The part of `as_seed` that goes to reading it."""

    def with_workers(self, speed: WorkerSpeed, workers_run: WorkersRun) -> "Pace":
        """Return the pace of the slower of the processes, and of all seeds that they share."""
        one_pass = self.one_pass / min(speed.each, 1)
        if workers_run == "none":
            return Pace(one_pass, self.as_seed)
        in_coordinator = RECORD_SECONDS + (0 if speed.read_files else self.reading)
        as_seed = in_coordinator + (self.as_seed - in_coordinator) / speed.together
        if workers_run == "all":
            # Half of a seed's time goes to storing it, which each worker repeats. With some options
            # the coordinator gets no help with the seeds.
            as_seed = max(as_seed + self.as_seed / 2 / speed.each, self.as_seed)
        return Pace(one_pass, as_seed)


def within_budget(
    setup: Setup,
    options: LimitOptions,
    resumed: Path | None = None,
    pool: "WorkerPool | None" = None,
    further_passes: int = 0,
    keeps_sample: bool = False,
    workers_run: WorkersRun = "none",
) -> Setup:
    """Return the set-up with a running time limit, and with the inputs that it can afford.

    A run that continues the `resumed` suite has the inputs of that, and further ones unless it
    `keeps_sample`. Checking the earlier work is a part of loading it, so the clock waits for the
    first stage. The oracle may need `further_passes` of each input.
    """
    setup = with_time_limit(setup, options, pool, resumed is not None, further_passes, workers_run)
    seconds = setup.time_limit.seconds
    if len(setup.data) * setup.seconds_per_seed <= _most_seconds(seconds):
        seconds = math.inf
    seconds = max(SAMPLE_SHARE * seconds, SAMPLE_SECONDS)
    if resumed is not None and not keeps_sample:
        return _with_sample_of(resumed, setup, _affordable(setup, seconds))
    return sampled(setup, seconds, resumed)


def with_time_limit(
    setup: Setup,
    options: LimitOptions,
    pool: "WorkerPool | None" = None,
    waits: bool = False,
    further_passes: int = 0,
    workers_run: WorkersRun = "none",
) -> Setup:
    """Return the set-up with the time limit of `--budget`, and with batches that suit that."""
    if (seconds := options.budget) is None:
        return setup
    if pool is not None:
        pool.wait()  # Starting the workers is a part of loading.
    limit = TimeLimit(seconds, waits=waits)
    limit.looks_ahead = pool is None
    pass_seconds = max(STEP_SHARE * seconds, STEP_SECONDS) / PASSES_PER_STEP
    factor = 1 + further_passes / PASSES_PER_STEP
    ample = Pace(pass_seconds / LARGEST_BATCH, _most_seconds(seconds) / factor / len(setup.data))
    if pool is not None:
        ample = Pace(ample.one_pass / SLOWEST_WORKER, ample.as_seed / SLOWEST_WORKER)

    def limit_batches(pace: Pace) -> None:
        # The size of a batch changes a search's course, and a run with a step limit must repeat.
        if options.max_steps is None and pace.one_pass > pass_seconds / LARGEST_BATCH:
            limit.most_rows = 2 ** max(math.floor(math.log2(pass_seconds / pace.one_pass)), 0)
        setup.model.device.most_inputs = limit.most_rows

    limit_batches(pace := measure_pace(setup, ample))
    if pool is not None and (pace.one_pass > ample.one_pass or pace.as_seed > ample.as_seed):
        with limit.paused():  # Most of this is loading the model on the workers.
            speed = measure_workers(pool, setup)
        if workers_run == "a part" and setup.model.link == LABELS:
            workers_run = "none"  # Only one process can number the classes of such a model.
        limit_batches(pace := pace.with_workers(speed, workers_run))
    return replace(setup, time_limit=limit, seconds_per_seed=factor * pace.as_seed)


def _most_seconds(budget: float) -> float:
    return max(MOST_SHARE * budget, MOST_SECONDS)


def measure_pace(setup: Setup, ample: Pace) -> Pace:
    """Time ever larger batches, until the pace is `ample` or a larger batch gains little."""
    started, size, rng = time.perf_counter(), 1, np.random.default_rng(0)
    best, known_classes = Pace(math.inf, math.inf), len(setup.model.class_names)
    for _ in range(MOST_TIMINGS):
        pace = _pace_of(setup, np.sort(rng.integers(len(setup.data), size=size)))
        # A model that answers with names must meet them in the same order in every run.
        del setup.model.class_names[known_classes:]
        has_gained = size < setup.model.batch_size and pace.one_pass < best.one_pass / 1.5
        faster = min(best, pace, key=lambda each: each.as_seed)
        best = replace(faster, one_pass=min(best.one_pass, pace.one_pass))
        fits = best.as_seed <= ample.as_seed
        is_settled = fits or time.perf_counter() - started >= TIMING_SECONDS
        if (fits and best.one_pass <= ample.one_pass) or (is_settled and not has_gained):
            break
        size = min(4 * size, setup.model.batch_size)
    return best


def _pace_of(setup: Setup, rows: Array) -> Pace:
    model, times = setup.model, [time.perf_counter()]
    batch = setup.data.model_rows(rows)
    encode_inputs(batch.inputs.numpy())
    times.append(time.perf_counter())
    model.predict(batch)
    times.append(time.perf_counter())
    # A black box is only ever run in its own runtime, and its calls may cost money.
    if model.access & (Access.GRADIENTS | Access.ACTIVATIONS):
        scores = model.run(batch.to(model.device.home)).scores
        assert scores is not None
        to_numpy(scores)  # This waits for an accelerator.
        times.append(time.perf_counter())
    reading, original, *ours = np.diff(times) / len(rows)
    one_pass = float(ours[0] if ours else original)
    reading = BOOKKEEPING * float(2 * reading)
    as_seed = RECORD_SECONDS + reading + BOOKKEEPING * float(original + one_pass)
    return Pace(one_pass, as_seed, reading)


def sampled(setup: Setup, seconds: float, resumed: Path | None = None) -> Setup:
    """Return the set-up with as many random inputs as can be run and stored in these seconds, or
    with those of the `resumed` suite."""
    if resumed is not None:
        return _with_sample_of(resumed, setup)
    return _only(setup, np.sort(_in_random_order(setup)[: _affordable(setup, seconds)]))


def _affordable(setup: Setup, seconds: float) -> int:
    """Return how many of the inputs can be run and stored in these seconds."""
    total, seconds = len(setup.data), max(seconds, TIMING_SECONDS)
    # An embedding is judged among those of all inputs, which another model must embed in turn.
    if total * setup.seconds_per_seed <= seconds or isinstance(setup.model.task, GalleryTask):
        return total
    return max(int(seconds / setup.seconds_per_seed), _always_taken(setup))


def _always_taken(setup: Setup) -> int:
    """Return the number of first inputs by whose answers a suite knows its model."""
    return min(PROBES, sample_count(setup.data.shape), len(setup.data))


def _in_random_order(setup: Setup) -> Array:
    """Return all rows, in the order in which samples take them."""
    first = _always_taken(setup)
    others = first + np.random.default_rng(0).permutation(len(setup.data) - first)
    return np.concatenate([np.arange(first), others])


def _with_sample_of(folder: Path, setup: Setup, further: int = 0) -> Setup:
    """Return the set-up with the sample of a suite, if it has one, and then `further` inputs."""
    with Suite(folder) as suite:
        taken = suite.data.get("source_rows") or []
        # A sample that has grown to hold all inputs still has an order of its own.
        if not inputs_not_run(suite.data) and taken == sorted(taken):
            return setup
        if suite.learned(["regions"]):
            further = 0  # A criterion's requirements are the regions of these very seeds.
    index_of = {row: index for index, row in enumerate(_source_rows(setup).tolist())}
    if not index_of.keys() >= set(taken):
        return setup  # This is other data, and the check of the resumed job says what differs.
    rows, order = np.array([index_of[row] for row in taken]), _in_random_order(setup)
    return _only(setup, np.concatenate([rows, np.sort(order[~np.isin(order, rows)][:further])]))


def _only(setup: Setup, rows: Array) -> Setup:
    if np.array_equal(rows, np.arange(len(setup.data))):
        return setup
    numbered = replace(setup, data=replace(setup.data, source_rows=_source_rows(setup)))
    return replace(numbered.taken(rows), not_run=setup.not_run + len(setup.data) - len(rows))


def _source_rows(setup: Setup) -> Array:
    rows = setup.data.source_rows
    return np.arange(len(setup.data)) if rows is None else rows
