"""Adding probes to a syntax tree, so that it does what it did and reports what it does.

A predicate becomes its decision tree, with a probe at each leaf. That needs no variable, so it is
right in any scope, generator or thread.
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
    """Which are wanted."""

    nodes: bool
    branches: bool
    paths: bool
    """The order of the nodes within each call."""
    features: bool


def instrument(
    tree: ast.Module, units: Sequence[Unit], predicates: Sequence[Predicate], probes: Probes
) -> ast.Module:
    """It changes the tree."""
    _Statements(units, predicates, probes).visit(tree)
    return ast.fix_missing_locations(tree)


def _at(place: ast.AST, node: Node) -> Node:
    for name in _POSITION:
        setattr(node, name, getattr(getattr(place, "pattern", place), name, 1))
    return node


def _flag(mark: int, truth: bool = False) -> ast.expr:
    return ast.Attribute(ast.Constant(PLACEHOLDER), f"{'ft'[truth]}{mark}", ast.Load())


def _call(name: str, *arguments: ast.expr | int | str) -> ast.expr:
    function = ast.Attribute(ast.Constant(PLACEHOLDER), name, ast.Load())
    return ast.Call(
        function, [a if isinstance(a, ast.expr) else ast.Constant(a) for a in arguments], []
    )


def _pick(index: int, *items: ast.expr) -> ast.expr:
    return ast.Subscript(ast.Tuple(list(items), ast.Load()), ast.Constant(index), ast.Load())


class _Predicates(ast.NodeTransformer):
    def __init__(self, predicates: Sequence[Predicate]) -> None:
        self._predicates = {own.expression: own for own in predicates if own.table.rows}

    def visit(self, node: ast.AST) -> Any:
        if (predicate := self._predicates.pop(node, None)) is None:  # type: ignore[call-overload]
            return super().visit(node)
        clauses = list(map(self.visit, predicate.clauses))
        tree = _Tree(predicate, clauses, iter(predicate.table.rows)).grow(predicate.decision)
        whole = tree if predicate.tested else ast.Subscript(tree, ast.Constant(0), ast.Load())
        return _at(node, whole)

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        return node


@dataclass(frozen=True)
class _Tree:
    """Where the predicate's value is wanted, each leaf gives that in a tuple, which is true."""

    predicate: Predicate
    clauses: list[ast.expr]
    rows: Iterator[Row]

    def grow(self, decision: Decision) -> ast.expr:
        if isinstance(decision, bool):
            flag = _flag(next(self.rows).mark, decision)
            return flag if self.predicate.tested else ast.Tuple([flag], ast.Load())
        clause, then = self.clauses[decision.clause], decision.then
        is_result = not self.predicate.tested and decision.clause not in self.predicate.negated
        # These operators give True or False, which the flag can stand for.
        is_result &= not (
            isinstance(clause, ast.Compare)
            and all(isinstance(own, _IDENTITY) for own in clause.ops)
        )
        ending = [truth for truth, rest in then.items() if is_result and isinstance(rest, bool)]
        if len(then) == 1:
            first = ast.Tuple([clause], ast.Load())
            return _pick(0 if ending else 1, first, *map(self.grow, then.values()))
        if not ending:
            return _at(clause, ast.IfExp(clause, self.grow(then[True]), self.grow(then[False])))
        ways = {t: f"t{next(self.rows).mark}" if t in ending else self.grow(then[t]) for t in then}
        if len(ending) == 2:
            return _at(clause, _call("last", clause, *ways.values()))
        (truth,) = ending
        rest = ways[not truth]
        assert isinstance(rest, ast.expr)
        return _at(clause, ast.BoolOp(ast.Or(), [_call("ends", clause, truth, ways[truth]), rest]))


class _Statements(_Predicates):
    def __init__(
        self, units: Sequence[Unit], predicates: Sequence[Predicate], probes: Probes
    ) -> None:
        super().__init__(predicates)
        self._probes, self._trails = probes, probes.paths or probes.features
        self._marks = {key: mark for unit in units for key, mark in unit.at.items()}

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt | ast.Module):
            return super().visit(node)
        before = [s for own in getattr(node, "decorator_list", ()) for s in self._report(own)]
        before += [] if isinstance(node, ast.While) else self._report(node)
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
        """Its value is false."""
        if (mark := self._marks.get((syntax, role))) is None:
            return None
        if role in ("true", "false"):
            plain = _flag(mark) if self._probes.branches else None
            return _call("choose", mark) if self._probes.features else plain
        plain = _flag(mark) if self._probes.nodes and not role else None
        return _call("visit", mark) if self._trails else plain

    def _report(self, syntax: ast.AST, *roles: str) -> list[ast.stmt]:
        probes = (self._probe(syntax, role) for role in roles or [""])
        return [_at(syntax, ast.Expr(probe)) for probe in probes if probe]

    def _first(self, syntax: ast.AST, expression: ast.expr) -> ast.expr:
        probe = self._probe(syntax)
        return _at(expression, ast.BoolOp(ast.Or(), [probe, expression])) if probe else expression

    def _settle(self, syntax: ast.AST) -> list[ast.stmt]:
        return [_at(syntax, ast.Expr(_call("settle")))] * self._follows(syntax)

    def _follows(self, syntax: ast.AST) -> bool:
        return self._trails and ((syntax, "") in self._marks or (syntax, "entry") in self._marks)

    def _guarded(self, syntax: ast.AST, body: list[ast.stmt]) -> list[ast.stmt]:
        """It tells the trail of an exception on its way out."""
        if not (body and self._follows(syntax)):
            return body
        handler = ast.ExceptHandler(None, None, [ast.Expr(_call("throw")), ast.Raise()])
        return [_at(syntax, ast.Try(body, [handler], [], []))]

    def _choice(self, node: ast.If | ast.While | ast.For | ast.AsyncFor) -> None:
        node.body[:0] = self._report(node, "head", "bind", "true")
        node.orelse[:0] = self._report(node, "head", "false")
        if isinstance(node, ast.While):
            node.test = self._first(node, node.test)
        elif not isinstance(node, ast.If):
            node.body += self._settle(node)

    def _match(self, node: ast.Match) -> None:
        """A case that never matches is the only place for a probe between two patterns."""

        def between(case: ast.match_case, role: str) -> list[ast.match_case]:
            probe, anything = self._probe(case, role), _at(case, ast.MatchAs())
            body: list[ast.stmt] = [_at(case, ast.Pass())]
            return [ast.match_case(anything, _at(case, probe), body)] if probe else []

        for case in node.cases:
            case.body[:0] = self._report(case, "true")
        node.cases = [
            c for own in node.cases for c in (*between(own, ""), own, *between(own, "false"))
        ]

    def _try(self, node: ast.Try | ast.TryStar) -> None:
        node.body = self._guarded(node, node.body)
        for handler in node.handlers:
            if handler.type is None:
                handler.body[:0] = self._report(handler)
            else:
                handler.type = self._first(handler, handler.type)
            handler.body = self._guarded(node, handler.body) if node.finalbody else handler.body
        if node.finalbody:
            node.orelse = self._guarded(node, node.orelse)
            node.finalbody += self._settle(node)

    def _scope(self, node: Scope, documented: bool) -> None:
        """The docstring and the imports from `__future__` must stay first."""
        future = [
            own
            for own in node.body
            if isinstance(own, ast.ImportFrom) and own.module == "__future__"
        ]
        body = [own for own in node.body[documented:] if own not in future]
        if self._trails and (node, "entry") in self._marks:
            enter, leave = (
                _at(node, ast.Expr(_call(name, self._marks[node, role])))
                for name, role in (("enter", "entry"), ("leave", "exit"))
            )
            (whole,) = self._guarded(node, body or [ast.Pass()])
            assert isinstance(whole, ast.Try)
            whole.finalbody = [leave]
            body = [enter, whole]
        node.body = [*node.body[:documented], *future, *body]
