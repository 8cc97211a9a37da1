"""Targeted adversarial objectness gradient attacks, or TOG (Chow et al., 2020).

All four are PGD on a detector's training loss, and differ in the labels that it is given. A box's
*objectness* is its best class score. The `trial` runs the model on a *change*, or perturbation, to
each seed of a batch.
"""

from typing import Literal

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.abilities import BOXES, Proposals, log
from deepwitness.attacks.parts.losses import Loss, OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import projected_ascent
from deepwitness.core.box_task import overlaps

TRAITS = {"norms": ("linf", "l2"), "targeted": False, "ability": BOXES}
BACKGROUND_OVERLAP = 0.45
"""In the training loss, a box counts as background if its IoU with every object is below this."""


@attack("tog-vanishing", **TRAITS)
def vanishing(trial: Trial, *, steps: int = 10, step: float = 0.25) -> None:
    """Lowers the objectness of every box, so that a detector finds nothing."""
    _ascend(trial, steps, step, lambda outcomes: log(1 - _objectness(outcomes)).sum(1))


@attack("tog-fabrication", **TRAITS)
def fabrication(trial: Trial, *, steps: int = 10, step: float = 0.25) -> None:
    """Raises the objectness of every box, so that a detector invents objects."""
    _ascend(trial, steps, step, lambda outcomes: log(_objectness(outcomes)).sum(1))


@attack("tog-untargeted", **TRAITS)
def untargeted(trial: Trial, *, steps: int = 10, step: float = 0.25) -> None:
    """Raises a detector's training loss, so that objects vanish, appear, move or change class."""

    def loss(outcomes: OutcomeScores) -> Tensor:
        pictures = Proposals.of(outcomes)
        return torch.stack([_training_loss(each, each.object_classes) for each in pictures])

    _ascend(trial, steps, step, loss)


@attack("tog-mislabelling", **TRAITS)
def mislabelling(
    trial: Trial,
    *,
    steps: int = 10,
    step: float = 0.25,
    towards: Literal["most-likely", "least-likely"] = "most-likely",
) -> None:
    """Keeps a detector's boxes in place, and gives each object a wrong class of this rank."""
    wrong_classes: dict[int, Tensor] = {}

    def loss(outcomes: OutcomeScores) -> Tensor:
        assert outcomes.raw is not None
        losses = []
        for seed, each in zip(outcomes.raw.seeds.tolist(), Proposals.of(outcomes), strict=True):
            if seed not in wrong_classes:
                wrong_classes[seed] = _wrong_classes(each, towards == "most-likely")
            losses.append(-_training_loss(each, wrong_classes[seed]))
        return torch.stack(losses)

    if trial.can_continue():
        trial.probe(trial.zeros(), loss)  # The wrong classes are ranked on the seed itself.
    _ascend(trial, steps, step, loss)


def _ascend(trial: Trial, steps: int, step: float, loss: Loss) -> None:
    projected_ascent(trial, steps, step, lambda _: loss)


def _objectness(outcomes: OutcomeScores) -> Tensor:
    """Return the objectness of each picture's boxes, shape (N, boxes)."""
    return torch.stack([each.scores.max(1).values for each in Proposals.of(outcomes)])


def _responsible_boxes(proposals: Proposals, shared: Tensor) -> Tensor:
    """Return for each object the box with the largest product of objectness and IoU with it."""
    return (proposals.scores.detach().amax(1, keepdim=True) * shared.detach()).argmax(0)


def _wrong_classes(proposals: Proposals, most_likely: bool) -> Tensor:
    shared = overlaps(proposals.boxes, proposals.object_boxes)
    scores = proposals.scores[_responsible_boxes(proposals, shared)]
    ranks = scores if most_likely else -scores
    return ranks.scatter(1, proposals.object_classes[:, None], -torch.inf).argmax(1)


def _training_loss(proposals: Proposals, classes: Tensor) -> Tensor:
    """Return a loss like YOLO's for one picture, if its objects had these classes."""
    shared = overlaps(proposals.boxes, proposals.object_boxes)
    responsible = _responsible_boxes(proposals, shared)
    is_background = (shared < BACKGROUND_OVERLAP).all(1).index_fill(0, responsible, False)
    background_loss = -(log(1 - proposals.scores.max(1).values) * is_background).sum()
    scores = proposals.scores[responsible]
    is_class = classes[:, None] == torch.arange(scores.shape[1], device=scores.device)
    class_loss = -log(scores.where(is_class, 1 - scores)).sum()
    box_loss = (1 - shared.gather(0, responsible[None])).sum()
    return background_loss + class_loss + box_loss
