"""Reading the data and the class names as the options, the model and its task call for.

A `Source` is the user's model as it was opened.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.images import FRAME_INPUT, image_layout
from deepwitness.core.task import SpatialTask
from deepwitness.core.task_fitting import LetterboxedTask
from deepwitness.data.annotations.layouts import find_annotations
from deepwitness.data.class_names import read_class_names
from deepwitness.data.dataset import Dataset
from deepwitness.data.label_names import are_numbered_names
from deepwitness.data.pictures.arrays import resized_array
from deepwitness.data.ranges import Bounds
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.data.tables.constraints import Constraints
from deepwitness.models.loader import as_declared
from deepwitness.models.source import Source
from deepwitness.options.commands import SetupOptions
from deepwitness.options.values import parse_columns, parse_limits
from deepwitness.preparation.model_inputs import name_inputs
from deepwitness.preparation.pictures import picture_target
from deepwitness.preparation.task_inference import task_from_data
from deepwitness.tasks.choice import choose_task, label_form


def read_data(
    options: SetupOptions, source: Source, train_extremes: Bounds | None
) -> tuple[SetupOptions, Reading, Dataset]:
    """Return the options with the task that the data settles, how it is read, and the data."""
    reading = replace(_reading(options, source), train_extremes=train_extremes)
    data = load_data(options.data, reading)
    if options.task is None and (task := task_from_data(options, source, data)):
        options = replace(options, task=task)
        reading = replace(_reading(options, source), train_extremes=train_extremes)
        labels = data.labels
        was_read_whole = labels and labels.is_spatial and labels.values[0, 0].placement is not None
        if data.files and reading.target.spatial and (options.train or not was_read_whole):
            data = load_data(options.data, reading)
    if not data.context:
        source.choose_input(options.input or source.input_name)
    # An array that comes with its frames, as an export does, has been resized already.
    is_resized = _takes_frames(source) and FRAME_INPUT in data.context
    if (source.processor is not None or options.resize is not None) and not is_resized:
        processor_size = source.processor and (source.processor.size[0], source.processor.size[1])
        if size := reading.target.size or processor_size:
            data = resized_array(data, reading.target, size)
    options, data = _with_names_of_labels(options, source, data)
    return options, reading, _with_frames_as_context(source, data)


def labels_nearby(options: SetupOptions) -> Path | None:
    """Return the boxes or masks that lie in a usual place for the pictures, if none are given."""
    form = label_form(options.task)
    is_path = isinstance(options.data, str | os.PathLike)
    if options.labels is not None or form not in ("boxes", "masks") or not is_path:
        return None
    return find_annotations(Path(options.data), form)


def class_names(classes: Any) -> list[str]:
    """Return the names that `--classes` lists, or that its file holds."""
    file = classes_file(classes)
    return read_class_names(file) if file else parse_columns(classes)


def classes_file(classes: Any) -> Path | None:
    """Return the file of `--classes`. A lone word that names no file is a detector's only class."""
    if isinstance(classes, str | os.PathLike) and os.path.isfile(classes):  # noqa: PTH113
        return Path(classes)
    entries = parse_columns(classes)
    if len(entries) != 1:
        return None
    file = Path(entries[0])
    return file if file.suffix or file.name != entries[0] or os.path.exists(file) else None  # noqa: PTH110


def _reading(options: SetupOptions, source: Source) -> Reading:
    """Return how the data is to be read, from the options and from what the model declares."""
    valid_range = options.valid_range
    target = picture_target(source, options.image_size, options.resize, options.channels)
    target = replace(target, keeps_depth=valid_range is not None and valid_range[1] > 255)
    if options.task is not None:
        task = as_declared(choose_task(options.task, **options.task_parameters), source)
        letterboxed = isinstance(task, LetterboxedTask) and task.letterboxed
        target = replace(target, spatial=isinstance(task, SpatialTask), letterboxed=letterboxed)
    lengths = [length for length in source.shape or () if length != 1]
    return Reading(
        labels=options.labels,
        label=parse_columns(options.label),
        label_sets=label_form(options.task or source.declared_task) == "sets",
        first=options.first,
        range=valid_range,
        train=options.train,
        ignore=parse_columns(options.ignore),
        constraints=Constraints(
            parse_columns(options.frozen),
            None if options.integer is None else parse_columns(options.integer),
            None if options.one_hot is None else parse_columns(options.one_hot),
            parse_limits(options.limits),
        ),
        target=target,
        estimator=source.estimator_inputs,
        name_inputs=partial(name_inputs, source, options.input),
        # A function does not say whether it takes texts, but --edits does.
        text=True if source.takes_text is None and options.edits else source.takes_text,
        rate=source.rate,
        length=lengths[0] if len(lengths) == 1 else None,
    )


def _with_names_of_labels(
    options: SetupOptions, source: Source, data: Dataset
) -> tuple[SetupOptions, Dataset]:
    """Let `--classes` name YOLO labels, where the model has another list of names of its own."""
    labels = data.labels
    if labels is None or labels.categories.numbers != "positions":
        return options, data
    given, categories = class_names(options.classes), labels.categories
    is_models_list = are_numbered_names(source.class_names) or len(given) == len(source.class_names)
    if not given or is_models_list or len(categories.names) not in (0, len(given)):
        return options, data
    categories = replace(categories, names=dict(enumerate(given)), origin="--classes")
    note = "--classes names the classes of the labels, since the model names its own."
    data = replace(data, labels=replace(labels, categories=categories), notes=[*data.notes, note])
    return replace(options, classes=None), data


def _takes_frames(source: Source) -> bool:
    asks = any(entry.name == FRAME_INPUT and not entry.required for entry in source.inputs)
    return asks and source.processor is not None


def _with_frames_as_context(source: Source, data: Dataset) -> Dataset:
    """Tell a model that asks for it where each picture lies within its input."""
    layout = image_layout(data.shape)
    if not _takes_frames(source) or layout is None or FRAME_INPUT in data.context:
        return data
    whole = np.tile([0, 0, layout.width, layout.height], (len(data), 1))
    frames = (whole if data.frames is None else data.frames) / ([layout.width, layout.height] * 2)
    return replace(data, context={**data.context, FRAME_INPUT: frames.astype(np.float32)})
