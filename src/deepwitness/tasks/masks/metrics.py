"""Intersection over union (IoU) and pixel accuracy, from the counts of a confusion matrix.

Only labelled pixels count. An answer that is not a `Mask`, because its scores were not finite, has
every pixel wrong.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.masks import IGNORED, Mask


def pixel_counts(answer: Any, label: Mask) -> Array:
    """Return for each class its right, its labelled and its predicted pixels, shape (3, classes).

    They are the diagonal, the sums of the rows and the sums of the columns of the confusion matrix.
    """
    truth = label.classes.ravel()
    is_labelled = truth != IGNORED
    truth = truth[is_labelled]
    predicted = right = truth[:0]
    if isinstance(answer, Mask):
        predicted = answer.classes.ravel()[is_labelled]
        right = truth[predicted == truth]
    classes = int(max(truth.max(initial=0), predicted.max(initial=0))) + 1
    return np.stack([np.bincount(part, minlength=classes) for part in (right, truth, predicted)])


def total_counts(answers: Iterable[Any], labels: Iterable[Mask]) -> tuple[Array, Array]:
    """Return the `pixel_counts` of a data set, and in how many labels each class occurs."""
    each = [
        _remembered_counts(
            answer.compressed if isinstance(answer, Mask) else None,
            label.compressed,
            label.height,
            label.width,
        )
        for answer, label in zip(answers, labels, strict=True)
    ]
    totals = np.zeros((4, max((counts.shape[1] for counts in each), default=1)), dtype=np.int64)
    for counts in each:
        totals[:3, : counts.shape[1]] += counts
        totals[3, : counts.shape[1]] += counts[1] > 0
    return totals[:3], totals[3]


def class_ious(counts: Array) -> Array:
    """Return each class's IoU, or NaN if it is neither labelled nor predicted."""
    right, labelled, predicted = counts
    with np.errstate(invalid="ignore"):
        return np.asarray(right / (labelled + predicted - right))


def damage_of(counts: Array) -> Array:
    """Return one minus the mean of the pixel accuracy and the labelled classes' mean IoU.

    The `pixel_counts` may be those of several pictures, shape (3, N, classes). A picture without
    labelled pixels has nothing to lose, and so a damage of 1.
    """
    right, labelled, _ = counts
    accuracy = right.sum(-1) / np.maximum(labelled.sum(-1), 1)
    ious = np.where(labelled > 0, class_ious(counts), 0)
    mean_iou = ious.sum(-1) / np.maximum(np.count_nonzero(labelled, axis=-1), 1)
    return np.asarray(1 - (accuracy + mean_iou) / 2)


@lru_cache(maxsize=4096)
def _remembered_counts(answer: bytes | None, label: bytes, height: int, width: int) -> Array:
    """A confidence interval asks for the same pictures in hundreds of resamples."""
    mask = None if answer is None else Mask(height, width, answer)
    return pixel_counts(mask, Mask(height, width, label))
