"""The variables that each node of a control-flow graph defines and uses, for data-flow criteria."""

import ast
from collections.abc import Iterator, Mapping, Sequence

Names = dict[int, set[str]]


def defs_and_uses(syntax: Mapping[int, Sequence[ast.AST]], scope: ast.AST) -> tuple[Names, Names]:
    """Return the scope's own variables that each node defines, and those that it uses.

    A use does not count if it follows a definition within the same node, or if it is in an inner
    function, which runs at another time.
    """
    outer_names = set(_declared(scope))
    defs: Names = {node: set() for node in syntax}
    uses: Names = {node: set() for node in syntax}
    for node, roots in syntax.items():
        for name, defines in (access for root in roots for access in _accesses(root)):
            if name not in outer_names and name not in defs[node]:
                (defs if defines else uses)[node].add(name)
    return defs, uses


def _declared(scope: ast.AST) -> Iterator[str]:
    """Yield the names that a scope declares as `global` or `nonlocal`."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.Global | ast.Nonlocal):
            yield from child.names
        elif not isinstance(
            child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr
        ):
            yield from _declared(child)


def _accesses(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yield each name in the order of evaluation, with whether it is assigned there."""
    children: Sequence[ast.AST | None] = list(ast.iter_child_nodes(node))
    bound: list[str | None] = []
    match node:
        case ast.Name(name, context):
            if not isinstance(context, ast.Store):
                yield name, False
            bound = [] if isinstance(context, ast.Load) else [name]
        case ast.AugAssign(ast.Name(name) as target, _, value):
            yield name, False
            children = [value, target]
        case ast.Assign(targets, value):
            children = [value, *targets]
        case ast.NamedExpr(target, value) | ast.AnnAssign(target, _, value):
            children = [value, value and target]
        case ast.Lambda(arguments):
            children = [*arguments.defaults, *arguments.kw_defaults]
        case ast.arguments():
            children, bound = [], [child.arg for child in children if isinstance(child, ast.arg)]
        case ast.alias(name, alias):
            bound = [alias or name.split(".")[0]]
        case ast.MatchAs(name=capture) | ast.MatchStar(capture) | ast.MatchMapping(rest=capture):
            bound = [capture]
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            loop_names = {name for loop in node.generators for name, _ in _accesses(loop.target)}
            yield from _accesses(node.generators[0].iter)
            inside = (access for child in filter(None, children) for access in _accesses(child))
            yield from (access for access in inside if access[0] not in loop_names)
            return
    for child in filter(None, children):
        yield from _accesses(child)
    yield from ((name, True) for name in bound if name)
