"""`Source`: the user's original model in its own runtime, such as PyTorch or ONNX Runtime.

A reading is one way to arrange the data's axes for the model, such as channels first or last.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from deepwitness.core.arrays import Array, Shape, shape_text
from deepwitness.core.errors import InputError
from deepwitness.core.text import AUDIO, TEXT, decode
from deepwitness.data.pictures.image_processor import ImageProcessor
from deepwitness.data.preprocessing import Preprocessing, fitting, readings
from deepwitness.data.tables.columns import Column
from deepwitness.data.tables.estimator_inputs import EstimatorInputs
from deepwitness.graph.builder import Builder
from deepwitness.graph.wiring import Value
from deepwitness.models.model_errors import ModelError, ShapeError
from deepwitness.models.views.taps import Survey, Visitor

PROBE_BATCH = 7
"""The size of a trial batch. It is an unlikely number of channels, so that a layer cannot take the
batch for one unbatched input."""


class ViewError(Exception):
    """A view does not fit the model. The message completes the sentence "The model ..."."""


@dataclass(frozen=True)
class Origin:
    """What `replay` needs to load a model again."""

    location: str | None = None
    weights: str | None = None
    output: str | None = None


class Source(ABC):
    """The base class for each runtime.

    A subclass must implement `_call`, which makes the model a black box. `survey` and `tap` give
    access to its neurons, and `build` imports it into the graph, which allows proofs.
    """

    kind: str
    name: str
    runtime: str
    """The name of the runtime that `run` uses, for messages."""
    origin = Origin()
    shape: tuple[int | None, ...] | None = None
    """The shape of one input, with None for a free axis; None if the model does not say."""
    batch: int | None = None
    """The number of inputs that one call takes, or None if it is free."""
    class_names: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    """The columns of the table that inputs come from, for a model that takes the original cells."""
    estimator_inputs: EstimatorInputs | None = None
    """What a scikit-learn estimator says about the columns that it takes."""
    resize: Callable[[Image], Array] | None = None
    """The model's own way to bring a picture to its size."""
    processor: ImageProcessor | None = None
    """What the model's own image processor does, if it has one."""
    axis_order: tuple[int, ...] | None = None
    """The order of the data's axes to try first, for a model that runs on several."""
    takes_text: bool | None = False
    """Whether `_call` takes strings, or None if the data has yet to decide that."""
    rate: int | None = None
    """The sampling rate of the audio that it takes, in Hz."""
    variable_length = False
    """Whether the sizes of its layers depend on an input's length."""
    integer_type: np.dtype[Any] | None = None
    """The type of its input, if that holds only whole numbers."""
    needs_unit_range = False
    """Whether it normalises its inputs itself, and expects them in 0..1."""
    lacks_processor = False
    """Whether it is a Hugging Face vision model that nothing normalises the pictures for."""
    only_regresses = False
    declared_task: str | None = None
    """What its metadata says it was trained for: `classification`, `regression` or `multilabel`."""
    output_shape: Shape = ()
    """The shape of one input's outputs before they are flattened, once the model has run."""
    output_is_sorted = False
    """Whether its outputs are known to come from a top-k or sort operation."""
    keeps_label_output = False
    needs_pairs = False
    """Whether it fails on a batch of one, as after `squeeze()`. A lone input is then run twice."""
    link: str | None = None
    """What a black box says that its outputs are: `softmax` or `logits`."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that identifies the model. By default it covers only the name."""
        return hashlib.sha256(self.name.encode()).hexdigest()

    @abstractmethod
    def _call(self, inputs: Array) -> Array:
        """Return the outputs for one batch of a size that the model accepts."""

    def run(self, inputs: Array) -> Array:
        """Return the outputs, shape (N, outputs), for a batch of any size in the model's layout."""
        if self.takes_text:
            inputs = np.array(decode(inputs), dtype=object)
        calls = self.calls(len(inputs))
        outputs = np.concatenate([self._call(inputs[rows])[:count] for rows, count in calls])
        return outputs.astype(np.float64) if outputs.dtype.kind == "f" else outputs

    def calls(self, inputs: int) -> list[tuple[Any, int]]:
        """Split a batch into calls of a size that the model accepts.

        Return each call's rows, and how many of them are real. The others repeat a row to fill the
        call.
        """
        if self.needs_pairs and inputs == 1:
            return [(np.zeros(2, dtype=np.int64), 1)]
        if self.batch is None:
            return [(slice(None), inputs)]
        rows = np.arange(self.batch)
        return [
            ((start + rows).clip(max=inputs - 1), min(self.batch, inputs - start))
            for start in range(0, inputs, self.batch)
        ]

    def expect(self, medium: str | None) -> None:
        """Record whether the data is `text`, `audio` or neither, or refuse it."""
        if self.takes_text is not None and self.takes_text != (medium == TEXT):
            raise InputError(
                f"{self.name} takes {'texts' if self.takes_text else 'numbers'}, and the data has "
                "none.\nA model of texts is a Hugging Face name, or a function of a list of them."
            )
        if self.rate and medium != AUDIO:
            raise InputError(f"{self.name} takes audio.\nGive a WAV file, or a folder of them.")
        self.takes_text = medium == TEXT

    def keep_label_output(self) -> None:
        """Use a label that the model returns, even where it also returns that label's scores."""
        self.keeps_label_output = True

    def in_training_form(self, inputs: Array) -> Any:
        """Return a batch in the form on which a model like this one is trained."""
        return inputs

    def prepare(self, preprocessing: Preprocessing) -> None:  # noqa: B027
        """Adapt to the preprocessing that inputs get before they arrive."""

    def build(self, builder: Builder, value: Value) -> Value:
        """Add what the model does to one input, `value`, to a graph, and return the output."""
        raise ViewError("is a black box")

    def survey(self, inputs: Tensor) -> Survey:
        """Run one batch in the model's own runtime, and list its activation calls."""
        raise ViewError("is a black box")

    def tap(self, inputs: Tensor, visit: Visitor, leak: bool) -> Tensor:
        """Run one batch, show what enters each activation to `visit`, and return the outputs.

        With `leak`, a little gradient passes inactive neurons.
        """
        raise ViewError("is a black box")

    def on(self, place: torch.device) -> "Source":
        """Return a copy whose `tap` runs on this device, if its runtime is PyTorch."""
        return self

    def fit(self, data_shape: Shape | None, example: Array | None = None) -> Preprocessing:
        """Return the preprocessing that brings inputs of this shape into the model's layout.

        Without a shape, the inputs have the one that the model declares.
        """
        if data_shape and (self.takes_text or self.variable_length):
            return Preprocessing(data_shape, tuple(range(len(data_shape))), data_shape)
        if self.shape is None:
            if data_shape is None:
                raise InputError(f"{self.name} does not declare its input.\nGive data as well.")
            return self._try_readings(list(readings(data_shape)), example)
        wanted = shape_text(self.shape)
        if data_shape is None:
            if None in self.shape:
                raise InputError(f"{self.name} takes inputs of shape {wanted}.\nGive data as well.")
            data_shape = tuple(size or 1 for size in self.shape)
        if candidates := fitting(data_shape, self.shape):
            return self._try_readings(candidates, example) if candidates[1:] else candidates[0]
        raise ShapeError(
            f"{self.name} takes inputs of shape {wanted}, "
            f"but each input in the data has shape {shape_text(data_shape)}."
        )

    def _try_readings(
        self, candidates: list[Preprocessing], example: Array | None
    ) -> Preprocessing:
        """Return the first reading on which the model runs, in batches or else input by input."""
        if example is None:
            example = np.zeros(candidates[0].data_shape, np.float32)
        errors: list[InputError] = []
        declared = self.batch
        for batch in dict.fromkeys([declared, declared or 1]):
            for reading in sorted(candidates, key=lambda reading: reading.order != self.axis_order):
                self.batch = batch
                inputs = reading(np.repeat(example[None], PROBE_BATCH, axis=0))
                try:
                    outputs = self.run(inputs)
                except InputError as error:
                    # A runtime that was promised free axes has no separate error for a wrong shape.
                    if self.shape is None and not isinstance(error, ModelError):
                        raise
                    errors.append(error)
                    continue
                if inputs.ndim == example.ndim + 1 or not self._outputs_grow_with_input(
                    inputs, outputs
                ):
                    return reading
        self.batch = declared
        # A reading that got past every check of shapes shows what is really wrong.
        raise next((error for error in errors if not isinstance(error, ShapeError)), errors[0])

    def _outputs_grow_with_input(self, inputs: Array, outputs: Array) -> bool:
        """Return whether a longer input has more outputs.

        An axis of size 1 has then been broadcast, as in `x - mean`, and the model has taken each
        feature for an input of its own.
        """
        axis = int(np.argmax(inputs.shape[1:])) + 1
        try:
            return self.run(inputs.repeat(2, axis)).shape != outputs.shape
        except ModelError:
            return False


def lacking(operators: dict[str, Any]) -> ViewError:
    """Return the error for operators that the graph does not support."""
    return ViewError(f"uses operators that deepwitness's graph lacks: {', '.join(operators)}")
