"""The protocol for what a model's outputs mean. The tasks themselves are in `deepwitness.tasks`.

An *answer* is what a model says about one input, such as a label or a set of boxes. An *outcome*
numbers the ways in which an answer can relate to the expected one, so that two failures of a seed
can be told apart. Arrays of scores, answers and expected answers have one row per input.

Every task implements `Task`. The other protocols are abilities that it may add.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from PIL.Image import Image
from torch import Tensor

from deepwitness.core.answers import NO_LABEL, Answer, answer_text, are_finite
from deepwitness.core.arrays import Array

LOWEST_SCORE = -1e30
"""Lower scores are clamped to this, so that differences stay finite where a class is masked."""


def floored(scores: Tensor) -> Tensor:
    """Return the scores with none below `LOWEST_SCORE`. It may be the same tensor."""
    # To look is cheaper than a clamp's gradient, unless the host must wait for a device.
    looks = scores.requires_grad and scores.is_cpu
    if looks and scores.detach().numpy().min(initial=0) >= LOWEST_SCORE:
        return scores
    return scores.clamp(min=LOWEST_SCORE)


class Task(Protocol):
    """Says what a model's answer is, when it is wrong, and which scores a search follows."""

    @property
    def has_classes(self) -> bool:
        """Return whether an answer is one class, whose score is the highest.

        Such a task gets the scores before any final softmax or sigmoid, and labels that are matched
        to class names. Targeted attacks and the tables by class need it. Any other task gets the
        model's outputs and the labels as they are.
        """

    def answers(self, scores: Array) -> Array:
        """Return the answer for each row of scores."""

    def usable(self, scores: Array) -> Array:
        """Return whether each row of scores has an answer at all, which a row of NaN does not."""

    def differs(self, answers: Array, expected: Array) -> Array:
        """Return whether each answer is wrong."""

    def outcome_count(self, outputs: int) -> int:
        """Return the number of outcomes for a model with this many scores."""

    def outcomes(self, answers: Array, expected: Array) -> Array:
        """Return the outcome of each answer, or `NO_LABEL` where it is not finite."""

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        """Return a score per outcome, shape (N, outcomes), and the index of the expected outcome.

        The highest score wins. Searches follow the gradient of these scores.
        """

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        """Return for each row the lead below which another runtime could change its outcome."""

    def repeats(self, answer: Array, stored: Array) -> bool:
        """Return whether one answer equals a stored one, apart from rounding."""

    def describe_difference(self, reference: str) -> str:
        """Complete "A test fails if ...", for an answer that differs from the `reference`."""

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        """Return notes on the clean accuracy. A warning that it is poor ends with the `remedy`."""

    def precision_notes(self, answers: Array) -> list[str]:
        """Return warnings if float32 is too coarse to judge answers of this size."""

    def why_useless(
        self, answers: Array, original: Array, expected: Array, has_labels: bool
    ) -> str | None:
        """Return why a model with these answers for a suite's seeds is useless, or None.

        No change of input moves a model that always gives one answer, so its lack of failures
        shows nothing. `original` holds the answers of the suite's own model.
        """


@runtime_checkable
class MultiOutputTask(Task, Protocol):
    """A task that reads several of a model's outputs. Any other task reads one, `--output`."""

    def read_outputs(self, outputs: Mapping[str, Tensor]) -> Tensor:
        """Return the scores, shape (N, scores), for the model's outputs by name."""


@runtime_checkable
class LinearTask(Task, Protocol):
    """A task whose failures are linear inequalities in the scores, so that proofs support it."""

    def violations(self, scores: Tensor, expected: Array, target: int | None) -> Tensor:
        """Return affine functions of the scores. The answer is right if all are below zero.

        `scores` has the shape (..., outputs), and `expected` is the answer of one seed.
        """

    def violation_bounds(self, lower: Tensor, upper: Tensor, expected: Array) -> Tensor:
        """Return upper bounds on the violations, from bounds on the scores of a batch of seeds."""


@runtime_checkable
class ComparableTask(Task, Protocol):
    """A task in which other models can outvote the tested one, so that `--against` supports it."""

    def disagreement(
        self,
        scores: Tensor,
        others: list[Tensor],
        quorum: int,
        weights: Array,
        targets: Array | None,
    ) -> Tensor:
        """Return a margin per input, which is positive where a `quorum` of the others disagrees.

        `weights`, of shape (others, N), scales each other model's leads to those of `scores`.
        """

    def majority_answer(self, answer: Array, others: Array, quorum: int) -> Array:
        """Return the answer with which a `quorum` of the others overrules `answer`, or `answer`."""


@runtime_checkable
class RelativeTask(Task, Protocol):
    """A task in which what a test must keep depends on the model's answer for its seed."""

    def expected(self, answers: Array, labels: Array | None) -> Array:
        """Return what is expected of each seed's tests, from the seeds' answers and any labels.

        A seed `differs` from its own expected answer only if the model gets nothing right on it.
        """


@runtime_checkable
class MeasuredTask(Task, Protocol):
    """A task with metrics of its own. That of any other task is its accuracy."""

    def metrics(self, answers: Array, expected: Array) -> dict[str, float]:
        """Return the metrics of these answers as fractions, by name, with the main one first."""

    def class_metrics(self, answers: Array, expected: Array) -> dict[int, tuple[float, int]]:
        """Return for each labelled class its main metric, and the number of inputs that have it."""


@runtime_checkable
class GradedTask(MeasuredTask, Protocol):
    """A task whose answers have many parts, such as objects, so that some failures are worse.

    Its attacks go on after a seed's first failure, and keep the test with the most damage.
    """

    def damage(self, answers: Array, expected: Array) -> Array:
        """Return for each answer a number from 0 to 1 that rises as the main metric falls."""

    def damage_loss(self, scores: Tensor, expected: Array) -> Tensor:
        """Return a loss per input, shape (N,), whose gradient leads to more damage."""


@runtime_checkable
class DescribedTask(Task, Protocol):
    """A task that puts its answers and failures into words itself."""

    def answer_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        """Return one input's answer in a few words."""

    def expected_text(self, expected: Answer, class_names: Sequence[str]) -> str:
        """Return what is expected of one input in a few words."""

    def failure_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        """Return what is wrong with one answer, such as `missed dog, invented kite`."""


@runtime_checkable
class SpatialTask(Task, Protocol):
    """A task whose answers have a place in the picture, so that they move with it and are drawn."""

    def moved(self, expected: Array, transforms: Array, frames: Array | None = None) -> Array:
        """Return what is expected once each picture has been moved by an affine transform.

        A transform has the shape (2, 3), and takes a point (x, y, 1) to its new place. Both are in
        fractions of the model's input. So are the `frames` of padded pictures, shape (N, 4): left,
        top, right and bottom. Whatever leaves its picture is no longer expected.
        """

    def draw(self, picture: Image, answer: Answer, class_names: Sequence[str]) -> Image:
        """Return a copy of an RGB picture of any size, with an answer or a label drawn on it."""


@runtime_checkable
class ExportedTask(Task, Protocol):
    """A task that expects rows of numbers which are not the labels as a user would give them."""

    def labels_in(self, expected: Array) -> Array | None:
        """Return the label of each seed as a data file holds it, or None if there are none."""


def expected_for(task: Task, answers: Array, labels: Array | None) -> Array:
    """Return what is expected of the tests of seeds with these answers, and perhaps labels."""
    if isinstance(task, RelativeTask):
        return task.expected(answers, labels)
    return answers.copy() if labels is None else labels


def metrics_of(task: Task, answers: Array, expected: Array) -> dict[str, float]:
    """Return a task's metrics for these answers as fractions, with the main one first."""
    if isinstance(task, MeasuredTask):
        return task.metrics(answers, expected)
    return {"accuracy": float((~task.differs(answers, expected)).mean())}


def answer_texts(
    task: Task | None, expected: Answer, answer: Answer, class_names: Sequence[str]
) -> tuple[str, str]:
    """Return what is expected of one input, and the model's answer, as a person reads them."""
    if not isinstance(task, DescribedTask):
        return answer_text(expected, class_names), answer_text(answer, class_names)
    expected_text = task.expected_text(expected, class_names)
    if not are_finite(np.array([answer]))[0]:
        return expected_text, answer_text(NO_LABEL, class_names)
    return expected_text, task.answer_text(answer, expected, class_names)


def failure_kinds(task: Task, answers: Array, expected: Array, keeps_labels: bool) -> Array:
    """Return a number for each answer that distinguishes the failures of one seed.

    A class does so under any oracle. Other outcomes are relative to the seed's expected answer, so
    they mean something only under an oracle that `keeps_labels`.
    """
    outcomes = task.outcomes(answers, expected)
    return outcomes if keeps_labels or task.has_classes else outcomes.clip(max=0)
