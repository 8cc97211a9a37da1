"""Projected gradient descent on the metric itself, for tasks whose answers have many parts.

*Damage* is a number from 0 to 1 that rises as the task's metric falls. The `trial` runs the model
on a *change*, or perturbation, to each seed of a batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts import updates
from deepwitness.attacks.parts.abilities import (
    GRADED,
    Pixels,
    Proposals,
    has_boxes,
    has_pixel_logits,
    log,
)
from deepwitness.attacks.parts.losses import Loss, OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.box_task import SAME_OBJECT, overlaps
from deepwitness.core.norms import NORMS

FIRST_STEP = 2.0
"""The first step is this many radii long, so that it can cross the region."""
MOMENTUM = 0.3
"""Each step keeps this share of the velocity."""
FIRST_SOFTNESS, LAST_SOFTNESS = 0.5, 0.01
"""A pixel counts as partly right within this share of the picture's mean lead, in either sign."""
WRONG_BOXES = 10
"""The alternative loss raises this many wrong boxes of each class."""
LARGEST_LEAD = 1e4
"""A lead over a masked class is cut to this, so that it does not swamp the mean."""


@attack("damage-pgd", norms=NORMS, targeted=False, ability=GRADED)
def damage_pgd(
    trial: Trial,
    *,
    steps: int = 100,
    loss: Literal["main", "alternative"] = "main",
    random_start: bool = False,
) -> None:
    """PGD with momentum and shrinking steps, on a smooth form of the task's metric.

    The `alternative` loss is a segmenter's cross-entropy, and also raises a detector's wrong boxes.
    """
    start = updates.random_start(trial) if random_start else trial.zeros()
    state, loss_at = trial.state(change=start, velocity=trial.zeros()), _losses(trial, loss)
    for step in trial.steps(steps):
        gradient = trial.evaluate(state.change, loss_at(step / steps), gradient=True).gradient
        gradient /= gradient.abs().mean(1, keepdim=True).clamp(min=1e-37)
        state.velocity = gradient.add_(state.velocity, alpha=MOMENTUM)
        share = FIRST_STEP * (1 - step / steps)
        state.change = updates.ascend(trial, state.change, state.velocity, share)
    if trial.can_continue():
        trial.evaluate(state.change)


def _losses(trial: Trial, kind: str) -> Callable[[float], Loss]:
    """Return the loss for each share of the steps that has been taken."""
    task = trial.target.model.task
    if kind == "main" and has_pixel_logits(task):
        ratio = LAST_SOFTNESS / FIRST_SOFTNESS
        return lambda done: partial(_lost_pixels, softness=FIRST_SOFTNESS * ratio**done)
    return lambda _: _outranking if kind == "alternative" and has_boxes(task) else trial.loss


def _outranking(outcomes: OutcomeScores) -> Tensor:
    """Return how far the wrong boxes of the objects' classes score above the right ones, in logs.

    Where an object cannot be made to vanish, this still lowers the precision at which it is found.
    """
    return torch.stack([_lead_of_wrong_boxes(proposals) for proposals in Proposals.of(outcomes)])


def _lead_of_wrong_boxes(proposals: Proposals) -> Tensor:
    classes, count = proposals.object_classes, min(WRONG_BOXES, len(proposals.scores))
    if not len(classes):
        return log(proposals.scores.max(1).values.topk(count).values).mean()
    scores = proposals.scores[:, classes]
    is_on_object = overlaps(proposals.boxes.detach(), proposals.object_boxes) >= SAME_OBJECT
    is_same_class = (classes[:, None] == classes).to(scores)
    is_right = is_on_object.to(scores) @ is_same_class > 0
    wrong = log((scores * ~is_right).topk(count, dim=0).values).mean(0)
    right = log((scores * is_on_object).max(0).values)
    return ((wrong - right) / is_same_class.sum(0)).sum()


def _lost_pixels(outcomes: OutcomeScores, softness: float) -> Tensor:
    """Return a smooth count of the wrong pixels, in which those of a rare class weigh more.

    Unlike the cross-entropy, it does not pull at pixels that are lost already or out of reach.
    """
    pixels = Pixels(outcomes)
    leads = pixels.leads().clamp(-LARGEST_LEAD, LARGEST_LEAD)
    widths = softness * pixels.mean(leads.detach().abs()).clamp(min=1e-30)
    labels, is_labelled = pixels.labels.flatten(1), pixels.is_labelled.flatten(1)
    sizes = leads.new_zeros(pixels.logits.shape[:2]).scatter_add(1, labels, is_labelled.to(leads))
    usual_size = sizes.sum(1, keepdim=True) / (sizes > 0).sum(1, keepdim=True).clamp(min=1)
    weights = 1 + (usual_size / sizes.clamp(min=1)).gather(1, labels).view_as(leads)
    # In float32 a sigmoid keeps its slope far longer towards 0, so the right pixels lie that way.
    return pixels.mean(weights * (-leads / widths[:, None, None]).sigmoid())
