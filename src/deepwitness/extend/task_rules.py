"""The rules that a task must keep, for `Task` itself and for each ability that it adds.

The rules are tried on a model's answers for some seeds, and on the same answers *rolled* by one
row, so that most are wrong.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.task import (
    DescribedTask,
    GradedTask,
    LinearTask,
    MeasuredTask,
    SpatialTask,
    Task,
    expected_for,
)

Rules = Iterator[tuple[object, str]]
"""Yields whether each rule holds, and the words that complete "the rule that ..."."""


@dataclass(frozen=True)
class _Sample:
    scores: Tensor
    answers: Array
    expected: Array
    """What is expected if each answer serves as its own label."""

    @property
    def rolled(self) -> Array:
        return np.roll(self.expected, 1, axis=0)


def task_rules(task: Task, scores: Tensor) -> Rules:
    """Try every rule that applies to a fitted task, on a model's scores for several inputs."""
    answers = task.answers(scores.numpy())
    sample = _Sample(scores, answers, expected_for(task, answers, None))
    yield from _basic_rules(task, sample)
    for ability in (MeasuredTask, GradedTask, DescribedTask, SpatialTask, LinearTask):
        names = [name for name in vars(ability) if not name.startswith("_")]
        is_begun = any(hasattr(task, name) for name in names)
        yield (
            isinstance(task, ability) or not is_begun,
            f"a task has all the methods of {ability.__name__}, or none",
        )
    if isinstance(task, MeasuredTask):
        yield from _measured_rules(task, sample)
    if isinstance(task, GradedTask):
        yield from _graded_rules(task, sample)
    if isinstance(task, DescribedTask):
        yield from _described_rules(task, sample)
    if isinstance(task, SpatialTask):
        yield from _spatial_rules(task, sample)
    if isinstance(task, LinearTask):
        yield from _linear_rules(task, sample)


def _basic_rules(task: Task, sample: _Sample) -> Rules:
    yield not task.differs(sample.answers, sample.expected).any(), "no answer differs from itself"
    outcome_scores, passing = task.outcome_scores(sample.scores, sample.rolled)
    outcomes = task.outcome_count(sample.scores.shape[1])
    yield outcome_scores.shape[1] == outcomes, "there is a score for each outcome"
    loses = (outcome_scores.argmax(1) != passing).numpy()
    yield (
        np.array_equal(loses, task.differs(sample.answers, sample.rolled)),
        "an answer differs exactly where the expected outcome does not have the highest score",
    )
    stored = (np.asarray(as_answer(answer)) for answer in sample.answers)
    yield (
        all(map(task.repeats, map(np.asarray, sample.answers), stored)),
        "an answer repeats itself",
    )


def _measured_rules(task: MeasuredTask, sample: _Sample) -> Rules:
    right, wrong = (
        list(task.metrics(sample.answers, expected).values())
        for expected in (sample.expected, sample.rolled)
    )
    yield right and all(0 <= value <= 1 for value in right + wrong), "metrics are fractions"
    yield right[0] >= wrong[0], "the first metric is higher for better answers"
    by_class = task.class_metrics(sample.answers, sample.expected).values()
    yield (
        all(0 <= value <= 1 and 0 < inputs <= len(sample.answers) for value, inputs in by_class),
        "each class has a fraction and a number of inputs",
    )


def _graded_rules(task: GradedTask, sample: _Sample) -> Rules:
    right, wrong = (task.damage(sample.answers, each) for each in (sample.expected, sample.rolled))
    in_range = wrong.shape == (len(sample.answers),) and ((wrong >= 0) & (wrong <= 1)).all()
    yield in_range, "damage is a number from 0 to 1 for each input"
    yield right.mean() <= wrong.mean(), "damage is lower for better answers"
    with torch.enable_grad():
        scores = sample.scores.clone().requires_grad_()
        loss = task.damage_loss(scores, sample.expected)
        yield loss.shape == wrong.shape, "there is a damage loss for each input"
        has_gradient = loss.requires_grad and torch.autograd.grad(loss.sum(), scores)[0].any()
    yield has_gradient, "the damage loss has a gradient"


def _described_rules(task: DescribedTask, sample: _Sample) -> Rules:
    pairs = zip(map(as_answer, sample.answers), map(as_answer, sample.rolled), strict=True)
    for answer, expected in pairs:
        texts = (
            task.answer_text(answer, expected, []),
            task.expected_text(expected, []),
            task.failure_text(answer, expected, []),
        )
        yield (
            all(isinstance(text, str) and text for text in texts),
            "answers and failures are put into words, also without class names",
        )


def _spatial_rules(task: SpatialTask, sample: _Sample) -> Rules:
    unmoved = task.moved(sample.expected, np.tile(np.eye(2, 3), (len(sample.expected), 1, 1)))
    yield not task.differs(sample.answers, unmoved).any(), "the identity moves no label"
    picture = Image.new("RGB", (48, 40))
    drawn = task.draw(picture, as_answer(sample.answers[0]), [])
    yield drawn.size == picture.size and not picture.getbbox(), "`draw` draws on a copy"


def _linear_rules(task: LinearTask, sample: _Sample) -> Rules:
    wrong = task.differs(sample.answers, sample.rolled)
    rows = zip(sample.scores, sample.rolled, strict=True)
    worst = np.array([task.violations(row, expected, None).max().item() for row, expected in rows])
    yield (worst[wrong] >= 0).all(), "a wrong answer has a violation of at least zero"
    bounds = task.violation_bounds(sample.scores, sample.scores, sample.rolled).amax(1).numpy()
    yield (bounds[wrong] >= 0).all(), "the bounds on the violations hold"
