"""The losses that attacks maximise. Each one rises towards a failure.

An *outcome* is a class, or in another task a way to pass or fail, such as a missed object. The
outcome with the highest score is the model's answer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch import Tensor

from deepwitness.attacks.parts import host_losses
from deepwitness.core.arrays import Array
from deepwitness.core.task import GradedTask
from deepwitness.tasks.masks.scored_pixels import ScoredPixels

USUAL_LEAD = 10.0
"""Scores are scaled so that the median seed's best leads its second by this. Then no attack
depends on the size of a model's logits, and constants mean the same for every model."""


class RawScores(NamedTuple):
    """A batch's scores as the task reads them, for the losses that know its answers' parts."""

    task: GradedTask
    scores: Tensor
    expected: Array
    seeds: Array
    pixels: ScoredPixels | None = None
    """For a segmenter, what has already been worked out from the scores."""


@dataclass(frozen=True)
class OutcomeScores:
    """The scores of a batch. Each loss has shape (N,) unless its docstring says otherwise."""

    scores: Tensor
    """The scaled scores, shape (N, outcomes)."""
    labels: Tensor
    """The index of each row's correct outcome."""
    target_labels: Tensor | None = None
    """In a targeted attack, the outcome that each row is to be driven to."""
    raw: RawScores | None = None
    """Under a `GradedTask`, what the outcomes' scores were made from."""

    def damage_loss(self) -> Tensor:
        """Return the task's own loss, which leads on to more damage after a first failure."""
        assert self.raw is not None
        if self.raw.pixels is not None:
            return self.raw.pixels.cross_entropy()
        return self.raw.task.damage_loss(self.raw.scores, self.raw.expected)

    def margin(self) -> Tensor:
        """Return Carlini and Wagner's margin: the lead of the best wrong outcome, or the target."""
        if host_losses.suit(self.scores):
            return host_losses.lead_of_others(self.scores, self._chosen, False, self._sign)
        # `max` picks one of several equals, where `amax` would let their gradients cancel.
        return self._lead(self._others.max(1).values)

    def log_odds(self) -> Tensor:
        """Return the log-odds against the label, or for the target.

        Its gradient has the direction of the cross-entropy's, and never underflows.
        """
        if host_losses.suit(self.scores):
            return host_losses.lead_of_others(self.scores, self._chosen, True, self._sign)
        return self._lead(self._others.logsumexp(1))

    def target_lead(self) -> Tensor:
        """Return the target's lead over the label alone. Without a target, return the margin."""
        if self.target_labels is None:
            return self.margin()
        if host_losses.suit(self.scores):
            return host_losses.gap(self.scores, self.target_labels, self.labels)
        return self.gaps(self.target_labels[:, None])[:, 0]

    def dlr(self) -> Tensor:
        """Return Croce and Hein's difference of logits ratio, or with few classes its numerator."""
        ranks = 3 if self.target_labels is None else 4
        if self.scores.shape[1] < ranks:
            return self.target_lead()
        best = self.scores.topk(ranks).values
        return self.target_lead() / (best[:, 0] - best[:, 2:].mean(1) + 1e-12)

    def rivals(self, most: int) -> Tensor:
        """Return the target, or else the wrong outcomes, best first. Shape (N, up to `most`)."""
        if self.target_labels is not None:
            return self.target_labels[:, None]
        return self._others.topk(min(most, self.scores.shape[1] - 1)).indices

    def gaps(self, rivals: Tensor) -> Tensor:
        """Return by how much each of these outcomes leads the label, shape (N, rivals)."""
        return self.scores.gather(1, rivals) - self.scores.gather(1, self.labels[:, None])

    def boundaries(self, most: int) -> Tensor:
        """Return values that are zero on the likeliest decision boundaries, (N, up to `most`)."""
        if self.target_labels is None:
            return self.gaps(self.rivals(most))
        return self.margin()[:, None]

    @property
    def _chosen(self) -> Tensor:
        """Return the target's column, or without a target the label's. Shape (N,)."""
        return self.labels if self.target_labels is None else self.target_labels

    @property
    def _sign(self) -> int:
        """Return 1 if the other outcomes are to rise above the chosen one, and otherwise -1."""
        return 1 if self.target_labels is None else -1

    @property
    def _others(self) -> Tensor:
        return self.scores.scatter(1, self._chosen[:, None], -math.inf)

    def _lead(self, others: Tensor) -> Tensor:
        """Return by how much `others` leads the label's score, or the target's leads it."""
        chosen = self.scores.gather(1, self._chosen[:, None])[:, 0]
        return others - chosen if self.target_labels is None else chosen - others


Loss: TypeAlias = Callable[[OutcomeScores], Tensor]
"""A loss returns one value per row, or several."""


def usual_lead_factor(scores: Tensor) -> float:
    """Return the factor that scales these scores of the seeds to a lead of `USUAL_LEAD`.

    It rests on medians, so that a few rows with huge scores do not change it.
    """
    ranked = scores.double().nan_to_num().sort(descending=True).values[:, :3]
    lead = float((ranked[:, 0] - ranked[:, min(1, ranked.shape[1] - 1)]).median())
    # A few seeds may all lie on a boundary. The third score then shows the scale, unless its class
    # is masked.
    spread = float((ranked[:, 0] - ranked[:, -1]).minimum(ranked[:, 0].abs()).median())
    return USUAL_LEAD / (max(lead, spread / 10) or 1)
