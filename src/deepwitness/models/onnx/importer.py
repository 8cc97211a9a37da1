"""Importing an ONNX graph into deepwitness's own graph of operators, on which proofs work.

The nodes are visited in order. Whatever does not depend on the input is folded to a constant.
So is what an exact operator makes of the *context*, the model's other inputs. Arithmetic on the
context is added to the graph, because only the graph bounds its rounding.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from deepwitness.core.errors import InputError, first_line
from deepwitness.graph.builder import Builder
from deepwitness.graph.ops.rounding import FLOAT32, adds_exactly
from deepwitness.graph.proof_builder import ProofBuilder
from deepwitness.graph.wiring import UnsupportedError, Value
from deepwitness.models.onnx.operators import ACTIVATIONS, MOVES, OPERATORS, Call
from deepwitness.models.onnx.proof_operators import PROOF_OPERATORS, ProofRules
from deepwitness.models.source import ViewError, lacking

_STANDARD = ("", "ai.onnx")
_KNOWN = {*OPERATORS, *ACTIVATIONS, *MOVES}
_RANDOM = {
    *("Bernoulli", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}
_REARRANGING = {*MOVES, "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
"""The operators that do the same to integers as to floats."""
_EXACT = {
    *_REARRANGING,
    *("Cast", "CastLike", "Concat", "ConstantOfShape", "GatherElements", "GatherND"),
    *("Clip", "Max", "Min", "OneHot", "Where"),
}
"""The operators that only pick, move or cast values, and so give the same in every runtime."""


def import_onnx(
    model: onnx.ModelProto, output: str, builder: Builder, values: dict[str, Any], batch: int
) -> Value:
    """Add the nodes that lead to an output.

    `values` holds each input by its name: a `Value` for the one that varies, and arrays for the
    context. `batch` is the batch size that the file's constant shapes assume.
    """
    (varied,) = (name for name, value in values.items() if isinstance(value, Value))
    nodes, context = nodes_needed_for(model.graph, output), set(values) - {varied}
    proof_rules = ProofRules(builder) if isinstance(builder, ProofBuilder) else None
    known = _KNOWN | PROOF_OPERATORS if proof_rules else _KNOWN
    unsupported = _unsupported_operators(nodes, {varied}, known)
    for node in integer_consumers(model.graph, varied, output):
        if node.op_type not in ("Cast", "Shape"):
            unsupported[f"{operator_name(node)} on integers"] = None
    opsets = {entry.domain.replace("ai.onnx", ""): entry.version for entry in model.opset_import}
    if _multiplies_by_quantised_weights(nodes):
        builder.low_precision = "8-bit arithmetic"
    location = "its weights"
    try:
        weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        values = weights | values
        for node in nodes:
            builder.source = node.name or node.output[0]
            location = f"{node.op_type} node {builder.source}"
            if unsupported and not all(key in values for key in node.input if key):
                continue
            operands = [values[key] if key else None for key in node.input]
            if _is_random(node, operands):
                unsupported[f"{node.op_type}, which is random"] = None
                continue
            if not any(isinstance(operand, Value) for operand in operands):
                results = _fold(node, operands, opsets)
                reads_context = not context.isdisjoint(node.input)
                if not reads_context or _is_exact(node, operands, results):
                    values |= zip(node.output, results, strict=False)
                    context.update(filter(None, node.output) if reads_context else ())
                    continue
                for index, key in enumerate(node.input):
                    if key in context and _is_float(operands[index]):
                        operands[index] = _context_value(builder, operands[index])
            if operator_name(node) not in known:
                unsupported[operator_name(node)] = None
                continue
            call = Call(builder, attributes(node), opsets[""], batch)
            convert = partial(_convert, node, call, opsets=opsets)
            if proof_rules:
                convert = partial(proof_rules.convert, node, call, ordinary=convert)
            try:
                values |= zip(node.output, convert(operands), strict=False)
            except UnsupportedError as error:
                unsupported[f"{node.op_type} {error}"] = None
    except InputError:
        raise
    except Exception as error:  # An odd node can fail in any way, in any of three libraries.
        if not unsupported:
            raise ViewError(f"cannot be imported at {location} ({first_line(error)})") from None
    if unsupported:
        raise lacking(unsupported)
    result = values.get(output)
    if not isinstance(result, Value):
        raise InputError(
            f"the model's output {output} does not depend on its input.\nExport it again."
        )
    return result


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def nodes_needed_for(graph: onnx.GraphProto, *outputs: str) -> list[onnx.NodeProto]:
    """Return the nodes that these outputs depend on, in execution order."""
    names, nodes = set(outputs), []
    for node in reversed(graph.node):
        if names.intersection(node.output):
            names.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def integer_consumers(graph: onnx.GraphProto, varied: str, output: str) -> list[onnx.NodeProto]:
    """Return the nodes that compute with the `varied` input while it is still an integer."""
    integers = {
        value.name
        for value in graph.input
        if value.name == varied and _is_integer(value.type.tensor_type.elem_type)
    }
    consumers = []
    for node in nodes_needed_for(graph, output):
        if not integers.intersection(node.input):
            continue
        rearranges = node.op_type in _REARRANGING and integers.isdisjoint(node.input[1:])
        if rearranges or (node.op_type == "Cast" and _is_integer(attributes(node)["to"])):
            integers.update(node.output)
        else:
            consumers.append(node)
    return consumers


def _is_integer(element_type: int) -> bool:
    return "INT" in onnx.TensorProto.DataType.Name(element_type)


def _context_value(builder: Builder, values: Any) -> Value:
    """Return floats of the context as a value, to be computed with in their own type."""
    if values.dtype == np.float32:
        builder.roundoff = FLOAT32
    elif values.dtype != np.float64:
        builder.low_precision = values.dtype.name
    return builder.constant(values)


def _multiplies_by_quantised_weights(nodes: list[onnx.NodeProto]) -> bool:
    """Return whether a matrix product takes dequantised weights.

    ONNX Runtime fuses the two, and then rounds the product's other operand to 8 bits too.
    """
    dequantised: set[str] = set()
    for node in nodes:
        reads_them = not dequantised.isdisjoint(node.input)
        if reads_them and node.op_type in ("Gemm", "MatMul"):
            return True
        if node.op_type == "DequantizeLinear" or (reads_them and node.op_type in _EXACT):
            dequantised.update(node.output)
    return False


def _is_exact(node: onnx.NodeProto, operands: list[Any], results: list[Any]) -> bool:
    """Return whether a node on constant operands gives these results in every runtime."""
    if node.op_type in _EXACT or not any(map(_is_float, results)):
        return True
    is_sum = node.op_type == "ReduceSum" and operands[0].dtype in (np.float32, np.float64)
    return is_sum and adds_exactly(operands[0])


def _is_float(values: Any) -> bool:
    return np.asarray(values).dtype.kind not in "biuOU"


def _is_random(node: onnx.NodeProto, operands: list[Any]) -> bool:
    """Return whether a node draws random numbers, so that it must never be folded to one draw."""
    training = node.op_type == "Dropout" and len(operands) > 2 and bool(operands[2])
    return training or node.op_type in _RANDOM


def _unsupported_operators(
    nodes: list[onnx.NodeProto], computed: set[str], known: set[str]
) -> dict[str, None]:
    """Return the operators that depend on the input and have no rule, as an ordered set."""
    unsupported: dict[str, None] = {}
    for node in nodes:
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if (computed.intersection(node.input) or has_subgraph) and node.op_type != "Shape":
            computed.update(filter(None, node.output))
            if operator_name(node) not in known | _RANDOM:
                unsupported[operator_name(node)] = None
    return unsupported


def _convert(
    node: onnx.NodeProto, call: Call, operands: list[Any], opsets: dict[str, int]
) -> list[Any]:
    if node.op_type in OPERATORS:
        return [OPERATORS[node.op_type](call, *operands)]
    if has_constant_first(node, isinstance(operands[0], Value)):
        operands = operands[::-1]
    first, *others = operands
    if not isinstance(first, Value) or any(isinstance(other, Value) for other in others):
        raise UnsupportedError("of two computed tensors")
    if node.op_type in ACTIVATIONS:
        return [call.builder.activation(first, ACTIVATIONS[node.op_type](call.attributes, *others))]
    # Running the operator on the positions of the values shows where it moves each.
    moved = _fold(node, [first.numbered, *others], opsets)
    return [call.builder.select(first, np.asarray(indices)) for indices in moved]


def has_constant_first(node: onnx.NodeProto, first_is_computed: bool) -> bool:
    """Return whether a node is a `Max` or `Min` whose operands must be swapped."""
    return node.op_type in ("Max", "Min") and not first_is_computed


def _fold(node: onnx.NodeProto, operands: list[Any], opsets: dict[str, int]) -> list[Any]:
    """Compute a node's outputs from constant operands."""
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return [numpy_helper.to_array(node.attribute[0].t)]
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models do without.

    feed = {key: operand for key, operand in zip(node.input, operands, strict=True) if key}
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    function = onnx.helper.make_function("fold", "fold", [*feed], [*node.output], [node], imports)
    return list(ReferenceEvaluator(function).run(None, feed, attributes={}))
