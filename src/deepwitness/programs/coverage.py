"""`code cover`: what a command's run covers."""

import shlex
from collections.abc import Sequence

from deepwitness.programs import evidence
from deepwitness.programs.measurement import Ending, Log, Stage, require_python
from deepwitness.programs.program import Program
from deepwitness.programs.suite import Record, StoredTest


def cover(
    program: Program, command: Sequence[str], seconds: float, output: int | None, folder: str
) -> Record:
    with Stage(program.plan, program.code) as stage:
        ending, log = stage.run(command, seconds, output, folder), stage.log()
    if ending.kind is None:
        require_python(log, command)
    return record(program, command, ending, log)


def record(program: Program, command: Sequence[str], ending: Ending, log: Log) -> Record:
    notes = evidence.notes(program, log.marks) + log.notes()
    stop_reason = {"hang": "budget", "interrupted": "interrupted"}.get(
        ending.kind or "", "complete"
    )
    found = evidence.accounts(program, [log.marks])
    return Record(found, [command_test(command, ending)], notes, stop_reason, 1, ending.seconds)


def command_test(command: Sequence[str], ending: Ending) -> StoredTest:
    failure = None if ending.kind == "interrupted" else ending.kind
    return StoredTest(shlex.join(command), "command", "", "", failure, ending.message)
