"""The registry of the ONNX operators that can run in PyTorch.

An operator is a plain function. It takes the node's operands in order and its attributes by name,
in snake case. So an attribute that became an operand in a later opset needs no second rule, and an
attribute that the function does not know is refused. The annotation of an operand says how it
arrives:

- `list[int]`, `list[float]`, `int`, `float` or `bool`: as Python values, such as sizes and axes.
- `Tensor | float`: as a number if it is a constant scalar, and otherwise as a tensor.
- anything else: as a tensor, on the same device as the other tensors.

A function may also ask for these keywords: `opset`; `outputs`, the number of the node's outputs;
and `rounds`, which is false in a run that leaves quantised values unrounded.

An *expansion* defines an operator by others. It gets an `Emit` and the operands' names. An operator
whose name starts with `fused.` is not ONNX's: only deepwitness's own rewriting makes it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, get_args

from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Conversion = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Emit:
    """Adds the nodes of an expansion to a graph."""

    add: Callable[[str, list[str], int, dict[str, Any]], list[str]]
    element_type: Callable[[str], int]
    """Returns the ONNX type of a value's elements, or 0 if it is not known."""

    def __call__(self, operator: str, /, *operands: str | None, **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        return self.several(1, operator, *operands, **attributes)[0]

    def several(
        self, results: int, operator: str, /, *operands: str | None, **attributes: Any
    ) -> list[str]:
        """Add a node with this many results, and return their names."""
        return self.add(operator, [name or "" for name in operands], results, attributes)


@dataclass(frozen=True)
class Rule:
    """The function of an operator or an expansion, with what its signature says."""

    function: Callable[..., Any]

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @cached_property
    def _positional(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind <= p.VAR_POSITIONAL]

    def unknown(self, attributes: dict[str, Any]) -> list[str]:
        """Return the names of the attributes that the function does not take."""
        if any(p.kind == p.VAR_KEYWORD for p in self.parameters.values()):
            return []
        return [name for name in attributes if name not in self.parameters]

    def takes(self, operands: int) -> bool:
        """Return whether the function takes this many operands."""
        is_variadic = any(p.kind == p.VAR_POSITIONAL for p in self._positional)
        return is_variadic or operands <= len(self._positional)

    def conversion(self, position: int, constant: Tensor | None) -> Conversion | None:
        """Return what turns an operand into Python values, or None if it stays a tensor."""
        annotation = self._positional[min(position, len(self._positional) - 1)].annotation
        kinds = {annotation, *get_args(annotation)}
        if Tensor in kinds:
            is_number = float in kinds and constant is not None and not constant.dim()
            return _as_number if is_number else None
        if kinds & {list[int], list[float]}:
            return _as_list
        return _as_number if kinds & {int, float, bool} else None


OPERATORS: dict[str, Rule] = {}
EXPANSIONS: dict[str, Rule] = {}


def operator(*names: str) -> Callable[[F], F]:
    """Register a function as the operators of these names."""
    return _registering(OPERATORS, names)


def expansion(*names: str) -> Callable[[F], F]:
    """Register a function that emits an operator's nodes, and returns the names of its results."""
    return _registering(EXPANSIONS, names)


def _registering(rules: dict[str, Rule], names: tuple[str, ...]) -> Callable[[F], F]:
    def register(function: F) -> F:
        rules.update(dict.fromkeys(names, Rule(function)))
        return function

    return register


def _as_list(tensor: Tensor) -> list[Any]:
    return tensor.reshape(-1).tolist()


def _as_number(tensor: Tensor) -> Any:
    return tensor.item()
