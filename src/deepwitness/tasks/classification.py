"""Classification: each input gets the one class whose score is the highest.

A score's *lead* is by how much it exceeds the next best. `core.task` documents the methods.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array
from deepwitness.core.task import LOWEST_SCORE, floored
from deepwitness.core.tolerances import MARGIN, lower_median, rounding_error
from deepwitness.tasks import TASKS

FEWEST_FOR_MAJORITY = 30
"""The fewest inputs on which a model is compared with one that always gives the same answer."""


@TASKS.register("classification")
@dataclass(frozen=True)
class Classification:
    """The highest score wins. Both the answer and the outcome are the index of that class."""

    has_classes = True

    def answers(self, scores: Array) -> Array:
        return np.where(self.usable(scores), scores.argmax(1), NO_LABEL)

    def usable(self, scores: Array) -> Array:
        """A masked class may score minus infinity, so only the highest score must be finite."""
        return np.asarray(np.isfinite(scores.max(1)))

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(answers != expected)

    def outcome_count(self, outputs: int) -> int:
        return outputs

    def outcomes(self, answers: Array, expected: Array) -> Array:
        return answers

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        # A model that gives only labels has scores for just those that it has given so far.
        missing = max(int(expected.max(initial=0)) + 1 - scores.shape[1], 0)
        scores = functional.pad(scores, (0, missing)) if missing else scores
        return floored(scores), torch.as_tensor(expected, device=scores.device)

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        """Add the rounding of the leading score to that of the terms which were summed to make it.

        The terms are taken to be as large as the row's lead, since a constant that is added to all
        scores does not show in it. A row near a boundary has a small lead whatever its terms are,
        so it gets the median lead of the `usual_scores`, up to a hundred times its own.
        """
        best, lead = _best_and_lead(scores)
        usual = lower_median(lead if usual_scores is None else _best_and_lead(usual_scores)[1])
        # The lead over a masked class is huge, and says nothing about the terms.
        own_terms = np.minimum(lead, np.abs(best))
        usual_terms = np.where(lead > 0, np.minimum(usual, 100 * lead), usual)
        return np.asarray(rounding_error(best) + MARGIN / 2 * np.maximum(own_terms, usual_terms))

    def repeats(self, answer: Array, stored: Array) -> bool:
        return bool(answer == stored)

    def describe_difference(self, reference: str) -> str:
        return f"its class differs from {reference}"

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        correct = int((answers == labels).sum())
        if is_near_chance(correct / len(labels), max(outputs, int(labels.max()) + 1)):
            return [f"Warning: accuracy is near chance. {remedy}"]
        is_enough = len(labels) >= FEWEST_FOR_MAJORITY
        if is_enough and correct <= _count_commonest(labels) < 0.95 * len(labels):
            return [f"Warning: always giving the most common label would do as well. {remedy}"]
        return []

    def precision_notes(self, answers: Array) -> list[str]:
        return []

    def why_useless(
        self, answers: Array, original: Array, expected: Array, has_labels: bool
    ) -> str | None:
        correct, before = int((answers == expected).sum()), int((original == expected).sum())
        if correct == 0:
            return "the model gets none of the seeds right"
        if correct <= _count_commonest(expected) and correct < before:
            return (
                f"the model gets {correct:,} of the {len(expected):,} seeds right, where the "
                f"suite's own got {before:,}. Always giving one label would do as well"
            )
        return None

    def violations(self, scores: Tensor, expected: Array, target: int | None) -> Tensor:
        label, classes = int(expected), range(scores.shape[-1])
        rivals = [rival for rival in classes if rival != label and target in (None, rival)]
        return scores[..., rivals] - scores[..., [label]]

    def violation_bounds(self, lower: Tensor, upper: Tensor, expected: Array) -> Tensor:
        labels = torch.as_tensor(expected, device=lower.device)[:, None]
        return (upper - lower.gather(1, labels)).scatter(1, labels, -1)

    def disagreement(
        self,
        scores: Tensor,
        others: list[Tensor],
        quorum: int,
        weights: Array,
        targets: Array | None,
    ) -> Tensor:
        """Return by how much a quorum prefers some class that the tested model does not."""
        classes = max(model_scores.shape[1] for model_scores in (scores, *others))
        leads = _leads(scores, classes)
        support = torch.stack([_leads(other, classes) for other in others])
        scales = torch.as_tensor(weights, device=scores.device)[:, :, None]
        support = (support * scales).nan_to_num(-torch.inf)
        margin = torch.minimum(support.topk(quorum, dim=0).values[-1], -leads).amax(1)
        if targets is None:
            return margin
        columns = torch.as_tensor(targets, device=scores.device)[:, None]
        return margin.minimum(leads.gather(1, columns)[:, 0])

    def majority_answer(self, answer: Array, others: Array, quorum: int) -> Array:
        labels, votes = np.unique(others[others != answer], return_counts=True)
        return np.asarray(labels[votes.argmax()] if votes.max(initial=0) >= quorum else answer)


def is_near_chance(accuracy: float, classes: int) -> bool:
    """Return whether an accuracy lies in the lowest fifth of the range from chance to 1."""
    chance = 1 / classes
    return accuracy <= chance + (1 - chance) / 5


def _count_commonest(labels: Array) -> int:
    return int(np.unique(labels, return_counts=True)[1].max())


def _best_and_lead(scores: Array) -> tuple[Array, Array]:
    """Return each row's highest score and its lead over the next, or 0 where that is not finite."""
    ranked = np.sort(scores.astype(np.float64), axis=1)[:, -2:]
    with np.errstate(invalid="ignore"):
        best, lead = ranked[:, -1], ranked[:, -1] - ranked[:, 0]
    return np.where(np.isfinite(best), best, 0), np.where(np.isfinite(lead), lead, 0)


def _leads(scores: Tensor, classes: int) -> Tensor:
    """Return by how much each of this many classes scores above the best other one."""
    scores = functional.pad(scores, (0, classes - scores.shape[1])).clamp(min=LOWEST_SCORE)
    first, second = torch.split(scores.topk(2).values, 1, dim=1)
    return scores - torch.where(scores >= first, second, first)
