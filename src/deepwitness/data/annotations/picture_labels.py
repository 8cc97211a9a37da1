"""The boxes or the mask of one picture as the user gave them, and fitting those to the input.

A *category* is a class under the number that the labels give it, which need not be the model's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.detections import Detections
from deepwitness.core.errors import InputError
from deepwitness.core.masks import IGNORED, MOST_CLASSES
from deepwitness.data.pictures.pixels import SIDEWAYS, UPRIGHT
from deepwitness.data.pictures.placement import Placement

OVERSHOOT_SHARE, OVERSHOOT_PIXELS = 0.02, 2
"""A box may stick out of its picture by the larger of these, as rounding and labelling tools make
it do."""


@dataclass(frozen=True)
class Categories:
    """What the labels say about their categories."""

    numbers: Literal["outputs", "positions", "ids", "arbitrary"] = "outputs"
    """The numbers are meant as the model's `outputs`, or are `positions` in a list of objects that
    has no background, as in YOLO. COCO's `ids` give an order, and `arbitrary` ones do not."""
    names: dict[int, str] = field(default_factory=dict)
    """The name of each category, if the labels have names."""
    origin: str = "the labels"
    """Where the names come from, for messages."""


@dataclass(frozen=True, kw_only=True)
class LabelledBoxes:
    origin: str
    """This names the picture's labels in messages."""
    corners: Array
    """Shape (K, 4): x1, y1, x2 and y2, from the top left corner of the upright picture."""
    categories: Array
    ignored: Array
    in_pixels: bool = True
    """Otherwise the corners are fractions of the picture."""
    size: tuple[int, int] | None = None
    """The picture's height and width, if the labels state them."""
    placement: Placement | None = None

    def on_input(self) -> Detections:
        """Return the boxes on the model's input, without those that a crop has removed."""
        if (placement := self.placement) is None:
            raise InputError(f"{self.origin} has boxes, but the inputs are not pictures.")
        if self.size not in (None, placement.size):
            raise _size_error(f"{self.origin} is for a picture of", self.size or (), placement)
        sides = np.array(placement.size[::-1] * 2)
        fractions = self.corners / sides if self.in_pixels else self.corners
        self._require_inside(fractions, sides, placement)
        placed = placement.boxes(fractions)
        remains = _have_area(placed) | ~_have_area(fractions)
        return Detections.of(placed, self.categories, ignored=self.ignored).only(remains)

    def _require_inside(self, fractions: Array, sides: Array, placement: Placement) -> None:
        slack = np.maximum(OVERSHOOT_SHARE, OVERSHOOT_PIXELS / sides)
        faults = {
            "is not finite": ~np.isfinite(fractions),
            "has a negative width or height": fractions[:, 2:] < fractions[:, :2],
            "lies outside": (fractions < -slack) | (fractions > 1 + slack),
        }
        for fault, found in faults.items():
            if found.any():
                x1, y1, x2, y2 = (fractions * sides)[found.any(1).argmax()]
                where = f" {placement.name}, which is {sides[0]} wide and {sides[1]} high"
                unit = "pixels" if self.in_pixels else "fractions of the picture"
                raise InputError(
                    f"{self.origin} has a box from ({x1:.6g}, {y1:.6g}) to ({x2:.6g}, {y2:.6g}) in "
                    f"pixels, which {fault}{where if fault == 'lies outside' else ''}.\n"
                    f"Correct it. Check that the labels belong to this picture, and are in {unit}."
                )


@dataclass(frozen=True, kw_only=True)
class LabelledMask:
    origin: str
    read: Callable[[], Array]
    """Returns the values, shape (height, width). They stay on disk, since masks are large."""
    placement: Placement | None = None

    def on_input(self, values: Array, ignore_index: int) -> Array:
        """Return the categories on the model's input as int16, for what `read` has returned."""
        is_ignored = values == ignore_index
        with np.errstate(invalid="ignore"):
            categories = values.astype(np.int16)
        if (wrong := ((categories != values) | (categories < 0)) & ~is_ignored).any():
            raise InputError(
                f"{self.origin} has the value {values[wrong][0]}, which is not a class index from "
                f"0 to {MOST_CLASSES - 1}.\nIf it marks unlabelled pixels, pass it as "
                "--ignore-index. For a map of quantities, pass --task regression and --tolerance."
            )
        categories[is_ignored] = IGNORED
        if (placement := self.placement) is None:
            return categories
        if placement.orientation in SIDEWAYS and categories.shape != placement.size:
            # The mask was drawn on the pixels as they are stored, so it turns with them.
            stored = Image.fromarray(categories.astype(np.int32))
            categories = np.asarray(stored.transpose(UPRIGHT[placement.orientation]), np.int16)
        if categories.shape != placement.size:
            raise _size_error(f"{self.origin} is", values.shape, placement)
        return placement.mask(categories)


PictureLabel: TypeAlias = LabelledBoxes | LabelledMask


class Annotations(NamedTuple):
    """What a reader has found: the labels of each picture, in the order of the pictures."""

    labels: list[LabelledBoxes] | list[LabelledMask]
    categories: Categories
    notes: list[str]


def _have_area(corners: Array) -> Array:
    return np.asarray((corners[:, 2:] > corners[:, :2]).all(1))


def _size_error(subject: str, size: tuple[int, ...], placement: Placement) -> InputError:
    finding = f"{subject} {shape_text(size)}, but {placement.name} is {shape_text(placement.size)}"
    if placement.orientation in SIDEWAYS and size == placement.size[::-1]:
        return InputError(
            f"{finding} once its EXIF data has turned it upright.\nIf it was labelled on its side, "
            "remove its EXIF orientation. Otherwise swap the height and the width in the labels."
        )
    return InputError(
        f"{finding} (height x width).\nGive the labels of these pictures, at their size. "
        "deepwitness resizes both for the model."
    )
