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
from deepwitness.core.gallery_task import GalleryTask
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.core.task import Task
from deepwitness.suite.reader import Suite

COCO_FILE, MASK_FOLDER = "labels.json", "masks"


def label_arrays(
    record: Mapping[str, Any], task: Task | None, expected: Sequence[Answer]
) -> NamedArrays:
    """Return labels for an `.npz` file, given the task and its `record` in a suite.

    They are `y`, except for boxes. Those have a row each, and `box_row` says whose they are.
    """
    if isinstance(task, GalleryTask) and expected:
        given = task.labels_in(np.array(expected))
        return {} if given is None else {"y": given}
    labels = [_label(answer) for answer in expected]
    if not labels or not isinstance(labels[0], Detections | Mask):
        return {"y": np.array(labels, dtype=np.int64 if record["has_classes"] else np.float64)}
    if isinstance(labels[0], Mask):
        return {"y": np.stack([_pixels(record, mask) for mask in labels])}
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
        (folder / MASK_FOLDER).mkdir()
        for name, mask in labels.items():
            pixels = _pixels(suite.task_record, mask)
            depth = np.uint8 if pixels.max() < 256 else np.uint16
            Image.fromarray(pixels.astype(depth)).save(folder / MASK_FOLDER / name)
        return [f"The labelled masks are in the folder {MASK_FOLDER}."]
    return []


def _label(expected: Answer) -> Any:
    """Return a case's label. Without labels, that is the model's answer for its seed."""
    if isinstance(expected, Reference):
        return expected.on_seed if expected.label is None else expected.label
    return expected


def _pixels(record: Mapping[str, Any], mask: Mask) -> Array:
    ignore_index = record["parameters"].get("ignore_index")
    classes = mask.classes.astype(np.int32)
    return np.where(classes == IGNORED, 255 if ignore_index is None else ignore_index, classes)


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
    indices = sorted({*range(len(names)), *(entry["category_id"] for entry in annotations)})
    categories = [{"id": index, "name": class_name(index, names)} for index in indices]
    return {"images": images, "annotations": annotations, "categories": categories}
