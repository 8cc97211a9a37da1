"""Reading the flatbuffer of a TFLite file, and refusing one that is damaged or huge."""

import math
import struct
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core import limits
from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError, extra
from deepwitness.models.formats.model_file import reading

IDENTIFIER = b"TFL3"
"""Bytes 4 to 7 of every TFLite file."""
OMITTED = -1
"""The index that stands for an optional operand which is left out."""
_OUTPUTS_FIELD = 8
"""Where the table of a subgraph's fields has the entry for its outputs."""
_INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_NUMPY_TYPES = {
    name: np.dtype(name.lower()) for name in ["BOOL", "FLOAT16", "FLOAT32", "FLOAT64", *_INTEGERS]
}


@dataclass(frozen=True)
class TensorInfo:
    """What the file says about one tensor."""

    name: str
    type_name: str
    shape: Shape
    free_axes: tuple[int, ...]
    scales: Array
    """It is empty unless the tensor is quantised, and may have an entry for each channel."""
    zero_points: Array
    channel_axis: int
    data: Array | None
    """The stored bytes of a constant."""
    is_sparse: bool
    in_blocks: bool
    """Whether a constant is quantised in blocks, whose scales are not among `scales`."""
    is_variable: bool

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """Return the type in which the tensor is stored, or None if NumPy has no such type."""
        return _NUMPY_TYPES.get(self.type_name)

    @property
    def is_quantised(self) -> bool:
        return "INT" in self.type_name and bool(self.scales.any())

    @property
    def step(self) -> float | None:
        """Return the distance between two neighbouring values, if the tensor is quantised."""
        return float(self.scales.max()) if self.is_quantised else None

    def constant(self) -> Array | None:
        """Return a constant's stored values, or None if they are in a form that is not read."""
        assert self.data is not None
        size = math.prod(self.shape)
        if self.is_sparse or self.in_blocks or (self.dtype is None and self.type_name != "INT4"):
            return None
        if self.dtype is not None:
            return np.frombuffer(self.data, self.dtype, size).reshape(self.shape)
        # Each byte holds two numbers, with the first in its lower half.
        halves = np.stack([self.data << 4, self.data], axis=1).view(np.int8) >> 4
        return halves.ravel()[:size].reshape(self.shape)

    def real(self, stored: Array) -> Array:
        """Return the real numbers that stored values stand for. A batch axis may come first."""
        if not self.is_quantised:
            return stored
        later_axes = len(self.shape) - 1 - self.channel_axis
        shape = [-1] + [1] * later_axes if self.scales.size > 1 else []
        zero_points = np.broadcast_to(self.zero_points, self.scales.shape).reshape(shape)
        return np.asarray((stored.astype(np.float32) - zero_points) * self.scales.reshape(shape))

    def stored(self, real: Array) -> Array:
        """Return the nearest values that an input tensor can hold."""
        assert self.dtype is not None
        if self.dtype.kind in "iu" and (self.is_quantised or real.dtype.kind == "f"):
            scale, zero_point = (self.scales[0], self.zero_points[0]) if self.step else (1, 0)
            ends = np.iinfo(self.dtype)
            real = (np.rint(real.astype(np.float64) / scale) + zero_point).clip(ends.min, ends.max)
        with np.errstate(all="ignore"):  # A value that overflows shows in the model's outputs.
            return real.astype(self.dtype, copy=False)


@dataclass(frozen=True)
class Operator:
    name: str
    """The name of a built-in operator, such as `CONV_2D`, or that of a custom one."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """`inputs` and `outputs` are indices of tensors."""
    options: Any
    """The operator's options, as an object of LiteRT's schema, or None."""


class Network:
    """The main subgraph of a TFLite file, which is the one that an interpreter invokes."""

    def __init__(self, name: str, content: bytes) -> None:
        with extra("tflite", f"running {name}"):
            from ai_edge_litert import schema_py_generated as schema

        self.name, self.content = name, content
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        graph = model.subgraphs[0]
        limits.check_nodes(name, sum(len(each.operators or ()) for each in model.subgraphs))
        type_names = _names(schema.TensorType)
        self.tensors = [
            self._tensor(tensor, type_names[tensor.type], model.buffers) for tensor in graph.tensors
        ]
        built_in = _names(schema.BuiltinOperator)
        kinds = [_operator_name(code, built_in) for code in model.operatorCodes or ()]
        self.operators = [
            Operator(
                kinds[operator.opcodeIndex],
                self._indices(operator.inputs, lowest=OMITTED),
                self._indices(operator.outputs),
                operator.builtinOptions,
            )
            for operator in graph.operators or ()
        ]
        signatures = [each for each in model.signatureDefs or () if each.subgraphIndex == 0]
        self.inputs = self._named(graph.inputs, signatures[0].inputs if signatures else None)
        self.outputs = self._named(graph.outputs, signatures[0].outputs if signatures else None)
        """`inputs` and `outputs` map names to indices of tensors, in the interpreter's order."""
        if not self.inputs or not self.outputs:
            raise ValueError("it has no input or no output")
        self.other_signatures = [
            _text(each.signatureKey) for each in model.signatureDefs or () if each.subgraphIndex
        ]
        self.keeps_state = "VAR_HANDLE" in kinds
        """Whether it has resource variables, which only a new interpreter resets."""
        entries = [entry.name for entry in model.metadata or ()]
        self.allows_float16 = b"reduced_precision_support" in entries
        """Whether it lets LiteRT compute in half precision, where the processor can."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.name, self.content)

    def operators_for(self, *outputs: int) -> list[Operator]:
        """Return the operators that these tensors depend on, in execution order."""
        wanted, operators = set(outputs), []
        for operator in reversed(self.operators):
            if wanted.intersection(operator.outputs):
                wanted.update(operator.inputs)
                operators.append(operator)
        return operators[::-1]

    def readers_of(self, tensor: int, through: Collection[str]) -> list[tuple[Operator, int]]:
        """Return each operator that reads a tensor, and the position of that operand.

        The operators in `through` are passed over, and their readers are taken.
        """
        copies, readers = {tensor}, []
        for operator in self.operators:
            positions = [at for at, index in enumerate(operator.inputs) if index in copies]
            if positions and operator.name in through:
                copies.update(operator.outputs)
            elif positions and operator.name != "SHAPE":
                readers.append((operator, positions[0]))
        return readers

    def with_outputs(self, tensors: Sequence[int]) -> bytes:
        """Return the file with these tensors as further outputs.

        The new list is appended and the subgraph is pointed to it, so no other byte moves.
        """
        from ai_edge_litert import schema_py_generated as schema

        table = schema.Model.GetRootAs(self.content, 0).Subgraphs(0)._tab
        field = table.Pos + table.Offset(_OUTPUTS_FIELD)
        outputs = list(dict.fromkeys([*self.outputs.values(), *tensors]))
        content = bytearray(self.content + bytes(-len(self.content) % 4))  # Lists are aligned.
        struct.pack_into("<I", content, field, len(content) - field)
        return bytes(content + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs))

    def _tensor(self, tensor: Any, type_name: str, buffers: list[Any]) -> TensorInfo:
        name, shape = _text(tensor.name), _integers(tensor.shape)
        buffer = buffers[tensor.buffer]
        data = buffer.data if buffer.data is not None and len(buffer.data) else None
        if buffer.offset > 1:  # A large model keeps its weights after the flatbuffer.
            data = np.frombuffer(self.content, np.uint8, buffer.size, buffer.offset)
        if min(shape, default=0) < 0:
            raise ValueError(f"the tensor {name} has a negative size")
        if data is None or tensor.sparsity is not None:
            limits.check_values(self.name, math.prod(shape))
        elif len(data) < math.prod(shape) * getattr(_NUMPY_TYPES.get(type_name), "itemsize", 0):
            raise ValueError(f"the tensor {name} has too few values for its shape")
        scales, zero_points = (
            getattr(tensor.quantization, key, None) for key in ("scale", "zeroPoint")
        )
        return TensorInfo(
            name=name,
            type_name=type_name,
            shape=shape,
            free_axes=tuple(np.flatnonzero(np.array(_integers(tensor.shapeSignature)) < 0)),
            scales=np.array(() if scales is None else scales, np.float32),
            zero_points=np.array(_integers(zero_points) or (0,), np.float32),
            channel_axis=getattr(tensor.quantization, "quantizedDimension", 0),
            data=data,
            is_sparse=tensor.sparsity is not None,
            in_blocks=bool(getattr(tensor.quantization, "detailsType", 0)),
            is_variable=tensor.isVariable,
        )

    def _indices(self, vector: Iterable[int] | None, lowest: int = 0) -> tuple[int, ...]:
        indices = _integers(vector)
        if not all(lowest <= index < len(self.tensors) for index in indices):
            raise ValueError("it refers to a tensor that it does not have")
        return indices

    def _named(self, vector: Iterable[int] | None, signature: list[Any] | None) -> dict[str, int]:
        """Return tensors by the names of the signature, which are those of the original model."""
        in_signature = {entry.tensorIndex: _text(entry.name) for entry in signature or ()}
        named: dict[str, int] = {}
        for position, index in enumerate(self._indices(vector)):
            name = in_signature.get(index, self.tensors[index].name)
            named[name if name and name not in named else str(position)] = index
        return named


def read_tflite(path: Path) -> Network:
    with reading(path):
        content = path.read_bytes()
        if content[4:8] != IDENTIFIER:
            raise InputError(f"{path} is not a TFLite model.\nConvert or copy it again.")
        return Network(str(path), content)


def _operator_name(code: Any, built_in: dict[int, str]) -> str:
    # Older files have only the deprecated field, which is too narrow for the newer operators.
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = built_in.get(number, f"the operator number {number}")
    return f"the custom operator {_text(code.customCode)}" if name == "CUSTOM" else name


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


def _integers(vector: Iterable[int] | None) -> tuple[int, ...]:
    return () if vector is None else tuple(map(int, vector))


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")
