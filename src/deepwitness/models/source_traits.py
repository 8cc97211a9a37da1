"""What is known about the user's original model: what it declares, and what its runs have shown.

A *tap* is one call of an activation function, whose operand holds neurons. The *task*, such as
classification, turns the model's outputs into answers.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from deepwitness.core.arrays import Array
from deepwitness.data.pictures.image_processor import Configuration, ImageProcessor
from deepwitness.data.preprocessing import Colours
from deepwitness.data.tables.columns import Column
from deepwitness.data.tables.estimator_inputs import EstimatorInputs
from deepwitness.models.inputs import ModelInput
from deepwitness.models.quantised_inputs import QuantisedRange


@dataclass(frozen=True)
class Origin:
    """What `replay` needs to load a model again."""

    location: str | None = None
    weights: str | None = None
    output: str | None = None


class SourceTraits:
    """The facts about a `Source`. Each runtime sets those that it knows."""

    kind: str
    name: str
    runtime: str
    """The name of the runtime that `run` uses, for messages."""
    origin = Origin()
    inputs: tuple[ModelInput, ...] = ()
    """The inputs that the model names. It is empty if the model just takes one tensor."""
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
    configuration: Configuration | None = None
    """What that processor leaves to be done outside the model, unless it is the first layer."""
    colours = Colours()
    """The order of the colours in the data, and whether they are reversed for the model."""
    axis_order: tuple[int, ...] | None = None
    """The order of the data's axes to try first, for a model that runs on several."""
    takes_text: bool | None = False
    """Whether it takes strings, or None if the data has yet to decide that."""
    rate: int | None = None
    """The sampling rate of the audio that it takes, in Hz."""
    variable_length = False
    """Whether the sizes of its layers depend on an input's length."""
    variable_size = False
    """Whether they depend on the part of a padded picture that it runs on."""
    integer_type: np.dtype[Any] | None = None
    """The type of its input, if that holds only whole numbers."""
    input_range: QuantisedRange | None = None
    """The real numbers that its input can hold, if that is quantised."""
    output_step: float | None = None
    """The distance between two neighbouring values of its output, if that is quantised."""
    score_step: float | None = None
    """The same for its scores before any final softmax or sigmoid."""
    needs_unit_range = False
    """Whether it normalises its inputs itself, and expects them in 0..1."""
    lacks_processor = False
    """Whether it is a Hugging Face vision model that nothing normalises the pictures for."""
    only_regresses = False
    declared_task: str | None = None
    """The task that its metadata says it was trained for."""
    declared_parameters: Mapping[str, Any] | None = None
    """What its metadata says about that task's parameters, such as the format of its boxes."""
    output_is_sorted = False
    """Whether its outputs are known to come from a top-k or sort operation."""
    uses_twin = False
    """Whether `tap` runs a copy in PyTorch, its twin, in place of the model's own runtime."""
    is_rounded = False
    """Whether it rounds so coarsely that `prepare_taps` checks the twin, in place of the loader."""
    needs_pairs = False
    """Whether it fails on a batch of one, as after `squeeze()`. A lone input is then run twice."""
    link: str | None = None
    """What a black box says that its outputs are: `softmax` or `logits`."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.tap_warnings: list[str] = []
        """What `tap` has found wrong so far. It may grow during a job, unlike the notes."""

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that identifies the model. By default it covers only the name."""
        return hashlib.sha256(self.name.encode()).hexdigest()

    @property
    def input_names(self) -> tuple[str, ...]:
        """Return the names of all inputs that the model takes, with a default or without."""
        return tuple(entry.name for entry in self.inputs)
