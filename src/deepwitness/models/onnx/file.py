"""The `Source` of an ONNX file, which ONNX Runtime runs."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, to_numpy
from deepwitness.core.batch import Batch, Context
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.graph.builder import Builder
from deepwitness.graph.ops.rounding import FLOAT64
from deepwitness.graph.wiring import Value
from deepwitness.models.onnx.importer import import_onnx, integer_consumers, nodes_needed_for
from deepwitness.models.onnx.outputs import is_top_k, scores_behind
from deepwitness.models.onnx.reader import read_onnx
from deepwitness.models.onnx.session import Session
from deepwitness.models.onnx.tapper import Tapper
from deepwitness.models.outputs import scores_note
from deepwitness.models.source import NO_ARRAYS, Source, ViewError
from deepwitness.models.views.taps import Survey, Visitor

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES: dict[int, type] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype.type
    for dtype in map(np.dtype, ["float16", "float32", "float64", *_INTEGERS])
}
"""The NumPy type of each ONNX element type that an input may have."""
_LOOKUPS = {"Gather", "GatherElements", "GatherND", "OneHot", "EmbedLayerNormalization"}


class OnnxFile(Source):
    kind = "onnx"
    runtime = "ONNX Runtime"

    def __init__(self, path: Path, output: str | None = None) -> None:
        super().__init__()
        self.name = str(path)
        self._model, self.fingerprint = read_onnx(path)
        self._session = Session(self.name, str(path.absolute()))
        graph = self._model.graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]
        if len(inputs) != 1:
            raise InputError(
                f"{path} has {len(inputs)} inputs ({', '.join(value.name for value in inputs)}).\n"
                "Export a model that takes one tensor."
            )
        self._label: str | None = None
        """The output that holds the label, where the scores were taken in its place."""
        chosen = self._choose_output(output)
        self.output_is_sorted = is_top_k(graph, chosen.name)
        self._input, self._output = inputs[0].name, chosen.name

        tensor = inputs[0].type.tensor_type
        if tensor.elem_type not in _TYPES or not tensor.shape.dim:
            raise InputError(
                f"{path} does not declare its input as a float or integer tensor with a shape.\n"
                "Export it with such an input."
            )
        self._dtype = _TYPES[tensor.elem_type]
        if np.issubdtype(self._dtype, np.integer):
            self.integer_type = np.dtype(self._dtype)
            self._refuse_ids()
        sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
        output_rows = [axis.dim_value for axis in chosen.type.tensor_type.shape.dim[:1]]
        # A fixed first axis above 1 is a batch only if the output has it too, or may have it.
        may_be_batch = sizes[0] in (None, 1) or output_rows in ([], [0], [sizes[0]])
        self._has_batch_axis = len(sizes) > 1 and may_be_batch
        self.batch = sizes[0] if self._has_batch_axis else 1
        self.shape = sizes[1:] if self._has_batch_axis else sizes

    def __getstate__(self) -> dict[str, Any]:
        """Send the model's bytes, since a worker may lack the file and only runs the model."""
        session = Session(self.name, self._model.SerializeToString())
        return vars(self) | {"_session": session, "_model": None}

    @property
    def ends(self) -> tuple[str, str]:
        """Return the names of the input and the output."""
        return self._input, self._output

    def keep_label_output(self) -> None:
        self._output = self._label or self._output

    def build(self, builder: Builder, value: Value, context: Context) -> Value:
        if self._dtype is np.float16:
            raise ViewError(f"takes {np.dtype(self._dtype)} inputs")
        if self._dtype is np.float64:
            builder.roundoff = FLOAT64
        arrays = self.checked_context(context)
        if not self._has_batch_axis:
            value = value.reshaped(value.shape[1:])
            arrays = {name: values[0] for name, values in arrays.items()}
        inputs = {self._input: value, **arrays}
        return import_onnx(self._model, self._output, builder, inputs, self.batch or 1)

    def survey(self, batch: Batch) -> Survey:
        inputs = batch.inputs
        if self.integer_type is not None and inputs.abs().max() <= 1:
            # The fixed inputs in 0..1 would round to little more than zeros.
            inputs = inputs * 255
        feed = self._feed(inputs.numpy())
        return self._tapper.survey(feed, lambda outputs: self._tensor(outputs, len(inputs)))

    def tap(self, batch: Batch, visit: Visitor, leak: bool) -> Tensor:
        outputs = self._tapper.tap(self._feed(to_numpy(batch.inputs)), visit)
        return self._tensor(outputs, len(batch))

    def run_named(self, inputs: Array, context: NamedArrays | Context = NO_ARRAYS) -> NamedArrays:
        if self.batch is None and len(inputs) > 1:
            try:
                return super().run_named(inputs, context)
            except InputError:
                # The batch axis is declared free, but a reshape inside fixes it.
                self.batch = 1
        return super().run_named(inputs, context)

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        (outputs,) = self._session.run([self._output], self._feed(inputs))
        self.output_name = self._output
        return {self._output: self._rows(outputs, len(inputs))}

    def _feed(self, inputs: Array) -> dict[str, Array]:
        if self.integer_type is not None:
            # The data was checked when the model was loaded, and tests lie on its grid. Only
            # probes and the steps of a search lie between whole numbers.
            limits = np.iinfo(self.integer_type)
            inputs = inputs.astype(np.float64).round().clip(limits.min, limits.max)
        with np.errstate(all="ignore"):
            cast: Array = inputs.astype(self._dtype, copy=False)
        return {self._input: cast if self._has_batch_axis else cast[0]}

    def _refuse_ids(self) -> None:
        consumers = integer_consumers(self._model.graph, self._input, self._output)
        if lookups := [node.op_type for node in consumers if node.op_type in _LOOKUPS]:
            raise InputError(
                f"{self.name} takes integer ids, which it looks up with {lookups[0]}, and a "
                "distance between ids means nothing.\nExport the model from its embeddings on, or "
                "give a text model as a Hugging Face name or as a function of a list of texts."
            )

    def _rows(self, outputs: Any, inputs: int) -> Array:
        """Return an output of ONNX Runtime as an array of shape (inputs, ...)."""
        if isinstance(outputs, list) and outputs and isinstance(outputs[0], dict):
            outputs = np.array([list(scores.values()) for scores in outputs])
        if not isinstance(outputs, np.ndarray) or not outputs.size or outputs.size % inputs:
            raise InputError(
                f"the output {self._output} of {self.name} has no row for each input.\n"
                "Export it again, or name another with --output."
            )
        if outputs.shape[:1] == (inputs,):
            return outputs
        return outputs[None] if inputs == 1 else outputs.reshape(inputs, -1)

    def _tensor(self, outputs: Array, inputs: int) -> Tensor:
        rows = self._rows(outputs, inputs).reshape(inputs, -1)
        if rows.dtype.kind not in "fiub":
            raise ViewError("gives names as its output")
        return torch.from_numpy(rows.astype(np.float32 if rows.dtype.kind == "f" else np.int64))

    def _choose_output(self, wanted: str | None) -> onnx.ValueInfoProto:
        """Return the output with this name or index, or else the likeliest to hold the scores."""
        outputs = {value.name: value for value in self._model.graph.output}
        names = list(outputs)
        if wanted is None and len(names) > 1:
            # Features that a further layer turns into another output are not the scores.
            graph = self._model.graph
            layers = [node.output[0] for node in graph.node if node.op_type in ("Gemm", "MatMul")]
            read = {key for node in nodes_needed_for(graph, *layers) for key in node.input}
            wanted = next((name for name in names if name not in read), names[0])
            note = f"Of the model's outputs, {wanted} is taken; --output picks another."
            if scores := scores_behind(graph, wanted):
                note = scores_note(scores, wanted)
                self._label, wanted = wanted, scores
                self.declared_task = "classification"
            self.notes.append(note)
        by_index_or_name = {str(index): outputs[name] for index, name in enumerate(names)} | outputs
        wanted = wanted or names[0]
        if wanted not in by_index_or_name:
            raise unknown_name(f"output of {self.name}", wanted, names)
        return by_index_or_name[wanted]

    @cached_property
    def _tapper(self) -> Tapper:
        return Tapper(self.name, self._model, self._input, self._output)
