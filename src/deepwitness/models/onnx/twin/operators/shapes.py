"""Operators that read a shape, make a tensor of one, or only rearrange values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.element_types import held_dtype
from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import operator


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: float | None = None,
    training_mode: bool = False,
    *,
    outputs: int,
    seed: int = 0,
) -> tuple[Tensor, ...]:
    if training_mode and ratio != 0:
        raise UnsupportedFormError("in training mode (it is random)")
    return (x, torch.ones_like(x, dtype=torch.bool)) if outputs > 1 else (x,)


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@operator("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Tensor | None = None) -> Tensor:
    scalar = torch.zeros((), dtype=torch.float32) if value is None else value.reshape(())
    return scalar.expand(shape)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = map(torch.arange, x.shape)
    return (rows[:, None] + k == columns).to(held_dtype(dtype) if dtype else x.dtype)


@operator("Range")
def counting(start: Tensor, limit: float, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    count = max(math.ceil((limit - start.item()) / delta.item()), 0)
    steps = torch.arange(count, dtype=start.dtype, device=start.device)
    return start.reshape(()) + steps * delta.reshape(())


@operator("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.dim() + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


@operator("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(np.broadcast_shapes(tuple(x.shape), tuple(shape)))


@operator("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@operator("Split")
def split_up(
    x: Tensor, split: list[int] | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if not split:
        total = x.shape[axis]
        size = math.ceil(total / outputs)
        split = [max(min(size, total - part * size), 0) for part in range(outputs)]
    return tuple(torch.split(x, split, axis))


@operator("Pad")
def pad(
    x: Tensor,
    pads: list[int],
    value: float | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    axes = [axis % x.dim() for axis in axes or range(x.dim())]
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    if mode == "constant":
        flat = [width for axis in reversed(range(x.dim())) for width in widths.get(axis, (0, 0))]
        grown = functional.pad(x, [max(width, 0) for width in flat], value=value or 0)
        if min(pads, default=0) >= 0:
            return grown
        return functional.pad(grown, [min(width, 0) for width in flat])  # A negative width crops.
    if mode not in ("reflect", "edge", "wrap"):
        raise UnsupportedFormError(f"in mode {mode}")
    for axis, (before, after) in widths.items():
        if before or after:
            kept = np.arange(max(-before, 0), x.shape[axis] + min(after, 0))
            sources = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.from_numpy(sources).to(x.device))
    return x


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    if mode == "DCR":
        x = torch.unflatten(x, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return x


@operator("Trilu", "com.microsoft.Trilu")
def triangle(x: Tensor, k: int | None = None, *, upper: int = 1) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)


@operator("fused.MoveAxis")
def move_axis(x: Tensor, *, source: int, target: int) -> Tensor:
    return x.movedim(source, target)
