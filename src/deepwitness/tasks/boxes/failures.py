"""When a picture's boxes fail, and by what margin.

A box *finds* an object if it is confident, has the object's class, and overlaps it by an IoU of at
least 0.5. A test must find each object that its seed found. A *stray* box is a confident one that
finds no object, and repeats none of the seed's own wrong boxes. A lost object is *mislabelled* or
*displaced* if a stray box stands for it, and otherwise *missed*. Any other stray box is *invented*,
unless the seed had it too.

A margin is a difference of scores or of IoUs. It is positive where the boxes fail.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import Reference
from deepwitness.core.arrays import Array
from deepwitness.core.box_task import SAME_OBJECT, areas, intersections, overlaps
from deepwitness.core.class_names import class_name
from deepwitness.core.detections import Detections
from deepwitness.tasks.boxes.suppression import Scored

OUTCOMES = "kept", "missed", "invented", "mislabelled", "displaced"
KEPT, MISSED, INVENTED, MISLABELLED, DISPLACED = range(len(OUTCOMES))
NEARBY = 0.1
"""From this IoU on, a stray box of a lost object's class is that object, displaced."""


@dataclass(frozen=True)
class Demands:
    """What one seed asks of its tests."""

    objects: Detections
    """The labelled objects, or without labels the seed's confident boxes."""
    required: Detections
    """Those that a test must find."""
    allowed: Detections
    """The objects and the seed's wrong boxes. A box that matches one of these is not stray."""
    any_will_do: bool
    """Whether the seed found nothing, so that finding one of the required objects is enough."""
    on_seed: Detections
    """The seed's confident boxes. A box that matches one of these is not invented."""


@lru_cache(maxsize=4096)
def demands_of(expected: Reference[Detections], confidence: float) -> Demands:
    seen = expected.on_seed.only(expected.on_seed.scores >= confidence)
    objects = seen if expected.label is None else expected.label
    matches = (matching_overlaps(Scored.of(seen), objects) >= SAME_OBJECT).numpy()
    required = matches.any(0) & ~objects.ignored
    # An ignored box of the seed was right until it was moved out of the picture.
    has_none_right = not required.any() and not seen.ignored.any()
    any_will_do = has_none_right and expected.label is not None and not objects.ignored.all()
    return Demands(
        objects,
        objects.only(~objects.ignored if any_will_do else required),
        joined(objects, seen.only(np.flatnonzero(~matches.any(1)))),
        any_will_do,
        seen,
    )


def finds_any(found: Detections, objects: Detections) -> bool:
    """Return whether one of the boxes lies on an object of its class, whatever its score."""
    shares = matching_overlaps(Scored.of(found), objects.only(~objects.ignored))
    return bool((shares >= SAME_OBJECT).any())


def joined(*parts: Detections) -> Detections:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Detections.of(*map(np.concatenate, columns))


def matching_overlaps(found: Scored, objects: Detections) -> Tensor:
    """Return the IoU of each box with each object, or 0 where their classes differ.

    For an ignored object, such as a crowd, it is the share of the box that lies inside, as in COCO.
    """
    corners = torch.from_numpy(objects.boxes)
    shares = overlaps(found.boxes, corners)
    if objects.ignored.any():
        inside = intersections(found.boxes, corners) / areas(found.boxes)[:, None].clamp(min=1e-12)
        shares = inside.where(torch.from_numpy(objects.ignored), shares)
    return shares * torch.from_numpy(found.classes[:, None] == objects.classes)


class Margins(NamedTuple):
    of_objects: Tensor
    """Shape (outcomes, required objects). At most one margin of an object is positive."""
    of_boxes: Tensor
    """By how much each box is invented."""
    substitutes: Array
    """For each mislabelled object, the class that it is given."""

    def by_outcome(self) -> Tensor:
        """Return the largest margin of each outcome. That of `KEPT` is 0."""
        lost = _largest(self.of_objects.T)
        return torch.stack([lost.new_zeros(()), lost[MISSED], _largest(self.of_boxes), *lost[3:]])

    def text(self, required: Detections, found: Detections, class_names: Sequence[str]) -> str:
        """Return the failures in words, such as `missed 2 dog, mislabelled cat as cow`."""

        def named(index: int) -> str:
            return class_name(int(index), class_names)

        faults = []
        for outcome, column in np.argwhere(self.of_objects.numpy() > 0).tolist():
            given = f" as {named(self.substitutes[column])}" if outcome == MISLABELLED else ""
            faults.append((OUTCOMES[outcome], named(required.classes[column]) + given))
        invented = found.classes[self.of_boxes.numpy() > 0]
        faults += [(OUTCOMES[INVENTED], named(index)) for index in invented]
        phrases = [
            f"{verb} {name}" if count == 1 else f"{verb} {count} {name}"
            for (verb, name), count in Counter(faults).items()
        ]
        return ", ".join([*phrases[:4], "..."] if len(phrases) > 4 else phrases) or "no failure"


def margins_of(
    found: Scored, demands: Demands, confidence: float, leads: Tensor | None = None
) -> Margins:
    """Return how near the boxes are to each failure.

    `leads` says by how much each box's class scores above its next one. It changes only margins
    that are not positive, and so guides a search without deciding anything.
    """
    required = demands.required
    shares = overlaps(found.boxes, torch.from_numpy(required.boxes))
    same_class = torch.from_numpy(found.classes[:, None] == required.classes)
    above, inside = (found.scores - confidence)[:, None].expand_as(shares), shares - SAME_OBJECT
    lost = -_largest(torch.minimum(above, inside), same_class)
    if demands.any_will_do:
        of_objects = lost.new_full((len(OUTCOMES), len(lost)), -1)
        of_objects[MISSED] = lost.min()
        return Margins(of_objects, torch.full_like(found.scores, -1), required.classes)

    stray = torch.minimum(found.scores - confidence, _apart_from(found, demands.allowed))
    may_stand_for = (stray > 0)[:, None] & (lost > 0)
    relabels = may_stand_for & ~same_class & (inside >= 0)
    shifts = may_stand_for & same_class & (shares >= NEARBY)
    outcomes = torch.where(
        relabels.any(0), MISLABELLED, torch.where(shifts.any(0), DISPLACED, MISSED)
    )

    # An object that is still found shows how near it is to each way of being lost.
    finds = same_class & (above >= 0) & (inside >= 0)
    nearness = lost.new_full((len(OUTCOMES), len(lost)), -1)
    nearness[MISSED] = -_largest(above, same_class & (inside >= 0))
    nearness[DISPLACED] = -_largest(inside, same_class & (above >= 0))
    if leads is not None:
        nearness[MISLABELLED] = -_largest(leads[:, None].expand_as(shares), finds)
    is_its_outcome = torch.arange(len(OUTCOMES))[:, None] == outcomes
    of_objects = torch.where(lost > 0, lost.where(is_its_outcome, -1), nearness)
    substitutes = required.classes
    if relabels.any():
        substitutes = found.classes[relabels.int().argmax(0).numpy()]
    invented = torch.minimum(stray, _apart_from(found, demands.on_seed))
    return Margins(of_objects, invented.where(~(relabels | shifts).any(1), -1), substitutes)


def _apart_from(found: Scored, objects: Detections) -> Tensor:
    """Return by how much IoU each box falls short of matching any of the objects."""
    return SAME_OBJECT - _largest(matching_overlaps(found, objects).T).clamp(min=0)


def _largest(values: Tensor, among: Tensor | None = None) -> Tensor:
    """Return the largest along the first axis, or -1 where there is none."""
    if not len(values):
        return values.sum(0) - 1
    return (values if among is None else values.where(among, -1)).max(0).values
