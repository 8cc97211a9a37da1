"""`LazyInputs`: a tensor of inputs that holds none of them, so that memory does not grow."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape, to_numpy
from deepwitness.core.errors import InputError

IN_MEMORY_VALUES = 2**24
"""Inputs with at most this many values in all are simply held in memory, where they take 64 MiB."""
MOST_AT_ONCE = 2**29
"""A method that needs all inputs at once gets up to this many values, which take 2 GiB."""

ReadRows = Callable[[Array], Tensor]
"""Returns the inputs with these indices as float32, on the host."""


def on_demand(read: ReadRows, shape: Shape) -> Tensor:
    """Return inputs of this shape as a tensor, or if they are large, as a stand-in for one."""
    if math.prod(shape) <= IN_MEMORY_VALUES:
        return read(np.arange(shape[0]))
    return cast(Tensor, LazyInputs(read, shape, torch.device("cpu")))


def rows_on_demand(inputs: Tensor, rows: Array) -> Tensor:
    """Return these rows of inputs on the host. If they are large, none is read yet."""
    return on_demand(lambda chosen: inputs[rows[chosen]], (len(rows), *inputs.shape[1:]))


def joined_on_demand(parts: Sequence[Tensor]) -> Tensor:
    """Return the rows of several tensors on the host as one. If it is large, none is read yet."""
    starts, shape = np.cumsum([0, *map(len, parts)]).tolist(), parts[0].shape[1:]

    def read(rows: Array) -> Tensor:
        inputs = torch.empty(len(rows), *shape)
        for part, start in zip(parts, starts, strict=False):
            in_part = (start <= rows) & (rows < start + len(part))
            inputs[in_part] = part[rows[in_part] - start]
        return inputs

    return on_demand(read, (starts[-1], *shape))


def in_pieces(inputs: Tensor, size: int | None = None) -> Iterator[Tensor]:
    """Yield the inputs in order, `size` at a time, or else as many as are small enough to hold."""
    size = size or max(IN_MEMORY_VALUES // math.prod(inputs.shape[1:]), 1)
    return (inputs[start : start + size] for start in range(0, len(inputs), size))


def require_room(shape: Shape) -> None:
    """Refuse to hold inputs of this shape in memory, if they are too many."""
    if shape[0] > (most := max(MOST_AT_ONCE // math.prod(shape[1:]), 1)):
        raise InputError(
            f"this method needs {shape[0]:,} inputs at once, more than fit in memory.\n"
            f"Pass --first {most} or fewer, or choose another method."
        )


def mean_input(inputs: Tensor) -> Tensor:
    """Return the mean of the inputs, as a batch of one."""
    if isinstance(inputs, LazyInputs):
        total = sum(piece.sum(0, keepdim=True).double() for piece in in_pieces(inputs))
        return cast(Tensor, total / len(inputs)).float()
    return inputs.mean(0, keepdim=True)


class LazyInputs:
    """Stands in for the tensor of all inputs, and reads the rows with which it is indexed.

    Whatever else is done with it, such as arithmetic, is done with the whole tensor, which it then
    reads and keeps. So code that was written for a tensor works, up to `MOST_AT_ONCE` values.
    """

    dtype = torch.float32

    def __init__(self, read: ReadRows, shape: Shape, device: torch.device) -> None:
        self.read, self.shape, self.device = read, torch.Size(shape), device
        self.ndim = len(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        if index is None or isinstance(index, tuple):
            return self._whole[index]
        rows = self._indices[to_numpy(index) if isinstance(index, Tensor) else index]
        require_room((rows.size, *self.shape[1:]))
        inputs = self.read(rows.ravel()) if rows.size else torch.zeros(0)
        return inputs.view(*rows.shape, *self.shape[1:]).to(self.device)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def split(self, size: int) -> Iterator[Tensor]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def numel(self) -> int:
        return self.shape.numel()

    def to(self, target: Any) -> Any:
        if not isinstance(target, torch.device):
            return self._whole.to(target)
        return LazyInputs(self.read, self.shape, target)

    def cpu(self) -> "LazyInputs":
        return LazyInputs(self.read, self.shape, torch.device("cpu"))

    def new_zeros(self, *size: Any, dtype: torch.dtype = dtype) -> Tensor:
        return torch.zeros(*size, dtype=dtype, device=self.device)

    @cached_property
    def _indices(self) -> Array:
        return np.arange(len(self))

    @cached_property
    def _whole(self) -> Tensor:
        return self[:]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._whole, name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def as_tensor(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(as_tensor, value))
            return value._whole if isinstance(value, cls) else value

        named = {name: as_tensor(value) for name, value in (kwargs or {}).items()}
        return function(*as_tensor(args), **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel to another process as a tensor, since the data may not be there."""
        return torch.as_tensor, (self[:],)


def _on_whole(name: str) -> Callable[..., Any]:
    return lambda inputs, *others: getattr(inputs._whole, name)(*others)


# Python looks operators up on the class, where `__getattr__` does not see them.
for _name in "add radd sub rsub mul rmul truediv pow matmul neg eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(LazyInputs, f"__{_name}__", _on_whole(f"__{_name}__"))
