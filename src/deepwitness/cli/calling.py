"""From a command to the public function of the same name, and from its result to an exit code."""

import json as json_format
import sys
from contextlib import redirect_stdout, suppress
from operator import attrgetter
from typing import Any

import typer

import deepwitness
from deepwitness.cli.config import notes_on_defaults
from deepwitness.core.printable import printable
from deepwitness.core.results import Interrupted

GATE_MISSED = 1
UNKNOWN = 4
INTERRUPTED = 130


def _exit_code(result: Any) -> int:
    if getattr(result, "passed", True):
        return 0
    undecided = getattr(result, "undecided_gates", ()) and not result.missed_gates
    return UNKNOWN if undecided or getattr(result, "verdict", None) == "unknown" else GATE_MISSED


def call(function: str, arguments: dict[str, Any]) -> None:
    as_json = arguments.pop("json")
    notes = notes_on_defaults.get()
    for note in () if as_json else notes:
        with suppress(BrokenPipeError):
            print(printable(note), flush=True)
    try:
        # The user's own model may print, and JSON has standard output to itself.
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            result = attrgetter(function)(deepwitness)(**arguments, verbose=not as_json)
        code = _exit_code(result)
    except Interrupted as interruption:
        result, code = interruption.result, INTERRUPTED
    if as_json:
        fields = result.to_dict()
        if notes:
            fields["notes"] = [*notes, *fields["notes"]]
        with suppress(BrokenPipeError):
            print(json_format.dumps(fields), flush=True)
    raise typer.Exit(code)
