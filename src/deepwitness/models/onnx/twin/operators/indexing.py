"""Operators that pick values by index or put them in place: slices, gathers and scatters."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import operator

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@operator("Slice")
def take_slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    ranges = starts, ends, axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(*ranges, strict=True):
        size = x.shape[axis]
        if step < 0:
            # PyTorch has no negative steps, so the positions are counted from the other end.
            start, end = (index + size if index < 0 else index for index in (start, end))
            start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        start, end, step = slice(start, end, min(step, max(size, 1))).indices(size)
        earlier_axes = [slice(None)] * (axis % x.dim())
        x = x[(*earlier_axes, slice(start, end, step))]
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor | float, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    if not isinstance(indices, Tensor):
        return x.select(axis, int(indices))
    positions = _from_start(indices, x.shape[axis])
    if axis == 0 and x.dim() == 2 and x.is_floating_point():
        return functional.embedding(positions, x)
    picked = x.index_select(axis, positions.reshape(-1))
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND", "com.microsoft.GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.dim() - 2 - axis))
        for axis, size in enumerate(indices.shape[:batch_dims])
    ]
    return x[(*batches, *indices.long().unbind(-1))]


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction not in _SCATTER_REDUCTIONS:
        raise UnsupportedFormError(f"with the reduction {reduction}")
    return x.scatter_reduce(axis, indices, updates, _SCATTER_REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for size, index in zip(x.shape, indices.unbind(-1), strict=False):
        rows = rows * size + _from_start(index, size)
    width = math.prod(x.shape[depth:])
    table = x.reshape(math.prod(x.shape[:depth]), width)
    updates = updates.reshape(rows.numel(), width)
    rows = rows.reshape(-1, 1).expand_as(updates)
    return scatter_elements(table, rows, updates, reduction=reduction).reshape(x.shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    positions = _positions(update, axis)
    if write_indices is not None:
        positions = positions + write_indices.reshape(-1, *[1] * (update.dim() - 1))
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return cache.scatter(axis, positions.expand_as(update), update)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    lengths = lengths.reshape(-1, *[1] * (x.dim() - 1 - batch_axis))
    steps = _positions(x, time_axis)
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(time_axis, sources.expand_as(x))


@operator("OneHot")
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = torch.arange(int(depth), device=indices.device)
    is_hot = _from_start(indices, int(depth))[..., None] == classes
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    kept = condition.nonzero()[:, 0]
    return x.reshape(-1)[kept] if axis is None else x.index_select(axis, kept)


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Return indices in int64, with the negative ones counted from the end."""
    indices = indices.long()
    return indices + (indices < 0) * size


def _positions(x: Tensor, axis: int) -> Tensor:
    """Return 0, 1, 2, ... along one axis, in a shape that broadcasts with `x`."""
    trailing = x.dim() - 1 - axis % x.dim()
    return torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * trailing)
