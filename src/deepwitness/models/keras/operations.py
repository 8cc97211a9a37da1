"""Translates arithmetic between layers: `keras.ops` in Keras 3, and `tf` functions in Keras 2."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepwitness.graph.ops import curves
from deepwitness.graph.ops.activations import Clip, Relu
from deepwitness.models.keras.activations import ACTIVATIONS_BY_VERSION, log_softmax, softmax
from deepwitness.models.keras.errors import UnsupportedError
from deepwitness.models.keras.layer import Forward, Layer, feature_axis
from deepwitness.models.keras.merging import check_broadcast, concatenate
from deepwitness.models.keras.normalization import constant
from deepwitness.models.keras.shapes import reshape
from deepwitness.models.pytorch.activations import activate
from deepwitness.models.pytorch.nested import leaves

SYNONYMS = {
    **dict.fromkeys(("x1", "input", "inputs", "input_tensor", "tensor", "features", "logits"), "x"),
    **dict.fromkeys(("x2", "bias"), "y"),
    **dict.fromkeys(("xs", "values"), "tensors"),
    **dict.fromkeys(("x_min", "clip_value_min"), "low"),
    **dict.fromkeys(("x_max", "clip_value_max"), "high"),
    "alpha": "negative_slope",
    "newshape": "shape",
    "perm": "axes",
    "slice_spec": "key",
}
"""Maps the argument names of Keras and TensorFlow to those of the functions in this file."""


def _binary(join: Callable[[Any, Any], Tensor]) -> Forward:
    def run(layer: Layer, x: Any, y: Any) -> Tensor:
        ranks = {operand.dim() for operand in (x, y) if isinstance(operand, Tensor)}
        like = x if isinstance(x, Tensor) else y
        operands = [constant(operand, like) for operand in (x, y)]
        check_broadcast(layer, [operand for operand in operands if isinstance(operand, Tensor)])
        if len(ranks) > 1 or any(map(partial(_spans_batch, like), (x, y), operands)):
            raise UnsupportedError("an operation along the batch axis")
        return join(*operands)

    return run


def _spans_batch(like: Tensor, stored: Any, operand: Any) -> bool:
    """Return whether a stored list would broadcast into the batch axis, or in front of it."""
    if not isinstance(stored, list):
        return False
    return bool(operand.dim() > like.dim() or (operand.dim() == like.dim() and len(stored) > 1))


def _unary(function: Callable[[Tensor], Tensor]) -> Forward:
    return lambda layer, x: function(x)


def _reduction(function: Callable[..., Tensor]) -> Forward:
    def run(layer: Layer, x: Tensor, axis: Any = 0, keepdims: bool = False) -> Tensor:
        return function(x, [feature_axis(item, x.dim()) for item in leaves(axis) or [0]], keepdims)

    return run


def _stack(layer: Layer, tensors: list[Tensor], axis: int = 0) -> Tensor:
    return concatenate(layer, [_expand_dims(layer, x, axis) for x in tensors], axis)


def _expand_dims(layer: Layer, x: Tensor, axis: Any) -> Tensor:
    rank = x.dim() + len(leaves(axis))
    for item in sorted(feature_axis(item, rank) for item in leaves(axis)):
        x = x.unsqueeze(item)
    return x


def _squeeze(layer: Layer, x: Tensor, axis: Any = 0) -> Tensor:
    axes = [feature_axis(item, x.dim()) for item in leaves(axis)]
    return reshape(x, [x.shape[i] for i in range(1, x.dim()) if i not in axes])


def _reshape(layer: Layer, x: Tensor, shape: list[int]) -> Tensor:
    if shape[0] != -1 or torch.Size(shape[1:]).numel() != x.shape[1:].numel():
        raise UnsupportedError("a reshape that changes or fixes the batch axis")
    return reshape(x, shape[1:])


def _transpose(layer: Layer, x: Tensor, axes: list[int] | None = None) -> Tensor:
    order = axes or range(x.dim())[::-1]
    return x.permute(0, *(feature_axis(axis, x.dim()) for axis in order[1:]))


def _index(layer: Layer, x: Tensor, key: Any) -> Tensor:
    indices = list(key) if isinstance(key, list) else [key]
    if not all(index is None or index is ... or type(index) in (int, slice) for index in indices):
        raise UnsupportedError("indexing by a tensor")
    if ... in indices:
        position = indices.index(...)
        indexed_axes = sum(index is not None for index in indices) - 1
        indices[position : position + 1] = [slice(None)] * (x.dim() - indexed_axes)
    if indices[0] != slice(None):
        raise UnsupportedError("an operation along the batch axis")
    # Models turn RGB into BGR with a negative step. PyTorch has none, so the axis is flipped.
    positions = [position for position, index in enumerate(indices) if index is not None]
    for axis, position in enumerate(positions):
        if isinstance(indices[position], slice) and (indices[position].step or 1) < 0:
            last = x.shape[axis] - 1
            start, stop, step = indices[position].indices(x.shape[axis])
            x = x.flip(axis)
            indices[position] = slice(last - start, last - stop, -step)
    return x[tuple(indices)]


def _cast(layer: Layer, x: Tensor, dtype: str) -> Tensor:
    if dtype != "float32":
        raise UnsupportedError(f"a cast to {dtype}")
    return x


def _bias_add(layer: Layer, x: Tensor, y: Any, data_format: str = "NHWC") -> Any:
    if data_format != "NHWC":
        raise UnsupportedError(f"bias_add with data_format={data_format!r}")
    return _binary(operator.add)(layer, x, y)


def _activation(name: str) -> Forward:
    return _unary(partial(activate, op=ACTIVATIONS_BY_VERSION[3][name]))


def _gelu(layer: Layer, x: Tensor, approximate: bool = False) -> Tensor:
    return activate(x, curves.gelu("tanh" if approximate else "none"))


# Each key lists the names of one operation, separated by spaces.
_ALIASES: dict[str, Forward] = {
    "Add __operators__.add math.add": _binary(operator.add),
    "Subtract math.subtract": _binary(operator.sub),
    "Multiply math.multiply": _binary(operator.mul),
    "Divide TrueDivide math.divide math.truediv": _binary(operator.truediv),
    "Power math.pow": _binary(operator.pow),
    "nn.bias_add": _bias_add,
    "Negative math.negative": _unary(operator.neg),
    "Abs Absolute math.abs": _unary(torch.abs),
    "Exp math.exp": _unary(torch.exp),
    "Log math.log": _unary(torch.log),
    "Sqrt math.sqrt": _unary(torch.sqrt),
    "Square math.square": _unary(torch.square),
    "Relu nn.relu": _activation("relu"),
    "Relu6 nn.relu6": _activation("relu6"),
    "Sigmoid math.sigmoid": _activation("sigmoid"),
    "Silu nn.silu": _activation("silu"),
    "Tanh math.tanh": _activation("tanh"),
    "Gelu nn.gelu": _gelu,
    "LeakyRelu nn.leaky_relu": lambda layer, x, negative_slope=0.2: activate(
        x, Relu(float(negative_slope))
    ),
    "Clip clip_by_value": lambda layer, x, low, high: activate(
        x, Clip(constant(low, x), constant(high, x))
    ),
    "Softmax nn.softmax": lambda layer, x, axis=-1: softmax(x, axis),
    "LogSoftmax nn.log_softmax": lambda layer, x, axis=-1: log_softmax(x, axis),
    "Mean math.reduce_mean": _reduction(torch.mean),
    "Sum math.reduce_sum": _reduction(torch.sum),
    "Max Amax math.reduce_max": _reduction(torch.amax),
    "Concatenate concat": concatenate,
    "Stack stack": _stack,
    "ExpandDims expand_dims": _expand_dims,
    "Squeeze squeeze compat.v1.squeeze": _squeeze,
    "Reshape reshape": _reshape,
    "Transpose transpose compat.v1.transpose": _transpose,
    "GetItem __operators__.getitem": _index,
    "Cast cast": _cast,
}
OPERATIONS = {name: run for names, run in _ALIASES.items() for name in names.split()}
"""The forward functions, by the name of the class in `keras.ops` or the function in TensorFlow."""
