"""Reading boxes from a JSON file in COCO's format for object detection.

A box is the left and top edge, the width and the height, in pixels from the picture's corner.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.errors import InputError, first_line
from deepwitness.data.annotations.pairing import pair_names, require_all, surplus_notes
from deepwitness.data.annotations.picture_labels import Annotations, Categories, LabelledBoxes
from deepwitness.data.text_files import read_text

_LISTS = ("images", "annotations", "categories")
_BULKY_KEYS = ("segmentation", "keypoints")
_GIVE_COCO = "Give COCO's format for object detection, as in instances_val2017.json."


def read_coco(path: Path, pictures: Sequence[Path]) -> Annotations:
    """Return the boxes of these pictures. The file may describe others too."""
    content = _parse(path)
    try:
        return _annotations(content, path, pictures)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"an entry of {path} has no {error.args[0]}.\n{_GIVE_COCO}") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"an entry of {path} cannot be read ({first_line(error)}).\n{_GIVE_COCO}"
        ) from None


def _parse(path: Path) -> dict[str, Any]:
    def without_outlines(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if key not in _BULKY_KEYS}

    text = read_text(path)
    try:
        content = json.loads(text, object_hook=without_outlines)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}).\n{_GIVE_COCO}") from None
    for key in _LISTS:
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise InputError(f"{path} has no list of {key}.\n{_GIVE_COCO}")
    return dict(content)


def _annotations(content: dict[str, Any], path: Path, pictures: Sequence[Path]) -> Annotations:
    images = _by_id(content["images"], "images", path)
    categories = _by_id(content["categories"], "categories", path)
    names = {int(key): str(entry["name"]).strip() for key, entry in categories.items()}
    by_image: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for annotation in content["annotations"]:
        for key, listed in ("image_id", images), ("category_id", categories):
            if _key(annotation[key]) not in listed:
                raise InputError(
                    f"an annotation in {path} has the {key} {annotation[key]}, which the file does "
                    "not list.\nAdd that entry, or remove the annotation."
                )
        by_image[_key(annotation["image_id"])].append(annotation)
    # LVIS gives each picture's address in place of its name.
    files = [
        str(image.get("file_name") or image.get("coco_url") or "") for image in images.values()
    ]
    if not all(files):
        raise KeyError("file_name")
    paired = pair_names(pictures, files, path)
    require_all(pictures, paired, path, "entry among its images")
    keys = list(images)
    labels = [
        _boxes(images[keys[index]], by_image[keys[index]], f"{files[index]} in {path}")
        for index in paired
        if index is not None
    ]
    notes = surplus_notes(path, len(images), len(pictures))
    return Annotations(labels, Categories("ids", names, str(path)), notes)


def _by_id(entries: list[dict[str, Any]], what: str, path: Path) -> dict[str, dict[str, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if by_id.setdefault(_key(entry["id"]), entry) != entry:
            raise InputError(
                f"{path} has two {what} with the id {entry['id']}.\nGive each an id of its own."
            )
    return by_id


def _key(number: Any) -> str:
    """Return one form for an id that is written as 7, 7.0 or "7"."""
    return str(number).removesuffix(".0")


def _boxes(image: dict[str, Any], annotations: list[dict[str, Any]], origin: str) -> LabelledBoxes:
    if any(len(annotation["bbox"]) != 4 for annotation in annotations):
        raise InputError(f"{origin} has a bbox that is not four numbers.\n{_GIVE_COCO}")
    corners = np.array([annotation["bbox"] for annotation in annotations], float).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    height, width = (int(image.get(side) or 0) for side in ("height", "width"))
    return LabelledBoxes(
        origin=origin,
        corners=corners,
        categories=np.array([int(_key(each["category_id"])) for each in annotations], np.int64),
        ignored=np.array([int(each.get("iscrowd") or 0) for each in annotations], bool),
        size=(height, width) if height and width else None,
    )
