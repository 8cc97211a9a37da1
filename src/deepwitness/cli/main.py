"""The entry point, which turns errors into messages and exit codes."""

import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from deepwitness.cli.app import build_app
from deepwitness.core.errors import InputError, first_line
from deepwitness.core.printable import printable_lines
from deepwitness.options.declaration import declarations
from deepwitness.options.deepconcolic import DeepConcolicOptions

BAD_INPUT = 2
BUG = 3

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?(/\d+)?,?")


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    format_warning = warnings.formatwarning

    def format_safely(*parts: Any, **named: Any) -> str:
        """Escape control characters, since a warning may quote a name from the user's files."""
        return printable_lines(format_warning(*parts, **named))

    warnings.formatwarning = format_safely
    try:
        words = _join_lists(sys.argv[1:] if arguments is None else arguments)
        build_app(words)(words, prog_name="deepwitness")
    except (InputError, OSError) as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception as error:
        if _lacks_memory(error):
            message = (
                f"error: memory has run out ({first_line(error)}).\n"
                "Free some, or pass another --device."
            )
            print(printable_lines(message), file=sys.stderr)
            sys.exit(BAD_INPUT)
        print(printable_lines(traceback.format_exc()), end="", file=sys.stderr)
        if _came_through_user_code(error):
            print(
                "\nerror: your own code raised the exception above, or made the call that did.",
                file=sys.stderr,
            )
            sys.exit(BAD_INPUT)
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


def _lacks_memory(error: Exception) -> bool:
    from deepwitness.core.memory import lacks_memory  # It loads PyTorch.

    return lacks_memory(error)


def _came_through_user_code(error: Exception) -> bool:
    # These are imported late, since they load NumPy and PyTorch.
    from deepwitness.core import method_checks
    from deepwitness.core.user_function import MODULE_PREFIX

    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    return any(module.startswith((MODULE_PREFIX, method_checks.__name__)) for module in modules)


def _join_lists(words: Sequence[str]) -> list[str]:
    """Let spaces stand for commas in `--mean 0.49 0.48`, `--std`, and DeepConcolic's `--layers`."""
    is_deepconcolic = list(words[:1]) == ["deepconcolic"]
    if is_deepconcolic:
        _refuse_untranslatable_flags(words)
    joined: list[str] = []
    for position, word in enumerate(words):
        if word == "--":  # The rest is the user's own command.
            return [*joined, *words[position:]]
        flag = joined[-2] if len(joined) > 1 else None
        is_channel = flag in ("--mean", "--std") and _NUMBER.fullmatch(word)
        is_layer = is_deepconcolic and flag == "--layers" and not word.startswith("-")
        if is_channel or is_layer:
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def _refuse_untranslatable_flags(words: Sequence[str]) -> None:
    """Refuse the flags of the original DeepConcolic tool that have no counterpart here."""
    known = [*(declared.flag for declared in declarations(DeepConcolicOptions)), "--json"]
    flags = (word.partition("=")[0] for word in words if word.startswith("--"))
    if unknown := [flag for flag in flags if flag not in (*known, "--help")]:
        raise InputError(
            f"deepconcolic's {', '.join(unknown)} cannot be translated.\n"
            f"These can: {' '.join(known)}. `deepwitness test` has more."
        )
