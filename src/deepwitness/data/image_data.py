"""Making a `Dataset` of image files, with their classes, boxes or masks."""

from dataclasses import replace
from pathlib import Path

from deepwitness.data.annotations.layouts import is_annotation_path, list_pictures, read_annotations
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import first_inputs
from deepwitness.data.folders.label_file import IMAGES
from deepwitness.data.folders.listing import list_files, listed_labels
from deepwitness.data.labels import Labels
from deepwitness.data.pictures.image_files import Images, open_images
from deepwitness.data.read_options import Reading
from deepwitness.data.separate_labels import separate_labels
from deepwitness.data.tables.formats import is_table


def load_images(path: Path, options: Reading) -> Dataset:
    """Read a folder of images, or one image."""
    given = options.labels
    is_yolo_file = isinstance(given, Path) and given.name == f"{path.stem}.txt" and path.is_file()
    if is_annotation_path(given) or (is_yolo_file and options.target.spatial):
        return _load_annotated(path, options)
    is_missing = isinstance(given, Path) and not given.exists()
    label_file = given if is_missing or is_table(given) else None
    if options.target.spatial and label_file is None:
        listing = list_pictures(path, None)
    else:
        listing = list_files(path, label_file, options.label, IMAGES, options.label_sets)
    if given is None or label_file is not None:
        images = open_images(listing, options.target, options.first)
        return _dataset(path, images, listed_labels(listing, str(path), images.labels))
    # An array of labels goes with the images by position, so it needs all of them.
    labels = separate_labels(options, len(listing.files), str(path))
    if labels.is_spatial:
        images = open_images(replace(listing, labels=None), options.target, options.first)
        return _dataset(path, images, labels.first(options.first))
    images = open_images(listing, options.target, None)
    return first_inputs(_dataset(path, images, labels), options.first)


def _load_annotated(path: Path, options: Reading) -> Dataset:
    """Read images with the boxes or masks in files. All are paired, whatever `--first` takes."""
    listing = list_pictures(path, options.labels)
    pictures = [listing.folder / file for file in listing.files]
    found = read_annotations(options.labels, pictures)
    labels = Labels.of_pictures(found.labels, len(pictures), str(options.labels), found.categories)
    images = open_images(listing, replace(options.target, spatial=True), options.first)
    notes = [*images.notes, *found.notes]
    if turned := sum(placement.orientation != 1 for placement in images.placements or ()):
        notes.append(
            f"{turned:,} of the images are turned upright by their EXIF data, and their labels are "
            "taken to be for the upright picture."
        )
    return _dataset(path, replace(images, notes=notes), labels.first(options.first))


def _dataset(path: Path, images: Images, labels: Labels | None) -> Dataset:
    data = Dataset(
        name=str(path),
        raw=images.rows,
        count=len(images.rows),
        labels=labels,
        notes=images.notes,
        files=images.files,
        source_rows=images.source_rows,
    )
    return data if images.placements is None else data.placed(images.placements)
