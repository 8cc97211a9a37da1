"""The methods of `str`, on symbolic strings. Classes of characters are known for ASCII."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import groupby
from typing import Any

from deepwitness.programs.symbolic.format_codes import BRACES, check_format
from deepwitness.programs.symbolic.numbers import Int
from deepwitness.programs.symbolic.path import Term, branch, gap, joined
from deepwitness.programs.symbolic.text import (
    Str,
    chars,
    code,
    concatenated,
    concrete_slice,
    of,
    same,
    unread,
)
from deepwitness.programs.symbolic.values import concrete, is_symbolic, peek


def call(text: Any, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if name == "join" and len(arguments) == 1:
        parts = list(arguments[0])
        return concatenated([own for part in parts for own in (text, part)][1:])
    if name == "format":
        check_format(text, BRACES, (arguments, named))
        value = peek(text).format(*peek(arguments), **peek(named))
        return unread(value, [text, arguments, *named.values()])
    if name in _METHODS and not named:
        # Whether a ValueError is raised depends on the characters. A TypeError does not.
        with suppress(ValueError):
            getattr(peek(text), name)(*peek(arguments))
        return _METHODS[name](text, *arguments)
    text, arguments, named = concrete((text, arguments, named), name)
    return getattr(text, name)(*arguments, **named)


def parse_int(text: Str) -> Any:
    """What `int` gives, or raises."""
    digits = text[1:] if text and text[0] in ("-", "+") else text
    if not (digits and all(_is("isdigit", own) for own in digits)):
        if any(_is("isspace", own) or own == "_" for own in text):
            return int(text._concrete("int"))
        return int(text._value)
    total = 0
    for own in digits:
        total = total * 10 + (code(own) - 48)
    total = -total if text[0] == "-" else total
    return total if peek(total) == int(text._value) else int(text._value)


@cache
def _ranges(kind: str) -> list[tuple[int, int]]:
    runs = groupby(range(128), lambda own: getattr(chr(own), kind)())
    return [(run[0], run[-1]) for run in (list(own) for inside, own in runs if inside)]


def _within(term: Term, low: int, high: int) -> Term:
    return "and", ("<=", ("int", low), term), ("<=", term, ("int", high))


def _is_ascii(character: Any) -> bool:
    if is_symbolic(character) and code(character) >= 128:
        gap("classifies a character beyond ASCII")
        return False
    return True


def _is(kind: str, character: Any) -> bool:
    truth: bool = getattr(peek(character), kind)()
    if not is_symbolic(character) or not _is_ascii(character):
        return truth
    return branch(
        joined("or", [_within(chars(character)[0], *own) for own in _ranges(kind)]), truth
    )


def _all(kind: str, text: Any) -> bool:
    return bool(text) and all(_is(kind, own) for own in text)


def _all_cased(kind: str, other: str, text: Any) -> bool:
    if not any(_is(other, own) for own in text):
        any(_is(kind, own) for own in text)
    return bool(getattr(peek(text), kind)())


def _recased(name: str, first: int, shift: int, text: Any) -> Any:
    value = getattr(peek(text), name)()

    def make() -> Any:
        if not all(map(_is_ascii, text)) or not peek(text).isascii():
            return chars(getattr(concrete(text, name), name)())
        shifted = (
            ("if", _within(own, first, first + 25), ("+", own, ("int", shift)), own)
            for own in chars(text)
        )
        return [
            ("int", ord(now)) if own[0] == "int" else term
            for own, now, term in zip(chars(text), value, shifted, strict=True)
        ]

    return Str(value, make)


def _matches(text: Any, place: int, part: Any) -> bool:
    wanted = chars(part)
    condition = place >= 0 and same(chars(text)[place : place + len(wanted)], wanted)
    return branch(condition, place >= 0 and peek(text).startswith(peek(part), place))


def _span(text: Any, start: Any, end: Any) -> tuple[int, int]:
    """A start beyond the end stays there, where not even an empty string is found."""
    bounds = concrete_slice(slice(start, end), len(text) + 1)
    first, last, _ = bounds.indices(len(text))
    return max(first, bounds.start or 0), last


def _affixed(at_end: bool, text: Any, parts: Any, start: Any = None, end: Any = None) -> bool:
    first, last = _span(text, start, end)
    return any(
        len(part) <= last - first and _matches(text, last - len(part) if at_end else first, part)
        for part in (parts if isinstance(parts, tuple) else [parts])
    )


def _find(order: int, text: Any, part: Any, start: Any = None, end: Any = None) -> int:
    first, last = _span(text, start, end)
    places = range(first, last - len(part) + 1)[::order]
    return next((place for place in places if _matches(text, place, part)), -1)


def _index(order: int, *arguments: Any) -> int:
    if (place := _find(order, *arguments)) < 0:
        raise ValueError("substring not found")
    return place


def _split(text: Any, separator: Any = None, most: Any = -1) -> list[Any]:
    parts, start = list[Any](), 0
    if separator is None:
        while (text := _strip(True, False, text)) and most != len(parts):
            end = next((i for i, own in enumerate(text) if _is("isspace", own)), len(text))
            parts, text = [*parts, text[:end]], text[end:]
        return [*parts, text] if text else parts
    if not separator:
        raise ValueError("empty separator")
    while most != len(parts) and (place := _find(1, text, separator, start)) >= 0:
        parts, start = [*parts, text[start:place]], place + len(separator)
    return [*parts, text[start:]]


def _partition(order: int, text: Any, separator: Any) -> tuple[Any, ...]:
    if not separator:
        raise ValueError("empty separator")
    if (place := _find(order, text, separator)) < 0:
        return (text, "", "")[::order]
    return text[:place], separator, text[place + len(separator) :]


def _strip(left: bool, right: bool, text: Any, letters: Any = None) -> Any:
    def goes(own: Any) -> bool:
        return _is("isspace", own) if letters is None else own in lifted(letters)

    start, end = 0, len(text)
    while left and start < end and goes(text[start]):
        start += 1
    while right and start < end and goes(text[end - 1]):
        end -= 1
    return of(peek(text)[start:end], chars(text)[start:end])


def _replace(text: Any, old: Any, new: Any, most: Any = -1) -> Any:
    if not old:
        return str.replace(*concrete((text, old, new, most), "replace"))
    return call(new, "join", (_split(text, old, most),), {})


def _count(text: Any, part: Any, start: Any = None, end: Any = None) -> Any:
    first, last = _span(text, start, end)
    if len(part) != 1:
        return len(_split(text[first:last], part)) - 1 if part else max(last - first + 1, 0)
    total: Term = ("int", 0)
    for own in chars(text)[first:last]:
        total = "+", total, ("if", ("==", own, chars(part)[0]), ("int", 1), ("int", 0))
    return Int(peek(text).count(peek(part), first, last), total)


def lifted(text: Any) -> Str:
    return text if type(text) is Str else Str(text, lambda: chars(text))


def _every(text: Iterable[Any]) -> bool:
    return all(code(own) < 128 for own in text)


_CLASSES = "isalnum", "isalpha", "isdecimal", "isdigit", "isnumeric", "isspace"
_METHODS: dict[str, Callable[..., Any]] = {
    **{kind: partial(_all, kind) for kind in _CLASSES},
    "isascii": _every,
    "islower": partial(_all_cased, "islower", "isupper"),
    "isupper": partial(_all_cased, "isupper", "islower"),
    "lower": partial(_recased, "lower", ord("A"), 32),
    "upper": partial(_recased, "upper", ord("a"), -32),
    "startswith": partial(_affixed, False),
    "endswith": partial(_affixed, True),
    "removeprefix": lambda text, part: text[len(part) :] if _affixed(False, text, part) else text,
    "removesuffix": lambda text, part: (
        text[: len(text) - len(part)] if _affixed(True, text, part) else text
    ),
    "find": partial(_find, 1),
    "rfind": partial(_find, -1),
    "index": partial(_index, 1),
    "rindex": partial(_index, -1),
    "partition": partial(_partition, 1),
    "rpartition": partial(_partition, -1),
    "strip": partial(_strip, True, True),
    "lstrip": partial(_strip, True, False),
    "rstrip": partial(_strip, False, True),
    "split": _split,
    "replace": _replace,
    "count": _count,
}
