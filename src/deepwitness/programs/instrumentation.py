"""Adding probes to a syntax tree, so that the code behaves as before and records what it does.

A probe is an expression that records a mark: the number of a node, a branch or a row of a truth
table. It reads an attribute of the recorder in `runtime/recorder.py`, or calls one of its methods.

A predicate is replaced by its decision tree, with a probe at each leaf. That needs no variable, so
it works in any scope, generator or thread. (A predicate is a condition, and its clauses are the
operands of its `and`, `or` and `not`.) A unit is a function, class body or module.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from deepwitness.programs.control_flow import Scope, Unit, has_docstring
from deepwitness.programs.predicates import Decision, Predicate
from deepwitness.programs.runtime.recorder import PLACEHOLDER
from deepwitness.programs.truth_tables import Row

Node = TypeVar("Node", bound=ast.AST)
_POSITION = "lineno", "col_offset", "end_lineno", "end_col_offset"
_IDENTITY = ast.Is, ast.IsNot, ast.In, ast.NotIn


@dataclass(frozen=True)
class Probes:
    """Which kinds of probe the criteria need."""

    nodes: bool
    branches: bool
    paths: bool
    """Whether to follow the order of the nodes within each call."""
    features: bool
    """Whether to record which of the functions named by --features are running."""


def instrument(
    tree: ast.Module, units: Sequence[Unit], predicates: Sequence[Predicate], probes: Probes
) -> ast.Module:
    """Add the probes to `tree` in place, and return it."""
    _StatementProbes(units, predicates, probes).visit(tree)
    return ast.fix_missing_locations(tree)


def _located(original: ast.AST, node: Node) -> Node:
    """Give a new node the source position of `original`, so that tracebacks stay right."""
    for name in _POSITION:
        setattr(node, name, getattr(getattr(original, "pattern", original), name, 1))
    return node


def _flag(mark: int, truth: bool = False) -> ast.expr:
    """Return a probe that records `mark`, and evaluates to `truth`."""
    name = f"t{mark}" if truth else f"f{mark}"
    return ast.Attribute(ast.Constant(PLACEHOLDER), name, ast.Load())


def _call(name: str, *arguments: ast.expr | int | str) -> ast.expr:
    """Return a call of one of the recorder's methods."""
    function = ast.Attribute(ast.Constant(PLACEHOLDER), name, ast.Load())
    return ast.Call(
        function, [a if isinstance(a, ast.expr) else ast.Constant(a) for a in arguments], []
    )


def _pick(index: int, *items: ast.expr) -> ast.expr:
    """Return an expression that evaluates all items, and has the value of one."""
    return ast.Subscript(ast.Tuple(list(items), ast.Load()), ast.Constant(index), ast.Load())


class _PredicateProbes(ast.NodeTransformer):
    """Replaces each predicate by its decision tree."""

    def __init__(self, predicates: Sequence[Predicate]) -> None:
        self._predicates = {p.expression: p for p in predicates if p.table.rows}

    def visit(self, node: ast.AST) -> Any:
        if (predicate := self._predicates.pop(node, None)) is None:  # type: ignore[call-overload]
            return super().visit(node)
        clauses = list(map(self.visit, predicate.clauses))
        tree = _DecisionTree(predicate, clauses, iter(predicate.table.rows)).build(
            predicate.decision
        )
        replacement = (
            tree if predicate.is_condition else ast.Subscript(tree, ast.Constant(0), ast.Load())
        )
        return _located(node, replacement)

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        return node


@dataclass(frozen=True)
class _DecisionTree:
    """Builds the expression that replaces a predicate.

    If the predicate's value is used, and not only its truth, each leaf wraps that value in a tuple.
    A tuple is true, so it passes through `or` without a call of the value's `__bool__`.
    """

    predicate: Predicate
    clauses: list[ast.expr]
    rows: Iterator[Row]

    def build(self, decision: Decision) -> ast.expr:
        if isinstance(decision, bool):
            flag = _flag(next(self.rows).mark, decision)
            return flag if self.predicate.is_condition else ast.Tuple([flag], ast.Load())
        clause, then = self.clauses[decision.clause], decision.then
        # `is` and `in` give True or False, for which the flag can stand.
        gives_bool = isinstance(clause, ast.Compare) and all(
            isinstance(operator, _IDENTITY) for operator in clause.ops
        )
        is_negated = decision.clause in self.predicate.negated
        may_be_result = not (self.predicate.is_condition or is_negated or gives_bool)
        # With these truth values, the clause's own value is the value of the whole predicate.
        final = [truth for truth, rest in then.items() if may_be_result and isinstance(rest, bool)]
        if len(then) == 1:
            wrapped = ast.Tuple([clause], ast.Load())
            return _pick(0 if final else 1, wrapped, *map(self.build, then.values()))
        if not final:
            choice = ast.IfExp(clause, self.build(then[True]), self.build(then[False]))
            return _located(clause, choice)
        after = {t: f"t{next(self.rows).mark}" if t in final else self.build(then[t]) for t in then}
        if len(final) == 2:
            return _located(clause, _call("last", clause, *after.values()))
        (truth,) = final
        short_circuit, rest = _call("ends", clause, truth, after[truth]), after[not truth]
        assert isinstance(rest, ast.expr)
        return _located(clause, ast.BoolOp(ast.Or(), [short_circuit, rest]))


class _StatementProbes(_PredicateProbes):
    """Adds the probes on statements and branches, besides those on predicates."""

    def __init__(
        self, units: Sequence[Unit], predicates: Sequence[Predicate], probes: Probes
    ) -> None:
        super().__init__(predicates)
        self._probes, self._follows_paths = probes, probes.paths or probes.features
        self._marks = {key: mark for unit in units for key, mark in unit.marks.items()}

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt | ast.Module):
            return super().visit(node)
        before = []
        for decorator in getattr(node, "decorator_list", ()):
            before += self._probe_statements(decorator)
        if not isinstance(node, ast.While):  # A loop's probe goes into its condition.
            before += self._probe_statements(node)
        documented = isinstance(node, Scope) and has_docstring(node)
        self.generic_visit(node)
        match node:
            case ast.If() | ast.While() | ast.For() | ast.AsyncFor():
                self._choice(node)
            case ast.Match():
                self._match(node)
            case ast.Try() | ast.TryStar():
                self._try(node)
            case ast.With() | ast.AsyncWith():
                node.body = self._guarded(node, node.body) + self._settle(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Module():
                self._scope(node, documented)
        return node if isinstance(node, ast.Module) else [*before, node]

    def _probe(self, syntax: ast.AST, role: str = "") -> ast.expr | None:
        """Return the probe for a node or branch, if one is needed. It evaluates to a false
        value."""
        if (mark := self._marks.get((syntax, role))) is None:
            return None
        if role in ("true", "false"):
            plain = _flag(mark) if self._probes.branches else None
            return _call("choose", mark) if self._probes.features else plain
        plain = _flag(mark) if self._probes.nodes and not role else None
        return _call("visit", mark) if self._follows_paths else plain

    def _probe_statements(self, syntax: ast.AST, *roles: str) -> list[ast.stmt]:
        probes = (self._probe(syntax, role) for role in roles or [""])
        return [_located(syntax, ast.Expr(probe)) for probe in probes if probe]

    def _probe_before(self, syntax: ast.AST, expression: ast.expr) -> ast.expr:
        """Return `probe or expression`, which records the node and keeps the value."""
        probe = self._probe(syntax)
        return (
            _located(expression, ast.BoolOp(ast.Or(), [probe, expression])) if probe else expression
        )

    def _settle(self, syntax: ast.AST) -> list[ast.stmt]:
        """Return the probe that tells the recorder that the latest node has finished."""
        return [_located(syntax, ast.Expr(_call("settle")))] if self._is_followed(syntax) else []

    def _is_followed(self, syntax: ast.AST) -> bool:
        """Return whether the recorder follows the path through this statement or scope."""
        return self._follows_paths and (
            (syntax, "") in self._marks or (syntax, "entry") in self._marks
        )

    def _guarded(self, syntax: ast.AST, body: list[ast.stmt]) -> list[ast.stmt]:
        """Wrap a block, so that the recorder learns of an exception that leaves it."""
        if not (body and self._is_followed(syntax)):
            return body
        handler = ast.ExceptHandler(None, None, [ast.Expr(_call("throw")), ast.Raise()])
        return [_located(syntax, ast.Try(body, [handler], [], []))]

    def _choice(self, node: ast.If | ast.While | ast.For | ast.AsyncFor) -> None:
        """Add the probes on both ways out of an `if` or a loop."""
        node.body[:0] = self._probe_statements(node, "head", "bind", "true")
        node.orelse[:0] = self._probe_statements(node, "head", "false")
        if isinstance(node, ast.While):
            node.test = self._probe_before(node, node.test)
        elif not isinstance(node, ast.If):
            node.body += self._settle(node)

    def _match(self, node: ast.Match) -> None:
        """Add a probe between two patterns as the guard of a case that never matches."""

        def between(case: ast.match_case, role: str) -> list[ast.match_case]:
            probe, anything = self._probe(case, role), _located(case, ast.MatchAs())
            body: list[ast.stmt] = [_located(case, ast.Pass())]
            return [ast.match_case(anything, _located(case, probe), body)] if probe else []

        for case in node.cases:
            case.body[:0] = self._probe_statements(case, "true")
        node.cases = [
            c for case in node.cases for c in (*between(case, ""), case, *between(case, "false"))
        ]

    def _try(self, node: ast.Try | ast.TryStar) -> None:
        node.body = self._guarded(node, node.body)
        for handler in node.handlers:
            if handler.type is None:
                handler.body[:0] = self._probe_statements(handler)
            else:
                handler.type = self._probe_before(handler, handler.type)
            handler.body = self._guarded(node, handler.body) if node.finalbody else handler.body
        if node.finalbody:
            node.orelse = self._guarded(node, node.orelse)
            node.finalbody += self._settle(node)

    def _scope(self, node: Scope, documented: bool) -> None:
        """Add the probes of entry and exit. The docstring and `__future__` imports stay first."""
        future = [
            statement
            for statement in node.body
            if isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        ]
        body = [statement for statement in node.body[documented:] if statement not in future]
        if self._follows_paths and (node, "entry") in self._marks:
            enter, leave = (
                _located(node, ast.Expr(_call(name, self._marks[node, role])))
                for name, role in (("enter", "entry"), ("leave", "exit"))
            )
            (guarded,) = self._guarded(node, body or [ast.Pass()])
            assert isinstance(guarded, ast.Try)
            guarded.finalbody = [leave]
            body = [enter, guarded]
        node.body = [*node.body[:documented], *future, *body]
