"""What the attacks on detectors and segmenters need of a task, and how they read its scores."""

from typing import cast

import torch
from torch import Tensor

from deepwitness.attacks import Ability
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.core.answers import Answer
from deepwitness.core.box_task import BoxTask
from deepwitness.core.masks import IGNORED
from deepwitness.core.pixel_task import PixelTask
from deepwitness.core.task import GradedTask, Task

TINY = 1e-9
"""This is added to a probability before its logarithm is taken."""


def has_pixel_logits(task: Task) -> bool:
    return isinstance(task, GradedTask) and isinstance(task, PixelTask) and task.has_logits


def has_boxes(task: Task) -> bool:
    return isinstance(task, GradedTask) and isinstance(task, BoxTask)


GRADED = Ability(
    lambda task: isinstance(task, GradedTask), "detectors, segmenters and multi-label models"
)
BOXES = Ability(has_boxes, "detectors")
PIXELS = Ability(has_pixel_logits, "segmenters that give each pixel's scores")
BOXES_OR_PIXELS = Ability(
    lambda task: has_boxes(task) or has_pixel_logits(task), f"{BOXES.models}, and {PIXELS.models}"
)


class Pixels:
    """A segmenter's logits for a batch, with the pixels' labels. An unlabelled one has class 0."""

    def __init__(self, outcomes: OutcomeScores) -> None:
        assert outcomes.raw is not None
        task, scored = cast(PixelTask, outcomes.raw.task), outcomes.raw.pixels
        self.logits = scored.logits if scored else task.pixel_logits(outcomes.raw.scores)
        """Shape (N, classes, H, W). Everything else here has the shape (N, H, W)."""
        if scored:
            self.is_labelled, self.labels = scored.seeds.is_labelled, scored.seeds.labels
        else:
            labels = task.pixel_labels(outcomes.raw.expected, self.logits.device)
            self.is_labelled, self.labels = labels != IGNORED, labels.clamp(min=0)

    def logits_of(self, classes: Tensor) -> Tensor:
        """Return each pixel's logit for the class that is given for it."""
        return self.logits.gather(1, classes[:, None])[:, 0]

    def are_right(self) -> Tensor:
        return self.is_labelled & (self.logits.max(1).indices == self.labels)

    def cross_entropies(self) -> Tensor:
        return self.logits.logsumexp(1) - self.logits_of(self.labels)

    def leads(self) -> Tensor:
        """Return by how much each pixel's label leads the best other class."""
        others = self.logits.scatter(1, self.labels[:, None], -torch.inf)
        return self.logits_of(self.labels) - others.max(1).values

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean over each picture's labelled pixels, shape (N,)."""
        counts = self.is_labelled.sum((1, 2)).clamp(min=1)
        return values.where(self.is_labelled, 0).sum((1, 2)) / counts


class Proposals:
    """The boxes that a detector proposes for one picture, with the objects that it should find."""

    def __init__(self, task: BoxTask, boxes: Tensor, scores: Tensor, expected: Answer) -> None:
        self.boxes, self.scores = boxes, scores
        """Shapes (K, 4) and (K, classes), before suppression."""
        objects = task.objects(expected)
        objects = objects.only(~objects.ignored & (objects.classes < scores.shape[1]))
        self.object_boxes = torch.as_tensor(objects.boxes, dtype=boxes.dtype, device=boxes.device)
        self.object_classes = torch.as_tensor(objects.classes, device=boxes.device)

    @classmethod
    def of(cls, outcomes: OutcomeScores) -> list["Proposals"]:
        """Return those of each picture of a batch."""
        assert outcomes.raw is not None
        task = cast(BoxTask, outcomes.raw.task)
        rows = zip(*task.candidates(outcomes.raw.scores), outcomes.raw.expected, strict=True)
        return [cls(task, *row) for row in rows]


def log(probabilities: Tensor) -> Tensor:
    """Return a logarithm that is finite at 0."""
    return (probabilities.clamp(min=0) + TINY).log()
