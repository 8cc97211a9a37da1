"""Rewriting a module, so that its functions can run on symbolic values.

Calls, subscripts, `in`, `is`, `%`, f-strings and reads of globals cannot be overloaded by a value,
so each becomes a call of a helper in `calls.py`. A symbolic value records how it depends on the
arguments. What it cannot follow, such as a change to an object, records a *gap*, which rules out a
proof.
"""

import ast
import builtins
from collections.abc import Collection
from typing import Any

from deepwitness.programs.symbolic import calls, text
from deepwitness.programs.symbolic.path import MARK, gap

_HELPERS = calls.read, calls.item, calls.contains, calls.identical, calls.formatted, calls.modulo
HELPERS: dict[str, Any] = {
    MARK: calls.callee,
    **{f"__{f.__name__}__": f for f in (*_HELPERS, text.concatenated, gap, slice)},
}
"""The globals that rewritten code needs."""


def rewrite(tree: ast.Module) -> ast.Module:
    """Rewrite a module in place, and return it."""
    rebound = {
        name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names
    }
    _Rewriter(rebound, _names(tree)).visit(tree)
    return ast.fix_missing_locations(tree)


def rewrite_expression(tree: ast.Expression) -> ast.Expression:
    """Rewrite one of the user's conditions in place. All its names count as local."""
    rewriter = _Rewriter((), ())
    rewriter.local = [_names(tree)]
    rewriter.visit(tree)
    return ast.fix_missing_locations(tree)


def _names(tree: ast.AST) -> set[str]:
    """Return every name in the tree, except the built-in names that it does not bind itself."""
    nodes = list(ast.walk(tree))
    bound = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    bound |= {getattr(node, "asname", None) or getattr(node, "name", "") for node in nodes}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return bound | (used - vars(builtins).keys())


def _locals(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    """Return a function's local names. Leaving out those of inner scopes errs towards a gap."""
    names = {
        child.arg for child in ast.iter_child_nodes(function.args) if isinstance(child, ast.arg)
    }
    pending = list(ast.iter_child_nodes(function))
    while pending:
        match node := pending.pop():
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.Name(name, ast.Store()) | ast.MatchAs(name=str(name), pattern=None):
                names.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchStar(str(name)):
                names.add(name)
                pending += ast.iter_child_nodes(node)
            case (
                ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp()
            ):
                pass
            case _:
                pending += ast.iter_child_nodes(node)
    return names


def _call(helper: str, original: ast.AST, *arguments: Any) -> ast.expr:
    """Return a call of a helper, at the source position of `original`."""
    values = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in arguments]
    name = helper if helper == MARK else f"__{helper}__"
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), values, []), original)


class _Rewriter(ast.NodeTransformer):
    """Rewrites the bodies of functions. Code that runs on import is left as it is."""

    def __init__(self, rebound: Collection[str], watched: Collection[str]) -> None:
        """`watched` are the names that may be globals, and `rebound` those declared `global`."""
        self._rebound, self._watched = rebound, watched
        self.local: list[set[str]] = []
        """The local names of each enclosing scope."""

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
                # The attribute shows the helpers that this class takes symbolic values.
                node.body.append(
                    ast.Assign([ast.Name(MARK, ast.Store())], ast.Constant(None), lineno=1)
                )
                return node
            case _ if not self.local:
                return self.generic_visit(node)
            case ast.pattern():
                return node
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                self.local.append(
                    {name for loop in node.generators for name in _names(loop.target)}
                )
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
        return name in self._watched and not any(name in names for names in self.local)
