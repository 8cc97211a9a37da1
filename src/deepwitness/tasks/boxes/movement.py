"""Moving boxes with their picture, by an affine transform of shape (2, 3).

Transforms and boxes are in fractions of the model's input. The *frame* is the part of that which
holds the picture: left, top, right and bottom. The padding around it does not move.
"""

from dataclasses import replace

import numpy as np

from deepwitness.core.answers import Reference
from deepwitness.core.arrays import Array
from deepwitness.core.box_task import SAME_OBJECT
from deepwitness.core.detections import Detections
from deepwitness.tasks.boxes.failures import demands_of, joined, matching_overlaps
from deepwitness.tasks.boxes.suppression import Scored

LEAST_VISIBLE = 0.5
"""An object of which a smaller share stays in the picture is ignored."""
WHOLE = np.array([0.0, 0.0, 1.0, 1.0])
UNBOUNDED = np.array([-np.inf, -np.inf, np.inf, np.inf])


def moved_boxes(boxes: Detections, transform: Array, frame: Array) -> Detections:
    """Return the upright boxes around the moved ones, clipped to the frame."""
    corners = boxes.boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ transform[:, :2].T
    corners += transform[:, 2]
    whole = np.concatenate([corners.min(1), corners.max(1)], axis=1)
    visible = _clipped(whole, frame)
    has_left = _areas(visible) < LEAST_VISIBLE * _areas(whole)
    return Detections.of(visible, boxes.classes, boxes.scores, boxes.ignored | has_left)


def moved_label(label: Detections, transform: Array, frame: Array) -> Detections:
    moved = moved_boxes(label, transform, frame)
    return moved.only(~moved.ignored | (_areas(moved.boxes) > 0))


def moved_reference(
    expected: Reference[Detections],
    transform: Array,
    frame: Array,
    confidence: float,
    clipped: bool,
) -> Reference[Detections]:
    """Move a label and the seed's boxes, so that those very boxes, moved, are no failure.

    Turning and clipping change IoUs, so an object is required only if a moved box still finds it.
    `clipped` says whether the detector's boxes end at the edge of its input.
    """
    seen = expected.on_seed.only(expected.on_seed.scores >= confidence)
    moved = moved_boxes(seen, transform, WHOLE if clipped else UNBOUNDED)
    within = moved_label(seen, transform, frame)
    # A box that reaches into the padding may stay there, move on, or end at the picture's edge.
    staying = seen.only((_clipped(seen.boxes, frame) != _clipped(seen.boxes, WHOLE)).any(1))
    if expected.label is None:
        reaching = moved.only((_clipped(moved.boxes, frame) != moved.boxes).any(1))
        return Reference(None, joined(within, _as_ignored(joined(staying, reaching))))

    label, demands = moved_label(expected.label, transform, frame), demands_of(expected, confidence)
    # A box that was right is marked, so that a seed whose objects have left has still found some.
    on_seed = replace(moved, ignored=_find_any(seen, demands.required))
    if demands.any_will_do or (clipped and (frame == WHOLE).all()):
        return Reference(label, on_seed)
    also_allowed = joined(staying, within)
    also_allowed = also_allowed.only(~_find_any(also_allowed, label))
    return Reference(label, joined(on_seed, _as_ignored(also_allowed)))


def _find_any(boxes: Detections, objects: Detections) -> Array:
    """Return for each box whether it finds one of the objects."""
    return (matching_overlaps(Scored.of(boxes), objects) >= SAME_OBJECT).any(1).numpy()


def _as_ignored(boxes: Detections) -> Detections:
    return replace(boxes, ignored=np.ones_like(boxes.ignored))


def _clipped(boxes: Array, frame: Array) -> Array:
    return np.asarray(boxes.clip(np.tile(frame[:2], 2), np.tile(frame[2:], 2)))


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))
