"""Boolean formulas and their truth tables.

A clause is an operand of the formula's operators. The major clause is the one under study. In code,
`and` and `or` short-circuit, so a row may skip clauses.
"""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TypeAlias

from deepwitness.core.errors import InputError

MOST_ROWS = 1024
"""The limit on the ways to evaluate one predicate in code."""
MOST_CLAUSES = 14
"""The limit on the clauses of a plain expression, whose table has every combination."""

Formula: TypeAlias = "int | bool | tuple[str, tuple[Formula, ...]]"
"""A clause's index, a constant, or one of `and`, `or`, `not` and `xor` with its operands."""


@dataclass(frozen=True)
class Row:
    """One way to evaluate a predicate. A run that takes this way records the number `mark`."""

    mark: int
    values: tuple[bool | None, ...]
    """Each clause's truth value, or None if it is skipped."""
    outcome: bool


def value(formula: Formula, values: Sequence[bool | None]) -> bool | None:
    """Return the formula's truth value, or None if it depends on a skipped clause."""
    if isinstance(formula, int):
        return formula if isinstance(formula, bool) else values[formula]
    operator, operands = formula[0], [value(operand, values) for operand in formula[1]]
    decisive = operator == "or"
    if operator in ("and", "or") and decisive in operands:
        return decisive
    if None in operands:
        return None
    if operator == "xor":
        return operands.count(True) % 2 == 1
    return not operands[0] if operator == "not" else operands[0]


@dataclass(frozen=True)
class Table:
    """A predicate's truth table. If any row skips a clause, no clause occurs twice in the
    formula."""

    text: str
    formula: Formula
    clauses: Mapping[int, str]
    """The text of each clause, by its index."""
    rows: Sequence[Row]

    def flipped(self, row: Row, major: int) -> bool | None:
        """Return the predicate's value if only the major clause were different."""
        values = list(row.values)
        values[major] = not values[major]
        return value(self.formula, values)

    def where(self, major: int, truth: bool) -> list[Row]:
        """Return the rows in which the major clause has this value."""
        return [row for row in self.rows if row.values[major] is truth]

    def active(self, major: int, truth: bool) -> list[Row]:
        """Return the rows in which the major clause has this value and determines the predicate. A
        skipped clause may have either value."""
        return [r for r in self.where(major, truth) if self.flipped(r, major) is not r.outcome]

    def inactive(self, major: int, truth: bool) -> list[Row]:
        """Return the rows in which the major clause has this value and need not determine it."""
        rows = self.where(major, truth)
        return [row for row in rows if self.flipped(row, major) in (row.outcome, None)]

    def neighbour_rows(self, major: int) -> Iterator[tuple[Row, Row]]:
        """Yield the pairs of rows, with the major clause true and false, whose other clauses
        agree."""
        false_rows = self.where(major, False)
        exact = {row.values: row for row in false_rows}
        for row in self.where(major, True):
            wanted = (*row.values[:major], False, *row.values[major + 1 :])
            for other in false_rows if self._skips else [exact[wanted]]:
                if all(a is b or None in (a, b) for a, b in zip(wanted, other.values, strict=True)):
                    yield row, other

    @cached_property
    def _skips(self) -> bool:
        return any(None in row.values for row in self.rows)

    def pattern(self, row: Row) -> str:
        """Return a row as `T-F`, with a letter for each clause."""
        letters = {True: "T", False: "F", None: "-"}
        return "".join(letters[row.values[clause]] for clause in self.clauses)


def read_expression(text: str) -> Table:
    """Return the truth table of a plain expression. Clauses with the same text are one clause.

    `^` is exclusive or, and `>>` is implication.
    """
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
    combinations = enumerate(product((True, False), repeat=len(clauses)))
    rows = [Row(mark, values, bool(value(formula, values))) for mark, values in combinations]
    return Table(text.strip(), formula, dict(enumerate(clauses)), rows)


def marks(rows: Collection[Row]) -> frozenset[int]:
    return frozenset(row.mark for row in rows)
