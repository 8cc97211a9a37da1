"""Rewriting a module, so that its functions can be given symbolic values."""

import ast
import builtins
from collections.abc import Collection
from typing import Any

from deepwitness.programs.symbolic import calls, text
from deepwitness.programs.symbolic.path import MARK, gap

_HELPERS = calls.read, calls.item, calls.contains, calls.identical, calls.formatted, calls.modulo
HELPERS: dict[str, Any] = {
    MARK: calls.callee,
    **{f"__{own.__name__}__": own for own in (*_HELPERS, text.concatenated, gap, slice)},
}
"""The globals that rewritten code needs."""


def rewrite(tree: ast.Module) -> ast.Module:
    rebound = {name for own in ast.walk(tree) if isinstance(own, ast.Global) for name in own.names}
    _Rewriter(rebound, _names(tree)).visit(tree)
    return ast.fix_missing_locations(tree)


def rewrite_expression(tree: ast.Expression) -> ast.Expression:
    rewriter = _Rewriter((), ())
    rewriter.local = [_names(tree)]
    rewriter.visit(tree)
    return ast.fix_missing_locations(tree)


def _names(tree: ast.AST) -> set[str]:
    """Every name that it mentions, but for the built-in ones that it does not replace."""
    nodes = list(ast.walk(tree))
    bound = {
        own.id for own in nodes if isinstance(own, ast.Name) and isinstance(own.ctx, ast.Store)
    }
    bound |= {getattr(own, "asname", None) or getattr(own, "name", "") for own in nodes}
    used = {own.id for own in nodes if isinstance(own, ast.Name)}
    return bound | (used - vars(builtins).keys())


def _locals(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    """Those of inner scopes are left out, which errs towards calling a name global."""
    found = {own.arg for own in ast.iter_child_nodes(function.args) if isinstance(own, ast.arg)}
    pending = list(ast.iter_child_nodes(function))
    while pending:
        match node := pending.pop():
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                found.add(name)
            case ast.Name(name, ast.Store()) | ast.MatchAs(name=str(name), pattern=None):
                found.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchStar(str(name)):
                found.add(name)
                pending += ast.iter_child_nodes(node)
            case (
                ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp()
            ):
                pass
            case _:
                pending += ast.iter_child_nodes(node)
    return found


def _call(helper: str, place: ast.AST, *arguments: Any) -> ast.expr:
    values = [own if isinstance(own, ast.expr) else ast.Constant(own) for own in arguments]
    name = helper if helper == MARK else f"__{helper}__"
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), values, []), place)


class _Rewriter(ast.NodeTransformer):
    """What runs on import is left as it is."""

    def __init__(self, rebound: Collection[str], watched: Collection[str]) -> None:
        self._rebound, self._watched = rebound, watched
        self.local: list[set[str]] = []

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                self.local.append(_locals(node))
                body = (
                    ast.Expression(node.body)
                    if isinstance(node, ast.Lambda)
                    else ast.Module(node.body, [])
                )
                node.body = self.generic_visit(body).body  # type: ignore[attr-defined]
                self.local.pop()
                return node
            case ast.ClassDef():
                self.generic_visit(node)
                node.body.append(
                    ast.Assign([ast.Name(MARK, ast.Store())], ast.Constant(None), lineno=1)
                )
                return node
            case _ if not self.local:
                return self.generic_visit(node)
            case ast.pattern():
                return node
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                self.local.append({name for own in node.generators for name in _names(own.target)})
                self.generic_visit(node)
                self.local.pop()
                return node
        return self._replace(self.generic_visit(node))

    def _replace(self, node: ast.AST) -> Any:
        match node:
            case ast.Call(function):
                node.func = _call(MARK, function, function)
            case ast.Name(name, ast.Load()) if name in self._rebound or self._is_global(name):
                return _call("read", node, node, name, name in self._rebound)
            case ast.Subscript(container, ast.Slice(lower, upper, step), ast.Load()):
                return _call("item", node, container, _call("slice", node, lower, upper, step))
            case ast.Subscript(container, index, ast.Load()) if not isinstance(index, ast.Tuple):
                return _call("item", node, container, index)
            case ast.Compare(
                left, [ast.In() | ast.NotIn() | ast.Is() | ast.IsNot() as sign], [right]
            ):
                helper = "contains" if isinstance(sign, ast.In | ast.NotIn) else "identical"
                test = _call(helper, node, left, right)
                return test if isinstance(sign, ast.In | ast.Is) else ast.UnaryOp(ast.Not(), test)
            case ast.BinOp(left, ast.Mod(), right):
                return _call("modulo", node, left, right)
            case ast.FormattedValue(value, conversion, specification):
                return _call("formatted", node, value, conversion, specification or "")
            case ast.JoinedStr(parts):
                return _call("concatenated", node, ast.List(parts, ast.Load()))
            case ast.Attribute(value, ctx=ast.Store() | ast.Del()):
                node.value = ast.BoolOp(ast.Or(), [_call("gap", node, "changes an object"), value])
            case ast.Import() | ast.ImportFrom() | ast.Global():
                what = "changes a global" if isinstance(node, ast.Global) else "imports a module"
                return [node, ast.Expr(_call("gap", node, what))]
        return node

    def _is_global(self, name: str) -> bool:
        return name in self._watched and not any(name in own for own in self.local)
