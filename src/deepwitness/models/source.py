"""A user's model before it is imported: one subclass for each runtime."""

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
from deepwitness.data.columns import Column
from deepwitness.data.estimator_inputs import EstimatorInputs
from deepwitness.data.image_processor import ImageProcessor
from deepwitness.data.preprocessing import Preprocessing, fitting, readings
from deepwitness.graph.builder import Builder
from deepwitness.graph.wiring import Value
from deepwitness.models.model_errors import ModelError, ShapeError
from deepwitness.models.taps import Survey, Visitor

PROBE_BATCH = 7
"""An unlikely number of channels, so that a layer cannot take the batch for one unbatched input."""


class UnfitError(Exception):
    """The model cannot be seen into in this way. The message completes "The model ..."."""


@dataclass(frozen=True)
class Origin:
    """What `replay` needs to load a model again."""

    location: str | None = None
    weights: str | None = None
    output: str | None = None


class Source(ABC):
    """A subclass must run the model. Each further method that it has lets more methods work."""

    kind: str
    name: str
    runtime: str
    """What `run` uses."""
    origin = Origin()
    shape: tuple[int | None, ...] | None = None
    """Of one input, with None for a free axis; None if the model does not say."""
    batch: int | None = None
    """The number of inputs that one call takes, or None if it is free."""
    class_names: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    """Those of the table that inputs come from, for a model that takes them as they were."""
    estimator_inputs: EstimatorInputs | None = None
    """What a scikit-learn estimator says about the columns that it takes."""
    resize: Callable[[Image], Array] | None = None
    """The model's own way to bring a picture to its size."""
    processor: ImageProcessor | None = None
    """What the model's own image processor does, if it has one."""
    axis_order: tuple[int, ...] | None = None
    """The order of the data's axes to try first, for a model that runs on several."""
    takes_text: bool | None = False
    """None if it could. If it does, `_call` is given strings."""
    rate: int | None = None
    """Of the audio that it takes."""
    varies = False
    """Whether the sizes of its layers depend on an input's length."""
    integer_type: np.dtype[Any] | None = None
    """The type of its input, if that holds only whole numbers."""
    needs_unit_range = False
    lacks_processor = False
    """Whether it is a Hugging Face vision model that nothing normalises the pictures for."""
    only_regresses = False
    declared_task: str | None = None
    """What its metadata says it was trained for: `classification`, `regression` or `multilabel`."""
    output_shape: Shape = ()
    """Of one input's outputs before they are flattened, once the model has run."""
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
        """By default only of its name. What then tells two models apart is their outputs."""
        return hashlib.sha256(self.name.encode()).hexdigest()

    @abstractmethod
    def _call(self, inputs: Array) -> Array:
        """The outputs of one batch of an acceptable size."""

    def run(self, inputs: Array) -> Array:
        """The model's own (inputs, outputs), for a batch in its own layout."""
        inputs = np.array(decode(inputs), dtype=object) if self.takes_text else inputs
        parts = [self._call(inputs[rows])[:count] for rows, count in self.calls(len(inputs))]
        outputs = np.concatenate(parts)
        return outputs.astype(np.float64) if outputs.dtype.kind == "f" else outputs

    def calls(self, inputs: int) -> list[tuple[Any, int]]:
        """For each call: its rows, and how many of them are not there to fill a fixed batch."""
        if self.needs_pairs and inputs == 1:
            return [(np.zeros(2, dtype=np.int64), 1)]
        if self.batch is None:
            return [(slice(None), inputs)]
        return [
            (
                np.arange(start, start + self.batch).clip(max=inputs - 1),
                min(self.batch, inputs - start),
            )
            for start in range(0, inputs, self.batch)
        ]

    def expect(self, medium: str | None) -> None:
        """Learn whether inputs are `text` or `audio`, or refuse them."""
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

    def as_taken(self, inputs: Array) -> Any:
        """A batch in the form on which a model like this one is trained."""
        return inputs

    def prepare(self, steps: Preprocessing) -> None:  # noqa: B027
        """Learn what is done to inputs before they arrive."""

    def build(self, builder: Builder, value: Value) -> Value:
        """Describe what the model does to one input."""
        raise UnfitError("is a black box")

    def survey(self, inputs: Tensor) -> Survey:
        """Run one batch in the model's own runtime, and list its activation calls."""
        raise UnfitError("is a black box")

    def tap(self, inputs: Tensor, visit: Visitor, leak: bool) -> Tensor:
        """Run one batch, show each of those calls to `visit`, and return the outputs."""
        raise UnfitError("is a black box")

    def on(self, place: torch.device) -> "Source":
        """A copy whose `tap` runs there, if its runtime is PyTorch."""
        return self

    def fit(self, data_shape: Shape | None, example: Array | None = None) -> Preprocessing:
        """How inputs of this shape reach the model; with None, inputs of its own shape."""
        if data_shape and (self.takes_text or self.varies):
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
        """The first reading on which the model runs: in batches, or else input by input."""
        if example is None:
            example = np.zeros(candidates[0].data_shape, np.float32)
        errors, declared = list[InputError](), self.batch
        for batch in dict.fromkeys([declared, declared or 1]):
            for reading in sorted(candidates, key=lambda own: own.order != self.axis_order):
                self.batch = batch
                inputs = reading(np.repeat(example[None], PROBE_BATCH, axis=0))
                try:
                    outputs = self.run(inputs)
                except ModelError as error:
                    errors.append(error)
                    continue
                except InputError as error:
                    if self.shape is None:
                        raise
                    # A runtime that was promised free axes has no separate error for a wrong shape.
                    errors.append(error)
                    continue
                if inputs.ndim == example.ndim + 1 or not self._is_part_by_part(inputs, outputs):
                    return reading
        self.batch = declared
        # A reading that got past every check of shapes shows what is really wrong.
        raise next((error for error in errors if not isinstance(error, ShapeError)), errors[0])

    def _is_part_by_part(self, inputs: Array, outputs: Array) -> bool:
        """Whether a longer input has more outputs. An axis of size 1 has then been broadcast, as in
        `x - mean`, and the model has taken each feature for an input of its own."""
        axis = int(np.argmax(inputs.shape[1:])) + 1
        try:
            return self.run(inputs.repeat(2, axis)).shape != outputs.shape
        except ModelError:
            return False


def lacking(operators: dict[str, Any]) -> UnfitError:
    return UnfitError(f"uses operators that deepwitness's graph lacks: {', '.join(operators)}")
