"""Finding out how a segmenter lays out its output, and what the values in it are."""

import math
from typing import Any

import numpy as np

from deepwitness.core.arrays import Shape, shape_text
from deepwitness.core.errors import InputError
from deepwitness.core.masks import MOST_CLASSES
from deepwitness.core.task_fitting import ModelFacts
from deepwitness.tasks.masks.score_maps import MASK
from deepwitness.tasks.probabilities import LOGITS, PROBABILITIES, are_probabilities

Size = tuple[int, int]
LARGEST_DISTORTION = 1.25
"""A map's aspect ratio differs from its picture's by at most this factor."""


def find_layout(model: ModelFacts, channels: str | None, outputs: str | None) -> dict[str, Any]:
    """Return the `kind`, `channels`, `channels_last` and `size` of the model's maps.

    `channels` and `outputs` are what the user has stated, if anything.
    """
    shape = tuple(model.output_shape)
    while len(shape) > 3 and shape[0] == 1:
        shape = shape[1:]
    if len(shape) not in (2, 3):
        raise InputError(
            f"{model.name} gives {shape_text(shape or (1,))} values for each input, and a "
            "segmenter gives a map for each class, or one mask.\n"
            "Pick that output with --output, or pass another --task."
        )
    if len(shape) == 2:
        shape, channels = _with_channels(model, (shape[0], shape[1]))
    is_last = _has_channels_last(model, shape) if channels is None else channels == "last"
    count, size = (shape[2], shape[:2]) if is_last else (shape[0], shape[1:])
    if count > MOST_CLASSES:
        raise InputError(
            f"{model.name} has {count:,} channels, and a mask has at most {MOST_CLASSES:,} classes."
            "\nPick the output that holds the logits with --output."
        )
    kind = _kind_of_lone_channel(model, outputs) if count == 1 else outputs
    if kind is None:
        is_bounded = model.link == "sigmoid" or _adds_up_to_one(model, shape, 2 if is_last else 0)
        kind = PROBABILITIES if is_bounded else LOGITS
    if count > 1 and (kind == MASK or (kind == PROBABILITIES and model.sample_scores.min() < 0)):
        raise InputError(
            f"segmentation:outputs says {kind}, which does not fit the output of {model.name}.\n"
            "Leave that parameter out."
        )
    layout = {"kind": kind, "channels": count, "channels_last": is_last, "size": list(size)}
    if kind == MASK and _is_black_and_white(model):
        layout["black_and_white"] = True
    return layout


def is_strided(size: Size, picture: Size) -> bool:
    """Return whether a map has the size that some stride gives to the picture, or the reverse."""
    small, large = sorted([size, picture])
    strides = range(max(large[0] // (small[0] + 1), 1), large[0] // max(small[0] - 1, 1) + 1)
    return any(
        all(
            side // stride <= reduced <= math.ceil(side / stride)
            for reduced, side in zip(small, large, strict=True)
        )
        for stride in strides
    )


def _with_channels(model: ModelFacts, shape: Size) -> tuple[Shape, str]:
    """Return an output of two axes with three: as one map, or as maps that were flattened."""
    picture = shape if model.pictures is None else (model.pictures.height, model.pictures.width)
    if _distortion(shape, picture) > LARGEST_DISTORTION:
        for stride in range(1, min(picture)):
            height, width = (math.ceil(side / stride) for side in picture)
            if height * width == max(shape) and min(height, width) > 2:
                if shape[0] > shape[1]:
                    return (height, width, shape[1]), "last"
                return (shape[0], height, width), "first"
    if _distortion(shape, picture) > LARGEST_DISTORTION**4:
        raise InputError(
            f"{model.name} gives {shape_text(shape)} values for each input, which is no map of a "
            f"picture of {shape_text(picture)}.\nPick another output with --output."
        )
    return (1, *shape), "first"


def _has_channels_last(model: ModelFacts, shape: Shape) -> bool:
    """Try each sign of the channels' axis in turn, until one holds for only one of the two ends."""
    sizes = {False: (shape[1], shape[2]), True: (shape[0], shape[1])}
    counts = {False: shape[0], True: shape[2]}
    signs = [{is_last: counts[is_last] == 1 and min(sizes[is_last]) > 1 for is_last in sizes}]
    if model.pictures is not None:
        picture = model.pictures.height, model.pictures.width
        distortions = {is_last: _distortion(size, picture) for is_last, size in sizes.items()}
        signs.append({is_last: size == picture for is_last, size in sizes.items()})
        signs.append({is_last: is_strided(size, picture) for is_last, size in sizes.items()})
        closest = min(*distortions.values(), LARGEST_DISTORTION)
        signs.append({is_last: distortions[is_last] == closest for is_last in sizes})
    signs.append({is_last: _adds_up_to_one(model, shape, 2 * is_last) for is_last in sizes})
    signs.append({is_last: count == len(model.class_names) for is_last, count in counts.items()})
    if model.pictures is None:  # The input may have more bands than a picture, or be a volume.
        signs.append({False: shape[1] == shape[2], True: shape[0] == shape[1]})
    for sign in signs:
        if sign[False] != sign[True]:
            return sign[True]
    raise InputError(
        f"{model.name} gives {shape_text(shape)} values for each input, and it is not clear which "
        "axis holds the classes.\n"
        "Pass --task segmentation:channels=first or --task segmentation:channels=last."
    )


def _distortion(size: Size, picture: Size) -> float:
    across, down = size[1] * picture[0], size[0] * picture[1]
    return max(across, down) / min(across, down)


def _adds_up_to_one(model: ModelFacts, shape: Shape, axis: int) -> bool:
    """Return whether the outputs are distributions, with room for a quantised softmax."""
    values = model.sample_scores.reshape(-1, *shape)
    return bool(values.min() >= 0 and np.allclose(values.sum(axis + 1), 1, atol=0.05))


def _is_black_and_white(model: ModelFacts) -> bool:
    """Return whether a model's masks mark their one class as 255, as a picture would."""
    if len(model.class_names) > 2 or not np.isin(model.sample_scores, (0, 255)).all():
        return False
    return set(np.unique(model.all_scores()).tolist()) == {0, 255}


def _kind_of_lone_channel(model: ModelFacts, stated: str | None) -> str:
    def holds_classes(values: Any) -> bool:
        return bool(((values >= 0) & (values < MOST_CLASSES) & (values % 1 == 0)).all())

    is_mask = stated in (None, MASK) and holds_classes(model.sample_scores)
    if is_mask and stated is None:  # Scores, too, may be whole numbers for a few blank pictures.
        far = model.far_scores()
        is_mask = model.link is None and holds_classes(model.all_scores() if far is None else far)
    if is_mask:
        return MASK
    if stated == MASK:
        raise InputError(
            f"segmentation:outputs says mask, but {model.name} gives values that are no class "
            "indices.\nLeave that parameter out."
        )
    return PROBABILITIES if are_probabilities(model, "segmentation", stated) else LOGITS
