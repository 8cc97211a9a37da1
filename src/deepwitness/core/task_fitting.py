"""What a task is told about a model and its labels, so that it can fit itself to them.

A detector's task, for example, learns the number of classes, and reads the labels as boxes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.images import ImageLayout
from deepwitness.core.task import Task


class ReadLabels(NamedTuple):
    """Labels whose classes are numbered as the model's outputs are."""

    values: Array
    class_names: list[str]
    notes: list[str]


class LabelSource(Protocol):
    """The user's labels. Each method reads them in one form, and refuses labels of another.

    `classes` is the model's number of classes, if that is known. `known` holds the names of its
    outputs, which may be none.
    """

    def objects(self, classes: int | None, known: Sequence[str]) -> ReadLabels:
        """Return a `Detections` for each picture."""

    def masks(self, classes: int | None, known: Sequence[str], ignore_index: int) -> ReadLabels:
        """Return a `Mask` for each picture, in which the `ignore_index` has become `IGNORED`."""

    def label_sets(self, classes: int, known: Sequence[str]) -> ReadLabels:
        """Return zeros and ones of shape (inputs, classes), as float64."""

    def identities(self) -> ReadLabels:
        """Return a number for each input, which those with the same label share."""


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What is known about a model once it has run on some of the data."""

    name: str
    pictures: ImageLayout | None
    """The layout of its inputs, or None if they are not pictures."""
    output_shape: Shape
    """The shape of one input's scores, before they are flattened to a row."""
    link: str | None
    """The softmax, log-softmax or sigmoid that it is known to end in."""
    class_names: Sequence[str]
    """The names of its outputs, from `--classes` or from the model. There may be none."""
    sample_scores: Array
    """The scores of the first few inputs, shape (N, scores)."""
    all_scores: Callable[[], Array]
    """Runs the model on all of the data, and returns the scores."""
    far_scores: Callable[[], Array | None] = lambda: None
    """Returns the scores of a few inputs far outside the data, or None if the model takes none."""
    input_names: Sequence[str] = ()
    """Each input's file, or its row in the user's data. Empty if the inputs are the first rows."""


@dataclass(frozen=True, kw_only=True)
class Fit:
    """What a task has learned from a model and its labels."""

    parameters: dict[str, Any] = field(default_factory=dict)
    """The task is built again with these, and a suite stores them as JSON."""
    labels: Array | None = None
    class_names: Sequence[str] = ()
    notes: Sequence[str] = ()


@runtime_checkable
class FittedTask(Task, Protocol):
    """A task that reads its own labels, or needs to know more of the model than its scores."""

    def fit(self, model: ModelFacts, labels: LabelSource | None) -> Fit:
        """Refuse a model or labels that do not suit the task, and return what it must remember."""


@runtime_checkable
class LetterboxedTask(Task, Protocol):
    """A task that knows whether its model was trained on pictures that are padded with grey."""

    @property
    def letterboxed(self) -> bool: ...
