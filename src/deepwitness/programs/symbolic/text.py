"""Symbolic strings, which have a term for each character's code point.

The length of an argument is a term too, until an operation needs all its characters. Then each
length becomes a path of its own.

A *term* is a formula over the function's arguments. The *path* lists the conditions that a run has
tested, and `branch` adds one. `peek` returns a concrete value. `concrete` does too, but records a
*gap*, which rules out a proof.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from deepwitness.programs.symbolic.format_codes import PERCENT, check_format
from deepwitness.programs.symbolic.numbers import Int, compare, term_of
from deepwitness.programs.symbolic.path import Term, branch, joined
from deepwitness.programs.symbolic.values import Symbolic, concrete, is_symbolic, peek


class Str(Symbolic):
    __slots__ = ("_known", "_make", "_name")

    def __init__(self, value: str, make: Callable[[], Sequence[Term]], name: str = "") -> None:
        """`make` returns the characters' terms. It is called late, so that a message that nobody
        reads adds no condition to the path. Only an argument has a `name`."""
        self._value, self._make, self._name = value, make, name
        self._known: Sequence[Term] | None = None

    __hash__ = Symbolic.__hash__

    @classmethod
    def argument(cls, value: str, name: str) -> "Str":
        """Return the symbolic string for the function's argument `name`."""

        def make() -> list[Term]:
            return [chars(character)[0] for character in text]

        text = cls(value, make, name)
        return text

    def _length(self) -> Any:
        """Return the length, which is symbolic for an argument. `len` must return a plain one."""
        return (
            Int(len(self._value), ("var", f"{self._name}#", "length")) if self._name else len(self)
        )

    def _at(self, index: int) -> Any:
        term = ("var", f"{self._name}.{index}", "char") if self._name else chars(self)[index]
        return of(self._value[index], [term])

    def __len__(self) -> int:
        return len(chars(self))

    def __bool__(self) -> bool:
        return bool(self._length() > 0)

    def __iter__(self) -> Iterator[Any]:
        index = 0
        while self._length() > index:
            yield self._at(index)
            index += 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = concrete_slice(index, len(self))
            return of(self._value[index], chars(self)[index])
        if type(index) is int and 0 <= index < self._length():
            return self._at(index)
        index = concrete_index(index, len(self))
        return of(self._value[index], [chars(self)[index]])

    def __contains__(self, part: Any) -> bool:
        truth = peek(part) in self._value
        terms, wanted = chars(self), chars(part)
        starts = range(len(terms) - len(wanted) + 1)
        return branch(
            joined("or", [same(terms[i : i + len(wanted)], wanted) for i in starts]), truth
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and branch(equal(self, other), self._value == peek(other))

    def __lt__(self, other: Any) -> bool:
        return _before(self, other)

    def __le__(self, other: Any) -> bool:
        return not _before(other, self)

    def __gt__(self, other: Any) -> bool:
        return _before(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _before(self, other)

    def __add__(self, other: Any) -> Any:
        return concatenated([self, other])

    def __radd__(self, other: Any) -> Any:
        return concatenated([other, self]) if isinstance(other, str) else NotImplemented

    def __mul__(self, count: Any) -> Any:
        return concatenated([self] * count)

    __rmul__ = __mul__

    def __mod__(self, values: Any) -> Any:
        check_format(self, PERCENT, values)
        return unread(self._value % peek(values), [self, values])

    def __getattr__(self, name: str) -> Any:
        """Return a method of `str` as a `Method`, which takes symbolic arguments."""
        if callable(getattr(self._value, name)):
            return Method(self, name)
        return super().__getattr__(name)


class Method:
    """A method of a symbolic string."""

    def __init__(self, text: Any, name: str) -> None:
        self._text, self._name = text, name

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        from deepwitness.programs.symbolic.text_methods import call

        return call(self._text, self._name, arguments, named)


def chars(text: Any) -> Sequence[Term]:
    """Return the term of each character of a symbolic or a plain string."""
    if type(text) is not Str:
        return [("int", ord(character)) for character in str.__iter__(text)]
    if text._known is None:
        text._known = text._make()
    return text._known


def of(value: str, terms: Sequence[Term]) -> Any:
    """Return the string with these terms. It is a plain one if all of them are constants."""
    return value if all(term[0] == "int" for term in terms) else Str(value, lambda: terms)


def concatenated(strings: Sequence[Any]) -> Any:
    """Join symbolic and plain strings."""
    value = "".join(map(peek, strings))
    if not any(map(is_symbolic, strings)):
        return value
    text = Str(value, lambda: [term for string in strings for term in chars(string)])
    # Known terms are joined at once, or a loop would build a deep chain of deferred calls.
    all_known = all(getattr(string, "_known", ()) is not None for string in strings)
    return of(value, chars(text)) if all_known else text


def unread(value: str, sources: Any) -> Any:
    """Return a string that was formatted from `sources`. It leaves a gap only if it is read."""
    sources = tuple(sources)

    def make() -> Sequence[Term]:
        concrete(sources, "its text")
        return chars(value)

    return value if peek(sources) is sources else Str(value, make)


def decimal(number: Any) -> Str:
    """Return `str` of a symbolic integer. Each sign and number of digits is a path of its own."""

    def make() -> list[Term]:
        sign, rest = ("-", -number) if number < 0 else ("", number)
        count = 1
        while rest >= 10**count:
            count += 1
        digits = (rest // 10**k % 10 for k in reversed(range(count)))
        return [*chars(sign), *(term_of(digit + ord("0")) for digit in digits)]

    return Str(str(number._value), make)


def same(left: Sequence[Term], right: Sequence[Term]) -> Term | bool:
    """Return the condition that two sequences of characters are equal."""
    pairs = zip(left, right, strict=False)
    equalities = [a == b if a[0] == b[0] == "int" else ("==", a, b) for a, b in pairs]
    return len(left) == len(right) and joined("and", equalities)


def equal(left: Any, right: Any) -> Term | bool:
    """Return the condition that two strings are equal, without fixing an argument's length."""
    for text, other in ((left, right), (right, left)):
        if type(text) is Str and text._name:
            wanted = chars(other)
            terms = [("var", f"{text._name}.{index}", "char") for index in range(len(wanted))]
            return joined(
                "and", [("==", text._length()._term, ("int", len(terms))), same(terms, wanted)]
            )
    return same(chars(left), chars(right))


def code(character: Any) -> Any:
    """Return `ord` of a character."""
    (term,) = chars(character) if len(character) == 1 else [term_of(ord(peek(character)))]
    return ord(peek(character)) if term[0] == "int" else Int(ord(peek(character)), term)


def concrete_index(index: Any, length: int) -> Any:
    """Return a plain index. Each position is a path of its own, and all outside are one path."""
    if type(index) is not Int:
        return index
    return index._among(-length, length) if -length <= index < length else length


def concrete_slice(index: slice, length: int) -> slice:
    """Return a slice with plain ends. Each position of an end is a path of its own."""

    def end(bound: Any) -> Any:
        if type(bound) is not Int:
            return bound
        return -length - 1 if bound < -length else concrete_index(bound, length)

    return slice(end(index.start), end(index.stop), concrete(index.step, "a step"))


def _before(left: Any, right: Any) -> bool:
    """Return `left < right`, and record the branches that decide it."""
    truth = peek(left) < peek(right)
    for a, b in zip(left, right, strict=False):
        if (is_symbolic(a) or is_symbolic(b)) and len(left) == len(right) == 1:
            return bool(compare("<", code(a), code(b)))
        if a != b:
            return bool(code(a) < code(b))
    len(left), len(right)  # The lengths decide, so they become part of the path.
    return bool(truth)
