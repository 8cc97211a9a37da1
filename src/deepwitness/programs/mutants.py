"""Small changes to a function, of the kinds that programmers make by mistake."""

import ast
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

from deepwitness.programs.control_flow import Function
from deepwitness.programs.exclusions import excluded_lines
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


@dataclass(frozen=True)
class Mutant:
    file: File
    function: str
    line: int
    change: str
    tree: ast.Module
    holder: Any
    """The node or list that holds what is replaced, under `key`."""
    key: str | int
    new: ast.AST

    @contextmanager
    def applied(self) -> Iterator[ast.Module]:
        place = self.holder if isinstance(self.holder, list) else vars(self.holder)
        old, place[self.key] = place[self.key], self.new  # type: ignore[index]
        try:
            yield self.tree
        finally:
            place[self.key] = old  # type: ignore[index]


def mutants_of(program: Program) -> Iterator[Mutant]:
    """In the bodies of its functions. Messages and annotations are left alone."""
    for file in program.target.files:
        tree = file.parse()
        units = {
            (u.scope.lineno, u.scope.name): u
            for u in program.units
            if u.file is file and isinstance(u.scope, Function)
        }
        excluded, told = excluded_lines(file.text, tree), Counter[tuple[int, str]]()
        scopes = [
            own
            for own in ast.walk(tree)
            if isinstance(own, Function) and (own.lineno, own.name) in units
        ]
        for scope in sorted(scopes, key=lambda own: own.lineno):
            name = units[scope.lineno, scope.name].name
            for holder, key, old in _places(scope):
                for new in () if old.lineno in excluded else _changes(old, key == "test"):
                    new = ast.fix_missing_locations(ast.copy_location(new, old))
                    change = f"`{_text(old)}` becomes `{_text(new)}`"
                    told[old.lineno, change] += 1
                    change += f" (at column {old.col_offset + 1})" * (told[old.lineno, change] > 1)
                    yield Mutant(file, name, old.lineno, change, tree, holder, key, new)


def _places(node: ast.AST) -> Iterator[tuple[Any, str | int, ast.expr | ast.stmt]]:
    for name, value in ast.iter_fields(node):
        if name in _LEFT_ALONE and not isinstance(node, ast.Call):
            continue
        places = (
            [(value, i, own) for i, own in enumerate(value)]
            if isinstance(value, list)
            else [(node, name, value)]
        )
        for holder, key, child in places:
            if not isinstance(child, ast.AST) or _is_left_alone(child):
                continue
            if isinstance(child, ast.expr | ast.stmt):
                yield holder, key, child
            yield from _places(child)


def _is_left_alone(node: ast.AST) -> bool:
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


def _with(node: Any, **fields: Any) -> ast.AST:
    vars(changed := copy(node)).update(fields)
    return changed  # type: ignore[no-any-return]


def _changes(node: ast.expr | ast.stmt, is_condition: bool) -> Iterator[ast.AST]:
    match node:
        case ast.Compare(ops=signs):
            for place, sign in enumerate(signs):
                for other in _SWAPS[type(sign)]:
                    yield _with(node, ops=[*signs[:place], other(), *signs[place + 1 :]])
        case ast.BoolOp(sign) | ast.BinOp(op=sign) | ast.AugAssign(op=sign):
            yield from (_with(node, op=other()) for other in _SWAPS.get(type(sign), ()))
        case ast.UnaryOp(ast.Not() | ast.USub() | ast.Invert(), operand):
            yield copy(operand)
        case ast.Constant(bool() as value):
            yield ast.Constant(not value)
        case ast.Constant(int() | float() as value) if value + 1 != value:
            yield ast.Constant(value + 1)
        case ast.Constant(str() as value):
            yield ast.Constant(f"{value}!")
        case ast.Call(ast.Name(name)) if name in _OPPOSITES:
            yield _with(node, func=ast.Name(_OPPOSITES[name], ast.Load()))
        case ast.Break() | ast.Continue():
            yield ast.Continue() if isinstance(node, ast.Break) else ast.Break()
        case ast.Expr(ast.Call()) | ast.Raise():
            yield ast.Pass()
        case ast.Return(value) if value is not None and not isinstance(value, ast.Constant):
            yield ast.Return(ast.Constant(None))
        case ast.expr() if is_condition:
            yield ast.UnaryOp(ast.Not(), node)


def _text(node: ast.AST) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 60 else f"{text[:57]}..."
