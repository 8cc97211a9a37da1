"""Bringing the boxes or masks of all pictures onto the model's input, under the model's classes.

A *category* is a class under the number that the labels give it. A *numbering* maps categories to
the model's outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from deepwitness.core.answers import object_array
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.masks import IGNORED, MOST_CLASSES, Mask
from deepwitness.core.task_fitting import ReadLabels
from deepwitness.data.annotations.numbering import Numbering
from deepwitness.data.annotations.picture_labels import LabelledBoxes, LabelledMask

FindNumbering: TypeAlias = Callable[[list[int]], Numbering]
"""Returns the numbering, given the categories that the labels use."""
WHITE = 255


def fit_boxes(pictures: Sequence[LabelledBoxes], find_numbering: FindNumbering) -> ReadLabels:
    """Return a `Detections` for each picture."""
    _refuse_fractions(pictures)
    placed = [picture.on_input() for picture in pictures]
    used = np.unique(np.concatenate([picture.categories for picture in pictures]))
    numbering = find_numbering(used.tolist())
    outputs = np.array([numbering.outputs[category] for category in used], np.int64)
    renumbered = (
        replace(objects, classes=outputs[np.searchsorted(used, objects.classes)])
        for objects in placed
    )
    notes = numbering.notes
    if removed := sum(len(each.corners) for each in pictures) - sum(each.count for each in placed):
        notes.append(f"Labelled objects that the model's input does not show: {removed:,}.")
    return ReadLabels(object_array(renumbered), numbering.class_names, notes)


def fit_masks(
    pictures: Sequence[LabelledMask],
    classes: int | None,
    ignore_index: int,
    find_numbering: FindNumbering,
) -> ReadLabels:
    """Return a `Mask` for each picture. Only one is uncompressed at a time."""
    # A model that gives a mask and no scores does not show how many classes it has.
    is_binary = classes in (2, None) and _are_black_and_white(pictures)
    masks, is_used = [], np.zeros(MOST_CLASSES, dtype=bool)
    for picture in pictures:
        values = picture.read()
        categories = picture.on_input(values // WHITE if is_binary else values, ignore_index)
        is_used[categories[categories != IGNORED]] = True
        masks.append(Mask.of(categories))
    used = np.flatnonzero(is_used).tolist()
    if not used:
        raise InputError(
            f"every pixel of the masks is {ignore_index}, which means that it has no label.\n"
            "Check the masks, or pass another --ignore-index."
        )
    numbering = find_numbering(used)
    outputs = [numbering.outputs[category] for category in used]
    if outputs != used:
        lookup = np.full(MOST_CLASSES + 1, IGNORED, np.int16)  # IGNORED indexes the last entry.
        lookup[used] = outputs
        masks = [Mask.of(lookup[mask.classes]) for mask in masks]
    notes = numbering.notes
    if is_binary:
        notes.append("The masks hold only 0 and 255, so 255 is read as class 1.")
    return ReadLabels(object_array(masks), numbering.class_names, notes)


def _are_black_and_white(pictures: Sequence[LabelledMask]) -> bool:
    """Return whether the masks mark one class as 255, which would otherwise be ignored."""
    has_white = False
    for picture in pictures:
        values = picture.read()
        is_white: Array = values == WHITE
        if values[~is_white].any():
            return False
        has_white = has_white or bool(is_white.any())
    return has_white


def _refuse_fractions(pictures: Sequence[LabelledBoxes]) -> None:
    """Refuse boxes that should be in pixels, but all lie within the first pixel."""
    with_boxes = [picture for picture in pictures if picture.in_pixels and len(picture.corners)]
    if with_boxes and all(picture.corners.max() <= 1.5 for picture in with_boxes):
        raise InputError(
            f"the boxes of {with_boxes[0].origin} and of all other pictures end within the first "
            "pixel, so they seem to be fractions of the picture.\nGive them in pixels."
        )
