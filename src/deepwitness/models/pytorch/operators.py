"""Says what each PyTorch function adds to deepwitness's graph.

A rule takes the builder, and then the function's arguments under PyTorch's names. A tensor that
depends on the input arrives as a `Value`, and a constant one as an array. Activations are listed in
`activations.py`, and functions that only move values in `calls.py`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from deepwitness.graph.builder import Builder
from deepwitness.graph.ops.kernel import Kernel, Pair
from deepwitness.graph.wiring import UnsupportedError, Value, pair

Rule = Callable[..., Value]


def _pair(x: Value, setting: Any, neutral: int) -> Pair:
    """Return a setting for two spatial axes. With one axis, the other gets the `neutral` value."""
    return pair(np.broadcast_to(setting, len(x.shape) - 2).tolist(), neutral)


def sliding_kernel(x: Value, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Kernel:
    pads = _pair(x, 0 if isinstance(padding, str) else padding, 0)
    strides = _pair(x, stride or size, 1)
    kernel = Kernel(_pair(x, size, 1), strides, _pair(x, dilation, 1), pads, pads)
    return kernel.same(x.height_width) if padding == "same" else kernel


def _conv(
    builder: Builder,
    input: Value,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    kernel = sliding_kernel(input, weight.shape[2:], stride, padding, dilation)
    return builder.convolution(input, weight, bias, kernel, groups)


def _batch_norm(
    builder: Builder,
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if training:
        raise UnsupportedError("on the statistics of the batch")
    gain = 1.0 if weight is None else weight
    shift = 0.0 if bias is None else bias
    return builder.batch_norm(input, gain, shift, running_mean, running_var, eps)


def _native_batch_norm(
    builder: Builder, input: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Value:
    return _batch_norm(builder, input, mean, variance, weight, bias, *rest[:3])


def _convolution(builder: Builder, *operands: Any) -> Value:
    input, weight, bias, stride, padding, dilation, transposed, _, groups = operands[:9]
    if transposed:
        raise UnsupportedError("that is transposed")
    return _conv(builder, input, weight, bias, stride, padding, dilation, groups)


def _max_pool(
    builder: Builder,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    kernel = sliding_kernel(input, kernel_size, stride, padding, dilation)
    return builder.max_pool(input, kernel, ceil_mode)


def _average_pool(
    builder: Builder,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override:
        raise UnsupportedError("with divisor_override")
    kernel = sliding_kernel(input, kernel_size, stride, padding)
    return builder.average_pool(input, kernel, ceil_mode, count_include_pad)


def _adaptive(pool: Rule) -> Rule:
    def rule(
        builder: Builder, input: Value, output_size: Any, return_indices: bool = False
    ) -> Value:
        sizes = np.array(input.shape[2:])
        wanted = np.broadcast_to(np.array(output_size, dtype=object), len(sizes))
        output_sizes = np.array([new or old for new, old in zip(wanted, sizes, strict=True)])
        if (sizes % output_sizes).any():
            raise UnsupportedError("to a size that does not divide its input's")
        return pool(builder, input, (sizes // output_sizes).tolist())

    return rule


def _reduction(reduction: str) -> Rule:
    def rule(builder: Builder, input: Value, dim: Any = (), keepdim: bool = False) -> Value:
        return builder.reduce(input, np.ravel(dim).tolist(), keepdim, reduction)

    return rule


def _stack(builder: Builder, tensors: list[Value], dim: int = 0) -> Value:
    shape = np.expand_dims(np.empty(tensors[0].shape, bool), dim).shape
    return builder.concatenate([value.reshaped(shape) for value in tensors], dim)


def _pad(
    builder: Builder, input: Value, pad: list[int], mode: str = "constant", value: Any = None
) -> Value:
    if mode != "constant":
        raise UnsupportedError(f"in mode {mode}")
    # PyTorch lists the padding before and after each axis, starting from the last axis.
    widths = [*pad, *[0] * (2 * len(input.shape) - len(pad))]
    before, after = widths[-2::-2], widths[::-2]
    return builder.pad(input, before, after, value or 0.0)


def _transpose(builder: Builder, input: Value, dim0: int, dim1: int) -> Value:
    order = list(range(len(input.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return builder.transpose(input, order)


def _permute(builder: Builder, input: Value, *order: Any, dims: Any = None) -> Value:
    return builder.transpose(input, np.ravel(dims or order).tolist())


def _dropout(
    builder: Builder, input: Value, p: float = 0.5, training: bool = True, **kwargs: Any
) -> Value:
    if kwargs.get("train", training) and p:
        raise UnsupportedError("that stays random in eval mode")
    return input


def _softmax(link: str) -> Rule:
    def rule(builder: Builder, input: Value, dim: int | None = None, *_: Any, **__: Any) -> Value:
        return builder.softmax(input, input.shape[-1 if dim is None else dim], link)

    return rule


# Each key lists the names of one function, separated by spaces.
_ALIASES: dict[str, Rule] = {
    "adaptive_avg_pool1d adaptive_avg_pool2d": _adaptive(_average_pool),
    "adaptive_max_pool1d adaptive_max_pool2d": _adaptive(_max_pool),
    "add iadd radd": lambda builder, input, other, alpha=1: builder.add(input, other, alpha),
    "addmm": lambda builder, bias, input, weight: builder.dense(input, weight.T, bias),
    "amax": _reduction("max"),
    "avg_pool1d avg_pool2d": _average_pool,
    "batch_norm native_batch_norm": _native_batch_norm,
    "cat concat concatenate": lambda builder, tensors, dim=0: builder.concatenate(tensors, dim),
    "constant_pad_nd": lambda builder, input, pad, value=0: _pad(builder, input, pad, value=value),
    "conv1d conv2d": _conv,
    "convolution": _convolution,
    "div truediv itruediv idiv": lambda builder, input, other: builder.divide(input, other),
    "dropout dropout1d dropout2d feature_dropout alpha_dropout": _dropout,
    "functional_batch_norm": _batch_norm,
    "linear": lambda builder, input, weight, bias=None: builder.dense(input, weight, bias),
    "log": lambda builder, input: builder.log(input),
    "log_softmax": _softmax("log_softmax"),
    "masked_fill": lambda builder, input, mask, value: builder.where(mask, value, input),
    "matmul mm": lambda builder, input, other: builder.matrix_product(input, other),
    "max_pool1d max_pool2d max_pool2d_with_indices": _max_pool,
    "mean": _reduction("mean"),
    "mul imul rmul": lambda builder, input, other: builder.multiply(input, other),
    "native_batch_norm_legit_no_training": lambda builder, *operands: _native_batch_norm(
        builder, *operands[:5], False, *operands[5:]
    ),
    "neg": lambda builder, input: builder.scale(input, -1.0),
    "pad": _pad,
    "permute": _permute,
    "rsub": lambda builder, input, other: builder.add(other, input, -1.0),
    "softmax": _softmax("softmax"),
    "stack": _stack,
    "sub isub": lambda builder, input, other, alpha=1: builder.add(input, other, -alpha),
    "sum": _reduction("sum"),
    "Tensor.where": lambda builder, input, condition, other: builder.where(condition, input, other),
    "transpose": _transpose,
    "where": lambda builder, condition, input, other: builder.where(condition, input, other),
}
OPERATORS = {name: rule for names, rule in _ALIASES.items() for name in names.split()}
