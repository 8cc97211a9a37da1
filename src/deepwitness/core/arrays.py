"""Names for the array types. Inputs and neuron values are tensors; bookkeeping is NumPy."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


def shape_text(shape: tuple[int | None, ...]) -> str:
    """A shape as users read it: `1x28x28`, with `?` for a free axis."""
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
