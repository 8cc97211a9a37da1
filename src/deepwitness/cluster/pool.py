"""The Dask workers of one job, which run tasks on *shards*: parts of the job's work.

Dask places and retries the tasks. A shard prefers the worker that had it before, for its cache.
"""

import logging
import pickle
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import distributed

from deepwitness.cluster.local import local_cluster
from deepwitness.cluster.parcels import Parcel, Task, pack, perform, user_folders
from deepwitness.core.errors import InputError, first_line

CONNECT_SECONDS = 4
PATIENCE = 60
"""How many seconds to wait for a cluster that has no workers."""
LOG = logging.getLogger(__name__)


class WorkerPool:
    """Sends a job's set-up to the workers once, and then maps tasks over shards."""

    def __init__(self, client: Any, expected: int) -> None:
        """`expected` is the number of workers to wait for at the start."""
        self._client, self._expected, self._parcel = client, expected, None
        self._running: dict[Hashable, Any] = {}
        self._homes: dict[Hashable, str] = {}
        """For each task's tag, the address of the worker that it prefers."""
        self._task_ended = threading.Event()

    @property
    def size(self) -> int:
        """Return the current number of workers, which may come and go."""
        return len(self._workers())

    @property
    def busy(self) -> int:
        """Return the number of tasks that are running or queued."""
        return len(self._running)

    def wait(self) -> list[str]:
        """Wait for the expected workers, and return their addresses."""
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
            # Unlike scattered data, a task's result is made again if all its holders die.
            packed = pack(contents)
            self._parcel = self._client.submit(Parcel, packed, user_folders(), pure=False)
        LOG.debug("shared %d bytes", len(packed))
        for worker in workers:
            self.submit(worker, _nothing)
        while self.busy:
            self.collect()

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
        workers, load = self._workers(), Counter(self._homes[running] for running in self._running)
        home = self._homes.get(tag)
        home = self._homes[tag] = home if home in workers else min(workers, key=load.__getitem__)
        order = pack((task, arguments))
        LOG.debug("sent %d bytes", len(order))
        with self._talking(), warnings.catch_warnings(action="ignore", category=UserWarning):
            self._running[tag] = self._client.submit(
                perform, self._parcel, order, pure=False, workers=[home], allow_other_workers=True
            )
        self._running[tag].add_done_callback(lambda _: self._task_ended.set())

    def collect(self, oldest: bool = False) -> tuple[Any, Any]:
        """Wait for the next task to end, or for the `oldest`, and return its tag and result."""
        tags = [*self._running][: 1 if oldest else None]
        with self._talking():
            while not (ended := [tag for tag in tags if self._running[tag].done()]):
                if not self._task_ended.wait(1):
                    self._workers()  # This raises an error if all workers are gone for good.
                self._task_ended.clear()
            packed = self._running.pop(ended[0]).result()
        LOG.debug("received %d bytes", len(packed))
        if isinstance(result := pickle.loads(packed), InputError):
            raise result
        return ended[0], result

    def _workers(self, least: int = 1) -> list[str]:
        """Wait until there are at `least` this many workers, and return their addresses."""
        end = time.monotonic() + PATIENCE
        with self._talking():
            while len(workers := sorted(self._client.nthreads())) < least:
                if time.monotonic() > end:
                    raise InputError(
                        f"the cluster has had too few workers for {PATIENCE} s.\n"
                        "Start some; --resume continues a suite."
                    )
                time.sleep(0.05)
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
