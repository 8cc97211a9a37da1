"""Getting a job's data to Dask workers, which are handed its rows apart from the rest of it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.data.dataset import Dataset
from deepwitness.data.references import reference_to

if TYPE_CHECKING:
    from deepwitness.cluster.pool import WorkerPool


def share_data(pool: "WorkerPool", data: Dataset) -> None:
    """Let the pool's tasks ask for rows of this data."""
    if not pool.shares(data.raw):
        pool.share_data(data.raw, reference_to(data.raw))


def without_rows(data: Dataset) -> Dataset:
    """Return what a worker needs to turn rows of the data into inputs."""
    unneeded: dict[str, Any] = dict.fromkeys(
        ["labels", "frames", "source_rows", "train", "read_ignored"]
    )
    raw = np.zeros((0, *data.shape), data.raw.dtype)
    return replace(data, raw=raw, count=0, context={}, files=[], **unneeded)


def with_rows(data: Dataset, rows: Array, context: NamedArrays) -> Dataset:
    return replace(data, raw=rows, count=len(rows), context=context)
