"""Loading the model and the data as the options say, and fitting them to each other.

A `Source` is the user's model as it was opened. A `Setup` is the loaded model with its data and
labels, once they have passed the set-up check.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.data.class_names import read_class_names
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import evenly_spaced
from deepwitness.data.pictures.arrays import resized_array
from deepwitness.data.preprocessing import same_preprocessing
from deepwitness.data.ranges import Bounds
from deepwitness.data.sources import Reading, load_data
from deepwitness.data.tables.columns import feature_names, stored_columns
from deepwitness.data.tables.constraints import Constraints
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
from deepwitness.options.values import parse_columns, parse_limits, parse_names
from deepwitness.preparation import input_scale, label_order, pictures
from deepwitness.preparation.model_inputs import name_inputs, require_one_input
from deepwitness.preparation.normalisation import with_normalisation
from deepwitness.preparation.setup import Setup, check
from deepwitness.preparation.task_check import UnclearTaskError
from deepwitness.suite.database import is_suite
from deepwitness.suite.folders import resumed_folder
from deepwitness.suite.reader import Suite
from deepwitness.tasks.choice import DEFAULT as DEFAULT_TASK
from deepwitness.tasks.choice import choose_task, describe_task

AnyModelOptions = TypeVar("AnyModelOptions", bound=ModelOptions)


def with_any_task(options: AnyModelOptions) -> AnyModelOptions:
    """Return the options for a job that judges raw outputs, and so need not ask for `--task`."""
    if options.task is None and options.tolerance is None:
        return replace(options, task=DEFAULT_TASK)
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
    """Open the model and read the data. Image files may be tried as both grey and colour."""
    source = _open(options)
    declares_types = all(entry.dtype is not None for entry in source.inputs)
    if options.input is not None or len(source.inputs) == 1 or declares_types:
        # The data cannot change the choice, and pictures are read at that input's size.
        source.choose_input(options.input)
    reading = replace(_reading(options, source), train_extremes=train_extremes)
    data = load_data(options.data, reading)
    if not data.context:
        source.choose_input(options.input or source.input_name)
    if source.processor is not None or options.resize is not None:
        processor_size = source.processor and (source.processor.size[0], source.processor.size[1])
        if size := reading.target.size or processor_size:
            data = resized_array(data, reading.target, size)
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
    source = _open(options)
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
    source = _open(options)
    source.choose_input(options.input)
    require_one_input(source, "a question without data")
    shape = None if source.shape is None or None in source.shape else source.fit(None).data_shape
    lower, upper = sides(None if shape is None else prod(shape))
    shares = np.random.default_rng(0).random((PROBES, len(lower)))
    samples = torch.from_numpy(lower + shares * (upper - lower)).float()
    samples = samples.view(PROBES, *(shape or lower.shape))
    return _load(options, source, tuple(samples.shape[1:]), Batch(samples))


def _open(options: SetupOptions) -> Source:
    # A task that cannot be tested is refused before a model is loaded.
    choose_task(options.task, **options.task_parameters)
    output = None if options.output is None else str(options.output)
    source = open_source(options.model, options.weights, output, options.trust)
    return source.for_input(options.input)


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
    input_scale.check_input_scale(model, samples.inputs)
    classes = _class_names(options.classes)
    if file := _classes_file(options.classes):
        data = replace(data, notes=[*data.notes, *encoding_notes(file)])
    if classes or not (order := label_order.trained_order(model, data)):
        return check(model, data, classes, options.task is not None)
    setup = check(replace(model, class_names=order), data, order, options.task is not None)
    note = (
        f"Labels are numbered in the order {label_order.listed(order)}, which the model's answers "
        "follow; --classes gives another order."
    )
    return replace(setup, notes=[*setup.notes, note])


def _class_names(classes: Any) -> list[str]:
    file = _classes_file(classes)
    return read_class_names(file) if file else parse_columns(classes)


def _classes_file(classes: Any) -> Path | None:
    """Return the file of `--classes`. A model has two classes or more, so one entry is a file."""
    whole = isinstance(classes, str | os.PathLike) and os.path.isfile(classes)  # noqa: PTH113
    entries = [os.fspath(classes)] if whole else parse_columns(classes)
    return Path(entries[0]) if len(entries) == 1 else None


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
        task=choose_task(options.task, **options.task_parameters),
        classes=_class_names(options.classes),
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


def _reading(options: SetupOptions, source: Source) -> Reading:
    """Return how the data is to be read, from the options and from what the model declares."""
    valid_range = options.valid_range
    target = pictures.picture_target(source, options.image_size, options.resize, options.channels)
    lengths = [length for length in source.shape or () if length != 1]
    return Reading(
        labels=options.labels,
        label=parse_columns(options.label),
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
        target=replace(target, keeps_depth=valid_range is not None and valid_range[1] > 255),
        estimator=source.estimator_inputs,
        name_inputs=partial(name_inputs, source, options.input),
        # A function does not say whether it takes texts, but --edits does.
        text=True if source.takes_text is None and options.edits else source.takes_text,
        rate=source.rate,
        length=lengths[0] if len(lengths) == 1 else None,
    )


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
