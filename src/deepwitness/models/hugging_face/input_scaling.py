"""Finding the normalisation that an ONNX file applies to its own input."""

from collections.abc import Mapping

import numpy as np
import onnx

from deepwitness.core.arrays import Array

Scaling = tuple[Array, Array]
"""The gain and the shift of `gain * x + shift`. Each has one value, or one for each colour."""

_LAYERS = "Conv", "Gemm", "MatMul", "Einsum"
"""An operator whose name contains one of these is the first layer, and ends the preprocessing."""
_COPIES = {"Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_PASSING = _COPIES | {
    *("Transpose", "Flatten", "Gather", "Slice", "Split", "Expand", "Tile", "SpaceToDepth"),
    *("Resize", "Upsample", "Pad", "CenterCropPad", "AveragePool", "MaxPool"),
    *("Clip", "Relu", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
}
"""The operators whose results have the scale of the pixels in their first input."""


def input_scaling(graph: onnx.GraphProto, input_name: str) -> Scaling | None:
    """Return the gain and the shift of the arithmetic that comes before the first layer.

    They are 1 and 0 if there is none. The result is None if they cannot be read from the file.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    # This has the scaling of each value that still holds the input's pixels.
    pixels: dict[str, Scaling] = {input_name: (np.ones(1), np.zeros(1))}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type in _COPIES and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type not in ("Shape", "Size") and (read := pixels.keys() & node.input):
            if any(name in node.op_type for name in _LAYERS):
                return pixels[read.pop()]
            if (scaling := _after(node, pixels, constants)) is None:
                return None
            # A quantiser's further outputs are its scale and its zero point.
            results = node.output if node.op_type == "Split" else node.output[:1]
            pixels |= dict.fromkeys(results, scaling)
    return None


def _after(
    node: onnx.NodeProto, pixels: Mapping[str, Scaling], constants: Mapping[str, onnx.TensorProto]
) -> Scaling | None:
    """Return the scaling of a node's result, given that of each value in `pixels`."""
    if node.op_type in _PASSING:
        return pixels.get(node.input[0])
    scalings = [pixels[name] for name in node.input if name in pixels]
    if node.op_type == "Concat":
        return _joined(scalings)
    operands = [
        onnx.numpy_helper.to_array(constants[name]).astype(np.float64).ravel()
        for name in node.input
        if name in constants
    ]
    if len(operands) != len(node.input) - 1 or any(part.size not in (1, 3) for part in operands):
        return None
    if node.input[0] not in pixels and node.op_type not in ("Add", "Mul"):
        return None
    ((gain, shift),) = scalings
    match node.op_type, operands:
        case "Add", [term]:
            return gain, shift + term
        case "Sub", [term]:
            return gain, shift - term
        case "Mul", [factor]:
            return gain * factor, shift * factor
        case "Div", [divisor] if divisor.all():
            return gain / divisor, shift / divisor
        case "BatchNormalization", [weight, bias, mean, variance] if (variance > 0).all():
            factor = weight / np.sqrt(variance)
            return gain * factor, (shift - mean) * factor + bias
    return None


def _joined(parts: list[Scaling]) -> Scaling | None:
    """Return the scaling of parts that were all scaled alike, or of three single colours."""
    gains, shifts = zip(*parts, strict=True)
    if all(np.array_equal(part, values[0]) for values in (gains, shifts) for part in values):
        return parts[0]
    gain, shift = np.concatenate(gains), np.concatenate(shifts)
    return (gain, shift) if len(parts) == gain.size == shift.size == 3 else None
