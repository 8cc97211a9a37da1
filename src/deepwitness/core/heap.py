"""Control of the process's memory, where the defaults of Python or the C library cost too much."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def trim() -> None:
    """Give free memory back to the system, on Linux.

    The GNU C library keeps the holes that batches of changing sizes leave in its heap, so a long
    run would seem to grow.
    """
    if sys.platform == "linux" and (release := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        release(0)


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector while many lasting objects are made, since they would set off
    full collections."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
