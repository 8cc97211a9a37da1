"""The child process. It answers pickled requests, so that the user's function can hang or crash."""

import marshal
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.programs.generation.kinds import Source, Variables
from deepwitness.programs.generation.loader import load
from deepwitness.programs.generation.messages import Arguments, Job, Outcome, Signature
from deepwitness.programs.generation.subject import Late, Subject
from deepwitness.programs.runtime.recorder import Mark, Recorder
from deepwitness.programs.symbolic import path
from deepwitness.programs.symbolic.numbers import Float, Int
from deepwitness.programs.symbolic.text import Str

MEMORY = 2**31
"""What calls may take beyond the loaded module, in bytes."""


class _Symbols(Source):
    def scalar(self, name: str, sort: str) -> Any:
        value = super().scalar(name, sort)
        if sort == "str":
            return Str.argument(value, name)
        return (Float if sort == "float" else Int)(value, ("var", name, sort))


class Server:
    def open(self, job: Job) -> Iterator[Signature]:
        self._job, self._recorder = job, Recorder(job.plan, lambda mark: None)
        code = self._recorder.bind(marshal.loads(job.code), job.file, job.file)
        self._plain = Subject(job, load(job.file, code))
        self._symbolic: Subject | None = None
        _limit_memory()
        yield self._plain.signature

    def run(self, batch: list[Arguments], seconds: float) -> Iterator[Outcome]:
        """It ends at the first that is late."""
        for arguments in batch:
            started = time.perf_counter()
            try:
                with _within(seconds):
                    outcome = self._plain.run(arguments, self._marks)
            except Late as error:
                outcome = Outcome(marks=self._marks(), failure=self._plain.hang(error, seconds))
            yield replace(outcome, seconds=time.perf_counter() - started)
            if not outcome.ends:
                return

    def trace(self, variables: Variables, seconds: float) -> Iterator[path.Trace]:
        signature, ending = self._plain.signature, None
        try:
            self._symbolic = self._symbolic or Subject.symbolic(self._job, signature)
        except InputError:
            yield path.Trace(gaps=["the module cannot be imported twice"])
            return
        path.begin()
        with suppress(Late, path.TooLong), _within(seconds):
            source = _Symbols(variables)
            arguments = tuple(kind.build(name, source) for name, kind in signature.kinds.items())
            ending = self._symbolic.run(arguments, frozenset).ending
        yield path.finish(ending)

    def _marks(self) -> frozenset[Mark]:
        marks = frozenset(self._recorder.seen)
        self._recorder.reset()
        return marks


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Where there is no timer, the parent ends the process."""
    if not hasattr(signal, "setitimer"):
        yield
        return

    def ring(*_: object) -> None:
        if armed:
            rung.append(True)
            raise Late

    armed, rung = [True], list[bool]()
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.05)
    try:
        yield
    finally:
        armed.clear()
        signal.setitimer(signal.ITIMER_REAL, 0)
    if rung:  # The user's code has caught it.
        raise Late


def _limit_memory() -> None:
    with suppress(ImportError, OSError, ValueError):
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(
            resource.RLIMIT_DATA, (used + MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1])
        )


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore")
    server = Server()

    def send(reply: object) -> None:
        replies.write(pickle.dumps(reply))
        replies.flush()

    while requests.peek():
        name, *arguments = pickle.load(requests)
        try:
            for reply in getattr(server, name)(*arguments):
                send(reply)
        except InputError as error:
            send(error)
        send(None)


if __name__ == "__main__":
    main()
