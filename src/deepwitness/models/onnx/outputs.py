"""What an ONNX graph's last nodes say about the meaning of its outputs."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import numpy_helper

_RELABELLING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_KEEPING_ORDER = {"Identity", "Softmax", "LogSoftmax"}


def scores_behind(graph: onnx.GraphProto, label: str) -> str | None:
    """Return the output whose highest score the output `label` names, if there is one."""
    node = _producer(graph, _traced_back(graph, label, _RELABELLING))
    if node is not None and node.op_type == "ArrayFeatureExtractor" and _counts_up(graph, node):
        node = _producer(graph, _traced_back(graph, node.input[1], _RELABELLING))
    if node is None or node.op_type != "ArgMax":
        return None
    if not any(attribute.name == "axis" and attribute.i in (1, -1) for attribute in node.attribute):
        return None
    logits = _traced_back(graph, node.input[0], _KEEPING_ORDER)
    names = (output.name for output in graph.output)
    scores = (name for name in names if _traced_back(graph, name, _KEEPING_ORDER) == logits)
    return next(scores, None)


def is_top_k(graph: onnx.GraphProto, output: str) -> bool:
    """Return whether an output holds the values or indices of a TopK node."""
    node = _producer(graph, _traced_back(graph, output, {*_RELABELLING, *_KEEPING_ORDER, "Exp"}))
    return node is not None and node.op_type == "TopK"


def _producer(graph: onnx.GraphProto, name: str) -> onnx.NodeProto | None:
    return next((node for node in graph.node if name in node.output), None)


def _traced_back(graph: onnx.GraphProto, name: str, operators: Collection[str]) -> str:
    """Return the value from which only these operators lead to the value `name`."""
    for node in reversed(graph.node):
        if name in node.output and node.op_type in operators and node.input:
            name = node.input[0]
    return name


def _counts_up(graph: onnx.GraphProto, lookup: onnx.NodeProto) -> bool:
    """Return whether skl2onnx's table of classes is 0, 1, 2, ..., and so changes no label."""
    table = next((tensor for tensor in graph.initializer if tensor.name == lookup.input[0]), None)
    if table is None:
        return False
    classes = numpy_helper.to_array(table)
    return classes.dtype.kind == "i" and np.array_equal(classes, np.arange(classes.size))
