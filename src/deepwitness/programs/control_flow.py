"""Control-flow graphs of a file: one for each function, each class body and the module.

Each node, and each outcome of a branch, gets a number that is unique in the program. That number is
its mark, which instrumented code records when it gets there.
"""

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
OpenEdge: TypeAlias = tuple[int, int | None]
"""An edge whose target is not yet known: its source node, and its mark if it is a branch."""

THROWN: OpenEdge = -1, None
"""The open edge of code that only an exception leads to."""


@dataclass(frozen=True)
class FlowNode:
    """A node of the graph: a simple statement, or the header of a compound one."""

    line: int
    syntax: Sequence[ast.AST]
    """The syntax that the node evaluates or binds."""
    is_helper: bool = False
    """Whether it is no statement of the user's, such as a function's entry."""


@dataclass
class Unit:
    """A function, class body or module. The fields after `scope` become its `graph`."""

    file: File
    name: str
    """The dotted name, from the top of the file."""
    scope: Scope
    nodes: dict[int, FlowNode] = field(default_factory=dict)
    marks: dict[tuple[ast.AST, str], int] = field(default_factory=dict)
    """The mark of each node and branch, by its syntax and its role, such as "entry" or "true"."""
    successors: dict[int, list[int]] = field(default_factory=dict)
    starts: list[int] = field(default_factory=list)
    """The entry, and the nodes that only an exception leads to."""
    handlers_of: dict[int, list[int]] = field(default_factory=dict)
    """Where an exception in each node leads."""
    branches: dict[int, tuple[int, bool, int]] = field(default_factory=dict)
    """The source node, truth value and target node of each branch, by its mark."""

    @property
    def title(self) -> str:
        return f"{self.file.name}:{self.name}"

    @property
    def entry(self) -> int:
        return self.marks[self.scope, "entry"]

    @property
    def first_line(self) -> int:
        """Return the first line as the code object has it, which includes decorators."""
        decorators = getattr(self.scope, "decorator_list", [])
        return min(getattr(syntax, "lineno", 1) for syntax in [self.scope, *decorators])

    @cached_property
    def graph(self) -> Graph:
        labels = {number: str(node.line) for number, node in self.nodes.items()}
        labels[self.entry] = "entry"
        if (exit_node := self.marks[self.scope, "exit"]) in self.nodes:
            labels[exit_node] = "exit"
        syntax = {number: node.syntax for number, node in self.nodes.items()}
        defs, uses = defs_and_uses(syntax, self.scope)
        return Graph(
            self.title,
            self.successors,
            self.starts,
            finals={node for node, successors in self.successors.items() if not successors},
            labels=labels,
            helper_nodes={number for number, node in self.nodes.items() if node.is_helper},
            defs=defs,
            uses=uses,
            handlers_of=self.handlers_of,
            branches=self.branches,
        )


def units_of(file: File, tree: ast.Module, new_marks: Iterator[int]) -> list[Unit]:
    """Return the module's unit, followed by those of its functions and classes in source order."""
    units = [Unit(file, "<module>", tree)]
    for unit in units:  # The list grows as inner functions and classes are found.
        units += _Builder(unit, new_marks).build()
    return sorted(units, key=lambda unit: (unit.scope is not tree, unit.first_line))


def constant_truth(test: ast.expr) -> bool | None:
    """Return a condition's truth value if Python's compiler knows it, and else None."""
    match test:
        case ast.Constant(value):
            return bool(value)
        case ast.UnaryOp(ast.Not(), operand) if (truth := constant_truth(operand)) is not None:
            return not truth
        case ast.BoolOp(operator, operands):
            decisive = isinstance(operator, ast.Or)
            truths = list(map(constant_truth, operands))
            if decisive in truths:
                return decisive
            return None if None in truths else not decisive
    return None


def has_docstring(scope: Scope) -> bool:
    return ast.get_docstring(scope, clean=False) is not None


@dataclass
class _Jumps:
    """The open edges of the jumps whose targets have not been built yet."""

    breaks: list[OpenEdge] = field(default_factory=list)
    continues: list[OpenEdge] = field(default_factory=list)
    returns: list[OpenEdge] = field(default_factory=list)


class _Builder:
    """Builds one unit's graph. The method for each kind of statement takes the open edges that lead
    into it, and returns those that lead out of its end."""

    def __init__(self, unit: Unit, new_marks: Iterator[int]) -> None:
        self._unit, self._new_marks, self._jumps = unit, new_marks, _Jumps()
        self._inner: list[Unit] = []
        self._truths: dict[int, bool] = {}

    def build(self) -> list[Unit]:
        """Fill in the unit, and return the units defined inside it, which are yet to be built."""
        scope = self._unit.scope
        parameters = [scope.args] if isinstance(scope, Function) else []
        entry = self._node(scope, [THROWN], parameters, "entry")
        body = scope.body[1:] if has_docstring(scope) else scope.body
        edges = self._block(body, [(entry, None)])
        if edges := [edge for edge in edges + self._jumps.returns if edge != THROWN]:
            self._node(scope, edges, [], "exit")
        else:
            self._unit.marks[scope, "exit"] = next(self._new_marks)
        return self._inner

    def _node(
        self,
        syntax: ast.AST,
        edges: list[OpenEdge],
        evaluated: Sequence[ast.AST | None],
        role: str = "",
    ) -> int:
        """Add a node at the end of the open edges, and return its number."""
        node = self._unit.marks[syntax, role] = next(self._new_marks)
        line = getattr(getattr(syntax, "pattern", syntax), "lineno", 1)
        self._unit.nodes[node] = FlowNode(line, [part for part in evaluated if part], bool(role))
        self._unit.successors[node] = []
        self._link(edges, node)
        return node

    def _link(self, edges: list[OpenEdge], node: int) -> None:
        unit = self._unit
        if set(edges) == {THROWN}:
            unit.starts.append(node)
        for source, mark in set(edges) - {THROWN}:
            if node not in unit.successors[source]:
                unit.successors[source].append(node)
            if mark is not None:
                unit.branches.setdefault(mark, (source, self._truths[mark], node))

    def _choice(self, syntax: ast.AST, node: int, truth: bool | None) -> list[list[OpenEdge]]:
        """Return the open edges of the true and the false outcome. A known `truth` has only one."""
        if truth is not None:
            return [[(node, None)], []] if truth else [[], [(node, None)]]
        for role in ("true", "false"):
            self._unit.marks[syntax, role] = mark = next(self._new_marks)
            self._truths[mark] = role == "true"
        return [[(node, self._unit.marks[syntax, role])] for role in ("true", "false")]

    def _block(self, statements: list[ast.stmt], edges: list[OpenEdge]) -> list[OpenEdge]:
        """Add the statements. Dead code gets no node, just as it gets no bytecode."""
        for statement in statements:
            if edges:
                edges = self._statement(statement, edges)
        return edges

    def _statement(self, statement: ast.stmt, edges: list[OpenEdge]) -> list[OpenEdge]:
        match statement:
            case ast.Global() | ast.Nonlocal():
                return edges
            case ast.AnnAssign(ast.Name(), value=None) if isinstance(self._unit.scope, Function):
                return edges
            case ast.If():
                node = self._node(statement, edges, [statement.test])
                true, false = self._choice(statement, node, constant_truth(statement.test))
                return self._block(statement.body, true) + self._block(statement.orelse, false)
            case ast.While() | ast.For() | ast.AsyncFor():
                return self._loop(statement, edges)
            case ast.Try() | ast.TryStar():
                return self._try(statement, edges)
            case ast.With() | ast.AsyncWith():
                # The context manager may swallow an exception.
                edges = self._plain_node(statement, edges, *statement.items)
                return self._block(statement.body, edges) or [THROWN]
            case ast.Match():
                return self._match(statement, edges)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return self._definition(statement, edges)
        after = self._plain_node(statement, edges, statement)
        if isinstance(statement, ast.Break):
            self._jumps.breaks += after
        elif isinstance(statement, ast.Continue):
            self._jumps.continues += after
        elif isinstance(statement, ast.Return):
            self._jumps.returns += after
        elif not isinstance(statement, ast.Raise):
            return after
        return []

    def _definition(self, node: Function | ast.ClassDef, edges: list[OpenEdge]) -> list[OpenEdge]:
        for decorator in node.decorator_list:
            edges = self._plain_node(decorator, edges, decorator)
        if isinstance(node, ast.ClassDef):
            evaluated: list[ast.AST | None] = [*node.bases, *node.keywords]
        else:
            evaluated = [*node.args.defaults, *node.args.kw_defaults]
        prefix = "" if isinstance(self._unit.scope, ast.Module) else f"{self._unit.name}."
        self._inner.append(Unit(self._unit.file, prefix + node.name, node))
        return self._plain_node(node, edges, *evaluated, ast.Name(node.name, ast.Store()))

    def _loop(
        self, statement: ast.While | ast.For | ast.AsyncFor, edges: list[OpenEdge]
    ) -> list[OpenEdge]:
        if isinstance(statement, ast.While):
            head = self._node(statement, edges, [statement.test])
            true, false = self._choice(statement, head, constant_truth(statement.test))
        else:
            # The iterable is evaluated once, and the target bound only if there is another item.
            edges = self._plain_node(statement, edges, statement.iter)
            head = self._node(statement, edges, [], "head")
            ((_, mark),), false = self._choice(statement, head, None)
            true = [(self._node(statement, [(head, None)], [statement.target], "bind"), mark)]
        outer = self._jumps
        self._jumps = inner = _Jumps(returns=outer.returns)
        back_edges = self._block(statement.body, true) + inner.continues
        self._link([edge for edge in back_edges if edge != THROWN], head)
        self._jumps = outer
        return self._block(statement.orelse, false) + inner.breaks

    def _match(self, statement: ast.Match, edges: list[OpenEdge]) -> list[OpenEdge]:
        edges = self._plain_node(statement, edges, statement.subject)
        after: list[OpenEdge] = []
        for case in statement.cases:
            node = self._node(case, edges, [case.pattern, case.guard])
            certain = case.guard is None and _irrefutable(case.pattern)
            true, edges = self._choice(case, node, certain or None)
            after += self._block(case.body, true)
        return after + edges

    def _try(self, statement: ast.Try | ast.TryStar, edges: list[OpenEdge]) -> list[OpenEdge]:
        outer, first = self._jumps, self._node(statement, edges, [])
        self._jumps = inner = _Jumps() if statement.finalbody else outer
        edges = self._block(statement.body, [(first, None)])
        protected = self._since(first)
        edges, unmatched = self._block(statement.orelse, edges), [THROWN]
        for handler in statement.handlers:
            name = ast.Name(handler.name, ast.Store()) if handler.name else None
            unmatched = self._plain_node(handler, unmatched, handler.type, name)
            edges = edges + self._block(handler.body, unmatched)
        if statement.handlers:
            self._catch(protected, self._unit.marks[statement.handlers[0], ""])
        self._jumps = outer
        if not statement.finalbody:
            return edges
        protected = self._since(first)
        incoming = edges + inner.breaks + inner.continues + inner.returns
        after_finally = self._block(statement.finalbody, incoming or [THROWN])
        if finally_nodes := self._since(first)[len(protected) :]:
            self._catch(protected, finally_nodes[0])
        # A jump out of the statement passes through `finally` first.
        for kind in ("breaks", "continues", "returns"):
            if getattr(inner, kind):
                getattr(outer, kind).extend(after_finally)
        return after_finally if edges else []

    def _since(self, first: int) -> list[int]:
        """Return the nodes that were added after `first`."""
        return [node for node in self._unit.nodes if node > first]

    def _catch(self, nodes: list[int], handler: int) -> None:
        """Record that an exception in any of these nodes leads to `handler`."""
        for node in nodes:
            if any(map(_may_raise, self._unit.nodes[node].syntax)):
                self._unit.handlers_of.setdefault(node, []).append(handler)

    def _plain_node(
        self, syntax: ast.AST, edges: list[OpenEdge], *evaluated: ast.AST | None
    ) -> list[OpenEdge]:
        """Add a node that has no branches, and return the open edge that leaves it."""
        return [(self._node(syntax, edges, evaluated), None)]


def _irrefutable(pattern: ast.pattern | None) -> bool:
    """Return whether a `case` pattern matches every value."""
    if isinstance(pattern, ast.MatchOr):
        return _irrefutable(pattern.patterns[-1])
    return pattern is None or (isinstance(pattern, ast.MatchAs) and _irrefutable(pattern.pattern))


def _may_raise(syntax: ast.AST) -> bool:
    harmless = ast.Assign, ast.Return, ast.Pass, ast.Break, ast.Continue, ast.Name, ast.Constant
    return not all(isinstance(node, (*harmless, ast.expr_context)) for node in ast.walk(syntax))
