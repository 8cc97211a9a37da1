"""Making a `Dataset` from whatever the user gives as data, by choosing the reader for it.

An *estimator* is a scikit-learn model, which takes a table's cells and encodes them itself. The
*context* holds a model's further inputs, which a search does not vary.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deepwitness.core.arrays import shape_text
from deepwitness.core.errors import InputError
from deepwitness.data.annotations.layouts import is_annotation_path, is_data_yaml
from deepwitness.data.array_files import (
    array_types,
    labels_beside,
    read_inputs,
    read_named,
)
from deepwitness.data.dataset import Dataset
from deepwitness.data.exported import BOX_ARRAYS, Exported, read_boxes, read_exported
from deepwitness.data.first_rows import first_inputs, spread_loader, spread_note
from deepwitness.data.image_data import load_images
from deepwitness.data.labels import Labels
from deepwitness.data.loaders import Loaded, is_loader, read_loader
from deepwitness.data.named_inputs import choose_keys, context_array, require_row_for_each, types_in
from deepwitness.data.pictures.image_files import is_image
from deepwitness.data.ranges import Bounds, feature_extremes, with_range
from deepwitness.data.read_options import Reading
from deepwitness.data.rows import Rows, chunks
from deepwitness.data.separate_labels import as_array, label_columns, separate_labels
from deepwitness.data.sequences.padding import Sequences, padded_dataset
from deepwitness.data.sequences.sounds import read_sounds
from deepwitness.data.sequences.texts import read_texts
from deepwitness.data.tables.columns import Column, plain
from deepwitness.data.tables.constraints import Constraints, constrained
from deepwitness.data.tables.formats import is_table
from deepwitness.data.tables.table import Table, read_one_column, read_table
from deepwitness.data.text_files import encoding_notes


def load_data(source: Any, options: Reading | None = None) -> Dataset:
    """Read a file, folder, array, mapping, data frame, loader, or (inputs, labels) pair."""
    source, options = _split_off_labels(source, options or Reading())
    data = _load(source, options)
    if is_table(options.labels):
        notes = [*data.notes, *encoding_notes(options.labels)]
        return replace(data, notes=list(dict.fromkeys(notes)))
    return data


def _load(source: Any, options: Reading) -> Dataset:
    if is_data_yaml(source):
        return _with_range_and_train(load_images(source, options), options)
    is_annotated = (
        is_annotation_path(options.labels) and isinstance(source, Path) and source.is_dir()
    )
    if not (isinstance(source, Loaded) or is_annotated) and (
        sequences := _read_sequences(source, options)
    ):
        return _load_sequences(sequences, options)
    if _is_tabular(source, options):
        return _load_table(source, options)
    if options.ignore:
        raise InputError("--ignore names columns, but the data is not a table.\nLeave it out.")
    are_images = isinstance(source, Path) and (source.is_dir() or is_image(source))
    data = load_images(source, options) if are_images else _load_arrays(source, options)
    is_file_of_rows = isinstance(source, Path) and not are_images and len(data.shape) == 1
    if is_file_of_rows and (exported := read_exported(source, data.shape[0])):
        return _as_exported_table(data, exported, options)
    if _is_estimators_table(data, options):
        return _as_estimators_table(data, options)
    if hasattr(source, "columns") and data.raw.dtype != np.uint8:
        columns = tuple(Column(str(name), index) for index, name in enumerate(source.columns))
        data = replace(data, columns=columns)
    return constrained(_with_range_and_train(data, options), options.constraints)


def _split_off_labels(source: Any, options: Reading) -> tuple[Any, Reading]:
    """Move the labels of a pair or a mapping into the options, and turn strings into paths."""
    labels = options.labels
    if isinstance(source, tuple) and len(source) == 2 and labels is None:
        source, labels = source
    if isinstance(source, Mapping):
        keys = choose_keys(types_in(source), options.name_inputs, "the data")
        if keys.varied is None:
            raise InputError(
                f"the data has the keys {', '.join(map(str, source))}, and none names an input.\n"
                "Give the inputs as x and the labels as y."
            )
        if labels is None and keys.labels is not None:
            labels = source[keys.labels]
        context = {name: context_array(source[name], name, "the data") for name in keys.context}
        source = source[keys.varied]
        if context:
            source = Loaded(as_array(source, f"{keys.varied} in the data"), None, context, [])
    return _as_path(source), replace(options, labels=_as_path(labels))


def _as_path(source: Any) -> Any:
    return Path(source) if isinstance(source, str | os.PathLike) else source


def _read_sequences(source: Any, options: Reading) -> Sequences | None:
    """Return the recordings or texts in a source, or None if it holds something else."""
    sequences = read_sounds(source, options) or read_texts(source, options)
    if sequences and sequences.labels is None and options.labels is not None:
        labels = separate_labels(options, len(sequences.rows), sequences.name)
        return replace(sequences, labels=labels)
    return sequences


def _load_sequences(sequences: Sequences, options: Reading) -> Dataset:
    train = None
    if options.train is not None:
        same_kind = replace(options, labels=None, text=sequences.rate is None, rate=sequences.rate)
        train = _read_sequences(*_split_off_labels(options.train, same_kind))
        if train is None:
            raise InputError(f"--train is not of the same kind as {sequences.name}.")
    return first_inputs(padded_dataset(sequences, train, options), options.first)


def _can_be_table(source: Any) -> bool:
    return is_table(source) or (hasattr(source, "columns") and hasattr(source, "dtypes"))


def _is_tabular(source: Any, options: Reading) -> bool:
    """Return whether the source is a file or a data frame for the reader of tables.

    A data frame of numbers is an array if its training data is one, or if it holds 8-bit pixels.
    """
    if isinstance(source, Path) or not _can_be_table(source):
        return is_table(source)
    has_text = any(getattr(dtype, "kind", "O") not in "fiub" for dtype in source.dtypes)
    if has_text or options.label or options.ignore:
        return True
    train, _ = _split_off_labels(options.train, Reading())
    if train is not None and not _can_be_table(train):
        return False
    return not all(dtype == np.uint8 for dtype in source.dtypes) or np.max(source.to_numpy()) <= 1


def _load_table(source: Any, options: Reading) -> Dataset:
    train, train_options = _split_off_labels(options.train, Reading())
    if train is not None and not _can_be_table(train):
        is_missing = isinstance(train, Path) and not train.exists()
        fault = f"{train} does not exist" if is_missing else "is not a table, but the data is"
        raise InputError(f"--train {fault}.\nGive the table that the model was trained on.")
    # With a label file, --label names one of that file's columns.
    label = () if is_table(options.labels) else options.label
    # Sets of labels may be empty, or mix names with numbers, which no column of classes may.
    set_columns = label if options.label_sets and options.labels is None else ()
    table = read_table(
        source,
        label=() if set_columns else label,
        ignore=[*options.ignore, *set_columns],
        categorical=options.constraints.one_hot or (),
        train=train,
        estimator=options.estimator,
    )
    extremes = options.train_extremes if train is None else (table.low, table.high)
    sets = label_columns(source, set_columns, len(table.rows), table.name) if set_columns else None
    data = with_range(_table_dataset(table, options, sets), options.range, extremes)
    if train is not None:
        train_options = replace(
            options,
            labels=train_options.labels,
            label=label,
            first=None,
            train=None,
            constraints=Constraints(one_hot=options.constraints.one_hot),
        )
        data = replace(
            data,
            train=lambda: _load_training_table(train, table, train_options),
            train_location=str(train.resolve()) if isinstance(train, Path) else None,
        )
    count, source_rows = len(data), data.source_rows

    def read_ignored(name: str) -> Dataset:
        column = _table_dataset(read_one_column(source, name, [*label, *options.ignore]), Reading())
        return replace(column, count=count) if source_rows is None else column.taken(source_rows)

    data = replace(data, read_ignored=read_ignored)
    return constrained(data, _without_labels(options.constraints, label), table.whole)


def _load_training_table(source: Any, table: Table, options: Reading) -> Dataset:
    """Return the training data of `table`. For an estimator, it has been read along with that."""
    if table.training is None:
        return _load_table(source, options)
    extremes = table.low, table.high
    data = with_range(_table_dataset(table.training, options), options.range, extremes)
    return constrained(data, _without_labels(options.constraints, options.label), table.whole)


def _table_dataset(table: Table, options: Reading, labels: Labels | None = None) -> Dataset:
    if options.labels is not None:
        labels = separate_labels(options, len(table.rows), table.name)
    elif table.labels is not None:
        labels = Labels.of(table.labels, len(table.rows), table.name, table.label_names)
        labels = replace(labels, columns=table.label_columns)
    data = Dataset(
        name=table.name,
        raw=table.rows,
        count=len(table.rows),
        labels=labels,
        notes=table.notes,
        columns=table.columns,
    )
    return first_inputs(data, options.first)


def _without_labels(constraints: Constraints, label: Sequence[str]) -> Constraints:
    """Drop the label's column from `--one-hot`, where it only says to read that as text."""
    if not constraints.one_hot:
        return constraints
    features = [entry for entry in constraints.one_hot if plain(entry) not in map(plain, label)]
    return replace(constraints, one_hot=features)


def _as_exported_table(data: Dataset, exported: Exported, options: Reading) -> Dataset:
    """Give exported rows the columns, ranges and constraints of the run that made them."""
    data = replace(data, columns=exported.columns)
    is_same_model = options.estimator and options.estimator.classes == exported.classes
    if is_same_model and exported.classes and data.labels and options.labels is None:
        # The file holds indices, which would be mistaken for classes that are named 1 and 2.
        indices = data.labels.class_indices(len(exported.classes))[0]
        names = np.array(exported.classes).take(indices, mode="clip")
        data = replace(data, labels=Labels.of(names, len(data), data.name))
    if options.train is not None or options.train_extremes is not None:
        data = _with_range_and_train(data, options)
    else:
        data = with_range(data, options.range, exported.extremes, "the run that it comes from")
        data = replace(data, train_extremes=None)
    return constrained(data, options.constraints, exported=exported.features)


def _is_estimators_table(data: Dataset, options: Reading) -> bool:
    """Return whether an array holds an estimator's columns, with categories or NaN among them."""
    if options.estimator is None or data.shape != (options.estimator.width,):
        return False
    if options.estimator.encodings or data.raw.dtype.kind not in "fiub":
        return True
    return any(np.isnan(chunk).any() for _, chunk in chunks(data.raw))


def _as_estimators_table(data: Dataset, options: Reading) -> Dataset:
    """Read an array again as a table, so that its categories and missing values are encoded."""
    import pandas

    train = options.train
    if train is not None:
        arrays = _load_arrays(*_split_off_labels(train, Reading(estimator=options.estimator)))
        labels = arrays.labels and arrays.labels.values
        train = pandas.DataFrame(arrays.raw[:]).infer_objects(), labels
    frame = pandas.DataFrame(data.raw[:]).infer_objects()
    table = _load_table(frame, replace(options, labels=None, label=(), train=train))
    table = replace(table, name=data.name, labels=data.labels, source_rows=data.source_rows)
    return replace(table, notes=data.notes + table.notes)


def _load_arrays(source: Any, options: Reading) -> Dataset:
    """Read an array file, a loader, or an array or tensor in memory."""
    name = str(source) if isinstance(source, Path) else "the data"
    spread = None
    if isinstance(source, Path):
        loaded = _read_array_file(source, options)
        if loaded.labels is None and options.labels is None and (beside := labels_beside(source)):
            options = replace(options, labels=beside)
            loaded.notes.append(f"The labels come from {beside.name}.")
    elif is_loader(source):
        loaded = read_loader(source, options, options.first if options.labels is None else None)
        classes = loaded.labels if isinstance(loaded.labels, np.ndarray) else None
        if spread := spread_loader(source, classes, options):
            loaded = read_loader(spread.source, options)
            loaded.notes.append(spread_note(spread.rows))
    elif isinstance(source, Loaded):
        loaded = source
    else:
        loaded = Loaded(as_array(source, name), None, {}, [])
    rows, raw_labels, context, notes, placements = loaded
    _check_inputs(rows, name, options.estimator.width if options.estimator else None)
    require_row_for_each(context, len(rows), name)
    if options.label and not isinstance(options.labels, Path):
        raise InputError(f"--label names a column, but {name} is not a table.\nLeave it out.")
    labels = None
    if isinstance(raw_labels, list):
        labels = Labels.of_pictures(raw_labels, len(rows), name)
    elif raw_labels is not None:
        labels = Labels.of(raw_labels, len(rows), name)
    if options.labels is not None:
        labels = separate_labels(options, len(rows), name)
    data = Dataset(
        name=name, raw=rows, count=len(rows), labels=labels, notes=notes, context=context
    )
    if placements:
        data = data.placed(placements)
    return replace(data, source_rows=spread.rows) if spread else first_inputs(data, options.first)


def _read_array_file(path: Path, options: Reading) -> Loaded:
    if not (types := array_types(path)):
        return Loaded(*read_inputs(path), {}, [])
    keys = choose_keys(types, options.name_inputs, str(path))
    rows, labels = read_inputs(path, keys.varied, keys.labels)
    context = {
        name: context_array(read_named(path, name), name, str(path)) for name in keys.context
    }
    if labels is None and options.labels is None and rows.shape and types.keys() >= {*BOX_ARRAYS}:
        return Loaded(rows, read_boxes(path, len(rows)), context, [])
    return Loaded(rows, labels, context, [])


def _with_range_and_train(data: Dataset, options: Reading) -> Dataset:
    """Give arrays or images their range, and their training data if that is of the same form."""
    if options.train is None:
        return with_range(data, options.range, options.train_extremes)
    reading = Reading(range=options.range, target=options.target, name_inputs=options.name_inputs)
    train = load_data(options.train, reading)
    if train.context.keys() != data.context.keys():
        raise InputError(
            f"--train has {_inputs_text(train)}, and {data.name} has {_inputs_text(data)}.\n"
            "Give both with one array under the name of each of the model's inputs."
        )
    if [size for size in train.shape if size > 1] != [size for size in data.shape if size > 1]:
        raise InputError(
            f"the inputs of --train have shape {shape_text(train.shape)}, and those of {data.name} "
            f"{shape_text(data.shape)}.\nGive both in the same form."
        )
    is_rows = len(data.shape) == len(train.shape) == 1 and train.divisor == 1
    is_series = train.channel_axis is not None and train.shape == data.shape
    extremes: Bounds | None = None
    if is_rows or is_series:
        extremes = feature_extremes(train.raw, train.name, len(train), len(train))
    data = with_range(data, options.range, extremes)
    if _has_one_range(data) != _has_one_range(train) and (extremes is None or data.divisor != 1):
        raise InputError(
            f"one of {data.name} and --train lies in 0..1, and the other does not.\n"
            "Give both on the same scale."
        )
    return replace(data, train=lambda: train)


def _inputs_text(data: Dataset) -> str:
    return f"the further inputs {', '.join(data.context)}" if data.context else "no further inputs"


def _has_one_range(data: Dataset) -> bool:
    """Return whether all features share one range, as pixels do."""
    return data.range is not None and not data.range[0].ndim


def _check_inputs(rows: Rows, name: str, estimator_width: int | None) -> None:
    """Refuse an array that is no batch of numbers. An estimator's columns may also hold text."""
    if rows.dtype.kind not in ("fiubOU" if rows.shape[1:] == (estimator_width,) else "fiub"):
        raise InputError(
            f"{name} holds values of type {rows.dtype}, not real numbers.\n"
            "Give a file, an array or a tensor of numeric inputs."
        )
    if 0 in rows.shape:
        raise InputError(f"{name} is empty.\nGive at least one input.")
    if len(rows.shape) < 2:
        raise InputError(
            f"{name} has shape {rows.shape}, but its first axis must count the inputs.\n"
            "For a single input, add that axis: x[None]. For a single feature: x[:, None]."
        )
