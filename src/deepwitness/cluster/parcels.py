"""Pickling what the user's process sends to Dask workers, and running a task on a worker."""

import io
import math
import pickle
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from distributed import get_worker

from deepwitness.cluster.arguments import AllRows, DataRows, FilesUnseen, TimeLeft
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.precision import plain_torch
from deepwitness.core.user_function import MODULE_PREFIX

_ONE_TASK_AT_A_TIME = threading.Lock()
"""A model is not known to be safe in several threads, so a task has its worker to itself."""


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        """Send a class or function from a user's `file.py` as the text of that file."""
        if isinstance(item, type | FunctionType) and str(item.__module__).startswith(MODULE_PREFIX):
            home, name = item.__module__, item.__qualname__
            if getattr(sys.modules.get(home), name, None) is item:
                file = Path(vars(sys.modules[home])["__file__"])
                return _defined, (home, file, file.read_bytes(), name)
        return super().reducer_override(item)


def pack(contents: Any) -> bytes:
    """Pickle something for a worker."""
    try:
        _Packer(stream := io.BytesIO()).dump(contents)
    except Exception as error:  # The user's objects may raise anything.
        raise InputError(
            f"the model, or a function of yours, cannot be sent to workers ({first_line(error)}).\n"
            "Give the model as a file, or as a function in file.py; or run without workers."
        ) from None
    return stream.getvalue()


def _defined(module: str, file: Path, text: bytes, name: str) -> Any:
    """Return the class or function of this name, from the text of a user's file."""
    return getattr(_module(module, file, text), name)


@cache
def _module(name: str, file: Path, text: bytes) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(text, file, "exec"), vars(module))
    return module


def user_folders() -> list[str]:
    """Return the folders from which the user's files import their neighbours."""
    modules = (module for name, module in [*sys.modules.items()] if name.startswith(MODULE_PREFIX))
    return [*{str(Path(vars(module)["__file__"]).resolve().parent) for module in modules}]


@dataclass
class Parcel:
    """What all tasks of a job share, such as its set-up. Dask brings it to each worker once, and
    frees it later."""

    packed: bytes
    folders: list[str]
    cache: dict[Any, Any] = field(default_factory=dict)
    """A cache that tasks leave for later ones on the same worker. It may vanish at any time."""
    _clock_offset: float = math.inf
    """How far this worker's clock is ahead of the user's, as the promptest task has shown it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.packed, self.folders)

    def seconds_since(self, ordered: float) -> float:
        """Return how long ago the clock of the user's process showed this time."""
        offset = time.monotonic() - ordered
        self._clock_offset = min(self._clock_offset, offset)
        return offset - self._clock_offset

    def contents(self) -> Any:
        if Parcel not in self.cache:
            sys.path += [folder for folder in self.folders if folder not in sys.path]
            try:
                self.cache[Parcel] = pickle.loads(self.packed)
            except Exception as error:  # The user's code may raise anything.
                raise InputError(
                    f"a worker cannot load the model ({first_line(error)}).\n"
                    "Install the same packages on the workers."
                ) from None
        return self.cache[Parcel]


Task = Callable[..., Any]
"""A task takes the parcel's contents, the worker's cache, and then its own arguments."""


class Reply(NamedTuple):
    packed: bytes
    """The task's pickled result, or an `InputError` or `FilesUnseen` in its place."""
    seconds: float
    cpu_seconds: float


def perform(parcel: Parcel, data: Parcel | None, packed_task: bytes, ordered: float) -> Reply:
    """Run a pickled task on a worker. `data` holds a function that returns all rows of the data.

    The task was `ordered` at this time, by the clock of the user's process.
    """
    with _ONE_TASK_AT_A_TIME, plain_torch():
        torch.set_num_threads(get_worker().state.nthreads)
        started, cpu_started = time.perf_counter(), time.process_time()
        try:
            packed = pickle.dumps(_result_of(parcel, data, packed_task, ordered))
        except InputError as error:  # Dask would log it as a fault.
            packed = pickle.dumps(error)
        return Reply(packed, time.perf_counter() - started, time.process_time() - cpu_started)


def _result_of(parcel: Parcel, data: Parcel | None, packed_task: bytes, ordered: float) -> Any:
    delay, contents = parcel.seconds_since(ordered), parcel.contents()
    task, arguments = pickle.loads(packed_task)
    arguments = [
        max(argument.seconds - delay, 0) if isinstance(argument, TimeLeft) else argument
        for argument in arguments
    ]
    if data is not None:
        try:
            arguments = [_with_rows(argument, data) for argument in arguments]
        except Exception:  # If the data itself is at fault, the user's process finds that out.
            return FilesUnseen(get_worker().address)
    return task(contents, parcel.cache, *arguments)


def _with_rows(argument: Any, data: Parcel) -> Any:
    if not isinstance(argument, DataRows | AllRows):
        return argument
    if AllRows not in data.cache:
        data.cache[AllRows] = data.contents()()
    rows = data.cache[AllRows]
    return argument.pick(rows) if isinstance(argument, DataRows) else rows
