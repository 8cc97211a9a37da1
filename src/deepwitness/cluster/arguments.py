"""Arguments of a task that stand for something else, which its worker fills in.

A worker reads rows of the job's data itself if it sees the very files that the user's process has
opened. Otherwise they are sent to it. In both cases the task is handed the rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class DataRows(NamedTuple):
    pick: Callable[[Any], Any]
    """Takes all rows, and returns an array of the ones that are wanted."""


class AllRows(NamedTuple):
    """Stands for the data's first rows, of which a task may read any. It may be handed more."""

    rows: int


class TimeLeft(NamedTuple):
    """Stands for what is left of these seconds when the task starts. That is less if it has been
    queued, or if it is repeated because its first worker died."""

    seconds: float


class FilesUnseen(NamedTuple):
    """The reply of a worker that could not read the rows itself."""

    worker: str
