"""A local Dask cluster that listens on loopback only. Run as a program, this file is one of its
workers.

Dask's own way to start workers imports the main module again, which would rerun a user's script.
The *coordinator* is the process that the user started.
"""

import asyncio
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import distributed
import torch

HOST = "127.0.0.1"
NO_DASHBOARD: dict[str, Any] = {"dashboard": False, "dashboard_address": f"{HOST}:0"}


@contextmanager
def local_cluster(workers: int) -> Iterator[str]:
    """Start the cluster, and yield its scheduler's address. The workers divide this process's
    threads among them."""
    threads = str(max(torch.get_num_threads() // workers, 1))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": threads}
    options = {"host": HOST, "scheduler_kwargs": NO_DASHBOARD, "silence_logs": logging.CRITICAL}
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        cluster = stack.enter_context(distributed.LocalCluster(n_workers=0, **options))
        command = [sys.executable, "-m", __name__, cluster.scheduler_address, threads, scratch]
        for _ in range(workers):
            # Ctrl-C is for the coordinator alone, and standard output for its result.
            worker = subprocess.Popen(command, env=environment, stdout=2, start_new_session=True)
            stack.callback(worker.wait)
            stack.callback(worker.kill)
        yield cluster.scheduler_address


async def _serve(address: str, threads: str, scratch: str) -> None:
    options: dict[str, Any] = {
        "nthreads": int(threads),
        "local_directory": scratch,
        "memory_limit": 0,
    }
    worker = await distributed.Worker(
        address, host=HOST, death_timeout=30, **options, **NO_DASHBOARD
    )
    # If the coordinator is killed, no task is worth waiting for.
    while worker.status.name in ("running", "paused"):
        await asyncio.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    asyncio.run(_serve(*sys.argv[1:]))
