"""Running the user's command, and recording what it covers.

*Probes* are expressions that are added to the measured code. They log *marks*: numbers that stand
for the statements, branches and paths that have run.
"""

import shlex
from collections.abc import Sequence

from deepwitness.programs import evidence
from deepwitness.programs.measurement import ExitStatus, Log, ProbeFolder, require_python
from deepwitness.programs.program import Program
from deepwitness.programs.suite import Record, StoredTest


def cover(
    program: Program, command: Sequence[str], seconds: float, output: int | None, folder: str
) -> Record:
    """Run the command in `folder`, with its standard output sent to the descriptor `output`."""
    with ProbeFolder(program.plan, program.code) as probes:
        status, log = probes.run(command, seconds, output, folder), probes.log()
    if status.kind is None:
        require_python(log, command)
    return record(program, command, status, log)


def record(program: Program, command: Sequence[str], status: ExitStatus, log: Log) -> Record:
    """Return what a suite stores about a measured run, whose one test is the command."""
    stop_reasons = {"hang": "budget", "interrupted": "interrupted"}
    return Record(
        evidence.criterion_records(program, [log.marks]),
        [command_test(command, status)],
        evidence.notes(program, log.marks) + log.notes(),
        stop_reason=stop_reasons.get(status.kind or "", "complete"),
        steps=1,
        seconds=status.seconds,
    )


def command_test(command: Sequence[str], status: ExitStatus) -> StoredTest:
    """Return the command as a stored test. An interrupted one has not failed."""
    failure = None if status.kind == "interrupted" else status.kind
    return StoredTest(shlex.join(command), "command", "", "", failure, status.message)
