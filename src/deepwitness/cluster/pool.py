"""The Dask workers of one job, which run tasks on *shards*: parts of the job's work.

Dask places and retries the tasks. A shard prefers the worker that had it before, for its cache.
"""

import logging
import pickle
import queue
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import dask.config
import distributed
import numpy as np

from deepwitness.cluster.arguments import AllRows, DataRows, FilesUnseen
from deepwitness.cluster.local import local_cluster
from deepwitness.cluster.parcels import Parcel, Task, pack, perform, user_folders
from deepwitness.core.errors import InputError, first_line

CONNECT_SECONDS = 4
PATIENCE = 60
"""How many seconds to wait for a cluster that has no workers."""
CENSUS_SECONDS = 1.0
"""The scheduler is asked for the list of workers at most this often."""
MOST_TASKS_PER_SECOND = 50
"""A task costs the coordinator some milliseconds, so it is given no more of them than this."""
NO_POLLING = {"distributed.client.scheduler-info-interval": "24h"}
"""Otherwise Dask's client keeps fetching a description of the cluster, which nothing here reads."""
LOG = logging.getLogger(__name__)


@dataclass
class _Order:
    """A task that has been started, and whose result has not been collected."""

    task: Task
    arguments: tuple[Any, ...]
    future: Any = None
    sent_bytes: int = 0
    ordered: float = field(default_factory=time.monotonic)


class WorkerPool:
    """Sends a job's set-up to the workers once, and then maps tasks over shards."""

    def __init__(self, client: Any, expected: int) -> None:
        """`expected` is the number of workers to wait for at the start."""
        self._client, self._expected, self._parcel = client, expected, None
        self._running: dict[Hashable, _Order] = {}
        self._homes: dict[Hashable, str] = {}
        """For each task's tag, the address of the worker that it prefers."""
        self._load: Counter[str] = Counter()
        self._ended: queue.SimpleQueue[Hashable] = queue.SimpleQueue()
        self._received: dict[Hashable, tuple[Any, float]] = {}
        self._addresses: list[str] = []
        self._next_census = 0.0
        self._rows: Any = None
        self._data_reference: Any = None
        self._data_copy: Any = None
        self._without_files: set[str] = set()
        self.last_seconds = 0.0
        """How long the task that was collected last took its worker."""

    @property
    def size(self) -> int:
        """Return the current number of workers, which may come and go."""
        return len(self._workers())

    @property
    def shortest_task(self) -> float:
        """Return for how many seconds a task should last, so that the coordinator keeps up."""
        return self.size / MOST_TASKS_PER_SECOND

    @property
    def busy(self) -> int:
        """Return the number of tasks that are running or queued."""
        return len(self._running)

    @property
    def reads_files(self) -> bool:
        """Return whether the workers read the data themselves, as far as is known yet."""
        return self._data_reference is not None and not self._without_files

    def shares(self, rows: Any) -> bool:
        return rows is self._rows

    def wait(self) -> list[str]:
        """Wait for the expected workers, and return their addresses."""
        self._next_census = 0.0
        return self._workers(self._expected)

    def send(self, contents: Any) -> None:
        """Send the set-up that every task is handed, and wait until each worker has loaded it."""
        workers, local_version = self.wait(), version("deepwitness")
        with self._talking(), warnings.catch_warnings(action="ignore", category=UserWarning):
            worker_versions = self._client.run(version, "deepwitness", on_error="return")
            if lacking := [
                worker
                for worker, installed in worker_versions.items()
                if installed != local_version
            ]:
                raise InputError(
                    f"the worker at {lacking[0]} lacks deepwitness {local_version}.\n"
                    "Install it there."
                )
        self._parcel = self._share(contents)
        for worker in workers:
            self.submit(worker, _nothing)
        while self.busy:
            self.collect()

    def share_data(self, rows: Any, reference: Callable[[], Any] | None) -> None:
        """Name the rows that `DataRows` and `AllRows` stand for.

        On a worker, `reference` opens the same rows or raises an error.
        """
        self._rows, self._data_reference, self._data_copy = rows, None, None
        self._without_files.clear()
        if reference is not None:
            with suppress(InputError):  # A model's own way of resizing pictures may not travel.
                self._data_reference = self._share(reference)

    def map(
        self,
        task: Task,
        next_shard: Callable[[], tuple[Any, tuple[Any, ...]] | None],
        *,
        per_worker: int = 1,
        in_order: bool = False,
        on_result: Callable[[Any, Any], None] = lambda *_: None,
    ) -> Iterator[tuple[Any, Any]]:
        """Run a task on shards, and yield each shard's key and result.

        Whenever a worker is free, `next_shard` is asked for a key and the task's arguments. It
        returns None if it has nothing to hand out now, and the map ends once nothing is running
        either. `on_result` sees a result before the free worker gets its next shard.
        """

        def hand_out() -> None:
            capacity = per_worker * self.size
            while self.busy < capacity and (shard := next_shard()) is not None:
                self.submit(shard[0], task, *shard[1])

        hand_out()
        while self.busy:
            key, result = self.collect(oldest=in_order)
            on_result(key, result)
            hand_out()
            yield key, result

    def submit(self, tag: Hashable, task: Task, *arguments: Any) -> None:
        """Start a task on the worker that had this tag before, or else on the least busy one."""
        workers = self._workers()
        if self._homes.get(tag) not in workers:
            self._homes[tag] = min(workers, key=self._load.__getitem__)
        self._running[tag] = _Order(task, arguments)
        self._start(tag, sends_rows=self._homes[tag] in self._without_files)

    def collect(self, oldest: bool = False) -> tuple[Any, Any]:
        """Wait for the next task to end, or for the `oldest`, and return its tag and result."""
        candidates = self._running if oldest else self._received
        while not self._received or (tag := next(iter(candidates))) not in self._received:
            self._receive()
        del self._running[tag]
        result, self.last_seconds = self._received.pop(tag)
        if isinstance(result, InputError):
            raise result
        return tag, result

    def _share(self, contents: Any) -> Any:
        """Return the future of a parcel, which the workers fetch from each other."""
        packed = pack(contents)
        LOG.debug("shared %d bytes", len(packed))
        with self._talking(), warnings.catch_warnings(action="ignore", category=UserWarning):
            # Unlike scattered data, a task's result is made again if all its holders die.
            return self._client.submit(Parcel, packed, user_folders(), pure=False)

    def _start(self, tag: Hashable, sends_rows: bool) -> None:
        order, home, data = self._running[tag], self._homes[tag], None
        arguments = list(order.arguments)
        for index, argument in enumerate(arguments):
            if not isinstance(argument, DataRows | AllRows):
                continue
            if self._data_reference is not None and not sends_rows:
                data = self._data_reference
            elif isinstance(argument, DataRows):
                arguments[index] = argument.pick(self._rows)
            else:
                if self._data_copy is None:
                    self._data_copy = self._share(partial(np.asarray, self._rows[: argument.rows]))
                data = self._data_copy
        packed = pack((order.task, arguments))
        order.sent_bytes += len(packed)
        placement = {"workers": [home], "allow_other_workers": True}
        with self._talking(), warnings.catch_warnings(action="ignore", category=UserWarning):
            order.future = self._client.submit(
                perform, self._parcel, data, packed, order.ordered, pure=False, **placement
            )
        order.future.add_done_callback(lambda _: self._ended.put(tag))
        self._load[home] += 1

    def _receive(self) -> None:
        """Wait a while for tasks to end, and fetch all their results in one exchange."""
        with self._talking():
            try:
                tags = [self._ended.get(timeout=1)]
            except queue.Empty:
                self._workers()  # This raises an error if all workers are gone for good.
                return
            while not self._ended.empty():
                tags.append(self._ended.get())
            replies = self._client.gather([self._running[tag].future for tag in tags])
        for tag, reply in zip(tags, replies, strict=True):
            order, result = self._running[tag], pickle.loads(reply.packed)
            order.future = None
            self._load[self._homes[tag]] -= 1
            if isinstance(result, FilesUnseen):
                self._without_files.add(result.worker)
                self._start(tag, sends_rows=True)
                continue
            self._received[tag] = result, reply.seconds
            LOG.debug(
                "%s was sent %d bytes, returned %d, and took %f s of a worker's CPU",
                *(order.task.__name__, order.sent_bytes, len(reply.packed), reply.cpu_seconds),
            )

    def _workers(self, least: int = 1) -> list[str]:
        """Wait until there are at `least` this many workers, and return their addresses."""
        if time.monotonic() < self._next_census:
            return self._addresses
        end = time.monotonic() + PATIENCE
        with self._talking():
            while len(workers := sorted(self._client.nthreads())) < least:
                if time.monotonic() > end:
                    raise InputError(
                        f"the cluster has had too few workers for {PATIENCE} s.\n"
                        "Start some; --resume continues a suite."
                    )
                time.sleep(0.05)
        self._addresses, self._next_census = workers, time.monotonic() + CENSUS_SECONDS
        return workers

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """Turn a lost scheduler or dying workers into a message for the user."""
        remedy = "--resume continues the suite."
        try:
            if self._client.status != "running":
                raise ConnectionError("it does not answer")
            yield
        except distributed.KilledWorker:
            raise InputError(
                f"several workers died on one task.\nGive them more memory; {remedy}"
            ) from None
        except (OSError, CancelledError) as error:
            raise InputError(f"the scheduler was lost ({first_line(error)}).\n{remedy}") from None


def _nothing(*_: Any) -> None:
    pass


@contextmanager
def connect(scheduler: str | None, workers: int) -> Iterator[WorkerPool]:
    """Yield the workers of that scheduler, or else start this many local ones."""
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(local_cluster(workers))
        try:
            with dask.config.set(NO_POLLING):
                client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as error:  # Whatever listens there may answer anything.
            raise InputError(
                f"no Dask scheduler answers at {address} ({first_line(error)}).\n"
                "Give its address as tcp://HOST:PORT, or pass --workers to start a local one."
            ) from None
        try:
            yield WorkerPool(client, workers)
        finally:
            with suppress(OSError):
                client.close()
