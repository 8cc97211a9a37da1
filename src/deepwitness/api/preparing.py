"""From the arguments that `test`, `cover` and `inspect` share to a checked set-up."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.api import options
from deepwitness.campaign import label_order, picture_setup
from deepwitness.campaign.setup import Setup, check
from deepwitness.core.arrays import Array, Shape
from deepwitness.core.errors import InputError
from deepwitness.core.task import Task
from deepwitness.data.class_names import read_class_names
from deepwitness.data.columns import feature_names, stored_columns
from deepwitness.data.constraints import Constraints
from deepwitness.data.dataset import Dataset
from deepwitness.data.first_rows import evenly_spaced
from deepwitness.data.loading import Reading, load_data
from deepwitness.data.picture_arrays import resized_array
from deepwitness.data.pixels import Target
from deepwitness.data.ranges import Bounds
from deepwitness.data.resizing import METHODS
from deepwitness.models.devices import Device
from deepwitness.models.integer_inputs import on_integer_grid
from deepwitness.models.loaded import LoadedModel
from deepwitness.models.loading import PROBES, load_model, sample_count
from deepwitness.models.model_errors import ModelError, ShapeError
from deepwitness.models.opening import open_source
from deepwitness.models.source import Source
from deepwitness.models.task_names import named_task
from deepwitness.suite.database import is_suite
from deepwitness.suite.reader import Suite

Arguments = Mapping[str, Any]
"""A public function's, by name."""


def arguments(function: Callable[..., Any], *positional: Any, **named: Any) -> dict[str, Any]:
    """Those of a call of a public function, with its defaults."""
    bound = inspect.signature(function).bind(*positional, **named)
    bound.apply_defaults()
    return dict(bound.arguments)


def whatever_the_task(given: Arguments) -> Arguments:
    """Return the arguments of a job that judges raw outputs, and so need not ask for --task."""
    if given["task"] is None and given["tolerance"] is None:
        return {**given, "task": "classification"}
    return given


def prepare(given: Arguments) -> Setup:
    """As `train`, a suite stands for the training data that it was given."""
    if not is_suite(given["train"]):
        return _prepare(given)
    with Suite(given["train"]) as suite:
        suite.require_tests()
        table, extremes = suite.data.get("train"), suite.data.get("train_extremes")
        train = table if table and Path(table).is_file() else None
        setup = _prepare({**given, "train": train}, extremes and tuple(np.array(extremes)))
        _check_learned_alike(suite, setup)
        return replace(setup, learned_in=suite.file)


def _check_learned_alike(suite: Suite, setup: Setup) -> None:
    ours, data = setup.model.describe(), setup.data
    same = {
        "layout, --mean, --std or --neurons": all(
            suite.model[key] == ours[key] for key in ("preprocessing", "neurons")
        ),
        "model": setup.model.matches(suite.model),
        "task, by --tolerance": type(suite.task) is type(setup.model.task),
        "scale, by --range": suite.data.get("divisor", data.divisor) == data.divisor,
        "set of features": feature_names(stored_columns(suite.data)) == feature_names(data.columns),
    }
    for what, agrees in same.items():
        if not agrees:
            raise InputError(
                f"{suite.file} was made with another {what}, so what it has learned does not hold "
                "here.\nRepeat its options, or give the training data itself as --train."
            )


def _prepare(given: Arguments, train_extremes: Bounds | None = None) -> Setup:
    reading = replace(_reading(given), train_extremes=train_extremes)
    source = _open(given)
    reading = replace(
        reading,
        target=_target(given, source, reading.range),
        estimator=source.estimator_inputs,
    )
    lengths = [own for own in source.shape or () if own != 1]
    text = True if source.takes_text is None and given.get("edits") else source.takes_text
    reading = replace(
        reading, text=text, rate=source.rate, length=lengths[0] if len(lengths) == 1 else None
    )
    data = load_data(given["data"], reading)
    if source.processor is not None or given.get("resize") is not None:
        own_size = source.processor and (source.processor.size[0], source.processor.size[1])
        if size := reading.target.size or own_size:
            data = resized_array(data, reading.target, size)
    if options.in_decibels(given.get("eps")) and not data.rate:
        raise InputError(f"--eps in dB is for audio, and {data.name} holds none.\nGive WAV files.")
    try:
        return _fit(given, source, data)
    except ModelError as error:
        if data.columns and isinstance(error, ShapeError):
            raise ShapeError(error.finding, _table_remedy(data)) from None
        if not data.files or data.medium or reading.target.channels or source.resize:
            raise
        # The model does not say whether it takes grey or colour, and it took neither as it is.
        other = replace(reading.target, channels=1 if data.shape[2] == 3 else 3)
        try:
            return _fit(given, source, load_data(given["data"], replace(reading, target=other)))
        except ModelError as second:
            for own in (error, second):
                if not isinstance(own, ShapeError):
                    raise own from own.__cause__
            remedy = "Pass the size of the model's images as --size HEIGHT WIDTH."
            raise ShapeError(error.finding, remedy) from None


def prepare_model(given: Arguments) -> LoadedModel:
    """Without data."""
    return _load(given, _open(given), None, None)


def prepare_in_box(
    given: Arguments, sides: Callable[[int | None], tuple[Array, Array]]
) -> LoadedModel:
    """Without data, for inputs between flat `sides`. They are told how many the model declares."""
    source = _open(given)
    shape = None if source.shape is None or None in source.shape else source.fit(None).data_shape
    lower, upper = sides(None if shape is None else prod(shape))
    shares = np.random.default_rng(0).random((PROBES, len(lower)))
    samples = torch.from_numpy(lower + shares * (upper - lower)).float()
    samples = samples.view(PROBES, *(shape or lower.shape))
    return _load(given, source, tuple(samples.shape[1:]), samples)


def _task(given: Arguments) -> Task:
    return named_task(given.get("task"), options.optional_number(given["tolerance"], "--tolerance"))


def _open(given: Arguments) -> Source:
    _task(given)  # A task that cannot be tested is refused before a model is loaded.
    output = None if given["output"] is None else str(given["output"])
    return open_source(given["model"], given["weights"], output, bool(given["trust"]))


def _fit(given: Arguments, source: Source, data: Dataset) -> Setup:
    """Set the model up for the data, with a picture's channels where the model expects them."""
    from_files = bool(data.files) and not data.medium
    source.axis_order = picture_setup.usual_axis_order(source, data.shape) if from_files else None
    setup = _checked(given, source, data)
    if setup.labels is not None and len(data.shape) == 3:
        rows = evenly_spaced(len(data), picture_setup.MOST_COMPARED)
        inputs, labels = data.rows(rows), setup.labels[rows]
        if order := picture_setup.better_axis_order(setup.model, inputs, labels):
            source.axis_order = order
            setup = _checked(given, source, data)
            note = "The model runs with the channels first or last, and gets the better layout."
            setup = replace(setup, notes=[*setup.notes, note])
    channels_last = picture_setup.channels_last(setup.model, from_files)
    return replace(setup, data=replace(setup.data, channels_last=channels_last))


def _checked(given: Arguments, source: Source, data: Dataset) -> Setup:
    source.columns = data.columns
    source.expect(data.medium)
    data = on_integer_grid(source, data)
    if source.integer_type is not None and given["std"] is None:
        # Radii stay on the scale of the data, and the model gets its whole numbers back.
        given = {**given, "std": 1 / data.divisor}
    samples = data.batch(0, sample_count(data.shape))
    model = _load(given, source, data.shape, samples)
    classes = _class_names(given["classes"])
    if classes or not (order := label_order.trained_order(model, data)):
        return check(model, data, classes, given.get("task") is not None)
    setup = check(replace(model, class_names=order), data, order, given.get("task") is not None)
    note = (
        f"Labels are numbered in the order {label_order.listed(order)}, which the model's answers "
        "follow; --classes gives another order."
    )
    return replace(setup, notes=[*setup.notes, note])


def _class_names(classes: Any) -> list[str]:
    """Read `--classes`. A model has at least two classes, so a single entry names a file."""
    whole = isinstance(classes, str | os.PathLike) and os.path.isfile(classes)  # noqa: PTH113
    entries = [os.fspath(classes)] if whole else options.columns(classes) or []
    return read_class_names(Path(entries[0])) if len(entries) == 1 else entries


def _load(
    given: Arguments, source: Source, shape: Shape | None, samples: Tensor | None
) -> LoadedModel:
    neurons = options.one_of(given.get("neurons"), "kind of neuron", ("position", "channel"))
    model = load_model(
        source,
        shape,
        *options.normalisation(given["mean"], given["std"]),
        samples=samples,
        task=_task(given),
        classes=_class_names(given["classes"]),
    )
    device = Device(given.get("device", "cpu"))
    if given.get("scheduler") is None:
        device.place  # noqa: B018  A missing one is refused now.
    else:
        device.place = torch.device("cpu")  # It is the workers that need it.
    return replace(model, device=device).counting(options.names(given.get("layers")), neurons)


def _reading(given: Arguments) -> Reading:
    return Reading(
        labels=given["labels"],
        label=options.columns(given["label"]) or (),
        first=options.whole(given["first"], "--first", least=1),
        range=options.valid_range(given["range"]),
        train=given["train"],
        ignore=options.columns(given["ignore"]) or (),
        constraints=Constraints(
            options.columns(given.get("frozen")) or (),
            options.columns(given.get("integer")),
            options.columns(given["one_hot"]),
            options.limits(given.get("limits")),
        ),
    )


def _target(given: Arguments, source: Source, valid_range: tuple[float, float] | None) -> Target:
    method = options.one_of(given.get("resize"), "value of --resize", list(METHODS))
    target = picture_setup.picture_target(source, options.size(given["size"]), method)
    return replace(target, keeps_depth=valid_range is not None and valid_range[1] > 255)


def _table_remedy(data: Dataset) -> str:
    text = [column for column in data.columns if column.categories]
    listed = ", ".join(f"{column.name} ({len(column.categories)})" for column in text[:12])
    found = f"Its {len(data.columns)} columns make {data.shape[0]} features"
    found += f", with one for each category of {listed}. " if text else ". "
    return found + (
        "Name the labels' column with --label, and others that are no features with --ignore"
        + ("; --train supplies the categories that this table lacks." if text else ".")
    )
