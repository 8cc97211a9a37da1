"""Picking a picture's boxes from its candidates, by non-maximum suppression within each class."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box_task import overlaps
from deepwitness.core.detections import Detections

MOST_BOXES = 100
"""COCO's evaluation takes this many boxes of a picture."""
_CHUNK = 160
"""This many candidates are compared at a time, so that the weak ones are never looked at."""


class Scored(NamedTuple):
    """One picture's boxes on the host, each with its best class. The tensors are float64."""

    boxes: Tensor
    scores: Tensor
    classes: Array

    @classmethod
    def of(cls, found: Detections) -> "Scored":
        return cls(torch.from_numpy(found.boxes), torch.from_numpy(found.scores), found.classes)


@dataclass(frozen=True)
class Suppression:
    lowest: float
    """Boxes that score below this are dropped."""
    overlap: float | None
    """A box is dropped if its IoU with a better box of its class is above this."""
    clips: bool
    """Whether the boxes that remain are clipped to the picture."""

    def chosen(self, candidates: Scored, rows: Array | None = None) -> Scored:
        """Return the boxes that remain. `rows` are their indices, if those are known."""
        rows = self.kept(candidates) if rows is None else rows
        index = torch.from_numpy(rows)
        boxes = candidates.boxes[index].clamp(0, 1) if self.clips else candidates.boxes[index]
        return Scored(boxes, candidates.scores[index], candidates.classes[rows])

    def kept(self, candidates: Scored) -> Array:
        """Return the indices of the boxes that remain, with the best first."""
        boxes, scores = candidates.boxes.detach(), candidates.scores.detach().numpy()
        ranked = np.flatnonzero((scores >= self.lowest) & (scores > 0))
        ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
        if self.overlap is None or self.overlap >= 1:
            return ranked[:MOST_BOXES]
        kept = ranked[:0]
        for start in range(0, len(ranked), _CHUNK):
            rows = np.concatenate([kept, ranked[start : start + _CHUNK]])
            kept = rows[_survivors(boxes.numpy()[rows], candidates.classes[rows], self.overlap)]
            if len(kept) >= MOST_BOXES:
                break
        return kept[:MOST_BOXES]


def _survivors(boxes: Array, classes: Array, overlap: float) -> Array:
    """Return which of the boxes remain, if each that does drops the later ones that it overlaps."""
    earlier, later = np.nonzero(classes[:, None] == classes)
    earlier, later = earlier[earlier < later], later[earlier < later]
    pairs = (torch.from_numpy(boxes[rows][:, None]) for rows in (earlier, later))
    clashes = overlaps(*pairs).numpy().ravel() > overlap
    remains = [True] * len(boxes)
    for better, worse in zip(earlier[clashes].tolist(), later[clashes].tolist(), strict=True):
        if remains[better]:
            remains[worse] = False
    return np.array(remains)
