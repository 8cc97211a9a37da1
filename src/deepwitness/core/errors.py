"""The errors that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A model, data set, suite or option that cannot be used.

    The message names the thing, the cause and the remedy. The command line exits with code 2.
    """


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one as a suggestion."""
    names = list(known)
    nearest = get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(
        f"there is no {kind} named {name!r}.{hint}\nChoose from: {', '.join(names) or 'none'}."
    )


def first_line(error: BaseException) -> str:
    """What another library's exception says, short enough to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
