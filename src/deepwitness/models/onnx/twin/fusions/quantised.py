"""Rewriting a quantised model so that it has the float model's neurons, and ONNX Runtime's sums.

Each public function gets one node, and returns the nodes that replace it, or None to keep it. The
`matcher` looks up the graph's constants, and the node that made each value.
"""

from dataclasses import replace

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.element_types import integer_range
from deepwitness.models.onnx.twin.fusions.matching import Matcher
from deepwitness.models.onnx.twin.graph import Node

_LAYERS = "Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "InstanceNormalization"


def restore_relu(matcher: Matcher, node: Node) -> list[Node] | None:
    """Put a ReLU before a quantiser that cuts off all negative results of a layer.

    Quantisation tools remove such a ReLU, as it changes no value. But its neurons are still there.
    """
    if node.operator != "QuantizeLinear" or not _starts_at_zero(matcher, node):
        return None
    layer = matcher.producers.get(node.inputs[0])
    if layer is None or not _may_be_negative(matcher, layer):
        return None
    rectified = f"{node.outputs[0]}#relu"
    relu = Node("Relu", node.inputs[:1], [rectified], name=layer.name)
    return [relu, replace(node, inputs=[rectified, *node.inputs[1:]])]


def compute_in_integers(matcher: Matcher, node: Node) -> list[Node] | None:
    """Let a layer sum whole numbers and scale the result, as an integer kernel does.

    float32 adds those exactly, in any order. So no value lands on another step because the batch or
    the device has changed.
    """
    if node.operator not in ("Conv", "Gemm", "MatMul"):
        return None
    x, weight = (matcher.made_by(name, "DequantizeLinear") for name in node.inputs[:2])
    if x is None or weight is None or (x_scale := matcher.number(x.inputs[1])) is None:
        return None
    scale = _scale_by_unit(matcher, node, weight)
    if scale is None or any(node.attributes.get(key, 1) != 1 for key in ("alpha", "beta")):
        return None
    scale = scale * x_scale
    result = node.outputs[0]
    one = matcher.add_constant(f"{result}#one", 1.0)
    nodes = [
        replace(operand, inputs=[operand.inputs[0], one, *operand.inputs[2:]], outputs=[name])
        for operand, name in ((x, f"{result}#x"), (weight, f"{result}#weight"))
    ]
    operands = [part.outputs[0] for part in nodes]
    has_bias = len(node.inputs) > 2
    if has_bias:
        bias = _whole_bias(matcher, node.inputs[2], scale)
        if bias is None:
            return None
        operands.append(matcher.add_constant(f"{result}#bias", bias))
    spatial = matcher.constants[weight.inputs[0]].dim() - 2 if node.operator == "Conv" else 0
    factor = matcher.add_constant(f"{result}#scale", scale.reshape(-1, *[1] * spatial))
    sums = replace(node, inputs=operands, outputs=[f"{result}#sums"])
    return [*nodes, sums, Node("Mul", [*sums.outputs, factor], [result], name=node.name)]


def _scale_by_unit(matcher: Matcher, layer: Node, weight: Node) -> Tensor | None:
    """Return the scale of constant weights, if there is one in all or one for each output unit."""
    values, scale = (matcher.constants.get(name) for name in weight.inputs[:2])
    if values is None or scale is None or scale.dim() > 1 or values.dim() < 2:
        return None
    units_first = layer.operator == "Conv" or layer.attributes.get("trans_b")
    axis = weight.attributes.get("axis", 1) % values.dim()
    is_by_unit = axis == (0 if units_first else values.dim() - 1)
    return scale.reshape(-1) if scale.numel() == 1 or is_by_unit else None


def _whole_bias(matcher: Matcher, name: str, scale: Tensor) -> Tensor | None:
    """Return a constant bias in units of `scale`. A quantised bias is a whole number of them."""
    if name in matcher.constants:
        return matcher.constants[name] / scale
    node = matcher.made_by(name, "DequantizeLinear")
    if node is None or not set(node.inputs) <= matcher.constants.keys():
        return None
    values, bias_scale, *zero_point = (matcher.constants[name].float() for name in node.inputs)
    if values.dim() != 1:
        return None
    # A ratio that misses 1 only by rounding would spoil the whole numbers.
    ratio = bias_scale / scale
    return (values - sum(zero_point)) * torch.where((ratio - 1).abs() < 1e-6, 1, ratio)


def _starts_at_zero(matcher: Matcher, quantiser: Node) -> bool:
    """Return whether the least value that a quantiser can give stands for zero."""
    has_zero_point = len(quantiser.inputs) > 2
    if not has_zero_point and not quantiser.attributes.get("output_dtype"):
        return True  # The default is uint8 with a zero point of 0.
    limits = integer_range(quantiser.attributes.get("output_dtype", 0))
    zero_point = matcher.number(quantiser.inputs[2]) if has_zero_point else 0
    return limits is not None and zero_point == limits[0]


def _may_be_negative(matcher: Matcher, node: Node) -> bool:
    """Return whether a node is a layer with weights, or adds a bias or a residual to one.

    Other results that start at zero, such as a variance, do so by their nature.
    """
    if node.operator != "Add":
        return node.operator in _LAYERS and _is_weight(matcher, node.inputs[1])
    for name in node.inputs:
        dequantiser = matcher.made_by(name, "DequantizeLinear")
        quantiser = dequantiser and matcher.made_by(dequantiser.inputs[0], "QuantizeLinear")
        earlier = matcher.producers.get(quantiser.inputs[0] if quantiser else name)
        is_rectified = quantiser is not None and _starts_at_zero(matcher, quantiser)
        if earlier and not is_rectified and earlier.operator in (*_LAYERS, "Add"):
            return True
    return False


def _is_weight(matcher: Matcher, name: str) -> bool:
    dequantiser = matcher.made_by(name, "DequantizeLinear")
    return (dequantiser.inputs[0] if dequantiser else name) in matcher.constants
