"""What an ONNX graph's nodes say about the meaning and precision of its outputs and its input."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from deepwitness.models.onnx.importer import nodes_needed_for
from deepwitness.models.outputs import scores_note, unknown_output
from deepwitness.models.quantised_inputs import QuantisedRange

_RELABELLING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_REARRANGING = {*_RELABELLING, "Transpose"} - {"Cast"}
_KEEPING_ORDER = {"Identity", "Softmax", "LogSoftmax"}
_CONVERTING = {"QuantizeLinear", "DequantizeLinear"}
_FINAL_ACTIVATIONS = {"Softmax", "LogSoftmax", "Sigmoid"}
_INTERPOLATING = {"Resize", "Upsample"}
_SELECTING = {"Concat", "Gather", "MaxPool", "Pad", "Slice", "Split"}
_KEEPING_TYPE = _INTERPOLATING | _REARRANGING | _SELECTING
"""Quantisation tools let these operators work on the integers as they are."""


class ChosenOutput(NamedTuple):
    value: onnx.ValueInfoProto
    label: str | None
    """The output that holds the label, where the scores were taken in its place."""
    notes: list[str]


def choose_output(model: str, graph: onnx.GraphProto, wanted: str | None) -> ChosenOutput:
    """Return the output with this name or index, or else the likeliest to hold the scores."""
    outputs = {value.name: value for value in graph.output}
    names = list(outputs)
    if wanted is not None or len(names) == 1:
        by_index_or_name = {str(index): outputs[name] for index, name in enumerate(names)} | outputs
        wanted = wanted or names[0]
        if wanted not in by_index_or_name:
            raise unknown_output(model, wanted, names)
        return ChosenOutput(by_index_or_name[wanted], None, [])
    # Features that a further layer turns into another output are not the scores.
    layers = [node.output[0] for node in graph.node if node.op_type in ("Gemm", "MatMul")]
    read = {key for node in nodes_needed_for(graph, *layers) for key in node.input}
    name = next((name for name in names if name not in read), names[0])
    if scores := scores_behind(graph, name):
        return ChosenOutput(outputs[scores], name, [scores_note(scores, name)])
    note = f"Of the model's outputs, {name} is taken; --output picks another."
    return ChosenOutput(outputs[name], None, [note])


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


def logits_behind(graph: onnx.GraphProto, output: str) -> str:
    """Return what enters the softmax or sigmoid that an output comes from, or else the output."""
    node = _producer(graph, _traced_back(graph, output, {*_RELABELLING, *_CONVERTING, "ZipMap"}))
    if node is None or node.op_type.removeprefix("QLinear") not in _FINAL_ACTIVATIONS:
        return output
    return _traced_back(graph, node.input[0], {"Identity"})


def quantisation_step(graph: onnx.GraphProto, name: str) -> float | None:
    """Return the distance between neighbouring values of a tensor, if it is quantised."""
    name = _traced_back(graph, name, _RELABELLING)
    node = _producer(graph, name)
    if node is None or node.op_type != "DequantizeLinear":
        readers = (node for node in graph.node if node.input[:1] == [name])
        node = next((reader for reader in readers if reader.op_type.startswith("QLinear")), None)
    if node is None:
        return 1.0 if name in quantised_values(graph) else None
    scale = next((tensor for tensor in graph.initializer if tensor.name == node.input[1]), None)
    return None if scale is None else float(numpy_helper.to_array(scale).max())


def input_quantisation(graph: onnx.GraphProto, name: str) -> QuantisedRange | None:
    """Return the range to which a graph quantises an input before it computes with it."""
    names, quantisers = {name}, set()
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if not names.intersection(node.input) or node.op_type == "Shape":
            continue
        if node.op_type in _REARRANGING:
            names.update(node.output)
            continue
        if node.op_type != "QuantizeLinear" or not constants.keys() >= set(node.input[1:]):
            return None
        scale, *zero_point = (numpy_helper.to_array(constants[key]) for key in node.input[1:])
        if scale.size != 1 or not zero_point or zero_point[0].dtype.kind not in "iu":
            return None
        quantisers.add((float(scale.item()), int(zero_point[0].item()), zero_point[0].dtype))
    if len(quantisers) != 1:
        return None
    return QuantisedRange(*quantisers.pop(), may_be_symmetric=True)


def quantised_values(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the values that the graph computes and then rounds to integers."""
    weights = {tensor.name for tensor in graph.initializer}
    rounded: list[str] = []
    integers: set[str] = set()
    for node in graph.node:
        if weights.issuperset(node.input):
            continue
        keeps_integers = node.op_type in _KEEPING_TYPE and node.input[0] in integers
        if _quantises(node) or (keeps_integers and node.op_type in _INTERPOLATING):
            rounded.append(node.output[0])
        if _quantises(node) or keeps_integers:
            integers.update(node.output if node.op_type == "Split" else node.output[:1])
    return rounded


def _quantises(node: onnx.NodeProto) -> bool:
    if node.op_type == "QGemm":
        # It gives floats unless its operands from number 7 on say how to quantise its result.
        return bool(node.input[7:])
    return node.op_type.endswith("QuantizeLinear") or node.op_type.startswith("QLinear")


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
