"""The rules that translate TFLite's layers, activations and arithmetic to ONNX.

A rule gets a `Call`, which has the operator's options and the shape of its result, and then the
operands. An operand is a `Value` if it depends on the model's input, and otherwise an array. The
call's `writer` adds ONNX nodes, whose tensors have one more axis in front, for the batch.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper

from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.tflite.rules import Call, Rule, constant, integers
from deepwitness.models.tflite.writer import Operand, Value

FUSED_ACTIVATIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"}
"""The operator that each number of the option `fusedActivationFunction` stands for."""
_TANH = 4
_SMALLEST_NORM = 1e-6
"""LiteRT's L2_NORMALIZATION never divides by less."""


def _strides(call: Call) -> list[int]:
    return [call.get("strideH", 1), call.get("strideW", 1)]


def _window(call: Call, x: Value, size: Sequence[int], dilations: Sequence[int]) -> dict[str, Any]:
    """Return the attributes of a sliding window. An odd amount of padding has more at the end."""
    reach = (np.array(size) - 1) * dilations + 1
    padding = ((np.array(call.shape[1:3]) - 1) * _strides(call) + reach - x.shape[1:3]).clip(min=0)
    pads = [*(padding // 2).tolist(), *(padding - padding // 2).tolist()]
    return {"kernel_shape": list(size), "strides": _strides(call), "pads": pads}


def _convolve(call: Call, x: Value, filters: Any, bias: Any) -> Value:
    """Convolve with filters of the shape (outputs, inputs of a group, height, width)."""
    dilations = [call.get("dilationHFactor", 1), call.get("dilationWFactor", 1)]
    operands = [filters] if bias is None else [filters, constant(bias, "a bias")]
    window = _window(call, x, filters.shape[2:], dilations)
    groups = x.shape[3] // filters.shape[1]
    return call.writer.slide(
        "Conv", x, operands, call.shape, dilations=dilations, group=groups, **window
    )


def _conv(call: Call, x: Value, filters: Any, bias: Any = None) -> Value:
    return _convolve(call, x, constant(filters, "weights").transpose(0, 3, 1, 2), bias)


def _depthwise_conv(call: Call, x: Value, filters: Any, bias: Any = None) -> Value:
    return _convolve(call, x, constant(filters, "weights").transpose(3, 0, 1, 2), bias)


def _transpose_conv(call: Call, shape: Any, filters: Any, x: Value, bias: Any = None) -> Value:
    constant(shape, "a shape")
    filters = constant(filters, "weights").transpose(3, 0, 1, 2)
    operands = [filters] if bias is None else [filters, constant(bias, "a bias")]
    excess = (np.array(x.shape[1:3]) - 1) * _strides(call) + filters.shape[2:] - call.shape[1:3]
    before = excess.clip(min=0) // 2
    after = excess - before
    return call.writer.slide(
        "ConvTranspose",
        x,
        operands,
        call.shape,
        strides=_strides(call),
        pads=[*before.tolist(), *after.clip(min=0).tolist()],
        output_padding=(-after).clip(min=0).tolist(),
    )


def _pool(kind: str, call: Call, x: Value) -> Value:
    window = _window(call, x, [call.get("filterHeight"), call.get("filterWidth")], [1, 1])
    return call.writer.slide(kind, x, [], call.shape, **window)


def _fully_connected(call: Call, x: Operand, weights: Operand, bias: Any = None) -> Value:
    if call.get("weightsFormat"):
        raise UnsupportedError("with shuffled weights")
    writer, (units, features) = call.writer, weights.shape
    if isinstance(x, Value) and not isinstance(weights, Value):
        operands = [writer.reshape(x, (features,)), weights]
        operands += [] if bias is None else [constant(bias, "a bias").ravel()]
        return writer.node("Gemm", operands, (units,), transB=1)
    rows = _in_shape(call, x, (int(np.prod(x.shape)) // features, features))
    product = _product(call, rows, _swapped(call, weights))
    return product if bias is None else writer.elementwise("Add", product, bias)


def _batch_matmul(call: Call, first: Operand, second: Operand) -> Value:
    first = _swapped(call, first) if call.get("adjX") else first
    return _product(call, first, _swapped(call, second) if call.get("adjY") else second)


def _product(call: Call, first: Operand, second: Operand) -> Value:
    """Multiply two stacks of matrices."""
    stack = np.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    operands = [
        call.writer.reshape(x, (1,) * (len(stack) + 2 - x.ndim) + x.shape)
        if isinstance(x, Value)
        else x
        for x in (first, second)
    ]
    return call.writer.node("MatMul", operands, (*stack, first.shape[-2], second.shape[-1]))


def _swapped(call: Call, matrices: Operand) -> Operand:
    if not isinstance(matrices, Value):
        return matrices.swapaxes(-1, -2)
    *stack, rows, columns = range(matrices.ndim)
    return call.writer.transpose(matrices, [*stack, columns, rows])


def _in_shape(call: Call, x: Operand, shape: Sequence[int]) -> Operand:
    return call.writer.reshape(x, shape) if isinstance(x, Value) else x.reshape(shape)


def _lstm(call: Call, x: Value, *operands: Any) -> Value:
    """Translate the LSTM of Keras: four gates, a state that starts at zero, and no extras.

    ONNX cannot clip the cell, which Keras does at 10, where tanh has long been flat.
    """
    # Each gate has a weight, a recurrent weight and a bias. The state, at 17 and 18, is not read.
    weights, recurrent, biases = operands[0:4], operands[4:8], operands[11:15]
    extras = [*operands[8:11], *operands[15:17], *operands[19:]]
    if weights[0] is None or any(extra is not None for extra in extras):
        raise UnsupportedError("with peepholes, a projection, coupled gates or normalisation")
    if call.get("fusedActivationFunction") != _TANH or call.get("diagonalRecurrentTensors"):
        raise UnsupportedError("with another activation than tanh, or with diagonal weights")
    writer, time_major = call.writer, call.get("timeMajor")
    x = writer.transpose(x, (1, 0, 2)) if time_major else x
    sequences, steps, features = x.shape
    units = len(weights[0])
    # TFLite orders the gates as input, forget, cell and output, and ONNX has the output second.
    kernel, recurrent_kernel, bias = (
        np.concatenate([constant(part[gate], "weights") for gate in (0, 3, 1, 2)])[None]
        for part in (weights, recurrent, biases)
    )
    by_step = writer.node("Transpose", [writer.reshape(x, (steps, features))], (), perm=[1, 0, 2])
    both_biases = np.pad(bias, ((0, 0), (0, 4 * units)))
    arguments = by_step, kernel, recurrent_kernel, both_biases
    states = writer.node("LSTM", arguments, (), hidden_size=units)
    by_row = writer.node("Transpose", [states], (steps, 1, units), perm=[2, 0, 1, 3])
    result = writer.reshape(by_row, (sequences, steps, units))
    return writer.transpose(result, (1, 0, 2)) if time_major else result


def _softmax(call: Call, x: Value) -> Value:
    if (beta := call.get("beta")) != 1:
        x = call.writer.elementwise("Mul", x, call.number(beta))
    return call.writer.along("Softmax", x, -1)


def _l2_normalisation(call: Call, x: Value) -> Value:
    writer = call.writer
    squares = writer.reduce("ReduceSum", writer.elementwise("Mul", x, x), [-1])
    # Adding the floor, and not clipping to it, keeps the norm from being taken for a neuron.
    floored = writer.elementwise("Add", squares, call.number(_SMALLEST_NORM**2))
    return writer.elementwise("Div", x, writer.elementwise("Sqrt", floored))


def _squared_difference(call: Call, first: Operand, second: Operand) -> Value:
    difference = call.writer.elementwise("Sub", first, second)
    return call.writer.elementwise("Mul", difference, difference)


def _reduction(kind: str, call: Call, x: Value, axes: Any) -> Value:
    return call.writer.reduce(kind, x, integers(axes, "axes"))


def _cast(call: Call, x: Value) -> Value:
    return call.writer.elementwise("Cast", x, to=helper.np_dtype_to_tensor_dtype(call.dtype))


def _arg_extreme(kind: str, call: Call, x: Value, axis: Any) -> Value:
    (index,) = integers(axis, "an axis")
    return _cast(call, call.writer.node(kind, [x], call.shape, axis=index % x.ndim + 1, keepdims=0))


def _select(call: Call, condition: Operand, *options: Operand) -> Value:
    """Translate the first version of SELECT, which applies a vector of conditions to axis 0."""
    shape = condition.shape + (1,) * (len(call.shape) - condition.ndim)
    return call.writer.elementwise("Where", _in_shape(call, condition, shape), *options)


def _clip(low: float, high: float, call: Call, x: Value) -> Value:
    return call.writer.elementwise("Clip", x, call.number(low), call.number(high))


def _elementwise(kinds: Sequence[str], call: Call, *operands: Any) -> Value:
    """Apply the first of these ONNX operators to the operands, and each other to the result."""
    result = call.writer.elementwise(kinds[0], *operands)
    return _elementwise(kinds[1:], call, result) if len(kinds) > 1 else result


_ELEMENTWISE = {
    "ABS": ["Abs"],
    "ADD": ["Add"],
    "CEIL": ["Ceil"],
    "COS": ["Cos"],
    "DIV": ["Div"],
    "ELU": ["Elu"],
    "EQUAL": ["Equal"],
    "EXP": ["Exp"],
    "FLOOR": ["Floor"],
    "GREATER": ["Greater"],
    "GREATER_EQUAL": ["GreaterOrEqual"],
    "HARD_SWISH": ["HardSwish"],
    "LESS": ["Less"],
    "LESS_EQUAL": ["LessOrEqual"],
    "LOG": ["Log"],
    "LOGICAL_AND": ["And"],
    "LOGICAL_NOT": ["Not"],
    "LOGICAL_OR": ["Or"],
    "LOGISTIC": ["Sigmoid"],
    "MAXIMUM": ["Max"],
    "MINIMUM": ["Min"],
    "MUL": ["Mul"],
    "NEG": ["Neg"],
    "NOT_EQUAL": ["Equal", "Not"],
    "POW": ["Pow"],
    "PRELU": ["PRelu"],
    "RELU": ["Relu"],
    "ROUND": ["Round"],
    "RSQRT": ["Sqrt", "Reciprocal"],
    "SELECT_V2": ["Where"],
    "SIGN": ["Sign"],
    "SIN": ["Sin"],
    "SQRT": ["Sqrt"],
    "SUB": ["Sub"],
    "TANH": ["Tanh"],
}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}
CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
"""These keep the real numbers. Every quantised result is rounded, whichever operator makes it."""

LAYERS: dict[str, Rule] = {
    **{name: partial(_elementwise, kinds) for name, kinds in _ELEMENTWISE.items()},
    **{name: partial(_reduction, kind) for name, kind in _REDUCTIONS.items()},
    **dict.fromkeys(CONVERSIONS, lambda call, x: x),
    "ADD_N": lambda call, *terms: reduce(partial(call.writer.elementwise, "Add"), terms),
    "ARG_MAX": partial(_arg_extreme, "ArgMax"),
    "ARG_MIN": partial(_arg_extreme, "ArgMin"),
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "BATCH_MATMUL": _batch_matmul,
    "CAST": _cast,
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "FULLY_CONNECTED": _fully_connected,
    "GELU": lambda call, x: call.writer.elementwise(
        "Gelu", x, approximate="tanh" if call.get("approximate") else "none"
    ),
    "L2_NORMALIZATION": _l2_normalisation,
    "LEAKY_RELU": lambda call, x: call.writer.elementwise(
        "LeakyRelu", x, alpha=float(call.get("alpha"))
    ),
    "LOG_SOFTMAX": lambda call, x: call.writer.along("LogSoftmax", x, -1),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "RELU6": partial(_clip, 0, 6),
    "RELU_0_TO_1": partial(_clip, 0, 1),
    "RELU_N1_TO_1": partial(_clip, -1, 1),
    "SELECT": _select,
    "SOFTMAX": _softmax,
    "SQUARE": lambda call, x: call.writer.elementwise("Mul", x, x),
    "SQUARED_DIFFERENCE": _squared_difference,
    "TRANSPOSE_CONV": _transpose_conv,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
}
