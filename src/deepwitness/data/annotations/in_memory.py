"""Boxes and masks that arrive as arrays, or as the dictionaries that torchvision uses."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array, Shape, shape_text
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.annotations.picture_labels import LabelledBoxes, LabelledMask, PictureLabel
from deepwitness.data.named_inputs import exact_array
from deepwitness.data.rows import Rows

_GIVE_BOXES = (
    "Give each picture a dictionary with boxes, shape (K, 4), as x1, y1, x2, y2 in pixels, and "
    "labels, shape (K,), as whole numbers."
)


def is_map(shape: Shape) -> bool:
    """Return whether one input's labels of this shape have several axes, as a mask has."""
    return sum(size > 1 for size in shape) > 1


def maps_in(rows: Rows, origin: str) -> list[LabelledMask]:
    """Return a label for each row, which reads that row only when it is asked to."""
    return [
        LabelledMask(origin=f"the mask in row {row} of {origin}", read=partial(_row, rows, row))
        for row in range(len(rows))
    ]


def picture_labels(labels: Any, origin: str, first_row: int = 0) -> list[PictureLabel] | None:
    """Return the boxes or masks in a list with an entry for each picture, or else None."""
    if not isinstance(labels, list | tuple) or not labels:
        return None
    if picture_label(labels[0], f"row {first_row} of {origin}") is None:
        return None
    result: list[PictureLabel] = []
    for row, entry in enumerate(labels, first_row):
        label = picture_label(entry, f"row {row} of {origin}")
        if label is None or (result and type(label) is not type(result[0])):
            raise InputError(
                f"the label in row {row} of {origin} is of another kind than the first.\n"
                "Give boxes for all pictures, or masks for all."
            )
        result.append(label)
    return result


def picture_label(entry: Any, origin: str) -> PictureLabel | None:
    """Return the boxes in a dictionary, or the mask in an array or a picture. Else return None."""
    if isinstance(entry, Mapping):
        return _boxes(entry, origin)
    try:
        values = exact_array(entry)
    except (ValueError, TypeError, RuntimeError):
        return None
    if values.dtype.kind not in "fiub" or not is_map(values.shape):
        return None
    packed = zlib.compress(values.tobytes(), level=1)
    read = partial(_unpacked, packed, values.dtype, values.squeeze().shape)
    return LabelledMask(origin=f"the mask in {origin}", read=read)


def _unpacked(packed: bytes, dtype: np.dtype[Any], shape: Shape) -> Array:
    return np.frombuffer(zlib.decompress(packed), dtype).reshape(shape)


def _row(rows: Rows, row: int) -> Array:
    return rows[row : row + 1].squeeze()


def _boxes(entry: Mapping[str, Any], origin: str) -> LabelledBoxes:
    if lacking := [key for key in ("boxes", "labels") if key not in entry]:
        raise InputError(f"the label in {origin} has no {' or '.join(lacking)}.\n{_GIVE_BOXES}")
    # The boxes of torchvision's `tv_tensors` state their format.
    box_format = getattr(getattr(entry["boxes"], "format", None), "name", "XYXY")
    if box_format != "XYXY":
        raise InputError(f"the boxes in {origin} have the format {box_format}.\n{_GIVE_BOXES}")
    try:
        corners, numbers = (exact_array(entry[key]).astype(float) for key in ("boxes", "labels"))
        crowds = exact_array(entry.get("iscrowd", False))
        ignored = np.broadcast_to(crowds, numbers.shape).astype(bool)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the label in {origin} cannot be read ({first_line(error)}).\n{_GIVE_BOXES}"
        ) from None
    if numbers.ndim != 1 or (corners.shape != (len(numbers), 4) and corners.size + numbers.size):
        raise InputError(
            f"{origin} has boxes of shape {shape_text(corners.shape)} and labels of shape "
            f"{shape_text(numbers.shape)}.\n{_GIVE_BOXES}"
        )
    if not ((numbers >= 0) & (numbers < 2**31) & (numbers == numbers.round())).all():
        raise InputError(f"{origin} has a label that is no class index.\n{_GIVE_BOXES}")
    return LabelledBoxes(
        origin=origin,
        corners=corners.reshape(-1, 4),
        categories=numbers.astype(np.int64),
        ignored=ignored,
    )
