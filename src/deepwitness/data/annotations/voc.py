"""Reading boxes from Pascal VOC's XML files, of which each picture has one.

VOC counts pixels from 1, and a box includes its last pixel. Many tools write the same elements
with coordinates from 0.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from deepwitness.core.errors import InputError, first_line
from deepwitness.data.annotations.pairing import pair_files, require_all, surplus_notes
from deepwitness.data.annotations.picture_labels import Annotations, Categories, LabelledBoxes
from deepwitness.data.text_files import read_text

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_GIVE_VOC = "Give Pascal VOC's format, in which each object has a name and a bndbox."


class _Object(NamedTuple):
    name: str
    corners: list[float]
    is_difficult: bool


class _File(NamedTuple):
    path: Path
    size: tuple[int, int] | None
    objects: list[_Object]


def read_voc(folder: Path, files: Sequence[Path], pictures: Sequence[Path]) -> Annotations:
    """Return the boxes of these pictures. A `difficult` object need not be found."""
    paired = pair_files(pictures, files, folder)
    require_all(pictures, paired, folder, "XML file")
    contents = [_read(file) for file in paired if file]
    objects = [each for content in contents for each in content.objects]
    names = sorted({each.name for each in objects})
    if all(re.fullmatch(r"\d{1,9}", name) for name in names):
        numbers, categories = {name: int(name) for name in names}, Categories(origin=str(folder))
    else:
        numbers = {name: number for number, name in enumerate(names)}
        categories = Categories("arbitrary", dict(enumerate(names)), str(folder))
    notes = surplus_notes(folder, len(files), len(pictures))
    first_pixel = 1
    if any(min(each.corners[:2]) < 1 for each in objects):
        first_pixel = 0
        notes.append("Some boxes start below 1, so the VOC files are taken to count from 0.")
    labels = [_boxes(content, numbers, first_pixel) for content in contents]
    return Annotations(labels, categories, notes)


def _boxes(content: _File, numbers: dict[str, int], first_pixel: int) -> LabelledBoxes:
    corners = np.array([each.corners for each in content.objects]).reshape(-1, 4)
    corners[:, :2] -= first_pixel
    return LabelledBoxes(
        origin=str(content.path),
        corners=corners,
        categories=np.array([numbers[each.name] for each in content.objects], np.int64),
        ignored=np.array([each.is_difficult for each in content.objects], bool),
        size=content.size,
    )


def _read(path: Path) -> _File:
    text = read_text(path)
    # Entities can expand to any size or name other files, and VOC has no use for them.
    if "<!ENTITY" in text:
        raise InputError(f"{path} declares XML entities, which are not read.\nRemove them.")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML ({first_line(error)}).\n{_GIVE_VOC}") from None
    if (tag := root.tag.rpartition("}")[2]) != "annotation":
        raise InputError(f"{path} starts with <{tag}>, and not with <annotation>.\n{_GIVE_VOC}")
    height, width = (
        round(_number(root, f"size/{side}", path)) if _text(root, f"size/{side}") else 0
        for side in ("height", "width")
    )
    # Only an object's own children are read, since a person's `part` has a name and a box too.
    objects = [_object(element, path) for element in root.findall("{*}object")]
    return _File(path, (height, width) if height and width else None, objects)


def _object(element: ElementTree.Element, path: Path) -> _Object:
    if not (name := _text(element, "name")):
        raise InputError(f"{path} has an object without a name.\n{_GIVE_VOC}")
    if (difficult := _text(element, "difficult").lower()) not in _FLAGS:
        raise InputError(f"{path} has {difficult!r} in <difficult>.\nWrite 0 or 1 there.")
    corners = [_number(element, f"bndbox/{edge}", path) for edge in _EDGES]
    return _Object(name, corners, _FLAGS[difficult])


def _text(element: ElementTree.Element, child: str) -> str:
    in_any_namespace = "/".join(f"{{*}}{tag}" for tag in child.split("/"))
    return element.findtext(in_any_namespace, "").strip()


def _number(element: ElementTree.Element, child: str, path: Path) -> float:
    text = _text(element, child)
    try:
        if np.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    finding = f"{text[:40]!r} in {child}" if text else f"an object without {child}"
    raise InputError(f"{path} has {finding}, where a number belongs.\n{_GIVE_VOC}")
