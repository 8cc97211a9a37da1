"""Operators that read a feature map between its positions, and the suppression of boxes."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.operators.windows import Window
from deepwitness.models.onnx.twin.registry import operator


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if x.dim() != 4 and (x.dim() != 5 or mode == "bicubic"):
        raise UnsupportedFormError(f"in mode {mode} over {x.dim() - 2} axes")
    sampled = functional.grid_sample(
        x.to(grid.dtype), grid, mode, padding_mode, bool(align_corners)
    )
    return sampled.to(x.dtype)


@operator("DeformConv")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if x.dim() != 4:
        raise UnsupportedFormError(f"over {x.dim() - 2} axes")
    window = Window.of(x.shape[2:], weight.shape[2:], strides, dilations, pads)
    maps, size = len(x) * offset_group, offset.shape[2:]
    shifts = offset.reshape(maps, *window.kernel, 2, *size)
    coordinates = []
    for axis, shape in enumerate([(-1, 1, size[0], 1), (1, -1, 1, size[1])]):
        kernel_offsets = torch.arange(window.kernel[axis], device=x.device) * window.dilations[axis]
        starts = torch.arange(size[axis], device=x.device) * window.strides[axis]
        regular = (kernel_offsets[:, None] + starts - window.before[axis]).reshape(shape)
        coordinates.append((regular + shifts[:, :, :, axis]).reshape(maps, 1, -1))
    samples = _bilinear(x.reshape(maps, -1, *x.shape[2:]), *coordinates)
    if mask is not None:
        samples = samples * mask.reshape(maps, 1, -1)
    columns = samples.reshape(len(x), -1, *size)
    return functional.conv2d(columns, weight.reshape(len(weight), -1, 1, 1), bias, groups=group)


def _bilinear(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Read maps at points of shape (maps, 1, points), with zeros beyond their edges."""
    height, width = x.shape[2:]
    total = x.new_zeros(())
    for down, right in np.ndindex(2, 2):
        row, column = rows.detach().floor() + down, columns.detach().floor() + right
        share = (rows - row + 1 if down else row + 1 - rows) * (
            columns - column + 1 if right else column + 1 - columns
        )
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        positions = (row.long() * width + column.long()) * is_inside
        total = total + x.flatten(2).take_along_dim(positions, 2) * share * is_inside
    return total


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: list[int],
    *,
    opset: int,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    default = "half_pixel" if opset >= 16 else "output_half_pixel"
    is_centred = (coordinate_transformation_mode or default) == "half_pixel"
    results = [x.new_zeros(0, x.shape[1], output_height, output_width)]
    for box, index in zip(rois * spatial_scale - 0.5 * is_centred, batch_indices, strict=True):
        rows, row_weights = _neighbours(
            box[1], box[3], output_height, sampling_ratio, x.shape[2], is_centred
        )
        columns, column_weights = _neighbours(
            box[0], box[2], output_width, sampling_ratio, x.shape[3], is_centred
        )
        terms = x[index][:, rows[..., None, None, None], columns]
        terms = terms * row_weights[..., None, None, None] * column_weights
        samples = rows.shape[1] * columns.shape[1]
        # After the channels, the rows and the columns each have the axes (bins, samples, 2).
        within_bins = [2, 3, 5, 6]
        pooled = terms.sum(within_bins) / samples if mode == "avg" else terms.amax(within_bins)
        results.append(pooled[None])
    return torch.cat(results)


def _neighbours(
    start: Tensor, end: Tensor, bins: int, ratio: int, size: int, is_centred: bool
) -> tuple[Tensor, Tensor]:
    """Return the indices and weights of each sample's neighbours, shape (bins, samples, 2)."""
    length = end - start if is_centred or end - start > 1 else torch.ones_like(start)
    samples = max(ratio or math.ceil(length.item() / bins), 1)
    steps = torch.arange(bins * samples, device=start.device).reshape(bins, samples) + 0.5
    points = start + steps * length / (bins * samples)
    is_inside = (points >= -1) & (points <= size)
    points = torch.where(points < 0, 0, torch.where(points > size - 1, size - 1, points))
    lower = points.detach().floor()
    indices = torch.stack([lower, lower + 1], -1).long().clamp(max=size - 1)
    return indices, torch.stack([1 - points + lower, points - lower], -1) * is_inside[..., None]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most_per_class: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, second = np.split(boxes.detach().cpu().numpy(), 2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lower, upper = np.minimum(first, second), np.maximum(first, second)
    all_scores = scores.detach().cpu().numpy()
    selected = []
    for image, label in np.ndindex(*all_scores.shape[:2]):
        row = all_scores[image, label]
        order = np.argsort(-row, kind="stable")
        if score_threshold is not None:
            order = order[row[order] > score_threshold]
        for _ in range(min(most_per_class or 0, len(order))):
            if not len(order):
                break
            selected.append((image, label, int(order[0])))
            overlaps = _overlaps(lower[image, order], upper[image, order])
            order = order[1:][~(overlaps[1:] > (iou_threshold or 0))]
    return torch.tensor(selected, dtype=torch.int64).reshape(-1, 3)


def _overlaps(lower: Array, upper: Array) -> Array:
    """Return the intersection over union of the first box with each box."""
    areas = (upper - lower).prod(-1)
    shared = (np.minimum(upper, upper[0]) - np.maximum(lower, lower[0])).clip(min=0).prod(-1)
    with np.errstate(invalid="ignore"):
        return np.asarray(shared / (areas + areas[0] - shared))
