"""Boolean formulas, and the tables of the ways in which they can be evaluated."""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TypeAlias

from deepwitness.core.errors import InputError

MOST_ROWS = 1024
MOST_CLAUSES = 14
"""Of a plain expression, whose table has every combination."""

Formula: TypeAlias = "int | bool | tuple[str, tuple[Formula, ...]]"
"""A clause by its index, a constant, or `and`, `or`, `not` or `xor` with its operands."""


@dataclass(frozen=True)
class Row:
    mark: int
    values: tuple[bool | None, ...]
    """None for a clause that is skipped."""
    outcome: bool


def value(formula: Formula, values: Sequence[bool | None]) -> bool | None:
    """None if it depends on a skipped clause."""
    if isinstance(formula, int):
        return formula if isinstance(formula, bool) else values[formula]
    operator, parts = formula[0], [value(part, values) for part in formula[1]]
    if operator in ("and", "or") and (operator == "or") in parts:
        return operator == "or"
    if None in parts:
        return None
    return sum(map(bool, parts)) % 2 == 1 if operator == "xor" else parts[0] ^ (operator == "not")  # type: ignore[operator]


@dataclass(frozen=True)
class Table:
    """A predicate's rows. Where some skip clauses, no clause occurs twice in the formula."""

    text: str
    formula: Formula
    clauses: Mapping[int, str]
    rows: Sequence[Row]

    def flipped(self, row: Row, major: int) -> bool | None:
        """The predicate's value, if only this clause were different."""
        values = list(row.values)
        values[major] = not values[major]
        return value(self.formula, values)

    def where(self, major: int, truth: bool) -> list[Row]:
        return [row for row in self.rows if row.values[major] is truth]

    def active(self, major: int, truth: bool) -> list[Row]:
        """Those in which it determines the predicate. A skipped clause may have either value."""
        return [r for r in self.where(major, truth) if self.flipped(r, major) is not r.outcome]

    def inactive(self, major: int, truth: bool) -> list[Row]:
        rows = self.where(major, truth)
        return [row for row in rows if self.flipped(row, major) in (row.outcome, None)]

    def neighbours(self, major: int) -> Iterator[tuple[Row, Row]]:
        """Pairs of rows, with the clause true and false, whose other clauses agree."""
        others = self.where(major, False)
        exact = {row.values: row for row in others}
        for row in self.where(major, True):
            wanted = (*row.values[:major], False, *row.values[major + 1 :])
            for other in others if self._skips else [exact[wanted]]:
                if all(a is b or None in (a, b) for a, b in zip(wanted, other.values, strict=True)):
                    yield row, other

    @cached_property
    def _skips(self) -> bool:
        return any(None in row.values for row in self.rows)

    def pattern(self, row: Row) -> str:
        """As `T-F`, with a letter for each clause."""
        letters = {True: "T", False: "F", None: "-"}
        return "".join(letters[row.values[clause]] for clause in self.clauses)


def read_expression(text: str) -> Table:
    """Clauses with the same text are one. `^` is exclusive or, and `>>` implication."""
    clauses: dict[str, int] = {}

    def read(node: ast.expr) -> Formula:
        match node:
            case ast.BoolOp(operator, operands):
                return type(operator).__name__.lower(), tuple(map(read, operands))
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return "not", (read(operand),)
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() | ast.BitXor() as operator, right):
                return type(operator).__name__[3:].lower(), (read(left), read(right))
            case ast.BinOp(left, ast.RShift(), right):
                return "or", (("not", (read(left),)), read(right))
            case ast.Constant(bool() as constant):
                return constant
        return clauses.setdefault(ast.unparse(node), len(clauses))

    try:
        formula = read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError) as error:
        raise InputError(
            f"{text!r} is no expression ({getattr(error, 'msg', error)}).\n"
            "Write it as in Python, such as: a and (b or not c)"
        ) from None
    if len(clauses) > MOST_CLAUSES:
        raise InputError(
            f"the expression has {len(clauses)} clauses, and the limit is {MOST_CLAUSES}.\n"
            "Name a part of it, and cover that on its own."
        )
    every = enumerate(product((True, False), repeat=len(clauses)))
    rows = [Row(mark, values, bool(value(formula, values))) for mark, values in every]
    return Table(text.strip(), formula, dict(enumerate(clauses)), rows)


def marks(rows: Collection[Row]) -> frozenset[int]:
    return frozenset(row.mark for row in rows)
