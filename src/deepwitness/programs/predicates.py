"""Finding the predicates in code, and listing the ways in which each can be evaluated.

A predicate is a condition, or any other expression with `and` or `or`. Its clauses are the operands
of its `and`, `or` and `not`. Short-circuiting makes its evaluation a decision tree. Each leaf is
a row of its truth table, with a *mark*: the number that a run records when it ends there.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from deepwitness.programs.truth_tables import MOST_ROWS, Formula, Row, Table

LONGEST_QUOTE = 60
_PURE = ast.Name, ast.Constant, ast.Compare, ast.BinOp, ast.UnaryOp, ast.Tuple
"""The kinds of expression that are taken to have no side effects."""


@dataclass(frozen=True)
class ClauseTest:
    """An inner node of a decision tree, which evaluates a clause and goes on by its truth."""

    clause: int
    then: dict[bool, "Decision"]
    """The subtree for each truth value. A clause that is a literal has only one."""


Decision: TypeAlias = ClauseTest | bool


@dataclass(frozen=True)
class Predicate:
    expression: ast.expr
    is_condition: bool
    """Whether only its truth matters. Otherwise its value, which is one of its operands, is
    used."""
    clauses: list[ast.expr]
    negated: set[int]
    """The indices of the clauses under a `not`."""
    decision: Decision
    table: Table
    """Its rows are in the order of the tree's leaves. It has none if there would be too many."""
    contradictions: set[int]
    """The marks of the rows in which one test is both true and false, so that they cannot occur."""


def predicates_in(
    syntax: ast.AST, is_condition: bool, new_marks: Iterator[int]
) -> Iterator[Predicate]:
    """Yield the predicates in `syntax`. `is_condition` says that it is a statement's condition."""
    for expression, only_truth in _expressions(syntax, is_condition, is_condition):
        predicate = _predicate(expression, only_truth, new_marks)
        if predicate.table.clauses:
            yield predicate


def _expressions(
    node: ast.AST, is_predicate: bool, is_condition: bool
) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each predicate in a node, with whether only its truth matters."""
    if isinstance(node, ast.expr) and (is_predicate or _has_operator(node)):
        yield node, is_condition
        _, clauses, negated = _formula(node)
        for index, clause in enumerate(clauses):
            is_untested = index == len(clauses) - 1 and index not in negated
            yield from _expressions(clause, False, is_condition or not is_untested)
        return
    for name, value in ast.iter_fields(node):
        if name == "annotation":  # It may be kept as text.
            continue
        is_test = name in ("test", "ifs")
        inherits = is_condition and isinstance(node, ast.IfExp)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from _expressions(child, is_test, is_test or inherits)


def _has_operator(node: ast.expr) -> bool:
    while isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        node = node.operand
    return isinstance(node, ast.BoolOp)


def _formula(expression: ast.expr) -> tuple[Formula, list[ast.expr], set[int]]:
    """Return a predicate's formula, its clauses, and the indices of those under a `not`."""
    clauses: list[ast.expr] = []
    negated: set[int] = set()

    def read(node: ast.expr, under_not: bool) -> Formula:
        match node:
            case ast.BoolOp(operator, operands):
                formulas = tuple(read(operand, under_not) for operand in operands)
                return type(operator).__name__.lower(), formulas
            case ast.UnaryOp(ast.Not(), operand):
                return "not", (read(operand, True),)
        if under_not:
            negated.add(len(clauses))
        clauses.append(node)
        return len(clauses) - 1

    return read(expression, False), clauses, negated


def _predicate(expression: ast.expr, is_condition: bool, new_marks: Iterator[int]) -> Predicate:
    formula, clauses, negated = _formula(expression)
    literals = {
        i: truth
        for i, clause in enumerate(clauses)
        if (truth := _literal_truth(clause)) is not None
    }

    def decide(part: Formula, true: Decision, false: Decision) -> Decision:
        """Return the tree that evaluates `part`, and goes on with `true` or `false`."""
        if isinstance(part, int):
            both = {True: true, False: false}
            return ClauseTest(
                part, {literals[part]: both[literals[part]]} if part in literals else both
            )
        operator, operands = part
        if operator == "not":
            return decide(operands[0], false, true)
        rest = true if operator == "and" else false
        for operand in reversed(operands):
            rest = (
                decide(operand, rest, false) if operator == "and" else decide(operand, true, rest)
            )
        return rest

    decision = decide(formula, True, False)
    leaves = list(islice(_leaves(decision, {}), MOST_ROWS + 1))
    rows = [
        Row(
            next(new_marks), tuple((literals | values).get(i) for i in range(len(clauses))), outcome
        )
        for values, outcome in (leaves if len(leaves) <= MOST_ROWS else ())
    ]
    texts = {i: short_text(clause) for i, clause in enumerate(clauses) if i not in literals}
    identities = [_identity(clause) if len(clauses) > 1 else None for clause in clauses]
    contradictions = {row.mark for row in rows if _contradicts(row, identities)}
    table = Table(short_text(expression), formula, texts, rows)
    return Predicate(expression, is_condition, clauses, negated, decision, table, contradictions)


def _leaves(decision: Decision, values: dict[int, bool]) -> Iterator[tuple[dict[int, bool], bool]]:
    """Yield the clauses' values and the outcome at each leaf of a decision tree."""
    if isinstance(decision, bool):
        yield values, decision
        return
    for truth, then in decision.then.items():
        yield from _leaves(then, values | {decision.clause: truth})


def _literal_truth(clause: ast.expr) -> bool | None:
    """Return the truth of a literal, such as the default in `names or []`, and else None."""
    match clause:
        case ast.Constant(value):
            return bool(value)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return None if any(isinstance(item, ast.Starred) for item in items) else bool(items)
        case ast.Dict(keys):
            return None if None in keys else bool(keys)
    return None


def _identity(clause: ast.expr) -> tuple[str, bool] | None:
    """Return what a clause tests and whether it negates that, or None if it may have effects."""
    if not all(isinstance(node, _PURE) for node in ast.walk(clause) if isinstance(node, ast.expr)):
        return None
    match clause:
        case ast.Compare(left, [ast.IsNot()], right):
            return ast.dump(ast.Compare(left, [ast.Is()], right)), True
        case ast.Compare(ops=operators) if any(
            isinstance(o, ast.In | ast.NotIn) for o in operators
        ):
            return None  # `in` may use up an iterator.
    return ast.dump(clause), False


def _contradicts(row: Row, identities: list[tuple[str, bool] | None]) -> bool:
    """Return whether the row gives one test two values, with no side effect in between."""
    known: dict[str, bool] = {}
    for identity, truth in zip(identities, row.values, strict=True):
        if truth is None:
            continue
        if identity is None:
            known.clear()
            continue
        test, is_negated = identity
        if known.setdefault(test, truth ^ is_negated) != truth ^ is_negated:
            return True
    return False


def short_text(node: ast.AST) -> str:
    """Return a node's source, cut short enough to quote."""
    text = ast.unparse(node)
    return text if len(text) <= LONGEST_QUOTE else f"{text[: LONGEST_QUOTE - 3]}..."
