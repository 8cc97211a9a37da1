"""The function bodies with which the ONNX standard defines some operators by others."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper

from deepwitness.models.onnx.twin.graph import Node


def standard_definition(
    node: Node, attributes: dict[str, AttributeProto], type_of: Callable[[str], onnx.TypeProto]
) -> tuple[onnx.FunctionProto, dict[str, AttributeProto]] | None:
    """Return a node's function body and its attributes with the defaults, or None without one."""
    domain, _, operator = node.operator.rpartition(".")
    try:
        schema: Any = onnx.defs.get_schema(operator, node.opset, domain)
    except onnx.defs.SchemaError:
        return None
    if set(attributes) - set(schema.attributes):
        return None
    defaults = {key: a.default_value for key, a in schema.attributes.items()}
    attributes = {key: value for key, value in defaults.items() if value.type} | attributes
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, node.opset)
        body = schema.get_function_with_opset_version(version)
    elif schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
        call = helper.make_node(operator, node.inputs, node.outputs, domain=domain)
        for key, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = key
        types = [type_of(name) for name in node.inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [t.SerializeToString() for t in types]
            )
        except (RuntimeError, ValueError):
            return None
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    return (function, attributes) if function.node else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
