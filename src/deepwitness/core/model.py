"""The protocol through which every method sees a model.

A `Trace` holds the neuron values and the scores of one batch. An *answer* is what the task reads
from the scores, such as a label. The *original* model is the user's own, in its own runtime. `run`
may use a faster copy of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, Shape
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Cost
from deepwitness.core.errors import InputError
from deepwitness.core.task import Task
from deepwitness.core.trace import Trace


class Access(Flag):
    """The kinds of access that a model offers, and that a method needs."""

    LABELS = auto()
    SCORES = auto()
    GRADIENTS = auto()
    ACTIVATIONS = auto()
    GRAPH = auto()

    @property
    def words(self) -> list[str]:
        return [str(member.name).lower() for member in self]


@dataclass(frozen=True)
class Layer:
    """The neurons at one call of a hidden activation function."""

    name: str
    """The function and its number in execution order, such as `relu2`. It is the same in any
    framework."""
    source: str
    """The layer's name in the user's own model."""
    shape: Shape
    rising: Callable[[Tensor], Tensor] | None = field(default=None, compare=False)
    """The activation function, if it never decreases and is the same for every neuron."""
    dip: tuple[Callable[[Tensor], Tensor], float] | None = field(default=None, compare=False)
    """An activation function that falls and then rises, as GELU does, and where it turns."""
    resting: Array | None = field(default=None, compare=False)
    """The value above which each neuron is active, in flat order, if that may differ from 0."""

    @cached_property
    def floor(self) -> float | None:
        """Return the lowest possible activation, if that is known."""
        return None if self.rising is None else float(self.rising(torch.tensor(-math.inf)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Prediction:
    """What the user's own model, in its own runtime, makes of a batch."""

    answers: Array
    outputs: NamedArrays
    """Each of its outputs by name, with one row per input."""


class Model(Protocol):
    """A model that takes batches of inputs in the data's own layout and scale.

    The tensors that it returns are on the same device as the batch.
    """

    @property
    def task(self) -> Task: ...

    @property
    def access(self) -> Access: ...

    @property
    def limitation(self) -> str:
        """A sentence that says why it offers no more, such as an operator; it may be empty."""

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Return the layers that count for coverage, in execution order."""

    @property
    def classes(self) -> int:
        """Return the number of classes, or of outputs for a task without classes."""

    @property
    def batch_size(self) -> int: ...

    @property
    def noise(self) -> float:
        """Return the largest difference that was seen between two runs on one input."""

    @property
    def score_step(self) -> float | None:
        """Return the distance between two neighbouring scores, if they are quantised."""

    def run(self, batch: Batch, upto: int | None = None) -> Trace:
        """Run a batch, to the end or only as far as the layer `upto`."""

    def run_for_gradients(self, batch: Batch, upto: int | None = None, leak: bool = True) -> Trace:
        """Run a batch so that gradients can be taken. With `leak`, a little gradient passes
        inactive neurons."""

    def scores(self, batch: Batch, leak: bool = False) -> Tensor:
        """Return only the scores, which is faster than `run`. They have a gradient if the inputs
        require one."""

    def cost(self, upto: int | None = None) -> Cost:
        """Return the estimated work of `run`."""

    def original_outputs(self, batch: Batch) -> Array:
        """Return the output that the task reads, shape (N, outputs), from the user's own model."""

    def original_scores(self, batch: Batch) -> Array:
        """Return the scores, as far as the output of the user's own model shows them."""

    def predict(self, batch: Batch) -> Prediction:
        """Run the user's own model, in its own runtime."""

    def original_answers(self, batch: Batch) -> Array:
        """Return the answers of the user's own model, in its own runtime."""


def require(model: Model, needs: Access, method: str) -> None:
    """Refuse a method that needs more than the model offers."""
    if missing := needs & ~model.access:
        reason = model.limitation or "`deepwitness inspect` says why."
        raise InputError(
            f"{method} needs the model's {' and '.join(missing.words)}, "
            f"but this model offers only {', '.join(model.access.words)}.\n"
            f"{reason} docs/reference/models.md lists what works with each kind of model."
        )
