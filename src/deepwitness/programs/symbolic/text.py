"""Symbolic strings: a term for each character. An argument's length is a term too, until an
operation needs to know it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from deepwitness.programs.symbolic.format_codes import PERCENT, check_format
from deepwitness.programs.symbolic.numbers import Int, compare, term_of
from deepwitness.programs.symbolic.path import Term, branch, joined
from deepwitness.programs.symbolic.values import Symbolic, concrete, is_symbolic, peek


class Str(Symbolic):
    __slots__ = ("_known", "_make", "_name")

    def __init__(self, value: str, make: Callable[[], Sequence[Term]], name: str = "") -> None:
        """`make` gives the characters. A message that nobody reads so adds no condition."""
        self._value, self._make, self._name = value, make, name
        self._known: Sequence[Term] | None = None

    __hash__ = Symbolic.__hash__

    @classmethod
    def argument(cls, value: str, name: str) -> "Str":
        def make() -> list[Term]:
            return [chars(own)[0] for own in text]

        return (text := cls(value, make, name))

    def _length(self) -> Any:
        return (
            Int(len(self._value), ("var", f"{self._name}#", "length")) if self._name else len(self)
        )

    def _at(self, place: int) -> Any:
        own = ("var", f"{self._name}.{place}", "char") if self._name else chars(self)[place]
        return of(self._value[place], [own])

    def __len__(self) -> int:
        return len(chars(self))

    def __bool__(self) -> bool:
        return bool(self._length() > 0)

    def __iter__(self) -> Iterator[Any]:
        place = 0
        while self._length() > place:
            yield self._at(place)
            place += 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = concrete_slice(index, len(self))
            return of(self._value[index], chars(self)[index])
        if type(index) is int and 0 <= index < self._length():
            return self._at(index)
        index = concrete_index(index, len(self))
        return of(self._value[index], [chars(self)[index]])

    def __contains__(self, part: Any) -> bool:
        truth, own, wanted = peek(part) in self._value, chars(self), chars(part)
        places = range(len(own) - len(wanted) + 1)
        return branch(joined("or", [same(own[i : i + len(wanted)], wanted) for i in places]), truth)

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
        """A method, which `calls` can tell from others."""
        if callable(getattr(self._value, name)):
            return Method(self, name)
        return super().__getattr__(name)


class Method:
    def __init__(self, text: Any, name: str) -> None:
        self._text, self._name = text, name

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        from deepwitness.programs.symbolic.text_methods import call

        return call(self._text, self._name, arguments, named)


def chars(text: Any) -> Sequence[Term]:
    if type(text) is not Str:
        return [("int", ord(own)) for own in str.__iter__(text)]
    if text._known is None:
        text._known = text._make()
    return text._known


def of(value: str, terms: Sequence[Term]) -> Any:
    return value if all(own[0] == "int" for own in terms) else Str(value, lambda: terms)


def concatenated(parts: Sequence[Any]) -> Any:
    value = "".join(map(peek, parts))
    if not any(map(is_symbolic, parts)):
        return value
    text = Str(value, lambda: [own for part in parts for own in chars(part)])
    # What is known already is joined now, so that a loop builds no tower of promises.
    return (
        of(value, chars(text)) if all(getattr(p, "_known", ()) is not None for p in parts) else text
    )


def unread(value: str, sources: Any) -> Any:
    """Formatted from `sources`. That falls back to their concrete values only if it is read."""

    def make() -> Sequence[Term]:
        concrete(tuple(sources), "its text")
        return chars(value)

    return value if peek(sources := tuple(sources)) is sources else Str(value, make)


def decimal(number: Any) -> Str:
    def make() -> list[Term]:
        sign, rest = ("-", -number) if number < 0 else ("", number)
        count = 1
        while rest >= 10**count:
            count += 1
        return [*chars(sign), *(term_of(rest // 10**k % 10 + 48) for k in reversed(range(count)))]

    return Str(str(number._value), make)


def same(left: Sequence[Term], right: Sequence[Term]) -> Term | bool:
    pairs = zip(left, right, strict=False)
    parts = [a == b if a[0] == b[0] == "int" else ("==", a, b) for a, b in pairs]
    return len(left) == len(right) and joined("and", parts)


def equal(left: Any, right: Any) -> Term | bool:
    for text, other in ((left, right), (right, left)):
        if type(text) is Str and text._name:
            wanted = chars(other)
            own = [("var", f"{text._name}.{place}", "char") for place in range(len(wanted))]
            return joined(
                "and", [("==", text._length()._term, ("int", len(own))), same(own, wanted)]
            )
    return same(chars(left), chars(right))


def code(character: Any) -> Any:
    """What `ord` gives."""
    (term,) = chars(character) if len(character) == 1 else [term_of(ord(peek(character)))]
    return ord(peek(character)) if term[0] == "int" else Int(ord(peek(character)), term)


def concrete_index(index: Any, length: int) -> Any:
    """Each place is a path of its own, and all that lies outside is one."""
    if type(index) is not Int:
        return index
    return index._among(-length, length) if -length <= index < length else length


def concrete_slice(index: slice, length: int) -> slice:
    def end(own: Any) -> Any:
        if type(own) is not Int:
            return own
        return -length - 1 if own < -length else concrete_index(own, length)

    return slice(end(index.start), end(index.stop), concrete(index.step, "a step"))


def _before(left: Any, right: Any) -> bool:
    truth = peek(left) < peek(right)
    for a, b in zip(left, right, strict=False):
        if (is_symbolic(a) or is_symbolic(b)) and len(left) == len(right) == 1:
            return bool(compare("<", code(a), code(b)))
        if a != b:
            return bool(code(a) < code(b))
    len(left), len(right)
    return bool(truth)
