"""What a *rule* is given, which is the function that translates one TFLite operator to ONNX.

A rule takes a `Call` and the operator's operands. An operand is a `Value` if it depends on the
model's inputs, an array of real numbers if it is constant, and None if it is left out. The rule
returns its results in any shape that has their values in the right order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from deepwitness.core.arrays import Array, Shape
from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.tflite.writer import Value, Writer


@dataclass(frozen=True)
class Call:
    """One operator's options, and the shapes and the type that LiteRT gives its results."""

    writer: Writer
    options: Any
    shapes: list[Shape]
    dtype: np.dtype[Any]
    """The type of the first result, which is float32 if that is quantised."""

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def get(self, option: str, default: Any = 0) -> Any:
        """Return an option. A file may leave out the options of an operator altogether."""
        return getattr(self.options, option, default)

    def number(self, value: float) -> Array:
        """Return a constant in the type of the first result."""
        return np.asarray(value, self.dtype)


Rule: TypeAlias = Callable[..., Value | list[Value]]


def constant(operand: Any, role: str) -> Array:
    """Return an operand that must not depend on the input, such as a convolution's weights."""
    if isinstance(operand, Value):
        raise UnsupportedError(f"with {role} computed from the input")
    return np.asarray(operand)


def integers(operand: Any, role: str) -> list[int]:
    """Return a constant operand as a flat list. `role` names it in the error if it is computed."""
    return [int(number) for number in constant(operand, role).ravel()]
