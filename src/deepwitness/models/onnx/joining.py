"""Fitting an ONNX file to the network that a property declares.

A file with several inputs or outputs is *joined*: it gets one flat input, which is cut into the
declared ones, and one flat output. That only moves values, so the numbers stay the file's own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deepwitness.core.errors import InputError
from deepwitness.models.declared_network import REAL, DeclaredNetwork, DeclaredTensor, starts
from deepwitness.models.onnx.file import OnnxFile
from deepwitness.models.source import Source
from deepwitness.models.source_traits import Origin

REMEDY = "Check that the property is for this model."
_TYPES: dict[int, str] = {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.DOUBLE: "float64"}
_PREFIX = "deepwitness/"
"""This keeps the names of the added values apart from the file's own."""
_SLICE_TAKES_INPUTS = 10
"""From this opset on, the ends of a `Slice` are inputs, and no longer attributes."""

_Pairs = list[tuple[DeclaredTensor, onnx.ValueInfoProto]]


@dataclass(frozen=True, kw_only=True)
class _DeclaredOrigin(Origin):
    network: dict[str, Any]
    """A suite stores this with the model's location, so that it is fitted in the same way again."""


def as_declared(source: Source, network: DeclaredNetwork) -> Source:
    """Return a model whose flat inputs and outputs are those of the declared network."""
    fitted = _fitted(source, network)
    fields: dict[str, Any] = vars(source.origin) | {"network": network.describe()}
    fitted.origin = _DeclaredOrigin(**fields)
    return fitted


def _fitted(source: Source, network: DeclaredNetwork) -> Source:
    if not isinstance(source, OnnxFile):
        if len(network.inputs) > 1 or len(network.outputs) > 1:
            raise InputError(
                f"the property declares several inputs or outputs, and {source.name} is no ONNX "
                "file.\nExport the model to ONNX."
            )
        return source
    constants = {tensor.name for tensor in source.graph.initializer}
    values = [value for value in source.graph.input if value.name not in constants]
    inputs = _matched(source.name, "input", network.inputs, values)
    outputs = _matched(source.name, "output", network.outputs, list(source.graph.output))
    if len(inputs) == 1 and len(source.graph.output) == 1:
        return source
    if len({value.type.tensor_type.elem_type for _, value in inputs + outputs}) > 1:
        raise InputError(
            f"the inputs and outputs of {source.name} have different element types.\n"
            "Export it with float32 for all."
        )
    return OnnxFile(Path(source.name), read=(_joined(source, inputs, outputs), source.fingerprint))


def _matched(
    model: str, kind: str, tensors: list[DeclaredTensor], values: list[onnx.ValueInfoProto]
) -> _Pairs:
    """Pair each declared tensor with the file's, by name or else by position, and compare them."""
    by_name = {value.name: value for value in values}
    is_named = tensors[0].onnx_name is not None
    # Outputs that are declared by name may leave out those that the property does not mention.
    if len(tensors) != len(values) and (kind == "input" or not is_named):
        raise InputError(
            f"the property declares {len(tensors)} of the {kind}s of {model}, which has "
            f"{len(values)}: {', '.join(by_name)}.\n{REMEDY}"
        )
    for tensor in tensors:
        if is_named and tensor.onnx_name not in by_name:
            raise InputError(
                f"{model} has no {kind} named {tensor.onnx_name!r}, but only "
                f"{', '.join(by_name)}.\n{REMEDY}"
            )
    matches = [by_name[str(tensor.onnx_name)] for tensor in tensors] if is_named else values
    for tensor, value in zip(tensors, matches, strict=True):
        element_type = value.type.tensor_type.elem_type
        actual = _TYPES.get(element_type) or onnx.TensorProto.DataType.Name(element_type).lower()
        is_float = element_type in _TYPES
        if not is_float or tensor.element_type not in (REAL, actual) or not _shape(tensor, value):
            raise InputError(
                f"the property declares {tensor.name} as {tensor.element_type} {tensor.shape}, but "
                f"the {kind} {value.name} of {model} is {actual} "
                f"[{', '.join(str(size or '?') for size in _sizes(value))}].\n{REMEDY}"
            )
    return list(zip(tensors, matches, strict=True))


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """Return the file's sizes for a value, with 0 for a free axis."""
    return [max(axis.dim_value, 0) for axis in value.type.tensor_type.shape.dim]


def _shape(tensor: DeclaredTensor, value: onnx.ValueInfoProto) -> list[int] | None:
    """Return the shape in which the file takes a declared tensor, or None if it does not.

    Properties often leave out axes of size 1, or flatten a tensor. Axes in another order would
    silently name other elements.
    """
    sizes = _sizes(value)
    if not sizes:
        is_known = value.type.tensor_type.HasField("shape")
        return None if is_known and tensor.size > 1 else tensor.shape or [1]
    pairs = zip(sizes, tensor.shape, strict=False)
    if len(sizes) == len(tensor.shape) and all(size in (0, stated) for size, stated in pairs):
        return tensor.shape
    shape = [size or 1 for size in sizes]
    ours, theirs = _squeezed(tensor.shape), _squeezed(shape)
    is_flattened = min(len(ours), len(theirs)) == 1 and math.prod(shape) == tensor.size
    return shape if ours == theirs or is_flattened else None


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _joined(source: OnnxFile, inputs: _Pairs, outputs: _Pairs) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    graph = model.graph
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    row, result, cutting = f"{_PREFIX}inputs", f"{_PREFIX}outputs", []

    def constant(name: str, numbers: Sequence[int]) -> str:
        tensor = numpy_helper.from_array(np.array(numbers, dtype=np.int64))
        cutting.append(helper.make_node("Constant", [], [_PREFIX + name], value=tensor))
        return _PREFIX + name

    for (tensor, start), (_, value) in zip(starts([t for t, _ in inputs]), inputs, strict=True):
        part = f"{_PREFIX}{tensor.name}/flat"
        ends = {"starts": [start], "ends": [start + tensor.size], "axes": [1]}
        if opset < _SLICE_TAKES_INPUTS:
            cutting.append(helper.make_node("Slice", [row], [part], None, None, None, None, **ends))
        else:
            operands = [constant(f"{tensor.name}/{key}", numbers) for key, numbers in ends.items()]
            cutting.append(helper.make_node("Slice", [row, *operands], [part]))
        is_scalar = value.type.tensor_type.HasField("shape") and not _sizes(value)
        shape = constant(f"{tensor.name}/shape", [] if is_scalar else _shape(tensor, value) or [])
        cutting.append(helper.make_node("Reshape", [part, shape], [value.name]))
    parts, gathering = [f"{_PREFIX}{tensor.name}/flat" for tensor, _ in outputs], []
    for part, (tensor, value) in zip(parts, outputs, strict=True):
        shape = constant(f"{tensor.name}/shape", [1, tensor.size])
        gathering.append(helper.make_node("Reshape", [value.name, shape], [part]))
    if len(parts) > 1:
        gathering.append(helper.make_node("Concat", parts, [result], axis=1))
    else:
        gathering[0].output[0] = result

    element_type = inputs[0][1].type.tensor_type.elem_type
    row_info, result_info = (
        helper.make_tensor_value_info(name, element_type, [1, sum(t.size for t, _ in pairs)])
        for name, pairs in ((row, inputs), (result, outputs))
    )
    replaced = {value.name for _, value in inputs}
    weights = [value for value in source.graph.input if value.name not in replaced]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend([*cutting, *source.graph.node, *gathering])
    graph.input.extend([row_info, *weights])
    graph.output.append(result_info)
    return model
