"""What decides whether an input fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.features import Features
from deepwitness.core.model import Model
from deepwitness.core.task import failure_kinds
from deepwitness.core.ties import TieMargins
from deepwitness.core.trace import Trace
from deepwitness.core.user_function import UserFunction


@dataclass(frozen=True)
class OracleContext:
    """What an oracle may consult. Its factory takes this."""

    model: Model
    expected: Array
    """Each seed's label; without labels, the model's own answer for it."""
    seeds: Callable[[Array], Tensor]
    """The inputs of these seeds."""
    valid_range: tuple[Array, Array]
    against: Sequence[Model] = ()
    holds: UserFunction | None = None
    features: Features = field(default_factory=Features)


@dataclass(frozen=True)
class Verdicts:
    failed: Array
    answers: Array
    """Those of the user's original model."""
    details: list[dict[str, Any]] | None = None
    """For each input, what a suite keeps beside the verdict."""


class Oracle:
    """It has a quick `margin`, which guides a search, and the last word in `confirm`.

    `seeds` always holds a seed's index for each input.
    """

    keeps_labels = False
    """Whether tests are held to their seed's label. Then a seed that lacks it is set apart."""
    confirm_overrides = False
    """Whether `confirm` stands where the margin says otherwise. Else such a test is dropped."""
    judges_nan = False
    differentiable = True
    """Whether the margin has a gradient, where the model has one."""
    has_targets = True
    """Whether the margin can aim at one outcome."""
    has_ties = True
    """Whether a margin near zero is a matter of rounding, and so decides nothing."""
    against: Sequence[Model] = ()
    runs = 1
    """Of a model, to confirm one input."""

    def __init__(self, context: OracleContext) -> None:
        self.context, self.model, self.task = context, context.model, context.model.task
        self.ties = TieMargins(self.model, context.seeds, len(context.expected))

    def tie_margins(self, seeds: Array) -> Array:
        """Return for each seed the margin within which a verdict near it could flip."""
        return self.ties(seeds) if self.has_ties else np.zeros(len(seeds))

    def fails_clearly(self, margins: Tensor | Array, seeds: Array) -> Tensor:
        """Return where a search may stop: at twice the tie margin, so that the judge agrees."""
        return torch.as_tensor(margins) > 2 * torch.from_numpy(self.tie_margins(seeds))

    def may_fail(self, margins: Array, answers: Array, seeds: Array) -> Array:
        """Return which inputs fail as they were just run, however narrowly."""
        return (margins >= 0) & self.has_ties

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """A value per input that is positive when it fails; with `targets`, with that outcome."""
        raise NotImplementedError

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        """From the user's original models."""
        raise NotImplementedError

    def recheck(self, inputs: Tensor, seeds: Array, stored: Verdicts) -> Array:
        """Whether stored tests fail now. One that passed may lie on a boundary, and still does."""
        failed = self.confirm(inputs, seeds).failed
        if (unsure := failed & ~stored.failed).any():
            rows = np.flatnonzero(unsure)
            margin = self.margin(self.model.run(inputs[rows]), seeds[rows])
            failed[rows] = margin.abs().numpy() > self.tie_margins(seeds[rows])
        return failed

    def outcomes(self, answers: Array, seeds: Array) -> Array:
        return failure_kinds(self.task, answers, self.context.expected[seeds], self.keeps_labels)

    def statement(self) -> str:
        """Completes "A test fails if ..."."""
        raise NotImplementedError
