"""One pass over the data on Dask workers, in *shards*: runs of consecutive inputs.

A shard holds whole batches, so each input runs in the same batch as it would in one process.
"""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from deepwitness.cluster.arguments import DataRows
from deepwitness.core.answers import are_finite
from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.model import Prediction
from deepwitness.core.progress import Bar, Count
from deepwitness.data.dataset import Dataset
from deepwitness.data.rows import CHUNK_BYTES, row_bytes
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.links import LABELS
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.worker_data import share_data, with_rows, without_rows
from deepwitness.suite.outputs import joined_outputs, storable_outputs

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool

FEWEST_BATCHES = 8
"""A pass over fewer batches than this is quicker without workers."""
FIRST_BATCHES = 16
"""Until it is known how long a batch takes, a shard has this many, or more with many workers."""
SHARD_SECONDS, LAST_SHARD_SECONDS = 4.0, 0.5
"""After that it is sized to last this long, or longer with many workers. The last shards are
shorter, so that the workers end together."""
LARGER_IF_READ = 4
"""A shard that a worker reads itself may have this many times the bytes of one that is sent."""
SHARDS_PER_WORKER = 2


def map_rows(
    pool: "WorkerPool",
    task: Callable[..., Any],
    arguments: Callable[[slice], tuple[Any, ...]],
    rows: range,
    batch_size: int,
    most_rows: int,
) -> Iterator[tuple[range, Any]]:
    """Run a task on shards of the rows, and yield each shard with its result, in their order."""
    start, most_batches = rows.start, max(most_rows // batch_size, 1)
    first = math.ceil(FIRST_BATCHES * max(pool.shortest_task / LAST_SHARD_SECONDS, 1))
    fewest = batches = min(first, math.ceil(len(rows) / (batch_size * pool.size)))

    def next_shard() -> tuple[range, tuple[Any, ...]] | None:
        nonlocal start
        if start >= rows.stop:
            return None
        fair_share = (rows.stop - start) // (batch_size * SHARDS_PER_WORKER * pool.size)
        size = batch_size * min(batches, max(fair_share, fewest), most_batches)
        shard = range(start, min(start + size, rows.stop))
        start = shard.stop
        return shard, arguments(slice(shard.start, shard.stop))

    def adapt(shard: range, _: Any) -> None:
        nonlocal batches, fewest
        per_second = len(shard) / batch_size / max(pool.last_seconds, 1e-6)
        batches = math.ceil(max(SHARD_SECONDS, pool.shortest_task) * per_second)
        fewest = math.ceil(max(LAST_SHARD_SECONDS, pool.shortest_task) * per_second)

    return pool.map(task, next_shard, per_worker=SHARDS_PER_WORKER, in_order=True, on_result=adapt)


def map_batches(
    pool: "WorkerPool", task: Callable[..., Any], data: Dataset, batch_size: int, first_row: int = 0
) -> Iterator[tuple[int, Any]]:
    """Run a task on shards of the data, and yield each one's first row and result, in their order.

    The task's own arguments are that first row, the shard's rows of the data, and their context.
    """

    def arguments(rows: slice) -> tuple[Any, ...]:
        context = {name: values[rows] for name, values in data.context.items()}
        return rows.start, DataRows(itemgetter(rows)), context

    share_data(pool, data)
    most_bytes = CHUNK_BYTES * (LARGER_IF_READ if pool.reads_files else 1)
    rows, most_rows = range(first_row, len(data)), most_bytes // max(row_bytes(data.raw), 1)
    for shard, result in map_rows(pool, task, arguments, rows, batch_size, most_rows):
        yield shard.start, result


def predict(setup: Setup, pool: "WorkerPool | None") -> Prediction:
    """Return what `setup.predict` does, from the workers if there are any."""
    model, data = setup.model, setup.data
    # A model that answers with names has them numbered in the order in which a process meets them.
    if pool is None or len(data) < FEWEST_BATCHES * model.batch_size or model.link == LABELS:
        return setup.predict()
    with setup.time_limit.paused():  # Loading the model on the workers is a part of start-up.
        pool.send((model, without_rows(data), len(data)))
    parts = []
    with Bar() as bar:
        for start, part in map_batches(pool, _predict, data, model.batch_size):
            parts.append(part)
            bar.move(Count("running the model", start + len(part.answers), len(data), "inputs"))
    prediction = _joined(parts)
    setup.require_finite(are_finite(prediction.answers))
    return prediction


def _predict(
    setup: tuple[LoadedModel, Dataset, int],
    _cache: dict[Any, Any],
    _start: int,
    rows: Array,
    context: NamedArrays,
) -> Prediction:
    model, empty_data, seeds = setup
    data, parts = with_rows(empty_data, rows, context), []
    for start in range(0, len(data), model.batch_size):
        part = model.predict(data.model_batch(start, start + model.batch_size))
        parts.append(Prediction(part.answers, storable_outputs(part.outputs, seeds)))
    return _joined(parts)


def _joined(parts: list[Prediction]) -> Prediction:
    answers = np.concatenate([part.answers for part in parts])
    return Prediction(answers, joined_outputs([part.outputs for part in parts]))
