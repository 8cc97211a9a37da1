"""Settling the task where the options, the model's metadata or the labels' form leave no doubt.

Otherwise the task stays open. The model is then read as a classifier, or with `--tolerance` as a
regression, and `task_check` asks for `--task` if that does not fit.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from deepwitness.core.images import image_layout
from deepwitness.data.annotations.layouts import is_annotation_path
from deepwitness.data.dataset import Dataset
from deepwitness.data.label_sets import SEPARATORS
from deepwitness.data.labels import Labels
from deepwitness.models.source import Source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.options.commands import SetupOptions
from deepwitness.options.inputs import ModelOptions
from deepwitness.preparation.task_check import SOFTMAXES, UnclearTaskError
from deepwitness.tasks.choice import EMBEDDING, TASK_OF_LABELS, task_of_options

AnyModelOptions = TypeVar("AnyModelOptions", bound=ModelOptions)
MULTILABEL = TASK_OF_LABELS["sets"]


def with_stated_task(options: AnyModelOptions, source: Source | None = None) -> AnyModelOptions:
    """Return the options with the task that they imply, or that the model's metadata states."""
    task = options.task or task_of_options(options.task_parameters)
    declared = source.declared_task if source else None
    is_spatial = declared in (TASK_OF_LABELS["boxes"], TASK_OF_LABELS["masks"])
    # With --tolerance, an embedding is a row of quantities.
    if task is None and (is_spatial or (declared == EMBEDDING and options.tolerance is None)):
        task = declared
    return replace(options, task=task)


def task_from_data(options: SetupOptions, source: Source, data: Dataset | None) -> str | None:
    """Return the task that the labels settle, or without any the model's training."""
    labels = None if data is None else data.labels
    form = None if labels is None else labels.form
    if form == "boxes" or (form == "masks" and is_annotation_path(_path(options.labels))):
        return TASK_OF_LABELS[form]
    if options.tolerance is not None:
        return None
    if data is not None and form == "masks":
        are_pictures = image_layout(data.shape) is not None or len(data.shape) == 3
        return TASK_OF_LABELS[form] if are_pictures else None
    if labels is not None and form == "sets" and not labels.columns_are_guessed:
        return MULTILABEL
    # Keras states only a loss, and binary cross-entropy is also used on one-hot labels.
    is_declared = source.declared_task == MULTILABEL and source.kind != "keras"
    if is_declared and len(source.class_names) != 1 and _may_be_sets(options, labels):
        return MULTILABEL
    return None


def settle_columns(
    options: SetupOptions, model: LoadedModel, data: Dataset
) -> tuple[SetupOptions, Dataset]:
    """Settle whether a label file's columns of zeros and ones are all labels, or only the first."""
    labels = data.labels
    assert labels is not None
    labels = replace(labels, columns_are_guessed=False)
    are_sets = model.task.has_classes and labels.form == "sets"
    may_be_sets = options.task is None and model.link not in SOFTMAXES
    if model.outputs != len(labels.columns) or (are_sets and not may_be_sets):
        note = f"The label column is {labels.columns[0]}; --label chooses another."
        labels = replace(labels, values=labels.values[:, :1], columns=())
        return options, replace(data, labels=labels, notes=[*data.notes, note])
    if are_sets and model.outputs == 2 and model.link != "sigmoid":
        doubt = "its two outputs could be the two columns of labels, or the classes of the first"
        raise UnclearTaskError(model.source.name, doubt, is_labelled=True)
    return replace(options, task=MULTILABEL if are_sets else options.task), replace(
        data, labels=labels
    )


def _may_be_sets(options: SetupOptions, labels: Labels | None) -> bool:
    """Return whether a multi-label model has anything but one class for each input to go by."""
    if labels is None or options.threshold is not None:
        return True
    return any(mark in name for name in labels.names for mark in SEPARATORS)


def _path(labels: object) -> object:
    return Path(labels) if isinstance(labels, str | os.PathLike) else labels
