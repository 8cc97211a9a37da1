"""Translating a TFLite model to an ONNX graph, which gives it gradients, neurons and proofs.

The graph computes with real numbers. Where TFLite has a quantised tensor, the graph rounds to that
tensor's values with QuantizeLinear and DequantizeLinear. LiteRT itself supplies every shape, and
the value of everything that does not depend on the input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.graph.wiring import UnsupportedError
from deepwitness.models.onnx.importer import nodes_needed_for
from deepwitness.models.source import ViewError
from deepwitness.models.tflite.layers import FUSED_ACTIVATIONS, LAYERS
from deepwitness.models.tflite.moves import MOVES, RESHAPES
from deepwitness.models.tflite.reader import OMITTED, Network, Operator, TensorInfo
from deepwitness.models.tflite.rules import Call
from deepwitness.models.tflite.session import inner_tensors
from deepwitness.models.tflite.writer import Operand, Value, Writer

RULES = LAYERS | MOVES
OPSET, IR_VERSION = 21, 10
_OF_SHAPES = ("SHAPE", "RANK", "ZEROS_LIKE")
"""The results of these are constant, since they depend only on an operand's shape."""
_NEVER_CONSTANT = (
    *("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL", "READ_VARIABLE"),
    *("IF", "WHILE", "the custom operator"),
)
_RECURRENT = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_ROUNDED_TYPES = ("INT8", "UINT8", "INT16")


@dataclass(frozen=True)
class Step:
    """One tensor that an operator computes."""

    operator: str
    tensor: int
    value: str
    """The name of the ONNX value that has the tensor's stored numbers, in the same order."""
    rounds: bool
    """Whether the operator quantises its result, or its operand."""


@dataclass(frozen=True)
class Translation:
    model: onnx.ModelProto
    """Its inputs and outputs have TFLite's shapes, after an axis that counts the calls."""
    inputs: dict[int, str]
    outputs: dict[int, str]
    """`inputs` and `outputs` give the ONNX name for the index of a tensor."""
    steps: list[Step]


def translate(
    network: Network, outputs: Sequence[int], example: Mapping[int, Array]
) -> Translation:
    """Translate what these tensors depend on, or raise `ViewError` to name what prevents that.

    `example` has the inputs of one call, whose shapes the translation is made for.
    """
    operators = _dependent_operators(network, outputs)
    if unknown := [operator.name for operator in operators if operator.name not in RULES]:
        raise _untranslated(unknown)
    used = {index for each in operators for index in (*each.inputs, *each.outputs)} - {OMITTED}
    readable = [index for index in used if network.tensors[index].data is None]
    try:
        translator = _Translator(network, inner_tensors(network, example, readable))
    except InputError as error:
        raise ViewError(f"cannot be looked into ({first_line(error)})") from None
    inputs = [translator.add_input(index, values) for index, values in example.items()]
    failures = [failure for operator in operators if (failure := translator.add(operator))]
    if failures:
        raise _untranslated(failures)
    if constants := [index for index in outputs if index not in translator.values]:
        raise InputError(
            f"the output {network.tensors[constants[0]].name} of {network.name} does not depend on "
            "its input.\nName another with --output, or convert the model again."
        )
    names = {index: translator.values[index].name for index in outputs}
    results = [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names.values())]
    writer = translator.writer
    whole = helper.make_graph(writer.nodes, "tflite", inputs, results)
    nodes = nodes_needed_for(whole, *names.values())
    needed = {name for node in nodes for name in (*node.input, *node.output)}
    weights = [tensor for tensor in writer.constants if tensor.name in needed]
    graph = helper.make_graph(nodes, "tflite", inputs, results, weights)
    opsets = [helper.make_opsetid("", OPSET)]
    return Translation(
        model=helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION),
        inputs={index: entry.name for index, entry in zip(example, inputs, strict=True)},
        outputs=names,
        steps=[step for step in translator.steps if step.value in needed],
    )


def _dependent_operators(network: Network, outputs: Sequence[int]) -> list[Operator]:
    """Return the operators between the inputs and these outputs. All others make constants."""
    computed, operators = set(network.inputs.values()), []
    for operator in network.operators_for(*outputs):
        depends = computed.intersection(operator.inputs) and operator.name not in _OF_SHAPES
        if depends or operator.name.startswith(_NEVER_CONSTANT):
            computed.update(operator.outputs)
            operators.append(operator)
    return operators


def _untranslated(operators: list[str]) -> ViewError:
    names = ", ".join(dict.fromkeys(operators))
    return ViewError(f"uses TFLite operators that only LiteRT can run: {names}")


class _Translator:
    def __init__(self, network: Network, seen: dict[int, Array]) -> None:
        """`seen` has the tensors of one call in LiteRT, except for the stored constants."""
        self._tensors, self._seen = network.tensors, seen
        self.writer = Writer()
        self.values: dict[int, Value] = {}
        self.steps: list[Step] = []

    def add_input(self, index: int, example: Array) -> onnx.ValueInfoProto:
        tensor, value = self._tensors[index], Value(f"input {index}", example.shape)
        self.writer.source = tensor.name
        self.values[index] = self._rounded(value, "input", index) if tensor.step else value
        element_type = helper.np_dtype_to_tensor_dtype(tensor.real(example).dtype)
        return helper.make_tensor_value_info(value.name, element_type, ["calls", *example.shape])

    def add(self, operator: Operator) -> str | None:
        """Add an operator's nodes. If that fails, return words for the operator and the reason."""
        results = [self._seen[index] for index in operator.outputs]
        first = self._tensors[operator.outputs[0]]
        # The converter joins the names of all the layers that it has fused into one operator.
        self.writer.source = first.name.split(";")[0] or f"{operator.name} {operator.outputs[0]}"
        shapes = [result.shape for result in results]
        call = Call(self.writer, operator.options, shapes, first.real(results[0]).dtype)
        try:
            made = RULES[operator.name](call, *map(self._operand, operator.inputs))
            values = made if isinstance(made, list) else [made]
            for index, value, shape in zip(operator.outputs, values, shapes, strict=True):
                self._finish(call, operator, index, self.writer.reshape(value, shape))
        except (
            UnsupportedError,
            ArithmeticError,
            AttributeError,
            LookupError,
            ValueError,
        ) as error:
            # The operators that follow are still tried, so that all the obstacles are named.
            for index, shape in zip(operator.outputs, shapes, strict=True):
                self.values[index] = Value("untranslated", shape)
            reason = error if isinstance(error, UnsupportedError) else "with these operands"
            return f"{operator.name} {reason}"
        return None

    def _finish(self, call: Call, operator: Operator, index: int, value: Value) -> None:
        """Apply an operator's fused activation and its rounding to one of its results."""
        tensor = self._tensors[index]
        if activation := _activation(call, operator, tensor):
            activated = RULES[activation](call, value)
            assert isinstance(activated, Value)
            value = activated
        operands = [self._tensors[each] for each in operator.inputs if each != OMITTED]
        if operator.name in RESHAPES or operator.name == "DEQUANTIZE":
            self.values[index] = value  # It holds the same numbers.
        elif tensor.is_quantised:
            self.values[index] = self._rounded(value, operator.name, index)
        else:
            # With integer weights and a float result, LiteRT quantises the operand as it runs.
            is_dynamic = any(operand.is_quantised for operand in operands)
            self.steps.append(Step(operator.name, index, _unshaped(value), is_dynamic))
            self.values[index] = value

    def _rounded(self, value: Value, operator: str, index: int) -> Value:
        tensor = self._tensors[index]
        if tensor.type_name not in _ROUNDED_TYPES or len(tensor.scales) > 1:
            raise UnsupportedError(f"with a tensor that is quantised as {tensor.type_name}")
        scale, zero_point = tensor.scales[0], tensor.zero_points[0].astype(tensor.dtype)
        stored = self.writer.elementwise("QuantizeLinear", value, scale, zero_point)
        self.steps.append(Step(operator, index, _unshaped(stored), rounds=True))
        return self.writer.elementwise("DequantizeLinear", stored, scale, zero_point)

    def _operand(self, index: int) -> Operand | None:
        if index == OMITTED:
            return None
        if index in self.values:
            return self.values[index]
        tensor = self._tensors[index]
        if tensor.is_variable:
            return None  # A session resets every state to zero.
        values = self._seen[index] if tensor.data is None else tensor.constant()
        if values is None:
            raise UnsupportedError(f"with sparse, blockwise or {tensor.type_name} weights")
        real = tensor.real(values)
        return real.astype(np.float32) if real.dtype == np.float16 else real


def _unshaped(value: Value) -> str:
    """Return the ONNX name of a value from before any reshapes."""
    return (value.origin or value).name


def _activation(call: Call, operator: Operator, result: TensorInfo) -> str | None:
    """Return the activation that is fused into an operator, if there is one."""
    fused = 0 if operator.name == _RECURRENT else call.get("fusedActivationFunction")
    if fused and fused not in FUSED_ACTIVATIONS:
        raise UnsupportedError("with a fused sign bit")
    # The old converter drops a ReLU that the range of uint8 implies. Its neurons are still there.
    starts_at_zero = result.type_name == "UINT8" and result.step and not result.zero_points[0]
    implied = "RELU" if starts_at_zero and operator.name.endswith("CONV_2D") else None
    return FUSED_ACTIVATIONS.get(fused, implied)
