"""Timing the workers against this process, which is their *coordinator*.

Their number says little: local ones divide this process's threads, others may have slower or faster
machines, and all may be waiting for one server.
"""

import time
from dataclasses import dataclass
from operator import itemgetter
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np

from deepwitness.cluster.arguments import DataRows
from deepwitness.core.arrays import to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.model import Access
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.worker_data import share_data

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool

TIMING_SECONDS = 0.25
MOST_TIMED_INPUTS = 32


@dataclass(frozen=True)
class WorkerSpeed:
    """How many times as fast as the coordinator the workers run the model."""

    each: float = 1.0
    together: float = 1.0
    read_files: bool = False
    """Whether they read the data themselves."""


def measure_workers(pool: "WorkerPool", setup: Setup) -> WorkerSpeed:
    """Time the model here, and then on all workers at once."""
    model, data, known_classes = setup.model, setup.data, len(setup.model.class_names)
    size = min(model.batch_size, MOST_TIMED_INPUTS)
    trial = model, data.model_rows(np.sort(np.random.default_rng(0).integers(len(data), size=size)))
    own_rate = _batches_per_second(trial)
    # A model that answers with names must meet them in the same order in every run.
    del model.class_names[known_classes:]
    share_data(pool, data)
    pool.send(trial)
    # Asking for a row shows whether a worker sees the data's files.
    tasks = ((object(), (DataRows(itemgetter(slice(1))),)) for _ in range(pool.size))
    replies = pool.map(_batches_per_second, lambda: next(tasks, None))
    speeds = [rate / own_rate for _, rate in replies]
    return WorkerSpeed(median(speeds), sum(speeds), pool.reads_files)


def _batches_per_second(trial: tuple[LoadedModel, Batch], *_: Any) -> float:
    """Return how often a second this process can run the batch as it runs seeds."""
    _run(*trial)  # The first pass is slower.
    started, batches = time.perf_counter(), 0
    while not batches or time.perf_counter() < started + TIMING_SECONDS:
        _run(*trial)
        batches += 1
    return batches / (time.perf_counter() - started)


def _run(model: LoadedModel, batch: Batch) -> None:
    model.predict(batch)
    if model.access & (Access.GRADIENTS | Access.ACTIVATIONS):
        scores = model.run(batch.to(model.device.home)).scores
        assert scores is not None
        to_numpy(scores)  # This waits for an accelerator.
