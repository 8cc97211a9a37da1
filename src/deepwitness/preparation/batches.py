"""Running a data set through a model, a few batches ahead of whoever reads the traces.

A *trace* holds the activations and scores of one batch. The model that runs may be deepwitness's
own graph of the user's *original*, whose scores can differ from it by rounding.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager

import numpy as np
import torch

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.model import Access
from deepwitness.core.tolerances import MARGIN, score_sizes
from deepwitness.core.trace import Trace
from deepwitness.data.dataset import Dataset
from deepwitness.models.views.black_box import LoadedModel

WORKERS = 2
FEWEST_BATCHES = 8
"""Fewer batches than this are not worth starting threads for."""


def batch_for(model: LoadedModel, data: Dataset, start: int) -> Batch:
    """Return the batch that begins at a row, on the model's device.

    Training data may have axes of size 1 that the model's own data lacks, so it is reshaped.
    """
    batch = data.model_batch(start, start + model.batch_size)
    inputs = batch.inputs.view(-1, *model.preprocessing.data_shape)
    return batch.with_inputs(inputs).to(model.device.home)


def streaming(
    model: LoadedModel, data: Dataset, first: int = 0
) -> AbstractContextManager[Iterator[tuple[int, Trace]]]:
    """Provide an iterator over the batches in order, each as its first row's index and its trace.

    If the traces do not fit the memory, it goes on with batches of half the size.
    """

    def traces(next_row: int) -> Generator[tuple[int, Trace], None, None]:
        while next_row < len(data):
            try:
                with _running_ahead(model, data, next_row) as batches:
                    for start, trace in batches:
                        next_row = start + len(trace)
                        yield start, trace
            except Exception as error:
                model.device.halve_batches(error)

    return closing(traces(first))


@contextmanager
def _running_ahead(
    model: LoadedModel, data: Dataset, first: int
) -> Iterator[Iterator[tuple[int, Trace]]]:
    """Yield an iterator over batches of the model's present size.

    Criteria work on one core, so the cores are divided between two threads that keep running the
    model meanwhile. Only our own graph is known to be safe to run in several threads.
    """
    size, threads = model.batch_size, torch.get_num_threads()
    starts = range(first, len(data), size)
    batches = ((start, batch_for(model, data, start)) for start in starts)
    if Access.GRAPH not in model.access or threads < WORKERS or len(starts) < FEWEST_BATCHES:
        yield ((start, model.run(inputs)) for start, inputs in batches)
        return

    def ahead(pool: ThreadPoolExecutor) -> Iterator[tuple[int, Trace]]:
        running: deque[tuple[int, Future[Trace]]] = deque()
        for start, inputs in batches:
            running.append((start, pool.submit(model.run, inputs)))
            if len(running) > WORKERS:
                yield running[0][0], running.popleft()[1].result()
        while running:
            yield running[0][0], running.popleft()[1].result()

    torch.set_num_threads(threads // WORKERS)
    try:
        with ThreadPoolExecutor(WORKERS) as pool:
            yield ahead(pool)
    finally:
        torch.set_num_threads(threads)


def answers_of(model: LoadedModel, trace: Trace) -> Array:
    """Return the answers for a trace. Where two classes nearly tie, the original model decides."""
    assert trace.scores is not None
    scores = to_numpy(trace.scores)
    answers = model.task.answers(scores)
    if not model.task.has_classes:
        return answers
    second, first = np.partition(scores, -2)[:, -2:].T
    # Too wide a margin only costs a run of the original, so the batch's mean size counts too.
    sizes = score_sizes(scores)
    margins = 10 * MARGIN * np.maximum(sizes, max(sizes.mean(), 0.01))
    close = first <= second + margins + 2 * model.difference
    if model.link == "sigmoid" and model.outputs > 1:  # Several may round to 0, or to 1.
        close |= (second > 5) | (first < -5)
    if len(rows := np.flatnonzero(close)):
        answers[rows] = model.original_answers(trace.batch[rows])
    return answers
