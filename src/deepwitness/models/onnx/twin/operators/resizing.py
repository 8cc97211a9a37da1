"""Resize and Upsample. Each axis is resized by itself, as the standard defines it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import operator

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """One axis, with its length before and after. `crop` is the part that is kept, in 0..1."""

    old: int
    new: int
    scale: float
    crop: tuple[float, float]

    @property
    def changes(self) -> bool:
        return (self.new, self.scale, self.crop) != (self.old, 1, (0, 1))

    def sources(self, transformation: str) -> Array:
        """Return where each new position falls on the old axis, in ONNX Runtime's precision."""
        new, scale = np.arange(self.new, dtype=np.float32), np.float32(self.scale)
        centred = (new + 0.5) / scale - 0.5
        start, end = self.crop
        match transformation:
            case "half_pixel":
                return centred
            case "pytorch_half_pixel":
                return centred if self.new > 1 else new
            case "half_pixel_symmetric":
                return centred + self.old / 2 * (1 - self.new / (self.scale * self.old))
            case "tf_half_pixel_for_nn":
                return (new + 0.5) / scale
            case "asymmetric":
                return new / scale
            case "align_corners":
                return new * (self.old - 1) / max(self.new - 1, 1)
            case "tf_crop_and_resize" if self.new == 1:
                return new + (start + end) / 2 * (self.old - 1)
            case "tf_crop_and_resize":
                length = (end - start) * (self.old - 1)
                return start * (self.old - 1) + new * length / (self.new - 1)
        raise UnsupportedFormError(f"with the coordinates {transformation}")


@operator("Upsample")
def upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, opset=10, mode=mode)


@operator("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    if opset < 11:
        # There is no `roi` yet, so the second operand holds the scales.
        scales, transformation = roi, "asymmetric"
    crops = transformation == "tf_crop_and_resize"
    plan = _plan(x, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    plan = {index: axis for index, axis in plan.items() if axis.changes}
    if mode == "linear" and not antialias and _is_bilinear(x, plan, transformation):
        size = [plan[index].new if index in plan else x.shape[index] for index in (2, 3)]
        corners = transformation == "align_corners"
        resized: Tensor = functional.interpolate(x, size, mode="bilinear", align_corners=corners)
        return resized
    result = x if mode == "nearest" or x.is_floating_point() else x.float()
    for index, axis in plan.items():
        sources = axis.sources(transformation)
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else ("ceil" if axis.scale < 1 else "floor")
            nearest = _ROUNDINGS[rounding](sources).clip(0, axis.old - 1).astype(np.int64)
            result = result.index_select(index, torch.from_numpy(nearest).to(x.device))
        else:
            narrowing = min(axis.scale, 1) if antialias else 1
            weights = _weights(sources, axis.old, narrowing, mode, cubic_coeff_a, exclude_outside)
            matrix = torch.from_numpy(weights).to(result.dtype).to(x.device)
            result = torch.inner(result.movedim(index, -1), matrix).movedim(-1, index)
    for index, axis in plan.items() if crops else ():
        sources = axis.sources(transformation)
        outside = torch.from_numpy((sources < 0) | (sources > axis.old - 1)).to(x.device)
        outside = outside.reshape(-1, *[1] * (x.dim() - 1 - index))
        result = result.masked_fill(outside, extrapolation_value)
    return result.to(x.dtype)


def _plan(
    x: Tensor,
    axes: list[int] | None,
    roi: list[float] | None,
    scales: list[float] | None,
    sizes: list[int] | None,
    policy: str,
) -> dict[int, _Axis]:
    """Return how each of the named axes is resized, by its index."""
    indices = [axis % x.dim() for axis in axes or range(x.dim())]
    old = [x.shape[index] for index in indices]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        if policy != "stretch":
            scale = min(scales) if policy == "not_larger" else max(scales)
            scales, sizes = [scale] * len(old), [math.floor(scale * size + 0.5) for size in old]
    elif scales:
        sizes = [int(np.float32(scale) * size) for scale, size in zip(scales, old, strict=True)]
    else:
        raise UnsupportedFormError("without scales or sizes")
    roi = roi or [0.0] * len(old) + [1.0] * len(old)
    return {
        index: _Axis(old[i], sizes[i], scales[i], (roi[i], roi[i + len(old)]))
        for i, index in enumerate(indices)
    }


def _is_bilinear(x: Tensor, plan: dict[int, _Axis], transformation: str) -> bool:
    """Return whether PyTorch's own bilinear interpolation, which is faster, computes the same."""
    return (
        x.dim() == 4
        and x.is_floating_point()
        and transformation in ("half_pixel", "pytorch_half_pixel", "align_corners")
        and all(
            index >= 2 and axis.new > 1 and math.isclose(axis.scale * axis.old, axis.new)
            for index, axis in plan.items()
        )
    )


def _weights(
    sources: Array, old: int, narrowing: float, mode: str, a: float, exclude_outside: int
) -> Array:
    """Return the share of each old position in each new one, shape (new, old).

    A `narrowing` below 1 widens the filter, to antialias. `a` is the cubic kernel's coefficient.
    """
    if mode not in ("linear", "cubic"):
        raise UnsupportedFormError(f"in mode {mode}")
    reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
    neighbours = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(neighbours - sources[:, None]) * narrowing
    if mode == "linear":
        shares = np.maximum(1 - d, 0)
    else:  # This is Keys's cubic convolution kernel.
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        shares = np.where(d <= 1, near, far * (d < 2))
    if exclude_outside:
        shares = shares * ((neighbours >= 0) & (neighbours < old))
    totals = shares.sum(1, keepdims=True)
    weights = np.zeros((len(sources), old))
    positions = np.arange(len(sources))[:, None], neighbours.clip(0, old - 1)
    np.add.at(weights, positions, shares / np.where(totals, totals, 1))
    return weights
