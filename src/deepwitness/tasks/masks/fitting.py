"""Fitting the segmentation task to a model, and reading its labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deepwitness.core.answers import object_array
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.core.task_fitting import Fit, LabelSource, ModelFacts, ReadLabels
from deepwitness.tasks.masks.layout import find_layout, is_strided
from deepwitness.tasks.masks.score_maps import MASK, ScoreMaps


@dataclass(frozen=True, kw_only=True)
class MaskOptions:
    """The parameters of the task that a user may set. None leaves one to be found."""

    tolerance: float
    ignore_index: int
    thresholds: tuple[float, ...] | None
    reduce_labels: bool
    """Whether 0 means "unlabelled" in a label's mask, and every other value is one too high."""
    outputs: str | None
    channels: str | None

    def maps(self, layout: dict[str, Any]) -> ScoreMaps:
        """Return how to read the scores, given the `layout` that `fit_masks` has found."""
        (height, width), (mask_height, mask_width) = layout["size"], layout["mask_size"]
        return ScoreMaps(
            kind=layout["kind"],
            channels=layout["channels"],
            channels_last=layout["channels_last"],
            size=(height, width),
            mask_size=(mask_height, mask_width),
            threshold=self.thresholds[0] if self.thresholds else 0.5,
            is_black_and_white=layout.get("black_and_white", False),
        )


def fit_masks(options: MaskOptions, model: ModelFacts, labels: LabelSource | None) -> Fit:
    """Find the layout of the model's output, and read the labels as masks."""
    layout = find_layout(model, options.channels, options.outputs)
    is_binary = layout["channels"] == 1 and layout["kind"] != MASK
    if options.thresholds and not (is_binary and len(options.thresholds) == 1):
        raise InputError(
            "--threshold takes one probability, and only for a segmenter with one channel of "
            "scores.\nLeave it out."
        )
    names = list(model.class_names)
    if is_binary and len(names) == 1:
        names.insert(0, "background")
    classes = len(names) or None if layout["kind"] == MASK else max(layout["channels"], 2)
    if names and len(names) != classes:
        raise InputError(
            f"there are {len(names)} class names, but {model.name} has {classes} classes.\n"
            "List them all with --classes, in the order of the model's channels."
        )
    masks, notes = None, list[str]()
    picture = model.pictures and [model.pictures.height, model.pictures.width]
    layout["mask_size"] = picture or layout["size"]
    if labels is not None:
        masks, names, notes = _read_masks(options, labels, classes, names)
        layout["mask_size"] = [masks[0].height, masks[0].width]
        notes = [*notes, *_label_notes(masks, options, model.name)]
    return Fit(
        parameters={"layout": layout, "classes": classes, "reduce_labels": options.reduce_labels},
        labels=masks,
        class_names=names,
        notes=[*notes, *_layout_notes(options.maps(layout))],
    )


def _read_masks(
    options: MaskOptions, labels: LabelSource, classes: int | None, names: list[str]
) -> ReadLabels:
    if not options.reduce_labels:
        return labels.masks(classes, names, options.ignore_index)
    known = ["unlabelled", *names] if names else []
    read = labels.masks(classes and classes + 1, known, options.ignore_index)
    masks = object_array(Mask.of(np.maximum(mask.classes - 1, IGNORED)) for mask in read.values)
    note = "In the labels, 0 means unlabelled, and 1 is the model's first class."
    return ReadLabels(masks, read.class_names[1:], [*read.notes, note])


def _label_notes(masks: Array, options: MaskOptions, model: str) -> list[str]:
    """Warn of the pictures on which a test passes although it has lost all that matters."""
    empty, small, classes = 0, 0, set[int]()
    for mask in masks:
        counts = np.bincount(mask.classes.ravel() - IGNORED, minlength=2)[1:]
        classes.update(np.flatnonzero(counts).tolist())
        empty += not counts.any()
        small += 0 < counts.sum() - counts.max() <= options.tolerance * counts.sum()
    if empty == len(masks):
        raise InputError(
            f"no pixel of the masks is labelled, so {model} cannot be measured.\n"
            f"If {options.ignore_index} is a class, pass another --ignore-index."
        )
    notes = []
    if empty:
        notes.append(f"Warning: {empty:,} of the masks have no labelled pixel, and so cannot fail.")
    if len(classes) == 1:
        notes.append(
            f"Warning: all labelled pixels have the class {classes.pop()}. If "
            f"{options.ignore_index} marks another class in the masks, give it that class's index."
        )
    if small:
        notes.append(
            f"Warning: in {small:,} of the masks, all but the largest class could vanish within "
            "the tolerance. Lower --tolerance if small objects matter."
        )
    return notes


def _layout_notes(maps: ScoreMaps) -> list[str]:
    what = "a mask of 0 and 255" if maps.is_black_and_white else "each pixel's class"
    if maps.kind != MASK and maps.channels == 1:
        what = f"the {maps.kind} of class 1, which a pixel has above probability {maps.threshold:g}"
    elif maps.kind != MASK:
        what = f"the {maps.kind} of {maps.channels} classes"
    notes = [f"The output is read as {what}."]
    if maps.is_resized:
        size, mask_size = (f"{height} x {width}" for height, width in (maps.size, maps.mask_size))
        how = "by nearest neighbours" if maps.kind == MASK else "bilinearly"
        notes.append(f"It is resized {how} from {size} to {mask_size}.")
        if not is_strided(maps.size, maps.mask_size):
            notes.append(
                f"Warning: no stride turns {mask_size} pixels into {size}. If the model leaves out "
                "a border, pad its output to the size of the picture."
            )
    return notes
