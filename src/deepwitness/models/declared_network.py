"""The inputs and outputs that a property in VNN-LIB 2.0 declares for its network.

The provers see one flat row of inputs `X_i` and one of outputs `Y_j`. Those hold the declared
tensors one after another, each in row-major order.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

REAL = "real"
"""The element type that suits any floating-point model."""


@dataclass(frozen=True)
class DeclaredTensor:
    name: str
    element_type: str
    shape: list[int]
    onnx_name: str | None
    """Its name in the ONNX file. Without one, it is matched by its position."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class DeclaredNetwork:
    inputs: list[DeclaredTensor]
    outputs: list[DeclaredTensor]

    def size(self, letter: str) -> int:
        """Return the number of flat inputs for "X", and of outputs for "Y"."""
        return sum(tensor.size for tensor in (self.inputs if letter == "X" else self.outputs))

    def input_name(self, index: int) -> str:
        """Return a flat input as the property writes it, such as `image[0,2]`."""
        tensor, start = next(entry for entry in starts(self.inputs)[::-1] if entry[1] <= index)
        indices = np.unravel_index(index - start, tensor.shape)
        return f"{tensor.name}[{','.join(map(str, indices))}]" if indices else tensor.name

    def assignment(self, inputs: Sequence[float], outputs: Sequence[float]) -> Iterator[str]:
        """Yield the lines of the standard's textual assignment, from flat values."""
        for tensors, values in ((self.inputs, inputs), (self.outputs, outputs)):
            for tensor, start in starts(tensors):
                yield f"{tensor.name} {tensor.element_type} [{','.join(map(str, tensor.shape))}]"
                # The standard's numbers have no exponent.
                for value in values[start : start + tensor.size]:
                    yield np.format_float_positional(float(value), trim="0")

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        sides = (description[key] for key in ("inputs", "outputs"))
        return cls(*([DeclaredTensor(**tensor) for tensor in side] for side in sides))


def starts(tensors: Sequence[DeclaredTensor]) -> list[tuple[DeclaredTensor, int]]:
    """Return each tensor with the flat index of its first element."""
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + tensor.size)
    return list(zip(tensors, offsets, strict=False))
