"""The kinds of option. A kind says how a value is typed, repeated, written in TOML and checked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from deepwitness.options.values import parse_integer, parse_number, parse_radius, require_one_of


class Repetition(Enum):
    """What happens when an option appears more than once on a command line."""

    LAST_WINS = auto()
    JOINED = auto()
    """The values form one comma-separated list."""
    COLLECTED = auto()
    """The values form a Python list, so each may hold commas."""
    REFUSED = auto()
    """The option names the one thing that a run checks, so the last must not hide the others."""


@dataclass(frozen=True)
class Kind:
    command_line_type: Any = str
    toml_types: tuple[type, ...] = (str,)
    repetition: Repetition = Repetition.LAST_WINS
    check: Callable[[Any, str], Any] = lambda value, _flag: value
    """Takes a value and the option's flag, and returns the value to keep or raises `InputError`."""


def integer(least: int = 0) -> Kind:
    return Kind(int, (int,), check=lambda value, flag: parse_integer(value, flag, least))


def number(least: float = 0, most: float = math.inf) -> Kind:
    """Return the kind for a number from `least` to `most`. An integer stays an integer."""

    def check(value: Any, flag: str) -> float:
        parsed = parse_number(value, flag, least, most)
        return value if type(value) is int else parsed

    return Kind(float, (int, float), check=check)


def one_of(what: str, *known: str) -> Kind:
    """Return the kind for fixed names, in any case. `what` completes "there is no ... named"."""
    spellings = {name.lower(): name for name in known}

    def check(value: Any, _flag: str) -> str:
        return require_one_of(spellings.get(str(value).lower(), value), what, known)

    return Kind(check=check)


def _check_radius(value: Any, flag: str) -> Any:
    parse_radius(value, flag)
    return value


def _as_tuple(value: str | Sequence[str], _flag: str) -> tuple[str, ...]:
    return tuple(text.strip() for text in ([value] if isinstance(value, str) else value))


TEXT = Kind()
SWITCH = Kind(bool, (bool,), check=lambda value, _flag: bool(value))
PERCENTAGE = number(most=100)
RADIUS = Kind(toml_types=(int, float, str), check=_check_radius)
NAME_OR_INDEX = Kind(toml_types=(int, str))
LIST = Kind(toml_types=(int, float, str, list), repetition=Repetition.JOINED)
SEVERAL = Kind(repetition=Repetition.COLLECTED)
CONDITIONS = Kind(repetition=Repetition.COLLECTED, check=_as_tuple)
ONLY_ONCE = Kind(repetition=Repetition.REFUSED)
NUMBER_PAIR = Kind(tuple[float, float], (list,))
INTEGER_PAIR = Kind(tuple[int, int], (list,))
