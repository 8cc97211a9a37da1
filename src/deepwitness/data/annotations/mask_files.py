"""Reading masks from PNG files, of which each picture has one with the class of each pixel."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.annotations.pairing import pair_files, require_all, surplus_notes
from deepwitness.data.annotations.picture_labels import Annotations, Categories, LabelledMask
from deepwitness.data.class_names import names_near
from deepwitness.data.pictures.bit_depth import is_deep_colour
from deepwitness.data.pictures.image_files import opened
from deepwitness.data.pictures.pixels import UPRIGHT, orientation

_SAVE_INDICES = "Save each mask as a grey or palette PNG file with the class index of each pixel."


def read_masks(folder: Path, files: Sequence[Path], pictures: Sequence[Path]) -> Annotations:
    """Return the masks of these pictures. Each is decoded when it is asked for."""
    paired = pair_files(pictures, files, folder)
    require_all(pictures, paired, folder, "PNG mask")
    labels = [LabelledMask(origin=str(file), read=partial(_read, file)) for file in paired if file]
    notes = surplus_notes(folder, len(files), len(pictures))
    categories = Categories(origin=str(folder))
    if found := names_near(folder, yaml_only=True):
        categories = Categories("outputs", found[1], str(found[0]))
        notes.append(f"The names of the masks' classes come from {found[0]}.")
    return Annotations(labels, categories, notes)


def _read(path: Path) -> Array:
    """Return a mask's grey values, or its indices into its palette."""
    with opened(path) as image:
        if image.format != "PNG" or is_deep_colour(image):
            kind = "16-bit colour" if image.format == "PNG" else f"{image.format} data"
            raise InputError(f"the mask {path} holds {kind}.\n{_SAVE_INDICES}")
        image.load()
        turn = UPRIGHT.get(orientation(image))
        values = np.asarray(image if turn is None else image.transpose(turn))
    if values.ndim == 2:
        return values.astype(np.uint8) if values.dtype == bool else values
    has_alpha = values.shape[2] in (2, 4)
    colours = values[..., :-1] if has_alpha else values
    if (colours != colours[..., :1]).any():
        raise InputError(
            f"the mask {path} is in colour, and it is not known which colour is which class.\n"
            f"{_SAVE_INDICES}"
        )
    if has_alpha and np.ptp(values[..., -1]):
        raise InputError(f"the mask {path} marks pixels by transparency.\n{_SAVE_INDICES}")
    return values[..., 0]
