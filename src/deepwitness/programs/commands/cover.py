"""The command `code cover`, which measures what a command covers of Python code."""

from pathlib import Path
from typing import Any

from deepwitness.core.errors import InputError
from deepwitness.options.code import CodeCoverOptions
from deepwitness.options.declaration import command
from deepwitness.options.values import parse_names
from deepwitness.programs import coverage, targets
from deepwitness.programs.commands.conclusion import command_words, conclude
from deepwitness.programs.measurement import STANDARD_ERROR
from deepwitness.programs.program import Program
from deepwitness.programs.results import CodeResult
from deepwitness.reports.destinations import refuse_overwriting

DEFAULT_SECONDS = 3600
"""The time limit of the measured command."""


@command(CodeCoverOptions)
def cover(options: CodeCoverOptions) -> CodeResult:
    """Run `command`, and measure what it covers of `target`. It passes if the command does."""
    program, settings = prepare_cover(options)
    output = None if options.verbose else STANDARD_ERROR
    words, seconds = command_words(options.command), _seconds(options)
    record = coverage.cover(program, words, seconds, output, str(Path.cwd()))
    return conclude("code cover", options, program, settings, record)


def prepare_cover(options: CodeCoverOptions) -> tuple[Program, dict[str, Any]]:
    """Return the program to measure, and the settings that its suite stores."""
    words, features = command_words(options.command), parse_names(options.features)
    if not words:
        raise InputError("the command is missing.\nGive it after --, such as: -- python -m pytest")
    refuse_overwriting(options.out)
    settings = options.recorded() | {
        "features": features,
        "folder": str(Path.cwd()),
        "command": words,
        "budget": _seconds(options),
    }
    criteria = parse_names(options.criterion) or [""]
    return Program(targets.find(options.target), criteria, features), settings


def _seconds(options: CodeCoverOptions) -> float:
    return DEFAULT_SECONDS if options.budget is None else options.budget
