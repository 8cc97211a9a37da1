"""The base of all symbolic values, and the two ways to get their concrete values.

`peek` does so silently. `concrete` also records a gap, which says that the run has lost track of a
value, and so rules out a proof.
"""

from collections.abc import Callable
from typing import Any

from deepwitness.programs.symbolic.path import gap

CONTAINERS = list, tuple, set, frozenset


class Symbolic:
    """A value that stands in for a concrete one, and passes `isinstance` tests for its type.

    It is no subclass of that type, so that C code cannot read it without leaving a gap.
    """

    __slots__ = ("_value",)
    _value: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def _concrete(self, purpose: str) -> Any:
        gap(f"needs a concrete value for {purpose}")
        return self._value

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # A missing attribute raises here, and leaves no gap.
        return getattr(self._concrete(name), name)

    def __hash__(self) -> int:
        return hash(self._concrete("a key"))

    def __repr__(self) -> str:
        return repr(self._concrete("its text"))

    def __str__(self) -> str:
        return str(self._concrete("its text"))

    def __format__(self, specification: str) -> str:
        return format(self._concrete("its text"), specification)


def is_symbolic(value: object) -> bool:
    return issubclass(type(value), Symbolic)


def replaced(value: Any, read: Callable[[Symbolic], Any], depth: int = 12) -> Any:
    """Return a copy with `read` applied to each symbolic value, down to `depth` containers deep.

    A value that holds nothing symbolic is returned itself.
    """
    if is_symbolic(value):
        return read(value)
    if not depth or type(value) not in (*CONTAINERS, dict):
        return value
    items = list(value.items() if type(value) is dict else value)
    copies = [replaced(item, read, depth - 1) for item in items]
    return value if all(a is b for a, b in zip(items, copies, strict=True)) else type(value)(copies)


def peek(value: Any) -> Any:
    """Return the concrete value, for a use that has no bearing on the path."""
    return replaced(value, lambda symbol: symbol._value)


def concrete(value: Any, purpose: str) -> Any:
    """Return the concrete value, and record a gap if anything in it was symbolic.

    Lists and dictionaries stay the same objects, since a callee may change them.
    """
    copy = replaced(value, lambda symbol: symbol._concrete(purpose))
    if copy is value or type(value) not in (list, dict):
        return copy
    value.clear()
    (value.extend if type(value) is list else value.update)(copy)
    return value
