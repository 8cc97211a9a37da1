"""The rules for the ONNX operators that only the graph for proofs has.

That graph holds integers and truth values as floats. So the rules keep track of which tensors
those are, and refuse arithmetic on them that would differ from a float's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from deepwitness.core.arrays import Array
from deepwitness.graph.ops import elementary, steps
from deepwitness.graph.proof_builder import ProofBuilder
from deepwitness.graph.wiring import UnsupportedError, Value
from deepwitness.models.onnx.operators import MOVES, OPERATORS, Call
from deepwitness.models.onnx.session import Session

_FUNCTIONS = {
    "Ceil": steps.CEILING,
    "Cos": elementary.COSINE,
    "Exp": elementary.EXPONENTIAL,
    "Floor": steps.FLOOR,
    "Reciprocal": elementary.RECIPROCAL,
    "Round": steps.ROUND,
    "Sign": steps.SIGN,
    "Sin": elementary.SINE,
    "Sqrt": elementary.SQUARE_ROOT,
}
_ARITHMETIC: dict[str, Callable[..., Value]] = {
    "Abs": ProofBuilder.absolute,
    "Max": lambda builder, *values: builder.extremum(values, largest=True),
    "Min": lambda builder, *values: builder.extremum(values, largest=False),
    "Pow": ProofBuilder.power,
}
_LOGIC: dict[str, Callable[..., Value]] = {
    "And": lambda builder, a, b: builder.at_least(2, a, b),
    "Greater": ProofBuilder.greater,
    "GreaterOrEqual": lambda builder, a, b: builder.negation(builder.greater(b, a)),
    "Less": lambda builder, a, b: builder.greater(b, a),
    "LessOrEqual": lambda builder, a, b: builder.negation(builder.greater(a, b)),
    "Not": ProofBuilder.negation,
    "Or": lambda builder, a, b: builder.at_least(1, a, b),
}
_RESHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_MOVING = {*_RESHAPING, *MOVES, "Transpose"}
_KEEPING_WHOLE = {"Add", "Concat", "Mul", "Neg", "ReduceSum", "Sub", "Where"}
"""These operators give the same on integers as on floats, as long as the results are small."""
_ON_INTEGERS = {*_MOVING, *_KEEPING_WHOLE, *_LOGIC, "ArgMax", "Cast", "Equal", "OneHot", "Shape"}
_HELD_TYPES = {"bool", "int32", "int64", "float32", "float64"}
"""The graph's floats can stand for these types. Narrower ones wrap around, or round coarsely."""
_OTHERS = {
    *("ArgMax", "ConvTranspose", "Equal", "LayerNormalization"),
    *("OneHot", "ReduceMin", "Resize", "Upsample"),
}
PROOF_OPERATORS = {*_FUNCTIONS, *_ARITHMETIC, *_LOGIC, *_OTHERS}


class ProofRules:
    """Converts the nodes of one model, in execution order."""

    def __init__(self, builder: ProofBuilder) -> None:
        self._builder = builder
        self._whole: set[str] = set()
        """The names of the computed tensors that hold integers or truth values."""

    def convert(
        self,
        node: onnx.NodeProto,
        call: Call,
        operands: list[Any],
        ordinary: Callable[[list[Any]], list[Any]],
    ) -> list[Any]:
        """Return a node's results. `ordinary` converts it by the rules that every graph has."""
        name, builder = node.op_type, self._builder
        first = int(name == "Where")  # A condition does not decide the result's type.
        whole = not self._whole.isdisjoint(node.input[first:])
        if name == "Where" and not isinstance(operands[1], Value):
            whole |= np.asarray(operands[1]).dtype.kind != "f"
        if whole and name not in _ON_INTEGERS:
            raise UnsupportedError("on integers")
        has_type_of_constant = name in ("OneHot", "Where") and not isinstance(operands[2], Value)
        if has_type_of_constant and operands[2].dtype.name not in _HELD_TYPES:
            raise UnsupportedError(f"of {operands[2].dtype.name}")
        if name not in (*_RESHAPING, "Dropout", "Log", "Shape"):
            operands = [builder.unlinked(operand) for operand in operands]
        result = self._result(node, call, operands, whole)
        results = ordinary(operands) if result is None else [result]
        if whole and name in _KEEPING_WHOLE:
            results = [builder.activation(results[0], steps.WHOLE)]
        if (
            name in (*_LOGIC, "ArgMax", "Equal")
            or (whole and name in _MOVING | _KEEPING_WHOLE)
            or (name == "Cast" and call.get("to") not in (TensorProto.FLOAT, TensorProto.DOUBLE))
            or (name == "OneHot" and operands[2].dtype.kind != "f")
        ):
            self._whole.update(node.output)
        return results

    def _result(
        self, node: onnx.NodeProto, call: Call, operands: list[Any], whole: bool
    ) -> Value | None:
        """Return a node's result, or None if the ordinary rules give it."""
        name, builder, x = node.op_type, self._builder, operands[0]
        if name in _FUNCTIONS:
            return builder.activation(x, _FUNCTIONS[name])
        if name in _ARITHMETIC or name in _LOGIC:
            return (_ARITHMETIC | _LOGIC)[name](builder, *operands)
        match name:
            case "ArgMax" if call.get("select_last_index"):
                raise UnsupportedError("that selects the last index")
            case "ArgMax":
                return builder.argmax(x, call.get("axis", 0), bool(call.get("keepdims", 1)))
            case "Cast":
                return _cast(builder, x, call.get("to"), whole)
            case "ConvTranspose":
                return _conv_transpose(builder, call, *operands)
            case "Equal":
                return builder.equal(x, operands[1], whole)
            case "LayerNormalization" if call.get("stash_type", 1) != 1 or any(node.output[1:]):
                raise UnsupportedError("with further outputs, or in another type")
            case "LayerNormalization":
                gain, bias, *_ = *operands[1:], None
                axis, epsilon = call.get("axis", -1), call.get("epsilon", 1e-5)
                return builder.layer_norm(x, axis, gain, bias, epsilon)
            case "MaxPool" if call.get("auto_pad", b"").startswith(b"SAME"):
                # ONNX Runtime leaves the dilation out of the padding, and the standard does not.
                if max(call.get("dilations", [1])) > 1:
                    raise UnsupportedError("with dilation and automatic padding")
            case "OneHot" if not whole:
                raise UnsupportedError("of floats")
            case "OneHot":
                return _one_hot(builder, call, *operands)
            case "Pad" if call.get("mode", b"constant") != b"constant":
                return builder.move(x, _in_runtime(node, call, operands))
            case "ReduceMin":
                largest = OPERATORS["ReduceMax"](call, builder.scale(x, -1.0), *operands[1:])
                return builder.scale(largest, -1.0)
            case "Resize" | "Upsample":
                if call.get("coordinate_transformation_mode") == b"tf_crop_and_resize":
                    raise UnsupportedError("that crops")
                copies = call.get("mode", b"nearest") == b"nearest"
                resize = builder.move if copies else builder.resample
                return resize(x, _in_runtime(node, call, operands))
            case "Softmax" | "LogSoftmax":
                return _softmax(builder, call, x, "softmax" if name == "Softmax" else "log_softmax")
        return None


def _cast(builder: ProofBuilder, x: Value, to: int, whole: bool) -> Value | None:
    if to in (TensorProto.INT32, TensorProto.INT64):
        return x if whole else builder.activation(x, steps.TO_INTEGER)
    if to == TensorProto.BOOL:
        return builder.greater(builder.absolute(x), 0.5 if whole else 0.0)
    return None


def _conv_transpose(
    builder: ProofBuilder, call: Call, x: Value, weight: Any, bias: Any = None
) -> Value:
    if call.get("output_shape") or call.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        raise UnsupportedError("with automatic padding")
    kernel, extra = call.kernel(x, weight.shape[2:]), call.get("output_padding", [])
    return builder.transposed_convolution(x, weight, bias, kernel, call.get("group", 1), extra)


def _one_hot(builder: ProofBuilder, call: Call, x: Value, depth: Any, values: Any) -> Value:
    count = int(np.ravel(call.get("depth", None, depth))[0])
    off, on = call.get("values", None, values).astype(np.float64)
    shape = np.expand_dims(np.empty(x.shape, bool), axis := call.get("axis", -1)).shape
    classes = np.arange(count).reshape([-1] + [1] * (len(shape) - 1 - axis % len(shape)))
    # A negative index counts from the end.
    matches = (builder.equal(x.reshaped(shape), classes - end, whole=True) for end in (0, count))
    return builder.scale(builder.at_least(1, *matches), on - off, off)


def _softmax(builder: ProofBuilder, call: Call, x: Value, link: str) -> Value:
    if call.opset >= 13:
        return builder.softmax_along(x, call.get("axis", -1), link)
    rows = OPERATORS["Flatten"](call, x)
    return builder.softmax_along(rows, 1, link).reshaped(x.shape)


def _in_runtime(node: onnx.NodeProto, call: Call, operands: list[Any]) -> Callable[[Array], Array]:
    """Return a node as a function of its first operand, which ONNX Runtime computes."""
    if any(isinstance(operand, Value) for operand in operands[1:]):
        raise UnsupportedError("with settings computed from the input")
    named = dict(zip(node.input[1:], operands[1:], strict=True))
    constants = [numpy_helper.from_array(np.asarray(named[key]), key) for key in named if key]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
        for name in (node.input[0], node.output[0])
    ]
    graph = helper.make_graph([node], node.op_type, ends[0], ends[1], constants)
    opsets = [helper.make_opsetid("", call.opset)]
    version = max(helper.find_min_ir_version_for(opsets), 4)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
    session = Session(node.op_type, model.SerializeToString())
    return lambda values: np.asarray(session.run([node.output[0]], {node.input[0]: values})[0])
