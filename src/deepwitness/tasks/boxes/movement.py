"""Moving boxes with their picture, by an affine transform of shape (2, 3) in fractions of it."""

from dataclasses import replace

import numpy as np

from deepwitness.core.answers import Reference
from deepwitness.core.arrays import Array
from deepwitness.core.detections import Detections
from deepwitness.tasks.boxes.failures import demands_of, joined

LEAST_VISIBLE = 0.5
"""An object of which a smaller share stays in the picture is ignored."""


def moved_boxes(boxes: Detections, transform: Array) -> Detections:
    """Return the upright boxes around the moved ones, clipped to the picture."""
    corners = boxes.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ transform[:, :2].T
    corners += transform[:, 2]
    whole = np.concatenate([corners.min(1), corners.max(1)], axis=1)
    visible = whole.clip(0, 1)
    has_left = _areas(visible) < LEAST_VISIBLE * _areas(whole)
    return Detections.of(visible, boxes.classes, boxes.scores, boxes.ignored | has_left)


def moved_label(label: Detections, transform: Array) -> Detections:
    moved = moved_boxes(label, transform)
    return moved.only(~moved.ignored | (_areas(moved.boxes) > 0))


def moved_reference(
    expected: Reference[Detections], transform: Array, confidence: float
) -> Reference[Detections]:
    """Move a label and the seed's boxes, so that the same objects are required afterwards."""
    if expected.label is None:
        return Reference(None, moved_label(expected.on_seed, transform))
    demands = demands_of(expected, confidence)
    is_wrong = np.arange(demands.allowed.count) >= demands.objects.count
    wrong = moved_label(demands.allowed.only(is_wrong), transform)
    on_seed = replace(wrong, ignored=np.zeros_like(wrong.ignored))
    if not demands.any_will_do:
        # Turning and clipping change IoUs, so each found object stands for the box that found it.
        on_seed = joined(moved_boxes(demands.required, transform), on_seed)
    return Reference(moved_label(expected.label, transform), on_seed)


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))
