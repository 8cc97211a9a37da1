"""The entry point, which turns errors into messages and exit codes."""

import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from inspect import signature
from typing import Any

from deepwitness.cli.commands import app, deepconcolic
from deepwitness.core.errors import InputError
from deepwitness.core.printable import printable_lines

BAD_INPUT = 2
BUG = 3

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?(/\d+)?,?")


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    format_warning = warnings.formatwarning

    def format_safely(*parts: Any, **named: Any) -> str:
        """Another library's warning may quote a name from the user's files."""
        return printable_lines(format_warning(*parts, **named))

    warnings.formatwarning = format_safely
    try:
        app(
            _joined(sys.argv[1:] if arguments is None else arguments),
            prog_name="deepwitness",
        )
    except (InputError, OSError) as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception:
        print(printable_lines(traceback.format_exc()), end="", file=sys.stderr)
        print(
            "\nerror: this is a bug in deepwitness. Please report it with the text above.",
            file=sys.stderr,
        )
        sys.exit(BUG)
    finally:
        warnings.formatwarning = format_warning
        try:
            sys.stdout.flush()
        except OSError:
            # Python would try again at exit, and then replace our exit code with its own.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _joined(arguments: Sequence[str]) -> list[str]:
    """Let `--mean 0.49 0.48` stand for `--mean 0.49,0.48`; and so for deepconcolic's `--layers`."""
    theirs = [*arguments[:1]] == ["deepconcolic"]
    if theirs:
        _refuse_foreign(arguments)
    joined: list[str] = []
    for place, argument in enumerate(arguments):
        if argument == "--":  # The rest is the user's own command.
            return [*joined, *arguments[place:]]
        channel = joined[-2:-1] in (["--mean"], ["--std"]) and _NUMBER.fullmatch(argument)
        if channel or (theirs and joined[-2:-1] == ["--layers"] and not argument.startswith("-")):
            joined[-1] += f",{argument}"
        else:
            joined.append(argument)
    return joined


def _refuse_foreign(arguments: Sequence[str]) -> None:
    known = [f"--{name.replace('_', '-')}" for name in signature(deepconcolic).parameters]
    flags = (argument.partition("=")[0] for argument in arguments if argument.startswith("--"))
    if foreign := [flag for flag in flags if flag not in (*known, "--help")]:
        raise InputError(
            f"deepconcolic's {', '.join(foreign)} cannot be translated.\n"
            f"These can: {' '.join(known)}. `deepwitness test` has more."
        )
