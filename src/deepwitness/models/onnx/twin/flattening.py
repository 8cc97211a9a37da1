"""Reading an ONNX model into a `Graph` that has only operators which can run in PyTorch.

Such an operator has a *rule*, which is its function in `OPERATORS`. Any other is replaced by its
*expansion* in `EXPANSIONS`, which defines it by other operators, or by the function body that the
standard defines it with. Local functions are inlined.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

import onnx
from onnx import AttributeProto, helper

from deepwitness.models.onnx.twin.definitions import standard_definition
from deepwitness.models.onnx.twin.errors import TwinError, UnsupportedFormError, cannot_run
from deepwitness.models.onnx.twin.graph import Graph, Node
from deepwitness.models.onnx.twin.inference import inferred_types
from deepwitness.models.onnx.twin.registry import EXPANSIONS, OPERATORS, Emit
from deepwitness.models.onnx.twin.stored_tensors import constant_of, stored_tensor

_REFUSED = "refused"
"""The operator of a node that cannot run. It is an error only if an output depends on it."""
_TYPE_ATTRIBUTES = {
    "BitCast": (0, "source"),
    "CastLike": (1, "to"),
    "QuantizeLinear": (2, "output_dtype"),
}
"""The operators that need an operand's ONNX type, which its tensor may not show: the operand's
position, and the attribute that gets the type."""


def flatten(model: onnx.ModelProto, outputs: Sequence[str]) -> Graph:
    """Return the graph that computes these outputs, or raise `TwinError` if it cannot run."""
    graph = _Reader(model).graph(model.graph, _Scope(_opsets(model.opset_import)))
    graph.outputs = list(outputs)
    graph.prune()
    if refused := [node for node in graph.all_nodes() if node.operator == _REFUSED]:
        raise cannot_run(node.attributes["reason"] for node in refused)
    if graph.captured:
        raise TwinError(f"reads {graph.captured[0]} before any node has computed it")
    return graph


@dataclass(frozen=True)
class _Scope:
    """What the names and the attribute references in a graph or a function body stand for."""

    opsets: dict[str, int]
    prefix: str = ""
    """Keeps the names inside one call of a function apart from all others."""
    arguments: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    caller: str = ""

    def rename(self, name: str) -> str:
        return name and self.arguments.get(name, self.prefix + name)


class _Reader:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._numbers = count()
        self._known_types: dict[str, int] = {}
        """The element types that the file states, and that need no inference."""

    def graph(self, proto: onnx.GraphProto, scope: _Scope) -> Graph:
        stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in proto.initializer]
        stored += [(sparse.values.name, sparse) for sparse in proto.sparse_initializer]
        graph = Graph([], [], [scope.rename(value.name) for value in proto.output], {})
        for name, tensor in stored:
            self._add_constant(graph, scope.rename(name), tensor)
        weights = {name for name, _ in stored}
        for value in proto.input:
            if value.name not in weights:
                graph.inputs.append(scope.rename(value.name))
                self._known_types[graph.inputs[-1]] = value.type.tensor_type.elem_type
        self._add_nodes(graph, proto.node, scope)
        graph.prune()
        return graph

    def _add_constant(self, graph: Graph, name: str, stored: Any) -> None:
        try:
            graph.constants[name] = stored_tensor(stored)
        except UnsupportedFormError as error:
            graph.nodes.append(Node(_REFUSED, [], [name], {"reason": f"Constant {error}"}))
        if isinstance(stored, onnx.TensorProto):
            self._known_types[name] = stored.data_type

    def _add_nodes(self, graph: Graph, protos: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        for proto in protos:
            domain = _domain(proto.domain)
            node = Node(
                f"{domain}.{proto.op_type}" if domain else proto.op_type,
                [scope.rename(name) for name in proto.input],
                [scope.rename(name) for name in proto.output],
                name=scope.caller or proto.name or next(iter(proto.output), ""),
                opset=scope.opsets.get(domain, 1),
            )
            attributes = _resolved(proto.attribute, scope)
            try:
                if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                    defaults = {entry.name: entry for entry in function.attribute_proto}
                    self._inline(graph, node, function, defaults | attributes, scope)
                elif node.operator == "Constant":
                    self._add_constant(graph, node.outputs[0], constant_of(*attributes.values()))
                else:
                    self._add_operator(graph, node, attributes, scope)
            except UnsupportedFormError as error:
                reason = f"{node.operator} {error}".strip()
                graph.nodes.append(Node(_REFUSED, node.inputs, node.outputs, {"reason": reason}))

    def _add_operator(
        self, graph: Graph, node: Node, attributes: dict[str, AttributeProto], scope: _Scope
    ) -> None:
        if node.operator.startswith(("Random", "Bernoulli", "Multinomial")):
            raise UnsupportedFormError("(it is random)")
        try:
            if node.operator not in OPERATORS and node.operator not in EXPANSIONS:
                raise UnsupportedFormError
            values = {_snake_case(key): self._value(a, scope) for key, a in attributes.items()}
            self._add(graph, replace(node, attributes=values))
        except UnsupportedFormError:
            definition = standard_definition(node, attributes, self._type_of)
            if definition is None:
                raise
            self._inline(graph, node, *definition, scope)

    def _add(self, graph: Graph, node: Node) -> None:
        """Add a node that has a rule or an expansion."""
        while node.inputs and not node.inputs[-1]:
            node.inputs = node.inputs[:-1]
        expands = node.operator in EXPANSIONS
        rule = (EXPANSIONS if expands else OPERATORS)[node.operator]
        if unknown := rule.unknown(node.attributes):
            raise UnsupportedFormError(f"with the attribute {unknown[0]}")
        if not rule.takes(len(node.inputs) + expands):  # An expansion takes an `Emit` first.
            raise UnsupportedFormError(f"with {len(node.inputs)} operands")
        if not expands:
            position, attribute = _TYPE_ATTRIBUTES.get(node.operator, (len(node.inputs), ""))
            if position < len(node.inputs) and not node.attributes.get(attribute):
                node.attributes[attribute] = self._element_type(node.inputs[position])
            graph.nodes.append(node)
            return
        operands = [name or None for name in node.inputs]
        emitted = Graph([], [], [], {})
        results = rule.function(self._emitter(emitted, node), *operands, **node.attributes)
        results = [results] if isinstance(results, str) else list(results)
        for position, name in enumerate(node.outputs):
            if name and (position >= len(results) or results[position] is None):
                raise UnsupportedFormError(f"with its output number {position + 1}")
        final = {result: name for result, name in zip(results, node.outputs, strict=False) if name}
        for part in emitted.nodes:
            part.inputs = [final.get(name, name) for name in part.inputs]
            part.outputs = [final.get(name, name) for name in part.outputs]
        graph.nodes += emitted.nodes

    def _emitter(self, graph: Graph, expanded: Node) -> Emit:
        def add(
            operator: str, inputs: list[str], results: int, attributes: dict[str, Any]
        ) -> list[str]:
            outputs = [f"{expanded.name}#{next(self._numbers)}" for _ in range(results)]
            opset = onnx.defs.onnx_opset_version()
            self._add(graph, Node(operator, inputs, outputs, attributes, expanded.name, opset))
            return outputs

        return Emit(add, self._element_type)

    def _inline(
        self,
        graph: Graph,
        call: Node,
        function: onnx.FunctionProto,
        attributes: dict[str, AttributeProto],
        outer: _Scope,
    ) -> None:
        arguments = dict.fromkeys(function.input, "")
        arguments.update(zip(function.input, call.inputs, strict=False))
        scope = _Scope(
            outer.opsets | _opsets(function.opset_import),
            f"{call.name}#{next(self._numbers)}/",
            arguments,
            attributes,
            call.name,
        )
        self._add_nodes(graph, function.node, scope)
        for name, result in zip(call.outputs, function.output, strict=False):
            if name:
                graph.nodes.append(Node("Identity", [scope.rename(result)], [name], name=call.name))

    def _value(self, attribute: AttributeProto, scope: _Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.GRAPH:
            return self.graph(value, scope)
        if attribute.type == AttributeProto.TENSOR:
            return stored_tensor(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _element_type(self, name: str) -> int:
        """Return the ONNX type of a value's elements, or 0 if only a run can show it."""
        if name in self._known_types:
            return self._known_types[name]
        return int(self._type_of(name).tensor_type.elem_type)

    def _type_of(self, name: str) -> onnx.TypeProto:
        return self._types.get(name, onnx.TypeProto())

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        return inferred_types(self._model)


def _resolved(attributes: Iterable[AttributeProto], scope: _Scope) -> dict[str, AttributeProto]:
    """Return a node's attributes, with the caller's in place of references to them."""
    found = {
        entry.name: scope.attributes.get(entry.ref_attr_name) if entry.ref_attr_name else entry
        for entry in attributes
    }
    return {name: entry for name, entry in found.items() if entry is not None}


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
