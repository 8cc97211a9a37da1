"""Models of the methods of `str`, which work on symbolic strings.

A symbolic value has a concrete value, which `peek` returns, and a *term*: the formula that gives it
from the function's arguments. The *path* lists the conditions that a run has tested, and `branch`
adds one. A *gap* says that the run has lost track of a value, so its path proves nothing.

Each model tests the characters in plain Python, so that its conditions become part of the path.
Classes of characters are modelled only for ASCII.
"""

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

_ASCII_SIZE = 128
_TO_LOWER_CASE = ord("a") - ord("A")


def call(text: Any, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Call a string's method through its model, or on concrete values if it has none."""
    if name == "join" and len(arguments) == 1:
        items = list(arguments[0])
        return concatenated([piece for item in items for piece in (text, item)][1:])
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
    """Return `int(text)`, or raise what that raises."""
    digits = text[1:] if text and text[0] in ("-", "+") else text
    if not (digits and all(_is("isdigit", c) for c in digits)):
        if any(_is("isspace", c) or c == "_" for c in text):
            return int(text._concrete("int"))
        return int(text._value)
    total = 0
    for c in digits:
        total = total * 10 + (code(c) - ord("0"))
    total = -total if text[0] == "-" else total
    return total if peek(total) == int(text._value) else int(text._value)


@cache
def _ranges(kind: str) -> list[tuple[int, int]]:
    """Return the first and last code of each run of ASCII characters for which `kind` is true."""
    groups = groupby(range(_ASCII_SIZE), lambda number: getattr(chr(number), kind)())
    runs = [list(run) for is_of_kind, run in groups if is_of_kind]
    return [(run[0], run[-1]) for run in runs]


def _within(term: Term, low: int, high: int) -> Term:
    return "and", ("<=", ("int", low), term), ("<=", term, ("int", high))


def _is_ascii(character: Any) -> bool:
    if is_symbolic(character) and code(character) >= _ASCII_SIZE:
        gap("classifies a character beyond ASCII")
        return False
    return True


def _is(kind: str, character: Any) -> bool:
    """Return the result of a method such as `isdigit` for one character, as a branch."""
    truth: bool = getattr(peek(character), kind)()
    if not is_symbolic(character) or not _is_ascii(character):
        return truth
    return branch(
        joined("or", [_within(chars(character)[0], *span) for span in _ranges(kind)]), truth
    )


def _all(kind: str, text: Any) -> bool:
    return bool(text) and all(_is(kind, c) for c in text)


def _all_cased(kind: str, other: str, text: Any) -> bool:
    """Model `islower` or `isupper`. The tests of the characters only record the branches."""
    if not any(_is(other, c) for c in text):
        any(_is(kind, c) for c in text)
    return bool(getattr(peek(text), kind)())


def _change_case(name: str, first: int, shift: int, text: Any) -> Any:
    """Model `lower` or `upper`, which shift the 26 letters from the code `first` on."""
    value = getattr(peek(text), name)()

    def make() -> Any:
        if not all(map(_is_ascii, text)) or not peek(text).isascii():
            return chars(getattr(concrete(text, name), name)())
        shifted = (
            ("if", _within(old, first, first + 25), ("+", old, ("int", shift)), old)
            for old in chars(text)
        )
        return [
            ("int", ord(new)) if old[0] == "int" else term
            for old, new, term in zip(chars(text), value, shifted, strict=True)
        ]

    return Str(value, make)


def _matches(text: Any, index: int, part: Any) -> bool:
    """Return whether `part` occurs in the text at this index, as a branch."""
    wanted = chars(part)
    condition = index >= 0 and same(chars(text)[index : index + len(wanted)], wanted)
    return branch(condition, index >= 0 and peek(text).startswith(peek(part), index))


def _span(text: Any, start: Any, end: Any) -> tuple[int, int]:
    """Return a search's first and last index. A start beyond the end stays there, where not even an
    empty string is found."""
    bounds = concrete_slice(slice(start, end), len(text) + 1)
    first, last, _ = bounds.indices(len(text))
    return max(first, bounds.start or 0), last


def _has_affix(at_end: bool, text: Any, affixes: Any, start: Any = None, end: Any = None) -> bool:
    """Model `startswith` or `endswith`."""
    first, last = _span(text, start, end)
    return any(
        len(affix) <= last - first and _matches(text, last - len(affix) if at_end else first, affix)
        for affix in (affixes if isinstance(affixes, tuple) else [affixes])
    )


def _find(order: int, text: Any, part: Any, start: Any = None, end: Any = None) -> int:
    """Model `find` if `order` is 1, and `rfind` if it is -1."""
    first, last = _span(text, start, end)
    starts = range(first, last - len(part) + 1)[::order]
    return next((index for index in starts if _matches(text, index, part)), -1)


def _index(order: int, *arguments: Any) -> int:
    if (index := _find(order, *arguments)) < 0:
        raise ValueError("substring not found")
    return index


def _split(text: Any, separator: Any = None, most: Any = -1) -> list[Any]:
    pieces, start = list[Any](), 0
    if separator is None:
        while (text := _strip(True, False, text)) and most != len(pieces):
            end = next((i for i, c in enumerate(text) if _is("isspace", c)), len(text))
            pieces, text = [*pieces, text[:end]], text[end:]
        return [*pieces, text] if text else pieces
    if not separator:
        raise ValueError("empty separator")
    while most != len(pieces) and (index := _find(1, text, separator, start)) >= 0:
        pieces, start = [*pieces, text[start:index]], index + len(separator)
    return [*pieces, text[start:]]


def _partition(order: int, text: Any, separator: Any) -> tuple[Any, ...]:
    if not separator:
        raise ValueError("empty separator")
    if (index := _find(order, text, separator)) < 0:
        return (text, "", "")[::order]
    return text[:index], separator, text[index + len(separator) :]


def _strip(left: bool, right: bool, text: Any, letters: Any = None) -> Any:
    def is_stripped(character: Any) -> bool:
        return _is("isspace", character) if letters is None else character in lifted(letters)

    start, end = 0, len(text)
    while left and start < end and is_stripped(text[start]):
        start += 1
    while right and start < end and is_stripped(text[end - 1]):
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
    for term in chars(text)[first:last]:
        total = "+", total, ("if", ("==", term, chars(part)[0]), ("int", 1), ("int", 0))
    return Int(peek(text).count(peek(part), first, last), total)


def lifted(text: Any) -> Str:
    """Return a plain string as a symbolic one, whose methods take symbolic arguments."""
    return text if type(text) is Str else Str(text, lambda: chars(text))


def _all_ascii(text: Iterable[Any]) -> bool:
    return all(code(c) < _ASCII_SIZE for c in text)


_CLASSES = "isalnum", "isalpha", "isdecimal", "isdigit", "isnumeric", "isspace"
_METHODS: dict[str, Callable[..., Any]] = {
    **{kind: partial(_all, kind) for kind in _CLASSES},
    "isascii": _all_ascii,
    "islower": partial(_all_cased, "islower", "isupper"),
    "isupper": partial(_all_cased, "isupper", "islower"),
    "lower": partial(_change_case, "lower", ord("A"), _TO_LOWER_CASE),
    "upper": partial(_change_case, "upper", ord("a"), -_TO_LOWER_CASE),
    "startswith": partial(_has_affix, False),
    "endswith": partial(_has_affix, True),
    "removeprefix": lambda text, part: text[len(part) :] if _has_affix(False, text, part) else text,
    "removesuffix": lambda text, part: (
        text[: len(text) - len(part)] if _has_affix(True, text, part) else text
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
