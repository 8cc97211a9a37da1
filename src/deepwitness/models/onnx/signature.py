"""What an ONNX file declares about its inputs: their types, their shapes and their batch axis."""

from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
import onnx

from deepwitness.core.errors import InputError
from deepwitness.models.inputs import ModelInput

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES: dict[int, np.dtype[np.generic]] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype
    for dtype in map(np.dtype, ["float16", "float32", "float64", "bool", *_INTEGERS])
}
"""The NumPy type of each ONNX element type that an input may have."""
_Axis: TypeAlias = onnx.TensorShapeProto.Dimension


@dataclass(frozen=True)
class Signature:
    inputs: tuple[ModelInput, ...]
    batch: int | None
    """The number of inputs that one call takes, or None if it is free."""
    unbatched: frozenset[str]
    """The inputs whose first axis is not the batch. With any, each call takes a single input."""

    @classmethod
    def of(cls, name: str, graph: onnx.GraphProto, output: onnx.ValueInfoProto) -> Self:
        """Read the inputs of the model `name`. The shape of `output` helps to find the batch."""
        constants = {tensor.name for tensor in graph.initializer}
        values = [value for value in graph.input if value.name not in constants]
        if not values:
            raise InputError(f"{name} has no input.\nExport it again.")
        for value in values:
            tensor = value.type.tensor_type
            if tensor.elem_type not in _TYPES or not (tensor.shape.dim or len(values) > 1):
                raise undeclared(name, value.name)
        axes = {value.name: list(value.type.tensor_type.shape.dim) for value in values}
        shapeless = {value.name for value in values if not value.type.tensor_type.HasField("shape")}
        axes |= {key: [_Axis()] for key in shapeless}
        # The input that a search varies is most likely one of floats with several axes.
        leading = max(values, key=lambda v: (len(axes[v.name]) > 1, _dtype(v).kind == "f")).name
        batch_axis = axes[leading][0] if len(axes[leading]) > 1 else None
        if batch_axis is not None and not _may_be_batch(batch_axis, output, graph):
            batch_axis = None
        unbatched = {
            key for key in axes if batch_axis is None or not _starts_like(axes[key], batch_axis)
        }
        fixed = [axes[key][0].dim_value for key in axes if key not in unbatched]
        batch = 1 if unbatched else next((size for size in fixed if size > 0), None)
        inputs = []
        for value in values:
            sizes = [_size(axis, batch_axis, batch) for axis in axes[value.name]]
            shape = tuple(sizes if value.name in unbatched else sizes[1:])
            declared = None if value.name in shapeless else shape
            inputs.append(ModelInput(value.name, _dtype(value), declared))
        return cls(tuple(inputs), batch, frozenset(unbatched))


def undeclared(model: str, name: str) -> InputError:
    """Return the error for an input whose declared type or shape cannot be used."""
    return InputError(
        f"{model} does not declare its input {name} as a float or integer tensor with a shape.\n"
        "Export it with such an input."
    )


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[np.generic]:
    return _TYPES[value.type.tensor_type.elem_type]


def _may_be_batch(axis: _Axis, output: onnx.ValueInfoProto, graph: onnx.GraphProto) -> bool:
    """Return whether a first axis is free or 1, or else one that the output may have too."""
    output_rows = [rows.dim_value for rows in output.type.tensor_type.shape.dim[:1]]
    if axis.dim_value <= 1 or output_rows == [axis.dim_value]:
        return True
    # The free first axis of a detector's output counts its boxes, and its input's holds colours.
    lists_boxes = any(node.op_type in ("NonMaxSuppression", "NonZero") for node in graph.node)
    return output_rows in ([], [0]) and not (lists_boxes and axis.dim_value == 3)


def _starts_like(axes: list[_Axis], batch: _Axis) -> bool:
    """Return whether a shape's first axis is the batch, as a recurrent state's is not."""
    names = [axis.dim_param for axis in axes]
    if not axes or (batch.dim_param and batch.dim_param in names and names[0] != batch.dim_param):
        return False
    return axes[0].dim_value <= 0 or axes[0].dim_value == max(batch.dim_value, 1)


def _size(axis: _Axis, batch_axis: _Axis | None, batch: int | None) -> int | None:
    if axis.dim_value > 0:
        return int(axis.dim_value)
    is_batch = batch_axis is not None and axis.dim_param and axis.dim_param == batch_axis.dim_param
    return batch if is_batch else None
