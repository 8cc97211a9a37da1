"""The predicates of running code, whose `and` and `or` skip clauses."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from deepwitness.programs.truth_tables import MOST_ROWS, Formula, Row, Table

_QUOTED = 60
_PURE = ast.Name, ast.Constant, ast.Compare, ast.BinOp, ast.UnaryOp, ast.Tuple


@dataclass(frozen=True)
class Ask:
    """Evaluate a clause, and go on by its truth."""

    clause: int
    then: dict[bool, "Decision"]
    """A literal has one entry."""


Decision: TypeAlias = Ask | bool


@dataclass(frozen=True)
class Predicate:
    expression: ast.expr
    tested: bool
    """Whether only its truth matters. If not, its value is one of its operands."""
    clauses: list[ast.expr]
    negated: set[int]
    """The clauses under a `not`."""
    decision: Decision
    table: Table
    """Its rows are in the order of the decision's leaves. Beyond the limit there are none."""
    contradictions: set[int]
    """The marks of rows that give one thing two values."""


def predicates_in(part: ast.AST, tested: bool, fresh: Iterator[int]) -> Iterator[Predicate]:
    """`tested` says that `part` is the condition of a statement."""
    for expression, own in _expressions(part, tested, tested):
        predicate = _predicate(expression, own, fresh)
        if predicate.table.clauses:
            yield predicate


def _expressions(node: ast.AST, decides: bool, tested: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(node, ast.expr) and (decides or _has_operator(node)):
        yield node, tested
        _formula(node, clauses := list[ast.expr](), negated := set[int]())
        for place, clause in enumerate(clauses):
            last = place == len(clauses) - 1 and place not in negated
            yield from _expressions(clause, False, tested or not last)
        return
    for name, value in ast.iter_fields(node):
        condition = name in ("test", "ifs")
        passed_on = tested and isinstance(node, ast.IfExp)
        # An annotation may be kept as text.
        for child in () if name == "annotation" else value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from _expressions(child, condition, condition or passed_on)


def _has_operator(node: ast.expr) -> bool:
    while isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        node = node.operand
    return isinstance(node, ast.BoolOp)


def _formula(
    node: ast.expr, clauses: list[ast.expr], negated: set[int], under_not: bool = False
) -> Formula:
    match node:
        case ast.BoolOp(operator, operands):
            parts = (_formula(own, clauses, negated, under_not) for own in operands)
            return type(operator).__name__.lower(), tuple(parts)
        case ast.UnaryOp(ast.Not(), operand):
            return "not", (_formula(operand, clauses, negated, True),)
    negated.update([len(clauses)] * under_not)
    clauses.append(node)
    return len(clauses) - 1


def _predicate(expression: ast.expr, tested: bool, fresh: Iterator[int]) -> Predicate:
    formula = _formula(expression, clauses := list[ast.expr](), negated := set[int]())
    literals = {i: truth for i, own in enumerate(clauses) if (truth := _literal(own)) is not None}

    def decide(part: Formula, true: Decision, false: Decision) -> Decision:
        if isinstance(part, int):
            both = {True: true, False: false}
            return Ask(part, {literals[part]: both[literals[part]]} if part in literals else both)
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
        Row(next(fresh), tuple((literals | values).get(i) for i in range(len(clauses))), outcome)
        for values, outcome in (leaves if len(leaves) <= MOST_ROWS else ())
    ]
    texts = {i: _text(own) for i, own in enumerate(clauses) if i not in literals}
    keys = [_key(own) if len(clauses) > 1 else None for own in clauses]
    contradictions = {row.mark for row in rows if _contradicts(row, keys)}
    table = Table(_text(expression), formula, texts, rows)
    return Predicate(expression, tested, clauses, negated, decision, table, contradictions)


def _leaves(decision: Decision, values: dict[int, bool]) -> Iterator[tuple[dict[int, bool], bool]]:
    if isinstance(decision, bool):
        yield values, decision
        return
    for truth, then in decision.then.items():
        yield from _leaves(then, values | {decision.clause: truth})


def _literal(clause: ast.expr) -> bool | None:
    """The truth of a default such as the one in `names or []`."""
    match clause:
        case ast.Constant(value):
            return bool(value)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return None if any(isinstance(own, ast.Starred) for own in items) else bool(items)
        case ast.Dict(keys):
            return None if None in keys else bool(keys)
    return None


def _key(clause: ast.expr) -> tuple[str, bool] | None:
    """What it tests, and whether it negates that. None if it may change something."""
    if not all(isinstance(own, _PURE) for own in ast.walk(clause) if isinstance(own, ast.expr)):
        return None
    match clause:
        case ast.Compare(left, [ast.IsNot()], right):
            return ast.dump(ast.Compare(left, [ast.Is()], right)), True
        case ast.Compare(ops=operators) if any(
            isinstance(o, ast.In | ast.NotIn) for o in operators
        ):
            return None  # It uses up an iterator.
    return ast.dump(clause), False


def _contradicts(row: Row, keys: list[tuple[str, bool] | None]) -> bool:
    known: dict[str, bool] = {}
    for key, truth in zip(keys, row.values, strict=True):
        if truth is None:
            continue
        if key is None:
            known.clear()
        elif known.setdefault(key[0], truth ^ key[1]) != truth ^ key[1]:
            return True
    return False


def _text(expression: ast.expr) -> str:
    text = ast.unparse(expression)
    return text if len(text) <= _QUOTED else f"{text[: _QUOTED - 3]}..."
