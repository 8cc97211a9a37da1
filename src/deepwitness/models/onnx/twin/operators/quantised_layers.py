"""Layers that compute on quantised values, as the QOperator format and ONNX Runtime have them.

Each is expanded into the QDQ form: dequantise, compute in floats, quantise. `emit` adds one node to
the graph, and returns the name of its result. A quantised operand arrives as three operands in a
row: its values, its scale and its zero point. A quantised result takes two: scale and zero point.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import Emit, expansion, operator

Name = str | None
"""The name of an operand, or None if it is left out."""


@expansion("com.microsoft.QuantizeLinear")
def quantise(emit: Emit, *operands: Name, axis: int = 1) -> str:
    return emit("QuantizeLinear", *operands, axis=axis)


@expansion("com.microsoft.DequantizeLinear")
def dequantise(emit: Emit, *operands: Name, axis: int = 1) -> str:
    return emit("DequantizeLinear", *operands, axis=axis)


@expansion("QLinearConv", "com.microsoft.QLinearConv")
def convolution(emit: Emit, *operands: Name, channels_last: int = 0, **geometry: Any) -> str:
    x, weight, output, bias = operands[:3], operands[3:6], operands[6:8], operands[8:]
    layer = [_channels_first(emit, dequantise(emit, *x), channels_last)]
    layer.append(dequantise(emit, *weight, axis=0))
    if bias:
        layer.append(dequantise(emit, *bias, emit("Mul", x[1], weight[1]), axis=0))
    result = emit("Conv", *layer, **geometry)
    return _channels_last(emit, quantise(emit, result, *output), channels_last)


@expansion("ConvInteger")
def integer_convolution(
    emit: Emit,
    x: str,
    weight: str,
    x_zero_point: Name = None,
    weight_zero_point: Name = None,
    **geometry: Any,
) -> str:
    x = emit("fused.Centred", x, x_zero_point, axis=1)
    return emit("Conv", x, emit("fused.Centred", weight, weight_zero_point, axis=0), **geometry)


@expansion("MatMulInteger")
def integer_product(
    emit: Emit, a: str, b: str, a_zero_point: Name = None, b_zero_point: Name = None
) -> str:
    a = emit("fused.Centred", a, a_zero_point, axis=-2)
    return emit("MatMul", a, emit("fused.Centred", b, b_zero_point, axis=-1))


@expansion("QLinearMatMul")
def matrix_product(emit: Emit, *operands: Name) -> str:
    a, b = dequantise(emit, *operands[:3], axis=-2), dequantise(emit, *operands[3:6], axis=-1)
    return quantise(emit, emit("MatMul", a, b), *operands[6:], axis=-2)


@expansion("com.microsoft.QGemm")
def general_product(emit: Emit, *operands: Name, alpha: float = 1.0, **transposes: int) -> str:
    a, b, bias, output = operands[:3], operands[3:6], operands[6:7], operands[7:]
    layer = [dequantise(emit, *a), dequantise(emit, *b, axis=0 if transposes.get("trans_b") else 1)]
    if any(bias):
        layer.append(dequantise(emit, *bias, emit("Mul", a[1], b[1]), axis=-1))
    result = emit("Gemm", *layer, alpha=alpha, beta=alpha, **transposes)
    return quantise(emit, result, *output) if output else result


def _between_quantisers(name: str, arity: int) -> Callable[..., str]:
    """Return the expansion of an operator whose operands each have a scale and a zero point."""

    def expand(emit: Emit, *operands: Name, channels_last: int = 0, **attributes: Any) -> str:
        floats = [dequantise(emit, *operands[3 * i : 3 * i + 3]) for i in range(arity)]
        floats = [_channels_first(emit, x, channels_last) for x in floats]
        result = _channels_last(emit, emit(name, *floats, **attributes), channels_last)
        return _quantise_like(emit, result, operands[3 * arity :], operands[0])

    return expand


for _name in ("Add", "Mul"):
    expansion(f"com.microsoft.QLinear{_name}")(_between_quantisers(_name, 2))
for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid"):
    expansion(f"com.microsoft.QLinear{_name}")(_between_quantisers(_name, 1))


@expansion("com.microsoft.QLinearSoftmax")
def softmax(emit: Emit, *operands: Name, axis: int = -1, **version: int) -> str:
    x = dequantise(emit, *operands[:3])
    if version.get("opset", 13) >= 13:
        return quantise(emit, emit("Softmax", x, axis=axis), *operands[3:])
    rows = emit("Softmax", emit("Flatten", x, axis=axis))
    return quantise(emit, emit("Reshape", rows, emit("Shape", x)), *operands[3:])


@expansion("com.microsoft.QLinearConcat")
def concatenate(emit: Emit, scale: str, zero_point: str, *operands: Name, axis: int) -> str:
    parts = [dequantise(emit, *operands[i : i + 3]) for i in range(0, len(operands), 3)]
    return quantise(emit, emit("Concat", *parts, axis=axis), scale, zero_point)


@expansion("com.microsoft.QLinearWhere")
def where(emit: Emit, condition: str, *operands: Name) -> str:
    choices = dequantise(emit, *operands[:3]), dequantise(emit, *operands[3:6])
    return quantise(emit, emit("Where", condition, *choices), *operands[6:])


@expansion("com.microsoft.MatMulIntegerToFloat")
def product_to_float(
    emit: Emit,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero_point: Name = None,
    b_zero_point: Name = None,
    bias: Name = None,
) -> str:
    a = dequantise(emit, a, a_scale, a_zero_point, axis=-1)
    product = emit("MatMul", a, dequantise(emit, b, b_scale, b_zero_point, axis=-1))
    return emit("Add", product, bias) if bias else product


@expansion("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(
    emit: Emit, a: str, b: str, scale: str, zero_point: Name = None, bias: Name = None
) -> str:
    weight = dequantise(emit, b, scale, zero_point, axis=-1)
    product = emit("MatMul", emit("fused.DynamicRounding", a), weight)
    return emit("Add", product, bias) if bias else product


@expansion("com.microsoft.QAttention")
def attention(
    emit: Emit,
    x: str,
    weight: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    mask: Name = None,
    x_zero_point: Name = None,
    weight_zero_point: Name = None,
    **attributes: Any,
) -> str:
    x = dequantise(emit, x, x_scale, x_zero_point)
    weight = dequantise(emit, weight, weight_scale, weight_zero_point)
    return emit("com.microsoft.Attention", x, weight, bias, mask, **attributes)


@expansion("com.microsoft.DynamicQuantizeLSTM")
def lstm(emit: Emit, x: str, *operands: Name, **attributes: Any) -> list[str]:
    # Two weights come first, then five operands of a float LSTM, then each weight's quantisation.
    weights = [
        emit("fused.RecurrentWeights", operands[i], *operands[7 + 2 * i : 9 + 2 * i])
        for i in (0, 1)
    ]
    return emit.several(3, "LSTM", x, *weights, *operands[2:7], is_quantised=True, **attributes)


@operator("fused.RecurrentWeights")
def recurrent_weights(weights: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Dequantise weights of shape (directions, features, gates), and put the gates first."""
    shape = len(weights), 1, -1
    return ((weights.float() - zero_point.reshape(shape)) * scale.reshape(shape)).mT


@expansion("com.microsoft.MatMulNBits")
def product_with_packed_weights(
    emit: Emit,
    a: str,
    packed: str,
    scales: str,
    zero_points: Name = None,
    groups: Name = None,
    bias: Name = None,
    *,
    k: int,
    n: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> str:
    if groups or 8 % bits:
        raise UnsupportedFormError("with group indices, or codes that cross bytes")
    layout = {"inputs": k, "units": n, "bits": bits, "block_size": block_size}
    product = emit("MatMul", a, emit("fused.PackedWeights", packed, scales, zero_points, **layout))
    return emit("Add", product, bias) if bias else product


@operator("fused.PackedWeights")
def packed_weights(
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    inputs: int,
    units: int,
    bits: int,
    block_size: int,
) -> Tensor:
    """Return the matrix (inputs, units) whose columns are stored as blocks of short codes."""

    def codes(stored: Tensor) -> Tensor:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)
        fields: Tensor = (stored.reshape(units, -1, 1) >> shifts) & (2**bits - 1)
        return fields.flatten(1).float()

    blocks = codes(packed).reshape(units, -1, block_size)
    if zero_points is None:
        centred = blocks - (1 << (bits - 1))
    else:
        zeros = codes(zero_points) if zero_points.dtype == torch.uint8 else zero_points
        centred = blocks - zeros.reshape(units, -1, 1)[:, : blocks.shape[1]]
    return (centred * scales.reshape(units, -1, 1)).flatten(1)[:, :inputs].T


def _quantise_like(emit: Emit, x: str, parameters: tuple[Name, ...], like: Name) -> str:
    """Quantise with a scale and a zero point. Without the latter, the type is that of `like`."""
    if len(parameters) > 1:
        return quantise(emit, x, *parameters)
    return emit("QuantizeLinear", x, *parameters, output_dtype=emit.element_type(like or ""))


def _channels_first(emit: Emit, x: str, channels_last: int) -> str:
    return emit("fused.MoveAxis", x, source=-1, target=1) if channels_last else x


def _channels_last(emit: Emit, x: str, channels_last: int) -> str:
    return emit("fused.MoveAxis", x, source=1, target=-1) if channels_last else x
