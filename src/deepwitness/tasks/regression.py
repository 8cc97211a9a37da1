"""Regression: each output must stay within a tolerance of its expected value."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.errors import InputError
from deepwitness.core.tolerances import MARGIN, rounding_error
from deepwitness.tasks import TASKS
from deepwitness.tasks.base import OutputTask
from deepwitness.tasks.classification import FEWEST_FOR_MAJORITY


@TASKS.register("regression")
def regression(*, tolerance: float | None = None) -> "Regression":
    """Each output is a quantity, and may be off its label by at most the `tolerance`."""
    if tolerance is None:
        raise InputError(
            "--task regression needs a tolerance.\n"
            "Pass --tolerance: the largest error of an output that is allowed, in its own units."
        )
    return Regression(tolerance)


@dataclass(frozen=True)
class Regression(OutputTask):
    """The answer is the row of outputs.

    The outcome is 0 if every output is within the tolerance. Otherwise it names the output `k` that
    has moved most: it is `2k + 1` for a move up, and `2k + 2` for a move down.
    """

    tolerance: float

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(self.outcomes(answers, expected) != 0)

    def outcome_count(self, outputs: int) -> int:
        return 2 * outputs + 1

    def outcomes(self, answers: Array, expected: Array) -> Array:
        excess = self._excess(torch.from_numpy(answers), expected).numpy()
        return np.where(np.isfinite(excess.max(1)), excess.argmax(1), NO_LABEL)

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        # Each output has its own rounding, since one large output says nothing about another.
        rounding = torch.as_tensor(rounding_error(expected).repeat(2, axis=1), device=scores.device)
        excess = self._excess(scores, expected) - functional.pad(rounding, (1, 0))
        return excess, scores.new_zeros(len(scores), dtype=torch.int64)

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        """The rounding of the outputs themselves is already part of `outcome_scores`."""
        return np.full(len(scores), MARGIN * self.tolerance)

    def repeats(self, answer: Array, stored: Array) -> bool:
        allowed = MARGIN * (10 * self.tolerance + np.abs(stored) / 10) + 1e-6
        return bool((np.abs(answer - stored) <= allowed).all())

    def describe_difference(self, reference: str) -> str:
        return f"an output lies more than {self.tolerance:g} from {reference}"

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        error = np.abs(answers - labels).mean()
        notes = [f"Correct means within the tolerance; the mean absolute error is {error:.4g}."]
        if len(labels) >= FEWEST_FOR_MAJORITY and error > np.abs(labels - labels.mean(0)).mean():
            notes.append(f"Warning: the mean of the labels would do better. {remedy}")
        return notes

    def precision_notes(self, answers: Array) -> list[str]:
        rounding = rounding_error(answers).max()
        if rounding <= self.tolerance / 10:
            return []
        return [
            f"Warning: outputs of this size are exact only to {rounding:.2g}. A seed whose "
            "tests exceed the tolerance by less than that is unknown."
        ]

    def why_useless(
        self, answers: Array, original: Array, expected: Array, has_labels: bool
    ) -> str | None:
        if not np.isfinite(answers).all():
            return "the model gives NaN or infinite outputs for some of the seeds"
        is_constant = np.ptp(answers, axis=0) <= self.tolerance
        if not has_labels:
            # The model may be right on another scale, but not if it ignores its input.
            has_moved = np.abs(answers - original).max(axis=0) > self.tolerance
            if (is_constant & has_moved).any():
                return (
                    "the model gives every seed about the same output, and not that of the "
                    "suite's own"
                )
            return None
        # Compare mean absolute errors, output by output. The best constant is the labels' median.
        error, before, by_constant = (
            np.abs(outputs - expected).mean(axis=0)
            for outputs in (answers, original, np.median(expected, axis=0))
        )
        useless = (is_constant | (error >= by_constant)) & (error > before + self.tolerance)
        if not useless.any():
            return None
        output = useless.argmax()
        return (
            f"the model's mean absolute error on the seeds is {error[output]:.4g}, where that of "
            f"the suite's own was {before[output]:.4g}. A constant would do as well"
        )

    def violations(self, scores: Tensor, expected: Array, target: int | None) -> Tensor:
        return self.violation_bounds(scores, scores, np.array(expected))

    def violation_bounds(self, lower: Tensor, upper: Tensor, expected: Array) -> Tensor:
        values = torch.as_tensor(expected, device=lower.device)
        return torch.cat([upper - values, values - lower], -1) - self.tolerance

    def disagreement(
        self,
        scores: Tensor,
        others: list[Tensor],
        quorum: int,
        weights: Array,
        targets: Array | None,
    ) -> Tensor:
        gaps = torch.stack(others) - scores
        both_ways = torch.cat([gaps, -gaps], 2).nan_to_num(-torch.inf)
        rounding = rounding_error(to_numpy(scores))
        allowed = self.tolerance + torch.as_tensor(rounding, device=scores.device)
        return (both_ways.topk(quorum, dim=0).values[-1] - allowed.repeat(1, 2)).amax(1)

    def majority_answer(self, answer: Array, others: Array, quorum: int) -> Array:
        if (~np.isfinite(others).all(1)).sum() >= quorum:
            return np.full_like(answer, np.nan)
        ranked = np.sort(np.where(np.isfinite(others), others, answer), axis=0)
        below, above = ranked[quorum - 1], ranked[-quorum]
        is_above = above - answer > answer - below
        return np.asarray(np.where(is_above, np.fmax(above, answer), np.fmin(below, answer)))

    def _excess(self, scores: Tensor, expected: Array) -> Tensor:
        """Return, in the order of the outcomes, by how much each move exceeds the tolerance."""
        change = scores.double() - torch.as_tensor(expected, device=scores.device)
        both_ways = torch.stack([change, -change], dim=2).flatten(1)
        return functional.pad(both_ways - self.tolerance, (1, 0))
