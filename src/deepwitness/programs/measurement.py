"""Running a command with instrumented code in place of some files, which stay unchanged.

The code waits in a temporary folder. Every Python that the command starts loads `runtime/hook.py`
through PYTHONPATH, takes the code from that folder, and logs its marks there. A mark is a number
that stands for a statement, a branch or a path that has run.
"""

import ast
import marshal
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Self

from deepwitness.core.errors import InputError
from deepwitness.programs.runtime import hook
from deepwitness.programs.runtime.recorder import Mark

BOOT = Path(hook.__file__).with_name("boot")
STANDARD_ERROR = 2
"""The descriptor that takes a command's output when standard output must stay clean."""


@dataclass
class Log:
    """The marks and the events that all the processes of a run have reported."""

    marks: set[Mark] = field(default_factory=set)
    events: dict[str, set[str]] = field(default_factory=dict)

    def notes(self) -> list[str]:
        """Return a warning for each file or process that could not be measured."""
        return [
            f"Warning: {Path(file).name} was imported before measuring began, or by another loader "
            "such as pytest's. What it did there is not counted."
            for file in sorted(self.events.get(hook.UNMEASURED, ()))
        ] + [
            f"Warning: a process ran {tag}, and was not measured. Run deepwitness with that Python."
            for tag in sorted(self.events.get(hook.FOREIGN, ()))
        ]


@dataclass(frozen=True)
class ExitStatus:
    kind: str | None
    """One of `exit`, `crash`, `hang` and `interrupted`, or None if the command succeeded."""
    message: str
    seconds: float


class ProbeFolder:
    """The temporary folder that serves code to each Python started with `environment`."""

    def __init__(self, plan: Mapping[str, Any], code: Mapping[str, list[CodeType]]) -> None:
        """`code` holds each file's instrumented code, and `plan` the tables that it needs."""
        self._temporary = tempfile.TemporaryDirectory(
            prefix="deepwitness-", ignore_cleanup_errors=True
        )
        self.folder = Path(self._temporary.name)
        (self.folder / "python").write_text(str(sys.implementation.cache_tag))
        (self.folder / "plan").write_bytes(marshal.dumps(dict(plan)))
        (self.folder / "log").touch()
        for file, number in plan["files"].items():
            (self.folder / str(number)).write_bytes(marshal.dumps(code[file]))
        paths = filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])
        self.environment = {hook.VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(paths)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.cleanup()

    def run(
        self, command: Sequence[str], seconds: float, output: int | None, folder: str | None = None
    ) -> ExitStatus:
        """Run the command in `folder`. After `seconds`, kill it and all that it has started."""
        started, environment = time.perf_counter(), os.environ | self.environment
        errors = output if output == subprocess.DEVNULL else None
        try:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=errors,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(
                f"{shlex.join(command)} cannot be started: {error.strerror}.\n"
                "Give the command after --, such as: -- python -m pytest"
            ) from None
        try:
            code = process.wait(seconds)
            kind, message = (None, "") if not code else describe_exit(code)
        except subprocess.TimeoutExpired:
            kind, message = "hang", f"it did not end within {seconds:g} s"
        except KeyboardInterrupt:
            kind, message = "interrupted", "it was interrupted"
        finally:
            if process.poll() is None:
                kill(process)
        return ExitStatus(kind, message, time.perf_counter() - started)

    def log(self) -> Log:
        """Read what the processes have logged. Each line is a mark, or an event's tuple."""
        log = Log()
        # A kill may have cut the last line short.
        for line in set((self.folder / "log").read_text(encoding="utf-8").split("\n")[:-1]):
            entry = ast.literal_eval(line) if line[0] == "(" else int(line)
            if isinstance(entry, tuple) and isinstance(entry[0], str):
                log.events.setdefault(entry[0], set()).update(entry[1:])
            else:
                log.marks.add(entry)
        return log


def require_python(log: Log, command: Sequence[str]) -> None:
    """Raise an error if the command has started no Python that could be measured."""
    if hook.STARTED not in log.events:
        foreign = ", ".join(log.events.get(hook.FOREIGN, ()))
        raise InputError(
            f"{shlex.join(command)} ran {foreign or 'no Python that reads PYTHONPATH'}, so nothing "
            f"could be measured.\nIt must run {sys.implementation.cache_tag}, as deepwitness does, "
            "and without -I, -E or -S."
        )


def describe_exit(code: int) -> tuple[str, str]:
    """Return the kind of failure and the message for an exit code other than 0."""
    if code >= 0:
        return "exit", f"it exited with code {code}"
    return "crash", f"it died of signal {-code} ({signal.strsignal(-code)})"


def kill(process: "subprocess.Popen[bytes]") -> None:
    """Kill a process together with the process group that it leads."""
    with suppress(OSError, AttributeError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
