"""Parses a VNN-LIB file into nested brackets, each of which knows its line."""

import re
from dataclasses import dataclass
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data.text_files import read_text
from deepwitness.models.formats.model_file import Line

DEEPEST = 100
"""Limits the nesting of brackets, since formulas are read recursively."""
REMEDY = "Correct the property."

_WORD = r'"[^"\n]*"|[^\s()\[;"]+(?:\s*\[[^\]();]*\])?|\S'
"""A string, a name with any indices or shape, or else a stray character."""
_WORDS = re.compile(_WORD)
_TOKENS = re.compile(rf'\([^()\n;"]*\)|[()\n]|;[^\n]*|{_WORD}')
"""An innermost bracket on one line is a single token, since large files hold little else."""


@dataclass(slots=True, eq=False)
class Bracket:
    """A list of words and further brackets. Innermost ones with the same text are one object."""

    path: Path
    number: int
    """The line on which it first opens."""
    items: list["Bracket | str"]

    @property
    def line(self) -> Line:
        return Line(self.path, self.number, "")

    @property
    def head(self) -> str | None:
        return self.items[0] if self.items and isinstance(self.items[0], str) else None

    def error(self, cause: str, remedy: str = REMEDY) -> InputError:
        return self.line.error(cause, remedy)

    def call(self, known: tuple[str, ...], least: int) -> tuple[str, list["Bracket | str"]]:
        """Return the name and arguments of `(name ...)`, which needs `least` arguments or more."""
        name = self.head
        if name is None or name not in known:
            raise self.error(
                f"expected a bracket that begins with {' or '.join(known)}, not "
                f"{(name or '()')[:40]!r}"
            )
        if len(self.items) <= least:
            raise self.error(f"{name} has too few arguments")
        return name, self.items[1:]

    def inner(self, item: "Bracket | str") -> "Bracket":
        """Return one of the items, which must be a bracket."""
        if isinstance(item, str):
            raise self.error(f"expected a bracket, not {item[:40]!r}")
        return item


def read_brackets(path: Path) -> list[Bracket]:
    """Return the file's outermost brackets."""
    outermost = Bracket(path, 1, [])
    stack, items, number = [outermost], outermost.items, 1
    innermost: dict[str, Bracket] = {}
    for token in _TOKENS.findall(read_text(path)):
        if token == "\n":
            number += 1
        elif token == "(":
            stack.append(Bracket(path, number, []))
            items.append(stack[-1])
            items = stack[-1].items
            if len(stack) > DEEPEST:
                raise stack[1].error(f"brackets are nested more than {DEEPEST} deep from here")
        elif token == ")":
            if len(stack) == 1:
                raise Line(path, number, "").error("a bracket closes that was never opened", REMEDY)
            stack.pop()
            items = stack[-1].items
        elif token[0] == "(":
            if token not in innermost:
                text = token[1:-1]
                words = _WORDS.findall(text) if "[" in text else text.split()
                innermost[token] = Bracket(path, number, [*words])
            items.append(innermost[token])
        elif token[0] != ";":
            if len(stack) == 1:
                raise Line(path, number, "").error(f"{token[:40]!r} is in no bracket", REMEDY)
            items.append(token)
            number += token.count("\n")
    if len(stack) > 1:
        raise stack[1].error("the bracket that opens here is never closed")
    return [outermost.inner(item) for item in outermost.items]
