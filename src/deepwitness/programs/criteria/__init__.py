"""The coverage criteria for code. Each is a function that yields requirements."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias, TypeVar

from deepwitness.core.registry import Registry
from deepwitness.programs.requirements import Requirement

Function = TypeVar("Function", bound=Callable[..., Any])
InputKind: TypeAlias = Literal["graph", "logic", "features"]
"""What a criterion reads: a control-flow graph, a truth table, or which of the functions named by
`--features` are running."""
Tour: TypeAlias = Literal["direct", "sidetrips", "detours"]
"""How a test may follow a path: exactly, leaving it and returning to the same node, or rejoining it
at the next node."""

CODE_CRITERIA: Registry[Iterable[Requirement]] = Registry("criterion for code", __name__)
INPUT_KINDS: dict[str, InputKind] = {}


def criterion(name: str, on: InputKind) -> Callable[[Function], Function]:
    """Return a decorator that registers a criterion under this name."""
    INPUT_KINDS[name] = on
    return CODE_CRITERIA.register(name)
