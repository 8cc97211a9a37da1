"""A job's workers. Dask places and repeats the tasks; this says which worker is preferred."""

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
"""In seconds, for a cluster that has no workers."""
LOG = logging.getLogger(__name__)


class WorkerPool:
    def __init__(self, client: Any, expected: int) -> None:
        """So many workers are waited for at the start."""
        self._client, self._expected, self._parcel = client, expected, None
        self._running: dict[Hashable, Any] = {}
        self._homes: dict[Hashable, str] = {}
        self._news = threading.Event()

    @property
    def size(self) -> int:
        """Workers may come and go."""
        return len(self._workers())

    @property
    def busy(self) -> int:
        return len(self._running)

    def wait(self) -> list[str]:
        """For the workers that are expected."""
        return self._workers(self._expected)

    def send(self, contents: Any) -> None:
        """What every task is handed. It returns when each worker has loaded that."""
        workers, ours = self.wait(), version("deepwitness")
        with self._talking(), warnings.catch_warnings(action="ignore", category=UserWarning):
            theirs = self._client.run(version, "deepwitness", on_error="return")
            if lacking := [worker for worker, own in theirs.items() if own != ours]:
                raise InputError(
                    f"the worker at {lacking[0]} lacks deepwitness {ours}.\nInstall it there."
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
        """To the worker that had this tag before, or else the least busy one."""
        workers, load = self._workers(), Counter(self._homes[own] for own in self._running)
        home = self._homes.get(tag)
        home = self._homes[tag] = home if home in workers else min(workers, key=load.__getitem__)
        order = pack((task, arguments))
        LOG.debug("sent %d bytes", len(order))
        with self._talking(), warnings.catch_warnings(action="ignore", category=UserWarning):
            self._running[tag] = self._client.submit(
                perform, self._parcel, order, pure=False, workers=[home], allow_other_workers=True
            )
        self._running[tag].add_done_callback(lambda _: self._news.set())

    def collect(self, oldest: bool = False) -> tuple[Any, Any]:
        """The tag and result of the next task that ends, or of the `oldest`."""
        tags = [*self._running][: 1 if oldest else None]
        with self._talking():
            while not (ended := [tag for tag in tags if self._running[tag].done()]):
                if not self._news.wait(1):
                    self._workers()
                self._news.clear()
            packed = self._running.pop(ended[0]).result()
        LOG.debug("received %d bytes", len(packed))
        if isinstance(result := pickle.loads(packed), InputError):
            raise result
        return ended[0], result

    def _workers(self, least: int = 1) -> list[str]:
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
    """Of that scheduler, or else of a local cluster. It begins once there are so many workers."""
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
