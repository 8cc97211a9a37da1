"""The base class of oracles, which decide whether an input fails.

An oracle's *margin* is a number per input that is positive where it fails. A margin within the *tie
margin* of zero could change its sign by rounding. An *outcome* numbers the ways in which an answer
can be wrong, such as the wrong class. A `Trace` holds the values of one batch in the model, and a
seed's *context* holds the model's other inputs, such as a mask.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, NamedArrays, to_numpy
from deepwitness.core.batch import Batch, Context, context_on, context_rows
from deepwitness.core.features import Features
from deepwitness.core.model import Model
from deepwitness.core.task import failure_kinds
from deepwitness.core.ties import TieMargins
from deepwitness.core.trace import Trace
from deepwitness.core.user_function import UserFunction


@dataclass(frozen=True)
class OracleContext:
    """What an oracle may consult. Every oracle is built from this."""

    model: Model
    expected: Array
    """Each seed's label. Without labels, it is the model's own answer for the seed."""
    seeds: Callable[[Array], Tensor]
    """Returns the inputs of the seeds with these indices."""
    valid_range: tuple[Array, Array]
    against: Sequence[Model] = ()
    """The other models, from `--against`."""
    holds: UserFunction | None = None
    """The user's property, from `--holds`."""
    features: Features = field(default_factory=Features)
    seed_context: Context = field(default_factory=dict)
    """The model's other inputs, with a row for each seed."""


@dataclass(frozen=True)
class Verdicts:
    """An oracle's final decisions about a batch."""

    failed: Array
    answers: Array
    """The answers of the user's original model."""
    details: list[dict[str, Any]] | None = None
    """For each input, what a suite stores beside the verdict."""
    outputs: NamedArrays = field(default_factory=dict)
    """The original model's outputs by name, which a suite stores too."""


class Oracle:
    """Decides whether inputs fail.

    A subclass implements `margin`, which is fast and guides a search, `confirm`, which has the last
    word, and `statement`. In every method, `seeds` holds the index of each input's seed.
    """

    keeps_labels = False
    """Whether a test must keep its seed's label. If so, no test near a misclassified seed can
    fail."""
    confirm_overrides = False
    """Whether the verdict of `confirm` stands where the margin disagrees. Otherwise such a test is
    dropped."""
    judges_nan = False
    """Whether it has a verdict for outputs that are NaN or infinite."""
    differentiable = True
    """Whether the margin has a gradient, where the model has one."""
    has_targets = True
    """Whether the margin can aim at one outcome."""
    has_ties = True
    """Whether a margin near zero is a matter of rounding, and so decides nothing."""
    against: Sequence[Model] = ()
    runs = 1
    """How many runs of a model it takes to confirm one input."""

    def __init__(self, context: OracleContext) -> None:
        self.context, self.model, self.task = context, context.model, context.model.task
        self._context_by_device: dict[torch.device, Context] = {}
        self.ties = TieMargins(self.model, self.seed_batch, len(context.expected))
        self._seed_of: Array | None = None
        """In an oracle from `expecting`, the seed of each test."""

    def expecting(self, expected: Array, seeds: Array) -> Self:
        """Return this oracle for tests that each expect their own answer, such as a moved box.

        `seeds` holds each test's seed. In place of seeds, the new oracle's methods take the tests'
        indices.
        """
        oracle, context = copy.copy(self), self.context
        oracle.context = replace(
            context,
            expected=expected,
            seeds=lambda tests: context.seeds(seeds[tests]),
            seed_context=context_rows(context.seed_context, seeds),
        )
        oracle._context_by_device, oracle._seed_of = {}, seeds
        return oracle

    def batch(self, inputs: Tensor, seeds: Array) -> Batch:
        """Return inputs together with the context of their seeds, ready for a model."""
        if not self.context.seed_context:
            return Batch(inputs)
        device = inputs.device
        if device not in self._context_by_device:
            self._context_by_device[device] = context_on(self.context.seed_context, device)
        return Batch(inputs, context_rows(self._context_by_device[device], seeds))

    def seed_batch(self, seeds: Array) -> Batch:
        """Return the seeds themselves, ready for a model."""
        return self.batch(self.context.seeds(seeds), seeds)

    def tie_margins(self, seeds: Array) -> Array:
        """Return for each seed the margin within which a verdict near it could flip."""
        seeds = seeds if self._seed_of is None else self._seed_of[seeds]
        return self.ties(seeds) if self.has_ties else np.zeros(len(seeds))

    def fails_clearly(self, margins: Tensor | Array, seeds: Array) -> Tensor:
        """Return where a search may stop: at twice the tie margin, so that the judge agrees."""
        margins = torch.as_tensor(margins)
        return margins > torch.as_tensor(2 * self.tie_margins(seeds), device=margins.device)

    def may_fail(self, margins: Array, answers: Array, seeds: Array) -> Array:
        """Return which inputs fail in the run that was just made, however narrowly."""
        return (margins >= 0) & self.has_ties

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """Return a value per input that is positive if it fails. With `targets`, it must fail with
        that outcome."""
        raise NotImplementedError

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        """Decide which inputs fail, using the user's original models."""
        raise NotImplementedError

    def recheck(self, inputs: Tensor, seeds: Array, stored: Verdicts) -> Array:
        """Return whether stored tests fail now. One that passed and lies on a boundary still
        passes."""
        failed = self.confirm(inputs, seeds).failed
        if (unsure := failed & ~stored.failed).any():
            rows = np.flatnonzero(unsure)
            margin = self.margin(self.model.run(self.batch(inputs, seeds)[rows]), seeds[rows])
            failed[rows] = to_numpy(margin.abs()) > self.tie_margins(seeds[rows])
        return failed

    def outcomes(self, answers: Array, seeds: Array) -> Array:
        """Return the numbers that tell the failures of one seed apart."""
        return failure_kinds(self.task, answers, self.context.expected[seeds], self.keeps_labels)

    def statement(self) -> str:
        """Return the words that complete "A test fails if ..."."""
        raise NotImplementedError
