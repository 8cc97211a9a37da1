"""Loading the model and the data as the options say, and fitting them to each other.

A `Source` is the user's model as it was opened. A `Setup` is the loaded model with its data and
labels, once they have passed the set-up check.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.core.task import Task
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import evenly_spaced
from deepwitness.data.preprocessing import same_preprocessing
from deepwitness.data.ranges import Bounds
from deepwitness.data.sources import load_data
from deepwitness.data.tables.columns import feature_names, stored_columns
from deepwitness.data.text_files import encoding_notes
from deepwitness.models.devices import Device
from deepwitness.models.integer_inputs import on_integer_grid
from deepwitness.models.loader import load_model, sample_count
from deepwitness.models.model_errors import ModelError, ShapeError
from deepwitness.models.probing import PROBES
from deepwitness.models.source import Source
from deepwitness.models.source_choice import open_source
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.options.commands import SetupOptions
from deepwitness.options.inputs import InputOptions, ModelOptions
from deepwitness.options.values import parse_names
from deepwitness.preparation import input_scale, label_order, pictures
from deepwitness.preparation.data_reading import class_names, classes_file, labels_nearby, read_data
from deepwitness.preparation.model_inputs import require_one_input
from deepwitness.preparation.normalisation import with_normalisation
from deepwitness.preparation.setup import Setup, check
from deepwitness.preparation.task_check import TaskChoice, UnclearTaskError
from deepwitness.preparation.task_inference import (
    AnyModelOptions,
    settle_columns,
    task_from_data,
    with_stated_task,
)
from deepwitness.suite.database import is_suite
from deepwitness.suite.folders import resumed_folder
from deepwitness.suite.reader import Suite
from deepwitness.tasks.choice import choose_task, describe_task

ANY_TASK = "any task"
"""This stands for the task that the model and the data settle, or else for classification."""
_TASK_CHOICES: dict[str | None, TaskChoice] = {None: "open", ANY_TASK: "any"}


def with_any_task(options: AnyModelOptions) -> AnyModelOptions:
    """Return the options for a job that judges raw outputs, and so need not ask for `--task`."""
    if options.task is None and options.tolerance is None:
        return replace(options, task=ANY_TASK)
    return options


def prepare(command_options: InputOptions) -> Setup:
    """Load the model and the data, and check that they fit each other.

    If `--train` names a suite, that stands for the training data which the suite was given.
    """
    options = SetupOptions.of(command_options)
    if not is_suite(options.train):
        return _prepare(options)
    with Suite(options.train) as suite:
        suite.require_tests()
        table, extremes = suite.data.get("train"), suite.data.get("train_extremes")
        train = table if table and Path(table).is_file() else None
        setup = _prepare(replace(options, train=train), extremes and tuple(np.array(extremes)))
        _check_learned_alike(suite, setup)
        return replace(setup, learned_in=suite.file)


def with_earlier_training(command_options: InputOptions) -> SetupOptions:
    """Return options in which a resumed suite stands for the training data that it was given."""
    options = SetupOptions.of(command_options)
    folder = resumed_folder(options)
    if folder is None or options.train is not None:
        return options
    with Suite(folder) as suite:
        return replace(options, train=folder if suite.had_training_data else None)


def prepare_for_any_task(options: InputOptions) -> tuple[Setup, bool]:
    """Return the set-up, and whether its task is known.

    Layers and neurons do not depend on the task. So it is asked for only where labels would give
    an accuracy, or training data could be split by class.
    """
    try:
        return prepare(options), True
    except UnclearTaskError as error:
        if error.is_labelled or SetupOptions.of(options).train is not None:
            raise
        note = f"The task is not clear, so other commands will ask for --task: {error.doubt}."
    setup = prepare(with_any_task(options))
    return replace(setup, notes=[*setup.notes, note]), False


def _check_learned_alike(suite: Suite, setup: Setup) -> None:
    """Refuse a suite as `--train` if what it has learned does not hold for this set-up."""
    described, data = setup.model.describe(), setup.data
    same = {
        "layout, --channels, --mean, --std or --neurons": (
            same_preprocessing(suite.model["preprocessing"], described["preprocessing"])
            and suite.model["neurons"] == described["neurons"]
        ),
        "--input": suite.varies(setup.model.source.input_name, data.context),
        "model": setup.model.matches(suite.model),
        "release, which found other layers in the model": (
            suite.model.get("neuron_rules", 1) == described["neuron_rules"]
            or suite.model["layers"] == described["layers"]
        ),
        "task, by --tolerance": suite.task_record["name"]
        == describe_task(setup.model.task)["name"],
        "scale, by --range": suite.data.get("divisor", data.divisor) == data.divisor,
        "set of features": feature_names(stored_columns(suite.data)) == feature_names(data.columns),
    }
    for what, agrees in same.items():
        if not agrees:
            raise InputError(
                f"{suite.file} was made with another {what}, so what it has learned does not hold "
                "here.\nRepeat its options, or give the training data itself as --train."
            )


def _prepare(options: SetupOptions, train_extremes: Bounds | None = None) -> Setup:
    """Open the model and read the data, with the labels that lie beside it if they suit."""
    any_task = options.task == ANY_TASK
    options, source = _open(replace(options, task=None) if any_task else options)
    declares_types = all(entry.dtype is not None for entry in source.inputs)
    if options.input is not None or len(source.inputs) == 1 or declares_types:
        # The data cannot change the choice, and pictures are read at that input's size.
        source.choose_input(options.input)
    if (nearby := labels_nearby(options)) is None:
        return _read_and_fit(options, source, train_extremes, any_task)
    try:
        setup = _read_and_fit(replace(options, labels=nearby), source, train_extremes)
        note = f"The labels come from {nearby}."
    except InputError as error:
        # Nobody has asked for these labels, so they must not stop a run that needs none.
        setup = _read_and_fit(options, source, train_extremes)
        note = f"Warning: the labels in {nearby} are not used: {' '.join(str(error).split())}"
    return replace(setup, notes=[note, *setup.notes])


def _read_and_fit(
    options: SetupOptions, source: Source, train_extremes: Bounds | None, any_task: bool = False
) -> Setup:
    """Read the data, and set the model up for it. Image files may be tried as grey and colour."""
    options, reading, data = read_data(options, source, train_extremes)
    if any_task and options.task is None:
        options = replace(options, task=ANY_TASK)
    try:
        return _fit(options, source, data)
    except ModelError as error:
        if data.columns and isinstance(error, ShapeError):
            raise ShapeError(error.finding, _table_remedy(data)) from None
        if not data.files or data.medium or reading.target.channels or source.resize:
            raise
        # The model does not say whether it takes grey or colour, so try the other.
        target = replace(reading.target, channels=1 if data.shape[2] == 3 else 3)
        try:
            return _fit(options, source, load_data(options.data, replace(reading, target=target)))
        except ModelError as second_error:
            for failure in (error, second_error):
                if not isinstance(failure, ShapeError):
                    raise failure from failure.__cause__
            remedy = "Pass the size of the model's images as --size HEIGHT WIDTH."
            raise ShapeError(error.finding, remedy) from None


def prepare_model(command_options: ModelOptions) -> LoadedModel:
    """Load a model without data."""
    options = SetupOptions.of(command_options)
    options, source = _open(options)
    options = replace(options, task=options.task or task_from_data(options, source, None))
    # A model with a tokenizer takes a text of any length, and so one of a single character.
    has_tokenizer = source.takes_text and source.variable_length
    return _load(
        options, source, (1,) if has_tokenizer else pictures.configured_shape(source), None
    )


def prepare_in_box(
    command_options: ModelOptions, sides: Callable[[int | None], tuple[Array, Array]]
) -> LoadedModel:
    """Load a model without data, and check it on random inputs from a box.

    `sides` takes the number of inputs that the model declares, if it does, and returns the flat
    lower and upper corners.
    """
    options = SetupOptions.of(command_options)
    options, source = _open(options)
    source.choose_input(options.input)
    require_one_input(source, "a question without data")
    shape = None if source.shape is None or None in source.shape else source.fit(None).data_shape
    lower, upper = sides(None if shape is None else prod(shape))
    shares = np.random.default_rng(0).random((PROBES, len(lower)))
    samples = torch.from_numpy(lower + shares * (upper - lower)).float()
    samples = samples.view(PROBES, *(shape or lower.shape))
    return _load(options, source, tuple(samples.shape[1:]), Batch(samples))


def _open(options: SetupOptions) -> tuple[SetupOptions, Source]:
    """Return the options with the task that they or the model state, and the opened model."""
    options = with_stated_task(options)
    if options.task is not None:
        _task(options)  # A mistake in the task's options need not wait for the model.
    output = None if options.output is None else str(options.output)
    source = open_source(options.model, options.weights, output, options.trust)
    source = source.for_input(options.input)
    return with_stated_task(options, source), source


def _task(options: SetupOptions) -> Task:
    return choose_task(
        None if options.task == ANY_TASK else options.task, **options.task_parameters
    )


def _fit(options: SetupOptions, source: Source, data: Dataset) -> Setup:
    """Set the model up for the data, with a picture's channels where the model expects them."""
    from_files = bool(data.files) and not data.medium
    source.axis_order = pictures.usual_axis_order(source, data.shape) if from_files else None
    options, data = input_scale.with_input_scale(options, source, data)
    setup = _checked(options, source, data)
    if better := input_scale.better_input_scale(options, setup):
        options, note = better
        data = replace(data, notes=[*data.notes, note])
        setup = _checked(options, source, data)
    if setup.labels is not None and len(data.shape) == 3:
        rows = evenly_spaced(len(data), pictures.MOST_COMPARED)
        inputs, labels = data.model_rows(rows), setup.labels[rows]
        if order := pictures.better_axis_order(setup.model, inputs, labels):
            source.axis_order = order
            setup = _checked(options, source, data)
            note = "The model runs with the channels first or last, and gets the better layout."
            setup = replace(setup, notes=[*setup.notes, note])
    channels_last = pictures.channels_last(setup.model, from_files)
    return replace(setup, data=replace(setup.data, channels_last=channels_last))


def _checked(options: SetupOptions, source: Source, data: Dataset) -> Setup:
    """Load the model for this data, and run the set-up check."""
    source.columns = data.columns
    source.expect(data.medium)
    data = on_integer_grid(source, data)
    if source.integer_type is not None and options.std is None:
        # Radii stay on the scale of the data, and the model gets its whole numbers back.
        options = replace(options, std=1 / data.divisor)
    options, notes = with_normalisation(options, source, data)
    data = replace(data, notes=[*data.notes, *notes])
    samples = data.model_batch(0, sample_count(data.shape))
    model = _load(options, source, data.shape, samples)
    if data.labels is not None and data.labels.columns_are_guessed:
        settled, data = settle_columns(options, model, data)
        if settled.task != options.task:
            model = _load(settled, source, data.shape, samples)
    input_scale.check_input_scale(model, samples.inputs)
    classes = class_names(options.classes)
    if file := classes_file(options.classes):
        data = replace(data, notes=[*data.notes, *encoding_notes(file)])
    task_choice = _TASK_CHOICES.get(options.task, "given")
    if classes or not (order := label_order.trained_order(model, data)):
        return check(model, data, classes, task_choice)
    setup = check(replace(model, class_names=order), data, order, task_choice)
    note = (
        f"Labels are numbered in the order {label_order.listed(order)}, which the model's answers "
        "follow; --classes gives another order."
    )
    return replace(setup, notes=[*setup.notes, note])


def _load(
    options: SetupOptions, source: Source, shape: Shape | None, samples: Batch | None
) -> LoadedModel:
    """Load the model for inputs of this shape, on its device and with the chosen neurons."""
    model = load_model(
        source,
        shape,
        *options.normalisation,
        samples=samples,
        input_name=options.input,
        task=_task(options),
        classes=class_names(options.classes),
        stored=_resumed_model(options),
    )
    device = Device(options.device)
    if options.scheduler is None:
        device.place  # noqa: B018  Reading this refuses a missing device early.
    else:
        device.place = torch.device("cpu")  # Only the workers need the chosen device.
    return replace(model, device=device).counting(parse_names(options.layers), options.neurons)


def _resumed_model(options: SetupOptions) -> dict[str, Any] | None:
    """Return a resumed suite's record of its model, so that it is loaded in the same way again."""
    if (folder := resumed_folder(options)) is None:
        return None
    with Suite(folder) as suite:
        return suite.model


def _table_remedy(data: Dataset) -> str:
    """Return advice for a table that has another number of features than the model takes."""
    categorical = [column for column in data.columns if column.categories]
    count = f"Its {len(data.columns)} columns make {data.shape[0]} features"
    advice = "Name the labels' column with --label, and others that are no features with --ignore"
    if not categorical:
        return f"{count}. {advice}."
    listed = ", ".join(f"{column.name} ({len(column.categories)})" for column in categorical[:12])
    return (
        f"{count}, with one for each category of {listed}. {advice}; --train supplies the "
        "categories that this table lacks."
    )
