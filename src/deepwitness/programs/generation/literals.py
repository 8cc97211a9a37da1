"""Writing values as Python literals, and reading them back."""

import ast
import math
from collections.abc import Iterator
from typing import Any

_NAMES = {"nan": math.nan, "inf": math.inf}


def source(value: Any) -> str:
    """Return the source of a value. It raises TypeError if the value has no literal."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f"math.{value}".replace("math.-", "-math.")
    if kind in (int, float, bool, str, bytes, type(None)):
        return repr(value) if kind not in (str, bytes) else _quoted(value)
    if kind is dict:
        return (
            "{" + ", ".join(f"{source(key)}: {source(item)}" for key, item in value.items()) + "}"
        )
    if kind is set:
        return "{" + ", ".join(sorted(map(source, value))) + "}" if value else "set()"
    if kind not in (list, tuple):
        raise TypeError(kind)
    items = ", ".join(map(source, value))
    if kind is list:
        return f"[{items}]"
    return f"({items},)" if len(value) == 1 else f"({items})"


def read(text: str) -> Any:
    """Return the value of a literal that `source` wrote, without running any code."""

    class MathConstants(ast.NodeTransformer):
        def visit_Attribute(self, node: ast.Attribute) -> ast.Constant:
            return ast.Constant(_NAMES[node.attr])

    return ast.literal_eval(MathConstants().visit(ast.parse(text, mode="eval")))


def scalars(value: Any) -> Iterator[Any]:
    """Yield everything inside nested containers that is no container itself."""
    if isinstance(value, list | tuple | set | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from scalars(item)
    else:
        yield value


def _quoted(value: str | bytes) -> str:
    """Return the literal, in double quotes if that needs no escapes."""
    text = repr(value)
    has_no_quotes_inside = text.count("'") == 2 and '"' not in text
    return text.replace("'", '"') if has_no_quotes_inside else text
