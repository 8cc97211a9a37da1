"""Rewriting the convolutions that ONNX Runtime's full optimisation saves, so PyTorch can run them.

In the runtime's NCHWc layout, channels are grouped in blocks as wide as the processor's vectors,
and zeros fill the last block. The rewritten model has plain feature maps without that padding,
which would count as neurons. The *twin*, the model's copy in PyTorch, is built from it.
"""

import functools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deepwitness.core.arrays import Array
from deepwitness.models.onnx.session import Session

_DOMAIN = "com.microsoft.nchwc"


def without_blocks(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that computes the same in the plain layout. It may be the same object."""
    if not any(node.domain == _DOMAIN for node in model.graph.node):
        return model
    plain = onnx.ModelProto()
    plain.CopyFrom(model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    blocked: set[str] = set()
    for node in plain.graph.node:
        is_nchwc = node.domain == _DOMAIN
        reads_blocks = not blocked.isdisjoint(node.input)
        if (is_nchwc or reads_blocks) and node.op_type != "ReorderOutput":
            blocked.update(node.output)
        if is_nchwc:
            _rewrite(node, weights, plain.graph)
        elif reads_blocks and node.op_type == "Reshape":
            # It gives the blocks an axis of their own, or takes that away, around a broadcast.
            _replace_with(node, "Identity", node.input[:1])
    return plain


def _rewrite(
    node: onnx.NodeProto, weights: dict[str, onnx.TensorProto], graph: onnx.GraphProto
) -> None:
    attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    inputs = list(node.input)

    def constant(values: Array, role: str) -> str:
        graph.initializer.append(numpy_helper.from_array(values, f"{node.output[0]}#{role}"))
        return str(graph.initializer[-1].name)

    if node.op_type == "Conv":
        if not _has_readable_filters(inputs, weights):
            return  # The twin then refuses the node by name.
        filters = _plain_filters(numpy_helper.to_array(weights[inputs[1]]))
        has_bias = any(inputs[2:3])
        bias = numpy_helper.to_array(weights[inputs[2]]) if has_bias else 0 * filters[:, 0, 0, 0]
        groups = attributes.get("group", 1)
        if groups in (1, len(filters)):  # Other groups fill whole blocks.
            out_channels = _unpadded(filters.any((1, 2, 3)) | (bias != 0))
            in_channels = _unpadded(np.abs(filters).sum((0, 2, 3)) > 0)
            filters, bias = filters[:out_channels, :in_channels], bias[:out_channels]
            attributes["group"] = min(groups, out_channels)
        inputs[1:3] = constant(filters, "filters"), constant(bias, "bias")
        _replace_with(node, "FusedConv", inputs, domain="com.microsoft", **attributes)
    elif node.op_type == "Upsample":
        scales = constant(np.array(attributes.pop("scales"), np.float32), "scales")
        defaults = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        _replace_with(node, "Resize", [inputs[0], "", scales], **(defaults | attributes))
    elif node.op_type.startswith("Reorder") and attributes.get("channels_last"):
        order = [0, 3, 1, 2] if node.op_type == "ReorderInput" else [0, 2, 3, 1]
        _replace_with(node, "Transpose", inputs, perm=order)
    elif node.op_type.startswith("Reorder"):
        _replace_with(node, "Identity", inputs)
    elif node.op_type.endswith("Pool"):
        node.domain = ""


def _replace_with(
    node: onnx.NodeProto, operator: str, inputs: list[str], **attributes: Any
) -> None:
    node.CopyFrom(helper.make_node(operator, inputs, node.output, node.name, **attributes))


def _has_readable_filters(inputs: list[str], weights: dict[str, onnx.TensorProto]) -> bool:
    """Return whether a convolution's weights are stored, and in this processor's blocks."""
    if not all(name in weights for name in inputs[1:3] if name):
        return False
    sizes, block = weights[inputs[1]].dims, _block_size()
    return bool(sizes[0] % block == 0 and (sizes[1] < block or sizes[1] % block == 0))


def _plain_filters(stored: Array) -> Array:
    """Return a convolution's filters in the order (outputs, inputs, height, width)."""
    outputs, inputs, height, width = stored.shape
    block = _block_size()
    input_block = 1 if inputs < block else block
    blocks = stored.reshape(outputs // block, -1, height, width, input_block, block)
    return blocks.transpose(0, 5, 1, 4, 2, 3).reshape(outputs, inputs, height, width)


def _unpadded(is_used: Array) -> int:
    """Return the number of channels without the unused ones at the end of the last block."""
    last = int(np.flatnonzero(is_used).max(initial=0))
    return max(last, len(is_used) - _block_size()) + 1


@functools.cache
def _block_size() -> int:
    """Ask ONNX Runtime how far it pads four channels on this processor."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain=_DOMAIN)
    graph = helper.make_graph([node], "blocks", [x], [y])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    session = Session("its blocked layout", model.SerializeToString())
    return int(session.run(["y"], {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1])
