"""The parent's side of the child process, which is started again whenever it is lost."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, Self

from deepwitness.core.errors import InputError
from deepwitness.programs.generation.kinds import Variables
from deepwitness.programs.generation.messages import Arguments, Failure, Job, Outcome, Signature
from deepwitness.programs.measurement import describe_exit, kill
from deepwitness.programs.symbolic.path import Trace

IMPORT_SECONDS = 120
GRACE = 1.0
"""The child times itself. Code that it cannot interrupt is killed so much later."""


class _LostError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        self.failure = Failure(kind, "", None, message)


class Runner:
    def __init__(self, hash_seed: int = 0) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._hash_seed, self._traced = hash_seed, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def open(self, job: Job) -> Signature:
        self._job, self._traced = job, False
        if self._process is None:
            self._start()
        try:
            (signature,) = self._ask(IMPORT_SECONDS, "open", job)
        except _LostError as lost:
            raise InputError(f"{job.file} cannot be imported: {lost.failure.message}.") from None
        assert isinstance(signature, Signature)
        return signature

    def run(self, batch: list[Arguments], seconds: float) -> list[Outcome]:
        """Of those up to the first that hangs or crashes."""
        outcomes: list[Outcome] = []
        try:
            for outcome in self._ask(seconds + GRACE, "run", batch, seconds):
                outcomes.append(outcome)
        except _LostError as lost:
            outcomes.append(Outcome(failure=lost.failure))
        return outcomes

    def trace(self, variables: Variables, seconds: float) -> Trace:
        if self._process is None:
            self.open(self._job)
        patience, self._traced = seconds + (GRACE if self._traced else IMPORT_SECONDS), True
        try:
            (trace,) = self._ask(patience, "trace", variables, seconds)
        except _LostError:
            return Trace(gaps=["a call crashes"])
        assert isinstance(trace, Trace)
        return trace

    def stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            kill(process)
            with suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONHASHSEED": str(self._hash_seed)},
            start_new_session=True,
        )
        self._replies: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(
            target=_listen, args=(self._process.stdout, self._replies), daemon=True
        ).start()

    def _ask(self, patience: float, *request: Any) -> Iterator[Any]:
        if self._process is None:
            self.open(self._job)
        process = self._process
        assert process is not None and process.stdin is not None
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(pickle.dumps(request))
                process.stdin.flush()
            while (reply := self._replies.get(timeout=patience)) is not None:
                if isinstance(reply, Exception):
                    raise reply
                yield reply
        except (Empty, EOFError) as error:
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE if isinstance(error, EOFError) else 0)
            code = process.poll()
            self.stop()
            if code is None:
                raise _LostError("hang", f"it did not end within {patience - GRACE:g} s") from None
            raise _LostError("crash", describe_exit(code)[1]) from None
        except BaseException:
            self.stop()  # Its next replies would be to this request.
            raise


def _listen(stream: IO[bytes], replies: "SimpleQueue[Any]") -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(stream))
    replies.put(EOFError())
