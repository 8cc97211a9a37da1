"""Running a data set through a model, a few batches ahead of whoever reads the traces."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.model import Access
from deepwitness.core.tolerances import MARGIN, score_sizes
from deepwitness.core.trace import Trace
from deepwitness.data.dataset import Dataset
from deepwitness.models.views.black_box import LoadedModel

WORKERS = 2
FEWEST_BATCHES = 8


@contextmanager
def streaming(
    model: LoadedModel, data: Dataset, first: int = 0
) -> Iterator[Iterator[tuple[int, Trace]]]:
    """Yield an iterator over the batches in order, each as the index of its first input and its
    trace.

    Criteria work on one core, so the cores are divided between two threads that keep running the
    model meanwhile. Only our own graph is known to be safe to run in several threads.
    """
    size, threads = model.batch_size, torch.get_num_threads()
    starts, shape = range(first, len(data), size), (-1, *model.preprocessing.data_shape)
    batches = ((start, data.batch(start, start + size).reshape(shape)) for start in starts)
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
    """Return the answers for a trace. Where two classes are nearly tied, the original model
    decides."""
    assert trace.inputs is not None
    assert trace.scores is not None
    answers = model.task.answers(trace.scores.numpy())
    if not model.task.has_classes:
        return answers
    scores = trace.scores.numpy()
    second, first = np.partition(scores, -2)[:, -2:].T
    # Too wide a margin only costs a run of the original, so the batch's mean size counts too.
    sizes = score_sizes(scores)
    margins = 10 * MARGIN * np.maximum(sizes, max(sizes.mean(), 0.01))
    close = first <= second + margins + 2 * model.difference
    if model.link == "sigmoid" and model.outputs > 1:  # Several may round to 0, or to 1.
        close |= (second > 5) | (first < -5)
    if len(rows := np.flatnonzero(close)):
        answers[rows] = model.original_answers(trace.inputs[rows])
    return answers
