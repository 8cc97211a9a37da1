"""Finding the pictures and the labels in the usual layouts of data sets with boxes or masks."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.data.annotations.coco import read_coco
from deepwitness.data.annotations.mask_files import read_masks
from deepwitness.data.annotations.pairing import split_of
from deepwitness.data.annotations.picture_labels import Annotations
from deepwitness.data.annotations.voc import read_voc
from deepwitness.data.annotations.yolo import read_yolo
from deepwitness.data.class_names import YAML_SUFFIXES, read_yaml
from deepwitness.data.folders.label_file import IMAGES, FileKind
from deepwitness.data.folders.listing import Listing, list_unlabelled, walk

COCO_FILE, MASK_FOLDER = "labels.json", "masks"
"""These are the names that `export` gives to the labels among its pictures."""
_READERS = {".xml": read_voc, ".txt": read_yolo, ".png": read_masks}
_LABEL_FILES = FileKind(
    "label file",
    "YOLO text, Pascal VOC or PNG",
    re.compile(r"\.(xml|txt|png|json)$", re.IGNORECASE),
)
_NOT_LABELS = re.compile(
    r"(classes|labels|labelmap|names|train|val|valid|test|readme.*|licen[cs]e)\.txt", re.IGNORECASE
)
_PICTURE_FOLDERS = ("images", "JPEGImages")
_LABEL_FOLDERS = {
    "boxes": ("Annotations", "labels", "annotations"),
    "masks": ("masks", "SegmentationClass", "annotations"),
}


def is_annotation_path(labels: object) -> bool:
    """Return whether `--labels` names boxes or masks, and not a table or an array."""
    if not isinstance(labels, Path):
        return False
    return labels.is_dir() or labels.suffix.lower() in (".json", ".xml", ".png", *YAML_SUFFIXES)


def is_data_yaml(data: object) -> bool:
    return isinstance(data, Path) and data.suffix.lower() in YAML_SUFFIXES


def list_pictures(data: Path, labels: Path | None) -> Listing:
    """List the pictures in a folder, in the root of a data set, or in a YOLO `data.yaml`."""
    folder = _pictures_folder(data)
    listing = list_unlabelled(folder, IMAGES)
    files = listing.files
    if labels is not None and labels.resolve() != listing.folder.resolve():
        masks = labels.resolve()
        files = [file for file in files if masks not in (folder / file).resolve().parents] or files
    splits = sorted({file.partition("/")[0] for file in files if split_of(file.partition("/")[0])})
    if len(splits) > 1:
        raise InputError(
            f"{folder} holds several splits ({', '.join(splits)}).\n"
            f"Give one of them, such as {folder / splits[-1]}."
        )
    return Listing(listing.folder, files, None, (), listing.notes)


def read_annotations(labels: Path, pictures: Sequence[Path]) -> Annotations:
    """Return the boxes or masks of these pictures, in whichever format `labels` has them."""
    if not labels.exists():
        raise InputError(f"{labels} does not exist.\nCheck the path of the labels.")
    if is_data_yaml(labels):
        raise InputError(
            f"{labels} describes a data set, and holds no labels.\n"
            "Give it as DATA, or give the folder of the label files as --labels."
        )
    suffix, files = _label_files(labels, pictures)
    if suffix != ".json":
        return _READERS[suffix](labels if labels.is_dir() else labels.parent, files, pictures)
    if len(files) > 1:
        raise InputError(
            f"{labels} holds several JSON files.\nGive one in COCO's format, such as {files[0]}."
        )
    return read_coco(files[0], pictures)


def find_annotations(data: Path, form: str) -> Path | None:
    """Return the labels that lie in a usual place for the pictures, as `boxes` or as `masks`."""
    folder = _pictures_folder(data)
    if not folder.is_dir():
        return None
    suffixes = (".png",) if form == "masks" else (".xml", ".txt", ".json")
    for place in _usual_places(folder, form):
        with suppress(InputError):
            suffix, files = _label_files(place, ())
            if suffix in suffixes and (suffix != ".json" or place.is_file()) and files:
                return place
    return None


def _usual_places(folder: Path, form: str) -> Iterator[Path]:
    named = folder if folder.name not in ("", "..") else folder.resolve()
    for depth, parent in enumerate([named, named.parent]):
        if parent.name in _PICTURE_FOLDERS:
            split = [named.name] * depth
            yield from (parent.parent.joinpath(name, *split) for name in _LABEL_FOLDERS[form])
    if form == "masks":
        yield folder / MASK_FOLDER
    else:
        for root in named.parent, named.parent.parent:
            yield root / "annotations" / f"instances_{named.name}.json"
        yield folder / "_annotations.coco.json"
        yield folder / COCO_FILE
        yield folder


def _pictures_folder(data: Path) -> Path:
    if is_data_yaml(data):
        return _validation_folder(data)
    return next((data / name for name in _PICTURE_FOLDERS if (data / name).is_dir()), data)


def _validation_folder(path: Path) -> Path:
    """Return the folder that a YOLO `data.yaml` names as `val`."""
    settings = read_yaml(path) or {}
    if isinstance(folder := settings.get("val"), str):
        root = path.parent / (base if isinstance(base := settings.get("path"), str) else "")
        # `path` is often that of another machine, and Roboflow writes a `../` too many.
        places = root / folder, path.parent / folder, path.parent / folder.removeprefix("../")
        if found := next((place for place in places if place.is_dir()), None):
            return found
    raise InputError(
        f"{path} names no folder that exists as val.\nGive the folder of the pictures."
    )


def _label_files(labels: Path, pictures: Sequence[Path]) -> tuple[str, list[Path]]:
    """Return the suffix that most of the label files have, and those files."""
    if not labels.exists():
        return "", []
    files = [labels]
    if labels.is_dir():
        files = [labels / name for name in walk(labels, _LABEL_FILES)[0]]
    own = {picture.resolve() for picture in pictures if picture.suffix.lower() == ".png"}
    stems = {picture.stem for picture in pictures}
    by_suffix: dict[str, list[Path]] = {suffix: [] for suffix in (".json", *_READERS)}
    for file in files:
        suffix = file.suffix.lower()
        is_list = _NOT_LABELS.fullmatch(file.name) and file.stem not in stems
        if not is_list and (suffix != ".png" or file.resolve() not in own):
            by_suffix[suffix].append(file)
    suffix = max(
        by_suffix,
        key=lambda key: (sum(file.stem in stems for file in by_suffix[key]), len(by_suffix[key])),
    )
    if not by_suffix[suffix]:
        raise InputError(
            f"{labels} holds no label files.\nGive a COCO JSON file, or a folder of "
            f"{_LABEL_FILES.formats} files. Masks need a folder of their own."
        )
    return suffix, by_suffix[suffix]
