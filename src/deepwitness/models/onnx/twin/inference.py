"""Inferring the types of an ONNX model's values."""

import math
from contextlib import suppress

import onnx
from onnx import helper

_LARGEST_SHAPE_CONSTANT = 64
"""Type inference gets the values of constants up to this size, and only the shapes of the rest."""


def inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Return the inferred type of each value, from a copy of the model without its weights."""
    source = model.graph
    graph = onnx.GraphProto(node=source.node, input=source.input, output=source.output)
    graph.value_info.extend(source.value_info)
    declared = {value.name for value in source.input}
    for tensor in source.initializer:
        if math.prod(tensor.dims) <= _LARGEST_SHAPE_CONSTANT:
            graph.initializer.append(tensor)
        if tensor.name not in declared:
            value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            graph.input.append(value)
    light = helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    with suppress(Exception):  # What the file declares is then all that is known.
        light = onnx.shape_inference.infer_shapes(light)
    return _declared_types(light.graph)


def _declared_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                types |= _declared_types(attribute.g)
    return types
