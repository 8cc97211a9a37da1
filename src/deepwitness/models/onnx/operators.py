"""The rules that add each ONNX operator to deepwitness's own graph, on which proofs work.

An operand is a `Value` if it depends on the input, an array if it is constant, and None if it is
left out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx
import torch

from deepwitness.graph.builder import Builder, clipping
from deepwitness.graph.ops import curves
from deepwitness.graph.ops.activations import Activation, Prelu, Relu
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.rounding import FLOAT32
from deepwitness.graph.wiring import UnsupportedError, Value, pair


@dataclass(frozen=True)
class Call:
    """One ONNX node's attributes, with what its rule needs to know about the file."""

    builder: Builder
    attributes: dict[str, Any]
    opset: int
    batch: int
    """The batch size that the file's constant shapes assume."""

    def get(self, name: str, default: Any = None, operand: Any = None) -> Any:
        """Return an attribute, or the operand that took its place in a later opset."""
        if isinstance(operand, Value):
            raise UnsupportedError(f"with {name} computed from the input")
        return self.attributes.get(name, default) if operand is None else operand

    def kernel(self, x: Value, size: Sequence[int]) -> Kernel:
        """Return the sliding window of a convolution or a pooling of `x`."""
        pads = self.get("pads", [])
        kernel = Kernel(
            pair(size, 1),
            pair(self.get("strides", []), 1),
            pair(self.get("dilations", []), 1),
            pair(pads[: len(size)], 0),
            pair(pads[len(size) :], 0),
        )
        mode = self.get("auto_pad", b"NOTSET")
        if mode in (b"SAME_UPPER", b"SAME_LOWER"):
            return kernel.same(x.height_width, extra_first=mode == b"SAME_LOWER")
        return kernel


def _conv(call: Call, x: Value, weight: Any, bias: Any = None) -> Value:
    kernel = call.kernel(x, weight.shape[2:])
    return call.builder.convolution(x, weight, bias, kernel, call.get("group", 1))


def _gemm(call: Call, a: Any, b: Any, c: Any = None) -> Value:
    def oriented(operand: Any, flag: str) -> Any:
        if not call.get(flag):
            return operand
        return call.builder.transpose(operand, (1, 0)) if isinstance(operand, Value) else operand.T

    a, b = oriented(a, "transA"), oriented(b, "transB")
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    if (
        not isinstance(b, Value)
        and (alpha, beta) == (1, 1)
        and np.shape(c) == b.shape[1:]
        and isinstance(a, Value)
    ):
        return call.builder.dense(a, np.transpose(b), c)
    product = call.builder.scale(call.builder.matrix_product(a, b), alpha)
    return product if c is None else call.builder.add(product, c, beta)


def _batch_norm(call: Call, x: Value, gain: Any, bias: Any, mean: Any, variance: Any) -> Value:
    if call.get("training_mode") or not call.get("spatial", 1):
        raise UnsupportedError("in training mode, or per position")
    return call.builder.batch_norm(x, gain, bias, mean, variance, call.get("epsilon", 1e-5))


def _max_pool(call: Call, x: Value) -> Value:
    kernel = call.kernel(x, call.get("kernel_shape"))
    return call.builder.max_pool(x, kernel, bool(call.get("ceil_mode")))


def _average_pool(call: Call, x: Value) -> Value:
    kernel = call.kernel(x, call.get("kernel_shape"))
    ceil_mode, counts_padding = bool(call.get("ceil_mode")), bool(call.get("count_include_pad"))
    return call.builder.average_pool(x, kernel, ceil_mode, counts_padding)


def _reduction(how: str) -> Callable[..., Value]:
    def convert(call: Call, x: Value, axes: Any = None) -> Value:
        axes = [int(axis) for axis in call.get("axes", [], axes)]
        if not axes and call.get("noop_with_empty_axes"):
            return x
        return call.builder.reduce(x, axes, bool(call.get("keepdims", 1)), how)

    return convert


def _global_pool(how: str) -> Callable[[Call, Value], Value]:
    return lambda call, x: call.builder.reduce(x, range(2, len(x.shape)), True, how)


def _pad(call: Call, x: Value, pads: Any = None, fill: Any = None, axes: Any = None) -> Value:
    if call.get("mode", b"constant") != b"constant":
        raise UnsupportedError(f"in mode {call.get('mode').decode()}")
    widths = np.zeros((2, len(x.shape)), dtype=int)
    padded_axes = slice(None) if axes is None else axes
    widths[:, padded_axes] = np.reshape(call.get("pads", [], pads), (2, -1))
    before, after = widths.tolist()
    return call.builder.pad(x, before, after, float(np.squeeze(call.get("value", 0.0, fill))))


def _reshape(call: Call, x: Value, target: Any = None) -> Value:
    sizes = [int(size) for size in call.get("shape", [], target)]
    if sizes[:1] == [call.batch]:
        sizes[0] = 1  # The builder follows a single input.
    sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshaped([x.size // -math.prod(sizes) if size == -1 else size for size in sizes])


def _flatten(call: Call, x: Value) -> Value:
    rows = math.prod(x.shape[: call.get("axis", 1)])
    return x.reshaped((rows, x.size // rows))


def _squeeze(call: Call, x: Value, axes: Any = None) -> Value:
    axes = call.get("axes", None, axes)
    return x.reshaped(np.empty(x.shape, bool).squeeze(None if axes is None else tuple(axes)).shape)


def _unsqueeze(call: Call, x: Value, axes: Any = None) -> Value:
    axes = tuple(np.ravel(call.get("axes", None, axes)))
    return x.reshaped(np.expand_dims(np.empty(x.shape, bool), axes).shape)


def _softmax(kind: str) -> Callable[[Call, Value], Value]:
    def convert(call: Call, x: Value) -> Value:
        if call.opset < 13:
            return call.builder.softmax(x, math.prod(x.shape[call.get("axis", 1) :]), kind)
        return call.builder.softmax(x, x.shape[call.get("axis", -1)], kind)

    return convert


def _cast(call: Call, x: Value) -> Value:
    if call.get("to") not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
        raise UnsupportedError("to another type than float32 or float64")
    if call.get("to") == onnx.TensorProto.FLOAT:
        call.builder.roundoff = FLOAT32
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda call, a, b: call.builder.add(a, b),
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Concat": lambda call, *values: call.builder.concatenate(values, call.get("axis")),
    "Conv": _conv,
    "Div": lambda call, a, b: call.builder.divide(a, b),
    "Dropout": lambda call, x, *_: x,
    "Flatten": _flatten,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    "Identity": lambda call, x: x,
    "Log": lambda call, x: call.builder.log(x),
    "LogSoftmax": _softmax("log_softmax"),
    "MatMul": lambda call, a, b: call.builder.matrix_product(a, b),
    "MaxPool": _max_pool,
    "Mul": lambda call, a, b: call.builder.multiply(a, b),
    "Neg": lambda call, x: call.builder.scale(x, -1.0),
    "Pad": _pad,
    "ReduceMax": _reduction("max"),
    "ReduceMean": _reduction("mean"),
    "ReduceSum": _reduction("sum"),
    "Reshape": _reshape,
    "Shape": lambda call, x: np.array(x.shape, np.int64)[call.get("start") : call.get("end")],
    "Softmax": _softmax("softmax"),
    "Squeeze": _squeeze,
    "Sub": lambda call, a, b: call.builder.add(a, b, -1.0),
    "Sum": lambda call, *values: reduce(call.builder.add, values),
    "Transpose": lambda call, x: call.builder.transpose(
        x, call.get("perm", range(len(x.shape))[::-1])
    ),
    "Unsqueeze": _unsqueeze,
    "Where": lambda call, condition, a, b: call.builder.where(condition, a, b),
}

MOVES = {"DepthToSpace", "Expand", "Gather", "Slice", "SpaceToDepth", "Split", "Tile"}
"""The operators whose results are values of their first operand, only moved or copied."""


def _prelu(attributes: dict[str, Any], slopes: Any) -> Activation:
    return Relu(slopes.item()) if slopes.size == 1 else Prelu(slopes=torch.tensor(slopes))


ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "Celu": lambda a: curves.celu(a.get("alpha", 1.0)),
    "Clip": lambda a, low=None, high=None: clipping(a.get("min", low), a.get("max", high)),
    "Elu": lambda a: curves.elu(a.get("alpha", 1.0)),
    "Erf": lambda a: curves.ERF,
    "Gelu": lambda a: curves.gelu(a.get("approximate", b"none").decode()),
    "HardSigmoid": lambda a: curves.hard_sigmoid(a.get("alpha", 0.2), a.get("beta", 0.5)),
    "HardSwish": lambda a: curves.HARD_SWISH,
    "LeakyRelu": lambda a: Relu(a.get("alpha", 0.01)),
    # A one-sided clamp is exported as `Max` or `Min` with a constant.
    "Max": lambda a, low: clipping(low=low),
    "Min": lambda a, high: clipping(high=high),
    "Mish": lambda a: curves.MISH,
    "PRelu": _prelu,
    "Relu": lambda a: Relu(),
    "Selu": lambda a: curves.elu(a.get("alpha", 1.67326319), a.get("gamma", 1.05070102), "selu"),
    "Sigmoid": lambda a: curves.SIGMOID,
    "Softplus": lambda a: curves.softplus(),
    "Softsign": lambda a: curves.SOFTSIGN,
    "Tanh": lambda a: curves.TANH,
}
"""Each rule takes a node's attributes and constant operands, and returns its activation."""
