"""Finding the normalisation that an ONNX file applies to its own input."""

import numpy as np
import onnx

from deepwitness.core.arrays import Array

_PASSING = {
    *("Cast", "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Resize"),
    *("Clip", "QuantizeLinear", "DequantizeLinear"),
}
"""The operators that leave the scale of pixels as it is."""
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


def input_scaling(graph: onnx.GraphProto, input_name: str) -> tuple[Array, Array] | None:
    """Return the flat gain and shift of the arithmetic that comes before the first layer.

    They are 1 and 0 if there is none. The result is None if they cannot be read from the file.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    gain, shift = np.ones(1), np.zeros(1)
    value = input_name
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        if value not in node.input or node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _ARITHMETIC:
            is_first = node.input[0] == value
            operand = constants.get(node.input[1 if is_first else 0])
            if operand is None or not (is_first or node.op_type in ("Add", "Mul")):
                return None
            numbers = onnx.numpy_helper.to_array(operand).astype(np.float64).ravel()
            if numbers.size not in (1, 3) or (node.op_type == "Div" and not numbers.all()):
                return None
            if node.op_type in ("Add", "Sub"):
                shift = shift + (numbers if node.op_type == "Add" else -numbers)
            else:
                factor = numbers if node.op_type == "Mul" else 1 / numbers
                gain, shift = gain * factor, shift * factor
        elif node.op_type not in _PASSING:
            break
        value = node.output[0]
    return gain, shift
