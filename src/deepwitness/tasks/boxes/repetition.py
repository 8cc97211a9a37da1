"""Comparing two runs of a detector on one picture, which rounding can make pick other boxes."""

import numpy as np
import torch

from deepwitness.core.box_task import overlaps
from deepwitness.core.detections import Detections
from deepwitness.core.tolerances import MARGIN
from deepwitness.tasks.boxes.suppression import MOST_BOXES, Suppression

SLACK = 2 * MARGIN


def explains(first: Detections, second: Detections, suppression: Suppression) -> bool:
    """Return whether each of the second boxes is among the first, or is missing only by a tie."""
    cut = first.scores.min() if first.count >= MOST_BOXES else suppression.lowest
    second = second.only(second.scores > cut * (1 + 10 * MARGIN) + MARGIN / 100)
    lead = first.scores[:, None] - second.scores
    distance = np.abs(first.boxes[:, None] - second.boxes).max(2)
    # A box that lies between two classes may get either.
    is_same = (distance <= SLACK) & (np.abs(lead) <= SLACK)
    has_same_class = first.classes[:, None] == second.classes
    is_repeated = (is_same & has_same_class).any(0)
    is_explained = is_same.any(0)
    if suppression.overlap is not None:
        shares = overlaps(torch.from_numpy(first.boxes), torch.from_numpy(second.boxes)).numpy()
        suppresses = (shares > suppression.overlap - 10 * SLACK) & (lead >= -SLACK)
        is_explained |= suppresses.any(0)
    # Ties are rare, so they do not explain many boxes at once.
    return bool(is_explained.all() and (~is_repeated).sum() <= 1 + second.count // 10)
