"""The functions that the user has given as a task's parameters, such as that of `--boxes`.

A suite stores only a function's name. Building a task from that runs nothing: the function must
have been given or trusted in this process first.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepwitness.core import user_code
from deepwitness.core.errors import InputError
from deepwitness.core.user_function import UserFunction

_IN_PYTHON = "<function "
_functions: dict[str, Callable[..., Any]] = {}


def admit(value: Any, stands_for: str | None = None) -> Any:
    """Return an option's value in a form that a suite can store.

    A function or a `file.py:NAME` is loaded, and becomes a name that `given_function` knows. If it
    replaces one that a suite has named, it `stands_for` that name.
    """
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and user_code.is_reference(value):
        function, name = user_code.find_cached(value), user_code.absolute(value)
        if not callable(function):
            raise InputError(f"{value} is a {type(function).__name__}.\nName a function.")
    elif callable(value):
        function = value
        described = UserFunction(value, getattr(value, "__name__", type(value).__name__))
        name = f"{_IN_PYTHON}{described.name} {described.fingerprint or '':.8}".strip() + ">"
    else:
        return value
    _functions[stands_for or name] = function
    return stands_for or name


def names_function(value: Any) -> bool:
    """Return whether a stored parameter is the name of a function."""
    if not isinstance(value, str):
        return False
    return value.startswith(_IN_PYTHON) or user_code.is_reference(value)


def given_function(name: str) -> Callable[..., Any] | None:
    """Return the function of this name, if the user has given or trusted it."""
    return _functions.get(name)


def missing_function(name: str, option: str) -> InputError:
    """Return the error for a function that a suite names, and that the user has not given."""
    if name.startswith(_IN_PYTHON):
        return InputError(
            f"the suite was made with {name} as --{option}, which it cannot load.\n"
            f"Pass it again, as in deepwitness.replay(suite, {option}=function)."
        )
    return InputError(
        f"the suite was made with --{option} {name}, and loading that runs its code.\n"
        "Pass --trust if you know where the suite comes from."
    )
