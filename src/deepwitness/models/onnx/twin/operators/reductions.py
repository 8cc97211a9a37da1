"""Operators that sum, compare or accumulate values along axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.element_types import WIDE_UNSIGNED
from deepwitness.models.onnx.twin.registry import operator

_Reduction = Callable[[Tensor, list[int]], Tensor]
"""A function that reduces these axes, and keeps them with a size of 1."""


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    return _floating(x).mean(axes, keepdim=True)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _extreme(largest: bool) -> _Reduction:
    def reduce(x: Tensor, axes: list[int]) -> Tensor:
        if x.numel():
            return x.amax(axes, keepdim=True) if largest else x.amin(axes, keepdim=True)
        # The extreme of no values is the one that any value would replace.
        ends: tuple[float, float] = (-math.inf, math.inf)
        if x.dtype == torch.bool:
            ends = (False, True)
        elif not x.is_floating_point():
            ends = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        lowest, highest = ends
        return torch.full_like(_sum(x, axes), lowest if largest else highest, dtype=x.dtype)

    return reduce


def _floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


_REDUCTIONS: dict[str, _Reduction] = {
    "ReduceL1": lambda x, axes: _sum(x.abs(), axes),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(_floating(x), 2, axes, keepdim=True),
    "ReduceLogSum": lambda x, axes: _sum(x, axes).log(),
    "ReduceLogSumExp": lambda x, axes: x.logsumexp(axes, keepdim=True),
    "ReduceMax": _extreme(largest=True),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(largest=False),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reducing(reduction: _Reduction) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor,
        axes: list[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        dtype = x.dtype
        x = x.long() if dtype in WIDE_UNSIGNED else x
        if not axes and (noop_with_empty_axes or not x.dim()):
            return reduction(x[None], [0])[0].to(dtype)
        axes = axes or list(range(x.dim()))
        result = reduction(x, axes).to(dtype)
        return result if keepdims else result.squeeze(axes)

    return reduce


def _locating(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def locate(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, keepdim=bool(keepdims))
        return find(x, axis, keepdim=bool(keepdims))

    return locate


def _accumulating(accumulate: Callable[..., Tensor], start: int) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        x = x.flip(axis) if reverse else x
        if exclusive and x.shape[axis]:
            first = torch.full_like(x.narrow(axis, 0, 1), start)
            x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        result = accumulate(x, axis).to(x.dtype)
        return result.flip(axis) if reverse else result

    return run


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(_reducing(_reduction))
operator("ArgMax")(_locating(torch.argmax))
operator("ArgMin")(_locating(torch.argmin))
operator("CumSum")(_accumulating(torch.cumsum, 0))
operator("CumProd")(_accumulating(torch.cumprod, 1))


@operator("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis)


@operator("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Sort in full, since ONNX gives ties to the lower index and `torch.topk` promises nothing."""
    keys = x.long() if x.dtype in WIDE_UNSIGNED else x
    values, indices = keys.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k).to(x.dtype), indices.narrow(axis, 0, k)


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    return functional.nll_loss(
        x.contiguous(), target.long(), weight, ignore_index=ignore_index, reduction=reduction
    )
