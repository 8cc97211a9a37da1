"""The `Source` of a TFLite file, which LiteRT runs.

The source takes and returns real numbers. It quantises the inputs of an integer model, and
dequantises its outputs, with the scales and zero points that the file stores.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array, NamedArrays, Shape
from deepwitness.core.batch import Context
from deepwitness.core.errors import InputError
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.graph.builder import Builder
from deepwitness.graph.wiring import Value
from deepwitness.models.inputs import ModelInput
from deepwitness.models.onnx.importer import import_onnx
from deepwitness.models.outputs import as_array
from deepwitness.models.quantised_inputs import QuantisedRange
from deepwitness.models.source import NO_ARRAYS, Source, ViewError
from deepwitness.models.tflite.moves import RESHAPES
from deepwitness.models.tflite.outputs import choose_scores, ending_of
from deepwitness.models.tflite.reader import TensorInfo, read_tflite
from deepwitness.models.tflite.session import Session
from deepwitness.models.tflite.translation import translate

_INDICES_OF = {"GATHER": 1, "GATHER_ND": 1, "EMBEDDING_LOOKUP": 0, "ONE_HOT": 0}
"""For each operator that looks values up, the operand that holds the indices."""


class TfliteFile(Source):
    kind = "tflite"
    runtime = "LiteRT"

    def __init__(self, path: Path, output: str | None = None) -> None:
        super().__init__()
        self.name = str(path)
        self._network = network = read_tflite(path)
        self._session = Session(network)
        self.output_name, self.notes = choose_scores(network, output)
        if network.other_signatures:
            others = ", ".join(network.other_signatures)
            self.notes.append(f"Only the model's first signature is tested, and not {others}.")
        self._output = network.outputs[self.output_name]
        result, ending = network.tensors[self._output], ending_of(network, self._output)
        if result.dtype is None:
            raise self._unusable("output", self.output_name, result)
        self.output_step, self.score_step = ending.output_step, ending.score_step
        self.output_is_sorted = ending.operator == "TOPK_V2"
        if ending.link == "softmax" and np.prod(result.shape[1:-1]) == 1:
            self.link = "softmax"  # Rounded probabilities do not add up to 1, and so hide it.

        tensors = {name: network.tensors[index] for name, index in network.inputs.items()}
        # A first axis above 1 is a batch only if all inputs and the output have it.
        firsts = {tensor.shape[:1] for tensor in (*tensors.values(), result)}
        has_batch = len(firsts) == 1 and any(len(tensor.shape) > 1 for tensor in tensors.values())
        self._rows = result.shape[0] if has_batch else 1
        """The number of inputs that one call of LiteRT takes."""
        self.batch = self._rows if self._rows > 1 else None
        self.inputs = tuple(self._model_input(name, tensor) for name, tensor in tensors.items())
        self._input_shape: Shape = ()
        if len(self.inputs) == 1:
            self.choose_input()

    def choose_input(
        self, wanted: str | None = None, arrays: Mapping[str, np.dtype[Any]] = NO_ARRAYS
    ) -> None:
        super().choose_input(wanted, arrays)
        index = self._network.inputs[str(self.input_name)]
        tensor, readers = self._network.tensors[index], self._network.readers_of(index, RESHAPES)
        self.integer_type = self.input_range = None
        if not tensor.is_quantised and "INT" in tensor.type_name:
            self.integer_type = tensor.dtype
            self._refuse_ids(index)
        if not tensor.is_quantised and [each.name for each, _ in readers] == ["QUANTIZE"]:
            tensor = self._network.tensors[readers[0][0].outputs[0]]
        if tensor.step and tensor.dtype:
            self.input_range = QuantisedRange(tensor.step, int(tensor.zero_points[0]), tensor.dtype)

    def checked_context(self, context: NamedArrays | Context) -> dict[str, Array]:
        """An array of a quantised input's own type holds its integers, and not real numbers."""
        real = dict(context)
        for name in set(self.context_names).intersection(context):
            tensor = self._network.tensors[self._network.inputs[name]]
            if str(context[name].dtype).removeprefix("torch.") == str(tensor.dtype):
                real[name] = tensor.real(as_array(context[name]))
        return super().checked_context(real)

    def prepare(self, preprocessing: Preprocessing) -> None:
        self._input_shape = preprocessing.model_shape

    def build(self, builder: Builder, value: Value) -> Value:
        if self._is_quantised:
            raise ViewError("is quantised")
        if self._rows > 1:
            raise ViewError(f"has a fixed batch of {self._rows}")
        if self._network.allows_float16:
            builder.low_precision = "float16"
        feed = self._feed(np.zeros((1, *self._input_shape), np.float32), {})
        example = {index: values[0] for index, values in feed.items()}
        translation = translate(self._network, [self._output], example)
        ((index, name),) = translation.inputs.items()
        values = {name: value.reshaped(feed[index].shape)}
        return import_onnx(translation.model, translation.outputs[self._output], builder, values, 1)

    @property
    def _is_quantised(self) -> bool:
        return any(tensor.is_quantised or tensor.in_blocks for tensor in self._network.tensors)

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        tensors = self._network.tensors
        wanted = {name: i for name, i in self._network.outputs.items() if tensors[i].dtype}
        results = self._session.run(self._feed(inputs, context), list(wanted.values()))
        outputs = {}
        for name, index in wanted.items():
            if index in results:
                values = tensors[index].real(results[index])
                if values.shape[1:2] == (self._rows,):
                    outputs[name] = values.reshape(len(inputs), *values.shape[2:])
                elif self._rows == 1:
                    outputs[name] = values
        return outputs

    def _feed(self, inputs: Array, context: NamedArrays) -> dict[int, Array]:
        """Return each input as LiteRT stores it, in the shape (calls, *its own shape)."""
        feed = {}
        for name, values in {str(self.input_name): inputs, **context}.items():
            index = self._network.inputs[name]
            tensor = self._network.tensors[index]
            rows = (self._rows,) if self._has_batch_axis(tensor) else ()
            feed[index] = tensor.stored(values).reshape(-1, *rows, *values.shape[1:])
        return feed

    def _has_batch_axis(self, tensor: TensorInfo) -> bool:
        return tensor.shape[:1] == (self._rows,) and (len(tensor.shape) > 1 or self._rows > 1)

    def _model_input(self, name: str, tensor: TensorInfo) -> ModelInput:
        if tensor.dtype is None:
            raise self._unusable("input", name, tensor)
        shape = [None if axis in tensor.free_axes else n for axis, n in enumerate(tensor.shape)]
        dtype = np.dtype(np.float32) if tensor.is_quantised else tensor.dtype
        return ModelInput(name, dtype, tuple(shape[self._has_batch_axis(tensor) :]))

    def _unusable(self, role: str, name: str, tensor: TensorInfo) -> InputError:
        return InputError(
            f"the {role} {name} of {self.name} has the type {tensor.type_name}.\n"
            f"Convert the model with a float or an integer {role}."
        )

    def _refuse_ids(self, index: int) -> None:
        for reader, position in self._network.readers_of(index, (*RESHAPES, "CAST")):
            if _INDICES_OF.get(reader.name) == position:
                raise InputError(
                    f"the input {self.input_name} of {self.name} holds ids, which it looks up with "
                    f"{reader.name}, and a distance between ids means nothing.\nName another input "
                    "with --input, or convert the model from its embeddings on."
                )
