"""Names for the array types. Inputs and neuron values are tensors, and indices are NumPy arrays."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


def shape_text(shape: tuple[int | None, ...]) -> str:
    """Return a shape as users read it, such as `1x28x28`. A free axis is `?`."""
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
