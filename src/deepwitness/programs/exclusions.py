"""The code that does not count for coverage: what coverage.py leaves out by default, and what Numba
compiles."""

import ast
import re

_PRAGMA = re.compile(r"#\s*pragma[:\s]?\s*no\s*cover", re.IGNORECASE)
_BLOCKS = "body", "cases", "handlers", "orelse", "finalbody"
_COMPILERS = re.compile(r"(numba\.|nb\.)?(njit|jit|vectorize|guvectorize|cfunc|stencil)\b")


def excluded_lines(text: str, tree: ast.Module) -> set[int]:
    """Return the lines under `# pragma: no cover` or `if TYPE_CHECKING`, and those of `...`."""
    pragmas = {n for n, line in enumerate(text.split("\n"), 1) if _PRAGMA.search(line)}
    excluded = set(pragmas)
    for node in ast.walk(tree):
        if not isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
            continue
        heads = [getattr(node, "pattern", node), *getattr(node, "decorator_list", ())]
        first = min(getattr(head, "lineno", 0) for head in heads)
        blocks = [getattr(node, name) for name in _BLOCKS if getattr(node, name, None)]
        if not blocks or _is_stub(node):
            lines = set(range(first, _last_line(node) + 1))
            if lines & pragmas or _is_stub(node):
                excluded |= lines
            continue
        for index, block in enumerate(blocks):
            start = getattr(block[0], "pattern", block[0]).lineno
            header = set(range(first, start))
            if index == 0:
                is_excluded = (header or {start}) & pragmas or _is_type_checking(node)
            else:  # A handler has a header of its own, and is visited as a node.
                is_excluded = header & pragmas and isinstance(block[0], ast.stmt)
            if is_excluded:
                excluded.update(range(first, _last_line(block[-1]) + 1))
            first = _last_line(block[-1]) + 1
    return excluded


def is_compiled(scope: ast.AST, text: str) -> bool:
    """Return whether Numba compiles this function, in which case it cannot be measured."""
    decorators = map(ast.unparse, getattr(scope, "decorator_list", ()))
    return "numba" in text and any(map(_COMPILERS.match, decorators))


def _last_line(node: ast.AST) -> int:
    return int(getattr(node, "end_lineno", None) or _last_line(node.body[-1]))  # type: ignore[attr-defined]


def _is_stub(node: ast.AST) -> bool:
    """Return whether this is a bare `...`, or a one-line function with that as its body."""
    match node:
        case ast.Expr(ast.Constant(value)):
            return value is ...
        case ast.FunctionDef(body=[only]) | ast.AsyncFunctionDef(body=[only]):
            return _is_stub(only) and only.lineno == node.lineno
    return False


def _is_type_checking(node: ast.AST) -> bool:
    match node:
        case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            return True
    return False
