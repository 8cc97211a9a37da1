"""What attacks and models need of a detector's task, and the geometry of boxes."""

from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from deepwitness.core.answers import Answer
from deepwitness.core.arrays import Array
from deepwitness.core.detections import Detections
from deepwitness.core.task import Task

SAME_OBJECT = 0.5
"""A box finds an object of its class from this intersection over union (IoU) on."""


class Candidates(NamedTuple):
    """All boxes that a detector proposes. Gradients flow through them."""

    boxes: Tensor
    """Shape (N, K, 4): x1, y1, x2 and y2, as fractions of the picture."""
    scores: Tensor
    """Shape (N, K, classes), from 0 to 1."""


@runtime_checkable
class BoxTask(Task, Protocol):
    """A task whose answers are `Detections`, which it picks from the model's candidates."""

    @property
    def least_confidence(self) -> float:
        """Return the score from which a box counts for a failure."""

    def candidates(self, scores: Tensor) -> Candidates:
        """Return the boxes in a batch of scores."""

    def objects(self, expected: Answer) -> Detections:
        """Return one seed's objects: its label, or without one the model's confident boxes."""

    def expected_errors(self, answers: Array) -> Array:
        """Return for each picture how many boxes would be wrong, were scores probabilities."""

    def other_readings(self) -> list[dict[str, str]]:
        """Return the parameters of each way in which a second model might give its boxes."""


@runtime_checkable
class SortedTask(Task, Protocol):
    """A task whose model may sort or select its outputs, so that a tie can rearrange them."""

    def invariants(self, scores: Array) -> Array:
        """Return a row per input that ties do not change, from scores that are not flattened."""


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of boxes (..., A, 4) with boxes (..., B, 4), in the shape (..., A, B)."""
    shared = intersections(first, second)
    union = areas(first)[..., :, None] + areas(second)[..., None, :] - shared
    return shared / union.clamp(min=1e-12)


def intersections(first: Tensor, second: Tensor) -> Tensor:
    """Return the area that each of the first boxes shares with each of the second."""
    left, top, right, bottom = first[..., :, None, :].unbind(-1)
    other_left, other_top, other_right, other_bottom = second[..., None, :, :].unbind(-1)
    width = torch.minimum(right, other_right) - torch.maximum(left, other_left)
    height = torch.minimum(bottom, other_bottom) - torch.maximum(top, other_top)
    return width.clamp(min=0) * height.clamp(min=0)


def areas(boxes: Tensor) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).unbind(-1)
    return width * height
