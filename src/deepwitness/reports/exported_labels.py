"""Writing the boxes and masks that label exported pictures, in forms that can be read again."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deepwitness.core.answers import Answer, Reference
from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.class_names import class_name
from deepwitness.core.detections import Detections
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.core.task import ExportedTask, Task
from deepwitness.data.annotations.layouts import COCO_FILE, MASK_FOLDER
from deepwitness.suite.reader import Suite

USUAL_IGNORED, SPARE_IGNORED = 255, 2**16 - 1
"""The second marks unlabelled pixels where the run's own value cannot. It is never a class."""


def label_arrays(
    record: Mapping[str, Any], task: Task | None, expected: Sequence[Answer]
) -> NamedArrays:
    """Return labels for an `.npz` file, given the task and its `record` in a suite.

    They are `y`, except for boxes. Those have a row each, and `box_row` says whose they are.
    """
    if isinstance(task, ExportedTask) and expected:
        given = task.labels_in(np.array(expected))
        return {} if given is None else {"y": given}
    labels = [_label(answer) for answer in expected]
    if not labels or not isinstance(labels[0], Detections | Mask):
        return {"y": np.array(labels, dtype=np.int64 if record["has_classes"] else np.float64)}
    if isinstance(labels[0], Mask):
        return {"y": _mask_values(record, labels)}
    return {
        "boxes": np.concatenate([label.boxes for label in labels]),
        "box_class": np.concatenate([label.classes for label in labels]),
        "box_ignored": np.concatenate([label.ignored for label in labels]),
        "box_row": np.repeat(np.arange(len(labels)), [label.count for label in labels]),
    }


def write_labels(suite: Suite, folder: Path, expected: Mapping[str, Answer]) -> list[str]:
    """Write any boxes or masks of the pictures in a folder, by file name, and return notes."""
    labels = {name: _label(answer) for name, answer in expected.items()}
    if any(isinstance(label, Detections) for label in labels.values()):
        (folder / COCO_FILE).write_text(json.dumps(_coco(suite, folder, labels)))
        return [f"The labelled boxes are in {COCO_FILE}, in COCO's format."]
    if any(isinstance(label, Mask) for label in labels.values()):
        return _write_masks(suite.task_record, folder / MASK_FOLDER, labels)
    return []


def _write_masks(record: Mapping[str, Any], folder: Path, masks: Mapping[str, Mask]) -> list[str]:
    values = _mask_values(record, list(masks.values()))
    values[(values < 0) | (values > SPARE_IGNORED)] = SPARE_IGNORED  # No PNG file holds those.
    depth = np.uint8 if values.max() < 256 else np.uint16
    folder.mkdir()
    for name, pixels in zip(masks, values, strict=True):
        Image.fromarray(pixels.astype(depth)).save(folder / name)
    notes = [f"The labelled masks are in the folder {folder.name}."]
    if values.max() == SPARE_IGNORED:
        notes.append(f"Read them with --ignore-index {SPARE_IGNORED}.")
    return notes


def _label(expected: Answer) -> Any:
    """Return a case's label. Without labels, that is the model's answer for its seed."""
    if isinstance(expected, Reference):
        return expected.on_seed if expected.label is None else expected.label
    return expected


def _mask_values(record: Mapping[str, Any], masks: Sequence[Mask]) -> Array:
    """Return masks of the shape (N, H, W), numbered so that the run's own options read them."""
    classes = np.stack([mask.classes for mask in masks]).astype(np.int32)
    ignore_index = record["parameters"].get("ignore_index", USUAL_IGNORED)
    is_also_a_class = ignore_index >= 0 and (classes == ignore_index).any()
    if record["parameters"].get("reduce_labels") or (ignore_index == 0 and is_also_a_class):
        return classes - IGNORED  # Unlabelled pixels become 0, and the classes count from 1.
    return np.where(classes == IGNORED, SPARE_IGNORED if is_also_a_class else ignore_index, classes)


def _coco(suite: Suite, folder: Path, labels: Mapping[str, Detections]) -> dict[str, Any]:
    """Return COCO's document for these pictures. A category's id is the model's class index."""
    images, annotations = [], list[dict[str, Any]]()
    for image_id, (name, objects) in enumerate(labels.items(), start=1):
        with Image.open(folder / name) as picture:
            width, height = picture.size
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        corners = objects.boxes * (width, height, width, height)
        for (left, top, right, bottom), class_index, is_ignored in zip(
            corners.tolist(), objects.classes.tolist(), objects.ignored.tolist(), strict=True
        ):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": class_index,
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                "iscrowd": int(is_ignored),
            }
            annotations.append(annotation)
    names = suite.model.get("classes", [])
    count = len(names) or suite.task_record["parameters"].get("classes") or 0
    indices = sorted({*range(count), *(entry["category_id"] for entry in annotations)})
    categories = [{"id": index, "name": class_name(index, names)} for index in indices]
    return {"images": images, "annotations": annotations, "categories": categories}
