"""A model behind the Open Inference Protocol (KServe V2, Triton, MLServer), as a black box.

The protocol does not say whether the first axis of a declared shape is the batch. Each possible
answer is called a reading here, and the data decides between them. The *context* is the model's
inputs that no search varies.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array, NamedArrays, Shape, shape_text
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError, ServerError
from deepwitness.data.preprocessing import Preprocessing
from deepwitness.models.inputs import ModelInput
from deepwitness.models.model_errors import ModelError
from deepwitness.models.outputs import choose_output
from deepwitness.models.served.endpoint import Endpoint, RefusedError
from deepwitness.models.served.messages import (
    HALF_PRECISION,
    Message,
    inference_request,
    numpy_type,
    read_outputs,
)
from deepwitness.models.source import NO_ARRAYS, Source
from deepwitness.models.source_traits import Origin

_UNDECLARED = {"name": "input-0", "datatype": "", "shape": None}
_FLOATS = {"FP16": np.float16, "BF16": np.float32, "FP32": np.float32, "FP64": np.float64}
DeclaredShape = tuple[int | None, ...]
"""A shape in the server's description of the model, with None for a free axis."""


class ServedModel(Source):
    kind = "served"
    runtime = "its server"

    def __init__(self, url: str, output: str | None) -> None:
        super().__init__()
        self._endpoint = Endpoint(url)
        self.name, self.fingerprint = self._endpoint.name, self._endpoint.fingerprint
        self.origin = Origin(self.name, None, output)
        self._output_name = output
        self._output_formats: dict[Shape, tuple[int, bool]] = {}
        """For each input shape that was answered: the output's width, and whether it is text."""
        metadata = self._endpoint.metadata()
        try:
            inputs = metadata.get("inputs") or [_UNDECLARED]
            outputs = metadata.get("outputs") or []
            self._datatypes = {str(tensor["name"]): str(tensor["datatype"]) for tensor in inputs}
            self._shapes = {str(tensor["name"]): _shape(tensor) for tensor in inputs}
            self._output_shapes = [*map(_shape, outputs)]
            self._binary = any(tensor["datatype"] in HALF_PRECISION for tensor in outputs)
        except (AttributeError, LookupError, TypeError):
            raise self._malformed("its description lacks proper inputs or outputs") from None
        self.inputs = self._model_inputs(has_batch_axis=True)
        if len(inputs) == 1:
            self.choose_input()

    def choose_input(
        self, wanted: str | None = None, arrays: Mapping[str, np.dtype[Any]] = NO_ARRAYS
    ) -> None:
        before, shape = self.input_name, self.shape
        super().choose_input(wanted, arrays)
        if self.input_name == before:
            self.shape = shape
            return
        self._datatype = self._datatypes[self.varied_input.name]
        self._declared = self._shapes[self.varied_input.name]
        self._readings = _batch_axis_readings(self._declared, self._output_shapes)
        self.takes_text = self._datatype == "BYTES" if self._datatype else None
        self._use_reading(self._readings[0] or bool(self.takes_text))
        if self.takes_text and False in self._readings and self.batch is None:
            self.batch = 1  # The outputs have a fixed shape, which holds one text's answer.

    def _model_inputs(self, has_batch_axis: bool) -> tuple[ModelInput, ...]:
        """Return the inputs. Either all have a batch axis, or none has."""
        return tuple(
            ModelInput(
                name,
                numpy_type(self._datatypes[name]),
                (shape[1:] if has_batch_axis else shape) if shape else None,
            )
            for name, shape in self._shapes.items()
        )

    def fit(self, data_shape: Shape | None, samples: Batch | None = None) -> Preprocessing:
        """Return the preprocessing for the first reading of the shape that fits the data."""
        if self.input_name is None:
            self.choose_input()
        if self.takes_text:
            return super().fit(data_shape, samples)
        errors = []
        for has_batch_axis in self._readings:
            self._use_reading(has_batch_axis)
            try:
                return super().fit(data_shape, samples)
            except ModelError as error:
                errors.append(error)
        self._use_reading(self._readings[0])
        raise errors[0]

    def _use_reading(self, has_batch_axis: bool) -> None:
        self._has_batch_axis, self.inputs = has_batch_axis, self._model_inputs(has_batch_axis)
        if not has_batch_axis:
            self.batch, self.shape = 1, self._declared
        elif self._declared:
            self.batch, self.shape = self._declared[0] or None, self._declared[1:] or None

    def _call(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        size = self.batch or self._endpoint.limits.batch
        pieces = []
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            pieces.append(
                self._infer(inputs[rows], {name: context[name][rows] for name in context})
            )
        return self.join_outputs(pieces)

    def _infer(self, inputs: Array, context: NamedArrays) -> NamedArrays:
        """Send one request, and return the outputs that have a row for each input."""
        try:
            reply = self._send(inputs, context)
        except RefusedError as error:
            if inputs.shape[1:] not in self._output_formats and self.shape is None:
                sent = shape_text(inputs.shape)
                raise ModelError(f"{error} It was sent {sent} values.") from None
            if self.batch is not None or len(inputs) == 1:
                raise
            raise ServerError(
                f"{error}\nIf a batch of {len(inputs)} is too large, end the URL in #batch=1."
            ) from None
        outputs = self._batched_outputs(reply, len(inputs))
        if not outputs or (self._output_formats and self._output_name not in outputs):
            raise self._malformed(f"it has no output with a row for each of {len(inputs)} inputs")
        self._output_name, notes = choose_output(self.name, outputs, self._output_name)
        if self.reader is None:
            self.notes += [note for note in notes if note not in self.notes]
        self.output_name = self._output_name
        chosen = outputs[self._output_name]
        output_format = chosen[0].size, chosen.dtype.kind == "U"
        usual_format = self._output_formats.setdefault(inputs.shape[1:], output_format)
        if usual_format != output_format and self.reader is None:
            raise self._malformed("its output has changed its size or type")
        return outputs

    def _batched_outputs(self, reply: Message, count: int) -> dict[str, Array]:
        """Return the outputs of a reply that have a row for each of `count` inputs."""
        try:
            outputs = read_outputs(reply)
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise self._malformed("its outputs lack a name, or data of their shape") from None
        for name, values in outputs.items():
            if self.batch == 1 and values.shape[:1] != (1,):
                outputs[name] = values[None]  # The answer to a single input needs no batch axis.
        return {name: values for name, values in outputs.items() if values.shape[:1] == (count,)}

    def _send(self, inputs: Array, context: NamedArrays) -> Message:
        """Send a batch as JSON or as binary data, whichever the server takes.

        Triton and KServe refuse a half-precision input as JSON, and MLServer fails on binary data.
        KServe does not list the binary extension, so the first request finds out.
        """
        datatype = self._datatype or ("BYTES" if self.takes_text else "FP32")
        tensors = {self.varied_input.name: (datatype, self._tensor(inputs, datatype))}
        for name, values in context.items():
            tensors[name] = self._datatypes[name], values if self._has_batch_axis else values[0]
        tensors = {name: tensors[name] for name in self.input_names}

        def send() -> Message:
            request = inference_request(tensors, self._binary)
            return self._endpoint.infer(request, len(inputs))

        has_half_precision = any(
            datatype in HALF_PRECISION for datatype in self._datatypes.values()
        )
        if has_half_precision and not self._output_formats:
            self._binary = False
            with suppress(RefusedError):
                return send()
            self._binary = True
        return send()

    def _tensor(self, inputs: Array, datatype: str) -> Array:
        """Return the values in the shape and the type that the model declares."""
        if self.takes_text:
            return inputs[:, None] if len(self._declared) > 1 else inputs
        values = inputs if self._has_batch_axis else inputs[0]
        if datatype in _FLOATS:
            return values.astype(_FLOATS[datatype])
        if (values % 1).any():
            raise InputError(
                f"{self.name} takes {datatype}, but the inputs are not whole numbers.\n"
                "For raw pixels, pass --range 0 255."
            )
        return values.astype(np.int64)

    def _malformed(self, finding: str) -> ServerError:
        return ServerError(f"{self.name} sent a malformed reply: {finding}.")


def _shape(tensor: dict[str, Any]) -> DeclaredShape:
    return tuple(None if size < 0 else int(size) for size in tensor["shape"] or ())


def _batch_axis_readings(input_shape: DeclaredShape, outputs: list[DeclaredShape]) -> list[bool]:
    """Return whether the input's first axis is a batch: one answer, or both, the likelier first.

    The protocol does not say. Triton with `max_batch_size: 0` declares the model's own shapes,
    which may start with a fixed batch, a free one, or none. A batch axis shows in the outputs too.
    """
    if not input_shape or (len(input_shape) > 1 and input_shape[0] == 1):
        return [True]
    if input_shape[0] is None:
        all_fixed = bool(outputs) and all(shape[:1] != (None,) for shape in outputs)
        return [True, False] if all_fixed else [True]
    if len(input_shape) == 1:
        return [False]
    if any(len(shape) > 1 and shape[0] == input_shape[0] for shape in outputs):
        return [True]
    return [True, False] if len(input_shape) > 3 else [False, True]
