"""Control-flow graphs of a file: one for each function, each class body and the module."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from deepwitness.programs.graphs import Graph
from deepwitness.programs.targets import File
from deepwitness.programs.variables import defs_and_uses

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
Scope: TypeAlias = Function | ast.ClassDef | ast.Module
End: TypeAlias = tuple[int, int | None]
"""An edge that still lacks its end: its node, and its mark if it is a branch."""

THROWN: End = -1, None
"""An exception is the only way here."""


@dataclass(frozen=True)
class Step:
    """A node: a statement, or the head of a compound one."""

    line: int
    parts: Sequence[ast.AST]
    """What it evaluates or binds."""
    helper: bool = False


@dataclass
class Unit:
    file: File
    name: str
    """Dotted, from the file's top."""
    scope: Scope
    steps: dict[int, Step] = field(default_factory=dict)
    at: dict[tuple[ast.AST, str], int] = field(default_factory=dict)
    """The mark of each node and branch, by its syntax and its role there."""
    successors: dict[int, list[int]] = field(default_factory=dict)
    starts: list[int] = field(default_factory=list)
    catchers: dict[int, list[int]] = field(default_factory=dict)
    branches: dict[int, tuple[int, bool, int]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.file.name}:{self.name}"

    @property
    def entry(self) -> int:
        return self.at[self.scope, "entry"]

    @property
    def first_line(self) -> int:
        """As its code object has it."""
        decorators = getattr(self.scope, "decorator_list", [])
        return min(getattr(own, "lineno", 1) for own in [self.scope, *decorators])

    @cached_property
    def graph(self) -> Graph:
        labels = {node: str(step.line) for node, step in self.steps.items()}
        labels[self.entry], exit_ = "entry", self.at[self.scope, "exit"]
        labels |= {exit_: "exit"} if exit_ in self.steps else {}
        return Graph(
            self.title,
            self.successors,
            self.starts,
            {node for node, ends in self.successors.items() if not ends},
            labels,
            {node for node, step in self.steps.items() if step.helper},
            *defs_and_uses({node: step.parts for node, step in self.steps.items()}, self.scope),
            self.catchers,
            self.branches,
        )


def units_of(file: File, tree: ast.Module, fresh: Iterator[int]) -> list[Unit]:
    units = [Unit(file, "<module>", tree)]
    for unit in units:
        units += _Builder(unit, fresh).build()
    return sorted(units, key=lambda unit: (unit.scope is not tree, unit.first_line))


def constant_truth(test: ast.expr) -> bool | None:
    """As far as Python's compiler sees it."""
    match test:
        case ast.Constant(value):
            return bool(value)
        case ast.UnaryOp(ast.Not(), operand) if (truth := constant_truth(operand)) is not None:
            return not truth
        case ast.BoolOp(operator, operands):
            decisive, truths = isinstance(operator, ast.Or), list(map(constant_truth, operands))
            return decisive if decisive in truths else None if None in truths else not decisive
    return None


def has_docstring(scope: Scope) -> bool:
    return ast.get_docstring(scope, clean=False) is not None


@dataclass
class _Jumps:
    breaks: list[End] = field(default_factory=list)
    continues: list[End] = field(default_factory=list)
    returns: list[End] = field(default_factory=list)


class _Builder:
    """Each method takes the edges that lead in, and returns those that fall out at the end."""

    def __init__(self, unit: Unit, fresh: Iterator[int]) -> None:
        self._unit, self._fresh, self._jumps = unit, fresh, _Jumps()
        self._inner: list[Unit] = []
        self._truths: dict[int, bool] = {}

    def build(self) -> list[Unit]:
        """Returns the scopes that are defined inside, which are yet to be built."""
        scope = self._unit.scope
        parameters = [scope.args] if isinstance(scope, Function) else []
        entry = self._node(scope, [THROWN], parameters, "entry")
        ends = self._block(scope.body[has_docstring(scope) :], [(entry, None)])
        if ends := [end for end in ends + self._jumps.returns if end != THROWN]:
            self._node(scope, ends, [], "exit")
        else:
            self._unit.at[scope, "exit"] = next(self._fresh)
        return self._inner

    def _node(
        self, syntax: ast.AST, ends: list[End], parts: Sequence[ast.AST | None], role: str = ""
    ) -> int:
        node = self._unit.at[syntax, role] = next(self._fresh)
        line = getattr(getattr(syntax, "pattern", syntax), "lineno", 1)
        self._unit.steps[node] = Step(line, [part for part in parts if part], bool(role))
        self._unit.successors[node] = []
        self._link(ends, node)
        return node

    def _link(self, ends: list[End], node: int) -> None:
        unit = self._unit
        unit.starts += [node] * (set(ends) == {THROWN})
        for source, mark in set(ends) - {THROWN}:
            unit.successors[source] += [node] * (node not in unit.successors[source])
            if mark is not None:
                unit.branches.setdefault(mark, (source, self._truths[mark], node))

    def _choice(self, syntax: ast.AST, node: int, truth: bool | None) -> list[list[End]]:
        """The ways on if it is true, and if it is false."""
        if truth is not None:
            return [[(node, None)] * truth, [(node, None)] * (not truth)]
        for role in ("true", "false"):
            self._unit.at[syntax, role] = mark = next(self._fresh)
            self._truths[mark] = role == "true"
        return [[(node, self._unit.at[syntax, role])] for role in ("true", "false")]

    def _block(self, statements: list[ast.stmt], ends: list[End]) -> list[End]:
        """What nothing leads to gets no node, as it gets no bytecode."""
        for statement in statements:
            ends = ends and self._statement(statement, ends)
        return ends

    def _statement(self, own: ast.stmt, ends: list[End]) -> list[End]:
        match own:
            case ast.Global() | ast.Nonlocal():
                return ends
            case ast.AnnAssign(ast.Name(), value=None) if isinstance(self._unit.scope, Function):
                return ends
            case ast.If():
                node = self._node(own, ends, [own.test])
                true, false = self._choice(own, node, constant_truth(own.test))
                return self._block(own.body, true) + self._block(own.orelse, false)
            case ast.While() | ast.For() | ast.AsyncFor():
                return self._loop(own, ends)
            case ast.Try() | ast.TryStar():
                return self._try(own, ends)
            case ast.With() | ast.AsyncWith():
                # The manager may swallow an exception.
                return self._block(own.body, [(self._node(own, ends, own.items), None)]) or [THROWN]
            case ast.Match():
                return self._match(own, ends)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return self._definition(own, ends)
        after: list[End] = [(self._node(own, ends, [own]), None)]
        jumps = {
            ast.Break: self._jumps.breaks,
            ast.Continue: self._jumps.continues,
            ast.Return: self._jumps.returns,
            ast.Raise: [],
        }
        if (collected := jumps.get(type(own))) is None:
            return after
        collected += after
        return []

    def _definition(self, own: Function | ast.ClassDef, ends: list[End]) -> list[End]:
        for decorator in own.decorator_list:
            ends = [(self._node(decorator, ends, [decorator]), None)]
        if isinstance(own, ast.ClassDef):
            parts: list[ast.AST | None] = [*own.bases, *own.keywords]
        else:
            parts = [*own.args.defaults, *own.args.kw_defaults]
        outer = "" if isinstance(self._unit.scope, ast.Module) else f"{self._unit.name}."
        self._inner.append(Unit(self._unit.file, outer + own.name, own))
        return [(self._node(own, ends, [*parts, ast.Name(own.name, ast.Store())]), None)]

    def _loop(self, own: ast.While | ast.For | ast.AsyncFor, ends: list[End]) -> list[End]:
        if isinstance(own, ast.While):
            head = self._node(own, ends, [own.test])
            true, false = self._choice(own, head, constant_truth(own.test))
        else:
            # The iterable is evaluated once, and the target bound only if there is another item.
            head = self._node(own, [(self._node(own, ends, [own.iter]), None)], [], "head")
            ((_, mark),), false = self._choice(own, head, None)
            true = [(self._node(own, [(head, None)], [own.target], "bind"), mark)]
        outer = self._jumps
        self._jumps = inner = _Jumps(returns=outer.returns)
        again = self._block(own.body, true) + inner.continues
        self._link([end for end in again if end != THROWN], head)
        self._jumps = outer
        return self._block(own.orelse, false) + inner.breaks

    def _match(self, own: ast.Match, ends: list[End]) -> list[End]:
        ends, after = [(self._node(own, ends, [own.subject]), None)], list[End]()
        for case in own.cases:
            node = self._node(case, ends, [case.pattern, case.guard])
            certain = case.guard is None and _irrefutable(case.pattern)
            true, ends = self._choice(case, node, certain or None)
            after += self._block(case.body, true)
        return after + ends

    def _try(self, own: ast.Try | ast.TryStar, ends: list[End]) -> list[End]:
        outer, first = self._jumps, self._node(own, ends, [])
        self._jumps = inner = _Jumps() if own.finalbody else outer
        ends, tried = self._block(own.body, [(first, None)]), self._since(first)
        ends, missed = self._block(own.orelse, ends), [THROWN]
        for handler in own.handlers:
            name = ast.Name(handler.name, ast.Store()) if handler.name else None
            missed = [(self._node(handler, missed, [handler.type, name]), None)]
            ends = ends + self._block(handler.body, missed)
        if own.handlers:
            self._catch(tried, self._unit.at[own.handlers[0], ""])
        self._jumps = outer
        if not own.finalbody:
            return ends
        tried, ways_in = self._since(first), ends + inner.breaks + inner.continues + inner.returns
        last = self._block(own.finalbody, ways_in or [THROWN])
        for node in self._since(first)[len(tried) :][:1]:
            self._catch(tried, node)
        for kind in ("breaks", "continues", "returns"):
            getattr(outer, kind).extend(last if getattr(inner, kind) else ())
        return ends and last

    def _since(self, first: int) -> list[int]:
        return [node for node in self._unit.steps if node > first]

    def _catch(self, nodes: list[int], catcher: int) -> None:
        for node in nodes:
            if any(map(_may_raise, self._unit.steps[node].parts)):
                self._unit.catchers.setdefault(node, []).append(catcher)


def _irrefutable(pattern: ast.pattern | None) -> bool:
    if isinstance(pattern, ast.MatchOr):
        return _irrefutable(pattern.patterns[-1])
    return pattern is None or (isinstance(pattern, ast.MatchAs) and _irrefutable(pattern.pattern))


def _may_raise(part: ast.AST) -> bool:
    harmless = ast.Assign, ast.Return, ast.Pass, ast.Break, ast.Continue, ast.Name, ast.Constant
    return not all(isinstance(own, (*harmless, ast.expr_context)) for own in ast.walk(part))
