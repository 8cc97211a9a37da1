"""Parsers for the values that users type or pass: numbers, lists, limits and radii."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.radius import Radius

PathLike: TypeAlias = str | os.PathLike[str]
Number: TypeAlias = float | str
Numbers: TypeAlias = Number | Sequence[Number]
Names: TypeAlias = str | Sequence[str]
Columns: TypeAlias = str | int | Sequence[str | int]
Limits: TypeAlias = str | Sequence[str] | Mapping[str | int, Sequence[Number]]


def parse_number(value: Any, flag: str, least: float = -math.inf, most: float = math.inf) -> float:
    """Return a finite number. As text, it may be a fraction such as 8/255."""
    top, slash, bottom = value.partition("/") if isinstance(value, str) else (value, "", "")
    try:
        number = float(Fraction(float(top)) / Fraction(float(bottom) if slash else 1))
    except (ValueError, TypeError, ArithmeticError):
        raise InputError(
            f"{flag} must be a finite number such as 0.3 or 8/255, not {value!r}."
        ) from None
    if least <= number <= most:
        return number
    rule = "cannot be negative" if most == math.inf else f"must lie from {least:g} to {most:g}"
    raise InputError(f"{flag} {rule}, but it is {number:g}.")


def parse_integer(value: Any, flag: str, least: int = 0) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{flag} must be a whole number from {least} up, but it is {value!r}.")
    return int(value)


def parse_numbers(value: Numbers, flag: str) -> list[float]:
    """Return at least one number. In text, commas or spaces separate them."""
    parts = value.replace(",", " ").split() if isinstance(value, str) else flatten(value)
    return [parse_number(part, flag) for part in parts or [value]]


def parse_names(value: Names | None) -> list[str]:
    """Split names at commas. A bare `key=value` is one more parameter of the name before it.

    So `nc,a:x=1,y=2` gives `nc` and `a:x=1:y=2`.
    """
    names: list[str] = []
    for part in ",".join(map(str, flatten(value))).split(","):
        if "=" in part and ":" not in part and names:
            names[-1] += f":{part.strip()}"
        elif part.strip():
            names.append(part.strip())
    return names


def parse_columns(value: Columns | None) -> list[str]:
    """Split a text at commas. The entries of a list are taken whole, so they may hold commas."""
    parts = value.split(",") if isinstance(value, str) else flatten(value)
    return [str(part).strip() for part in parts if str(part).strip()]


def parse_limits(value: Limits | None) -> dict[str, tuple[float, float]]:
    """Read `age=17:90,hours=0:99`, or a mapping from columns to pairs."""
    entries: list[tuple[Any, Any]]
    if isinstance(value, Mapping):
        entries = list(value.items())
    else:
        parts = (entry.rpartition("=") for entry in parse_columns(value))
        entries = [(column, ends.split(":")) for column, _, ends in parts]
    limits = {}
    for column, pair in entries:
        ends = parse_numbers(pair, "--limits") if str(column) else []
        if len(ends) != 2 or ends[0] > ends[1]:
            raise InputError(f"--limits takes entries such as age=17:90, but it is {value!r}.")
        limits[str(column).strip()] = ends[0], ends[1]
    return limits


def parse_radius(value: Number, flag: str = "--eps") -> Radius:
    """Read a radius such as `0.3`, `8/255`, `5%`, or the signal-to-noise ratio `30dB`."""
    text = str(value).strip()
    if text.lower().endswith("db"):
        decibels = parse_number(text[:-2], flag, -40, 200)
        return Radius(10 ** (-decibels / 20), relative=True, text=text)
    if text.endswith("%"):
        return Radius(parse_number(text[:-1], flag, least=0) / 100, relative=True, text=text)
    return Radius(parse_number(value, flag, least=0), text=text if isinstance(value, str) else "")


def require_one_of(value: str, what: str, known: Sequence[str]) -> str:
    if value not in known:
        raise unknown_name(what, str(value), known)
    return value


def flatten(value: Any) -> list[Any]:
    """Return the scalars of a nested list, array or tensor. None holds no scalar."""
    if value is None:
        return []
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return [scalar for entry in value for scalar in flatten(entry)]
