"""Reading boxes from YOLO's text files, of which each picture has one with a line for each object.

A line holds the class, then the centre's x and y, the width and the height, as fractions of the
picture. It may hold a polygon's corners in place of those four.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.data.annotations.pairing import pair_files, require_all, surplus_notes
from deepwitness.data.annotations.picture_labels import Annotations, Categories, LabelledBoxes
from deepwitness.data.class_names import names_near, read_yaml
from deepwitness.data.folders.label_file import first_and_count
from deepwitness.data.text_files import read_text

_LINE_FORM = (
    "Write a line for each object: its class from 0, then the x and y of its centre, its width and "
    "its height, as fractions of the picture."
)


def read_yolo(folder: Path, files: Sequence[Path], pictures: Sequence[Path]) -> Annotations:
    """Return the boxes of these pictures. One without a file, or with an empty one, has none."""
    paired = pair_files(pictures, files, folder)
    notes = _background_notes(folder, files, pictures, paired)
    categories, has_keypoints = Categories("positions", origin=str(folder)), False
    if found := names_near(folder):
        names_file, names = found
        categories = Categories("positions", names, str(names_file))
        has_keypoints = "kpt_shape" in (read_yaml(names_file) or {})
        notes.append(f"The names of the labels' classes come from {names_file}.")
    tables = [[] if file is None else _numbers(file) for file in paired]
    if not has_keypoints and any(len(row) == 6 for table in tables for row in table):
        notes.append(
            "The labels have a sixth column, as a model's predictions with their confidence do. "
            "It is ignored, so every box counts as true."
        )
    labels = [
        _boxes(table, has_keypoints, str(file or picture))
        for table, file, picture in zip(tables, paired, pictures, strict=True)
    ]
    return Annotations(labels, categories, notes)


def _background_notes(
    folder: Path, files: Sequence[Path], pictures: Sequence[Path], paired: Sequence[Path | None]
) -> list[str]:
    """Return notes on files without a partner, or refuse them where they show a mistake."""
    missing = [picture.name for picture, file in zip(pictures, paired, strict=True) if not file]
    if not missing:
        return surplus_notes(folder, len(files), len(pictures))
    if len(missing) == len(pictures):
        require_all(pictures, paired, folder, "label file")
    in_use = {file.parent for file in paired if file}
    unpaired = sorted(set(files).difference(paired))
    surplus = [file.name for file in unpaired if file.parent in in_use]
    if surplus or 2 * len(missing) > len(pictures):
        finding = f"and no picture for {first_and_count(surplus)}" if surplus else "which is most"
        raise InputError(
            f"{folder} has no label file for {first_and_count(missing)}, {finding}.\nName each "
            "file after its picture, and give an empty one to a picture that has no object."
        )
    return [f"Pictures without a label file have no object: {first_and_count(missing)}."]


def _numbers(file: Path) -> list[list[float]]:
    rows = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            row = list(map(float, fields))
        except ValueError:
            row = []
        if len(row) < 5 or not (0 <= row[0] < 2**31 and row[0].is_integer()):
            raise InputError(f"line {number} of {file} is {line.strip()[:80]!r}.\n{_LINE_FORM}")
        rows.append(row)
    return rows


def _boxes(rows: list[list[float]], has_keypoints: bool, origin: str) -> LabelledBoxes:
    corners = []
    for _, *values in rows:
        if len(values) <= 5 or has_keypoints:
            x, y, width, height = values[:4]
            corners.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
        else:  # A number that is left over is a confidence.
            points = np.reshape(values[: len(values) // 2 * 2], (-1, 2))
            corners.append([*points.min(0), *points.max(0)])
    return LabelledBoxes(
        origin=origin,
        corners=np.array(corners).reshape(-1, 4),
        categories=np.array([row[0] for row in rows], np.int64),
        ignored=np.zeros(len(rows), bool),
        in_pixels=False,
    )
