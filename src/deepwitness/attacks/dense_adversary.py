"""Dense adversary generation, or DAG (Xie et al., 2017).

A *target* is a pixel, or a box that a detector proposes. It is *active* while it has its right
class. The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `box`
holds the changes that the radius allows.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.abilities import BOXES_OR_PIXELS, Pixels, Proposals, has_boxes, log
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.box_task import overlaps

LEAST_OVERLAP = LEAST_SCORE = 0.1
"""A box is a target if it has more than this IoU with an object, and this score for its class."""


@attack("dag", norms=("linf", "l2"), targeted=False, ability=BOXES_OR_PIXELS)
def dag(trial: Trial, *, steps: int = 200, gamma: float = 0.002) -> None:
    """Drives each pixel or box that is still right towards a wrong class, drawn for its own class.

    A step changes no value by more than the share `gamma` of the range.
    """

    @cache
    def wrong_classes(count: int) -> Tensor:
        """Return a random permutation of the classes that leaves none in its place."""
        order = trial.rng.permutation(count)
        return trial.tensor(np.roll(order, 1)[np.argsort(order)])

    def pixel_loss(outcomes: OutcomeScores) -> Tensor:
        pixels = Pixels(outcomes)
        wrong = wrong_classes(pixels.logits.shape[1])[pixels.labels]
        gaps = pixels.logits_of(wrong) - pixels.logits_of(pixels.labels)
        return gaps.where(pixels.are_right(), 0).sum((1, 2))

    def box_loss(outcomes: OutcomeScores) -> Tensor:
        pictures = Proposals.of(outcomes)
        wrong = wrong_classes(pictures[0].scores.shape[1])
        return torch.stack([_gap_of_boxes(proposals, wrong) for proposals in pictures])

    loss = box_loss if has_boxes(trial.target.model.task) else pixel_loss
    state = trial.state(change=trial.zeros())
    for _ in trial.steps(steps + 1):
        gradient = trial.evaluate(state.change, loss, gradient=True).gradient
        largest = gradient.abs().amax(1, keepdim=True)
        state.change = trial.box.clamp(state.change + gamma * gradient / largest.clamp(min=1e-37))
        state.done = largest[:, 0] == 0  # No target is active.


def _gap_of_boxes(proposals: Proposals, wrong_classes: Tensor) -> Tensor:
    """Return the sum over a picture's active boxes of the wrong class's lead, in log-scores."""
    scores = proposals.scores
    if not len(proposals.object_classes):
        return 0 * scores.sum()
    overlap, nearest = overlaps(proposals.boxes.detach(), proposals.object_boxes).max(1)
    labels = proposals.object_classes[nearest]
    own, wrong = scores.gather(1, torch.stack([labels, wrong_classes[labels]], 1)).unbind(1)
    is_active = (overlap > LEAST_OVERLAP) & (own > LEAST_SCORE) & (scores.argmax(1) == labels)
    # With one class, only the background is left for a box to become.
    gaps = log(wrong) - log(own) if len(wrong_classes) > 1 else -log(own)
    return gaps.where(is_active, 0).sum()
