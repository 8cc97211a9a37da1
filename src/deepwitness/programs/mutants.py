"""Mutants: small changes to a function, of the kinds that programmers make by mistake."""

import ast
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

from deepwitness.programs.control_flow import Function
from deepwitness.programs.exclusions import excluded_lines
from deepwitness.programs.predicates import short_text
from deepwitness.programs.program import Program
from deepwitness.programs.targets import File

_SWAPS: dict[type, tuple[type, ...]] = {
    ast.Lt: (ast.LtE, ast.GtE),
    ast.LtE: (ast.Lt, ast.Gt),
    ast.Gt: (ast.GtE, ast.LtE),
    ast.GtE: (ast.Gt, ast.Lt),
    ast.Mod: (ast.FloorDiv,),
    ast.FloorDiv: (ast.Mult,),
    ast.Pow: (ast.Mult,),
    ast.BitXor: (ast.BitOr,),
}
"""The operators that may replace each operator."""
for _pair in (
    (ast.Eq, ast.NotEq),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
    (ast.And, ast.Or),
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div),
    (ast.BitAnd, ast.BitOr),
    (ast.LShift, ast.RShift),
):
    _SWAPS |= {_pair[0]: _pair[1:], _pair[1]: _pair[:1]}
_OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any"}
_LEFT_ALONE = "annotation", "returns", "decorator_list", "args", "pattern", "msg", "exc", "cause"
"""The fields of syntax nodes that are not mutated, such as annotations and messages."""


@dataclass(frozen=True)
class Mutant:
    """One change to a file's syntax `tree`, which the text `change` describes."""

    file: File
    function: str
    line: int
    change: str
    tree: ast.Module
    holder: Any
    """The syntax node or list that holds the replaced node, under `key`."""
    key: str | int
    new: ast.AST

    @contextmanager
    def applied(self) -> Iterator[ast.Module]:
        """Put the change into the file's syntax tree for the length of a `with` block."""
        slots = self.holder if isinstance(self.holder, list) else vars(self.holder)
        old, slots[self.key] = slots[self.key], self.new  # type: ignore[index]
        try:
            yield self.tree
        finally:
            slots[self.key] = old  # type: ignore[index]


def mutants_of(program: Program) -> Iterator[Mutant]:
    """Yield every mutant of the bodies of the program's functions, in source order."""
    for file in program.target.files:
        tree = file.parse()
        names = {
            (unit.scope.lineno, unit.scope.name): unit.name
            for unit in program.units
            if unit.file is file and isinstance(unit.scope, Function)
        }
        excluded = excluded_lines(file.text, tree)
        repeats = Counter[tuple[int, str]]()
        functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
        for function in sorted(functions, key=lambda node: node.lineno):
            if (name := names.get((function.lineno, function.name))) is None:
                continue
            for holder, key, old in _mutable_nodes(function):
                for new in () if old.lineno in excluded else _changes(old, key == "test"):
                    new = ast.fix_missing_locations(ast.copy_location(new, old))
                    change = f"`{short_text(old)}` becomes `{short_text(new)}`"
                    repeats[old.lineno, change] += 1
                    if repeats[old.lineno, change] > 1:
                        change += f" (at column {old.col_offset + 1})"
                    yield Mutant(file, name, old.lineno, change, tree, holder, key, new)


def _mutable_nodes(node: ast.AST) -> Iterator[tuple[Any, str | int, ast.expr | ast.stmt]]:
    """Yield (holder, key, node) for each node below this one that may be mutated."""
    for name, value in ast.iter_fields(node):
        if name in _LEFT_ALONE and not isinstance(node, ast.Call):
            continue
        holder = value if isinstance(value, list) else node
        children: Any = enumerate(value) if isinstance(value, list) else [(name, value)]
        for key, child in children:
            if not isinstance(child, ast.AST) or _is_left_alone(child):
                continue
            if isinstance(child, ast.expr | ast.stmt):
                yield holder, key, child
            yield from _mutable_nodes(child)


def _is_left_alone(node: ast.AST) -> bool:
    """Return whether it is a docstring, assertion, f-string, log call or inner definition."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Assert() | ast.JoinedStr():
            return True
        case ast.Expr(
            ast.Call(
                ast.Name("print")
                | ast.Attribute(ast.Name("log" | "logger" | "logging" | "warnings"))
            )
        ):
            return True
    return isinstance(node, Function | ast.ClassDef)


def _copy_with(node: Any, **fields: Any) -> ast.AST:
    vars(changed := copy(node)).update(fields)
    return changed  # type: ignore[no-any-return]


def _changes(node: ast.expr | ast.stmt, is_condition: bool) -> Iterator[ast.AST]:
    """Yield the nodes that may replace this one."""
    match node:
        case ast.Compare(ops=operators):
            for i, operator in enumerate(operators):
                for other in _SWAPS[type(operator)]:
                    yield _copy_with(node, ops=[*operators[:i], other(), *operators[i + 1 :]])
        case ast.BoolOp(operator) | ast.BinOp(op=operator) | ast.AugAssign(op=operator):
            yield from (_copy_with(node, op=other()) for other in _SWAPS.get(type(operator), ()))
        case ast.UnaryOp(ast.Not() | ast.USub() | ast.Invert(), operand):
            yield copy(operand)
        case ast.Constant(bool() as value):
            yield ast.Constant(not value)
        case ast.Constant(int() | float() as value) if value + 1 != value:
            yield ast.Constant(value + 1)
        case ast.Constant(str() as value):
            yield ast.Constant(f"{value}!")
        case ast.Call(ast.Name(name)) if name in _OPPOSITES:
            yield _copy_with(node, func=ast.Name(_OPPOSITES[name], ast.Load()))
        case ast.Break() | ast.Continue():
            yield ast.Continue() if isinstance(node, ast.Break) else ast.Break()
        case ast.Expr(ast.Call()) | ast.Raise():
            yield ast.Pass()
        case ast.Return(value) if value is not None and not isinstance(value, ast.Constant):
            yield ast.Return(ast.Constant(None))
        case ast.expr() if is_condition:
            yield ast.UnaryOp(ast.Not(), node)
