"""What a model's outputs mean: a class, or values.

An *answer* is what the model says of one input: a label, or a row of values. An *outcome* numbers
the ways in which an answer can differ from the expected one, so that failures can be told apart.
"""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array
from deepwitness.core.tolerances import MARGIN, lower_median, rounding_error

LOWEST_SCORE = -1e30


@dataclass(frozen=True)
class Classification:
    """The highest score wins. The outcome is the label."""

    tolerance = None

    def outcome_count(self, classes: int) -> int:
        return classes

    def answers(self, scores: Array) -> Array:
        return np.where(np.isfinite(scores.max(1)), scores.argmax(1), NO_LABEL)

    def outcomes(self, answers: Array, expected: Array) -> Array:
        return answers

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(answers != expected)

    def contest(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        """A score for each outcome, of which the highest comes about; and the one that passes."""
        # A model that gives only labels has scores for just those that it has given so far.
        missing = max(int(expected.max(initial=0)) + 1 - scores.shape[1], 0)
        scores = functional.pad(scores, (0, missing)) if missing else scores
        # Differences of scores must stay finite where a class is masked with -infinity.
        return scores.clamp(min=LOWEST_SCORE), torch.from_numpy(expected)

    def usable(self, scores: Array) -> Array:
        """Return whether each row of scores has an answer. A masked class may score -infinity."""
        return np.asarray(np.isfinite(scores.max(1)))

    def tie_margins(self, scores: Array, others: Array | None = None) -> Array:
        """Return for each row the lead below which another runtime or batch could flip its label.

        Rounding has two parts: that of the leading score itself, and that of the terms which were
        summed to make it. The terms are taken to be as large as the row's lead, since a constant
        that is added to all scores does not show in it. A row that happens to lie near a boundary
        has a small lead whatever its terms are, so it gets the usual lead of the `others` (by
        default, of these rows), up to a hundred times its own.
        """
        best, lead = _best_and_lead(scores)
        usual = lower_median(lead if others is None else _best_and_lead(others)[1])
        # The lead over a masked class is huge, and says nothing of the terms.
        own_terms = np.minimum(lead, np.abs(best))
        usual_terms = np.where(lead > 0, np.minimum(usual, 100 * lead), usual)
        return np.asarray(rounding_error(best) + MARGIN / 2 * np.maximum(own_terms, usual_terms))


def _best_and_lead(scores: Array) -> tuple[Array, Array]:
    """Return each row's highest score and its lead over the next, or 0 where that is not finite."""
    ranked = np.sort(scores.astype(np.float64), axis=1)[:, -2:]
    with np.errstate(invalid="ignore"):
        best, lead = ranked[:, -1], ranked[:, -1] - ranked[:, 0]
    return np.where(np.isfinite(best), best, 0), np.where(np.isfinite(lead), lead, 0)


@dataclass(frozen=True)
class Regression:
    """Outcome 0: every output is within the tolerance. Else output `k` has moved most: up for
    outcome `2k + 1`, and down for `2k + 2`."""

    tolerance: float

    def outcome_count(self, outputs: int) -> int:
        return 2 * outputs + 1

    def answers(self, scores: Array) -> Array:
        return scores.astype(np.float64)

    def outcomes(self, answers: Array, expected: Array) -> Array:
        return Classification().answers(self._excess(torch.from_numpy(answers), expected).numpy())

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(self.outcomes(answers, expected) != 0)

    def contest(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        allowance = torch.from_numpy(self.allowance(expected).repeat(2, axis=1))
        excess = self._excess(scores, expected) - functional.pad(allowance, (1, 0))
        return excess, torch.zeros(len(scores), dtype=torch.int64)

    def usable(self, scores: Array) -> Array:
        return np.asarray(np.isfinite(scores).all(1))

    def tie_margins(self, scores: Array, others: Array | None = None) -> Array:
        """The outputs' own rounding is in their `allowance`."""
        return np.full(len(scores), MARGIN * self.tolerance)

    def allowance(self, outputs: Array) -> Array:
        """For each output, a few of float32's steps. One large output says nothing of another."""
        return rounding_error(outputs)

    def _excess(self, scores: Tensor, expected: Array) -> Tensor:
        change = scores.double() - torch.from_numpy(expected)
        both_ways = torch.stack([change, -change], dim=2).flatten(1)
        return functional.pad(both_ways - self.tolerance, (1, 0))


Task: TypeAlias = Classification | Regression


def task_for(tolerance: float | None) -> Task:
    return Classification() if tolerance is None else Regression(tolerance)


def kinds(task: Task, answers: Array, expected: Array, from_seed: bool) -> Array:
    """What tells a seed's failures apart. How a regression has moved does so only if it is held to
    its seed's outputs."""
    outcomes = task.outcomes(answers, expected)
    return outcomes if from_seed or task.tolerance is None else np.minimum(outcomes, 0)
