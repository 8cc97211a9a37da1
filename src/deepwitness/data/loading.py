"""From what the user hands over to a `Dataset`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError, extra, first_line
from deepwitness.data.columns import Column, find, plain
from deepwitness.data.constraints import Constraints, constrained
from deepwitness.data.dataset import Dataset
from deepwitness.data.exported import Exported, read_exported
from deepwitness.data.files import labels_beside, read_inputs, read_labels
from deepwitness.data.first_rows import first_inputs, spread_loader, spread_note
from deepwitness.data.images import is_image, read_images
from deepwitness.data.labels import Labels
from deepwitness.data.loaders import is_loader, read_loader
from deepwitness.data.ranges import scan, with_range
from deepwitness.data.reading import Reading as Reading
from deepwitness.data.rows import Rows, chunks
from deepwitness.data.sequences import Sequences, as_dataset
from deepwitness.data.sounds import read_sounds
from deepwitness.data.tables.reading import (
    Table,
    is_table,
    read_one_column,
    read_table,
    text_columns,
)
from deepwitness.data.texts import read_texts


def load_data(source: Any, reading: Reading | None = None) -> Dataset:
    """Read a file, a folder, an array, a data frame, a loader, or an (inputs, labels) pair."""
    source, reading = _unpaired(source, reading or Reading())
    if found := _sequences(source, reading):
        train = None
        if reading.train is not None:
            own = replace(reading, labels=None, text=found.rate is None, rate=found.rate)
            if (train := _sequences(*_unpaired(reading.train, own))) is None:
                raise InputError(f"--train is not of the same kind as {found.name}.")
        return first_inputs(as_dataset(found, train, replace(reading, first=None)), reading.first)
    if is_tabular(source, reading):
        return _table(source, reading)
    if reading.ignore:
        raise InputError("--ignore names columns, but the data is not a table.\nLeave it out.")
    pictures = isinstance(source, Path) and (source.is_dir() or is_image(source))
    data = _images(source, reading) if pictures else _arrays(source, reading)
    is_file_of_rows = isinstance(source, Path) and not pictures and len(data.shape) == 1
    if is_file_of_rows and (exported := read_exported(source, data.shape[0])):
        return _exported_table(data, exported, reading)
    if _is_estimators_table(data, reading):
        return _array_as_table(data, reading)
    if hasattr(source, "columns") and data.raw.dtype != np.uint8:
        columns = tuple(Column(str(name), place) for place, name in enumerate(source.columns))
        data = replace(data, columns=columns)
    return constrained(_with_train(data, reading), reading.constraints)


def _sequences(source: Any, reading: Reading) -> Sequences | None:
    found = read_sounds(source, reading) or read_texts(source, reading)
    if found and found.labels is None and reading.labels is not None:
        return replace(found, labels=_labels(reading, len(found.rows), found.name))
    return found


def is_tabular(source: Any, reading: Reading) -> bool:
    """Return whether the source is a file or a data frame for the reader of tables.

    A data frame of numbers is an array if its training data is one, or if it holds 8-bit pixels.
    """
    if isinstance(source, Path):
        return is_table(source)
    if not hasattr(source, "columns") or not hasattr(source, "dtypes"):
        return False
    text = any(getattr(dtype, "kind", "O") not in "fiub" for dtype in source.dtypes)
    if text or reading.label or reading.ignore:
        return True
    train = _unpaired(reading.train, Reading())[0]
    if train is not None and not is_tabular(train, Reading(label=["any"])):
        return False
    return not all(dtype == np.uint8 for dtype in source.dtypes) or np.max(source.to_numpy()) <= 1


def _unpaired(source: Any, reading: Reading) -> tuple[Any, Reading]:
    labels = reading.labels
    if isinstance(source, tuple) and len(source) == 2 and labels is None:
        source, labels = source
    if isinstance(source, Mapping) and "x" in source:
        source, labels = source["x"], source.get("y") if labels is None else labels
    return _path(source), replace(reading, labels=_path(labels))


def _path(source: Any) -> Any:
    return Path(source) if isinstance(source, str | os.PathLike) else source


def _table(source: Any, reading: Reading) -> Dataset:
    train, train_labels = _unpaired(reading.train, Reading())
    if train is not None and not is_tabular(train, Reading(label=["any"])):
        missing = isinstance(train, Path) and not train.exists()
        fault = f"{train} does not exist" if missing else "is not a table, but the data is"
        raise InputError(f"--train {fault}.\nGive the table that the model was trained on.")
    # With a label file, --label names one of that file's columns.
    own = () if isinstance(reading.labels, Path) and is_table(reading.labels) else reading.label
    table = read_table(
        source,
        label=own,
        ignore=reading.ignore,
        categorical=reading.constraints.one_hot or (),
        train=train,
        estimator=reading.estimator,
    )
    known = reading.train_extremes if train is None else (table.low, table.high)
    data = with_range(_table_rows(table, reading), reading.range, known)
    if train is not None:
        own_columns = Constraints(one_hot=reading.constraints.one_hot)
        as_data = replace(
            reading,
            labels=train_labels.labels,
            label=own,
            first=None,
            train=None,
            constraints=own_columns,
        )

        def read_train() -> Dataset:
            if table.training is None:
                return _table(train, as_data)
            rows = with_range(_table_rows(table.training, as_data), reading.range, known)
            return constrained(rows, _without_labels(own_columns, own), table.whole)

        location = str(train.resolve()) if isinstance(train, Path) else None
        data = replace(data, train=read_train, train_location=location)

    def read_ignored(name: str) -> Dataset:
        column = read_one_column(source, name, [*own, *reading.ignore])
        whole = _table_rows(column, Reading())
        return replace(whole, count=count) if chosen is None else whole.taken(chosen)

    count, chosen = len(data), data.source_rows
    data = replace(data, read_ignored=read_ignored)
    return constrained(data, _without_labels(reading.constraints, own), table.whole)


def _table_rows(table: Table, reading: Reading) -> Dataset:
    labels = None
    if reading.labels is not None:
        labels = _labels(reading, len(table.rows), table.name)
    elif table.labels is not None:
        labels = Labels.of(table.labels, len(table.rows), table.name, table.label_names)
    data = _dataset(table.name, table.rows, labels, reading, table.notes)
    return replace(data, columns=table.columns)


def _without_labels(wanted: Constraints, label: Sequence[str]) -> Constraints:
    """`--one-hot` may also name the label's column, to have that read as text."""
    if not wanted.one_hot:
        return wanted
    others = [entry for entry in wanted.one_hot if plain(entry) not in map(plain, label)]
    return replace(wanted, one_hot=others)


def _exported_table(data: Dataset, exported: Exported, reading: Reading) -> Dataset:
    """Give exported rows the columns, ranges and constraints of the run that made them."""
    data = replace(data, columns=exported.columns)
    is_own_model = reading.estimator and reading.estimator.classes == exported.classes
    if is_own_model and exported.classes and data.labels and reading.labels is None:
        # The file holds indices, which would be mistaken for classes that are named 1 and 2.
        indices = data.labels.class_indices(len(exported.classes))[0]
        names = np.array(exported.classes).take(indices, mode="clip")
        data = replace(data, labels=Labels.of(names, len(data), data.name))
    if reading.train is not None or reading.train_extremes is not None:
        data = _with_train(data, reading)
    else:
        data = with_range(data, reading.range, exported.extremes, "the run that it comes from")
        data = replace(data, train_extremes=None)
    return constrained(data, reading.constraints, known=exported.features)


def _is_estimators_table(data: Dataset, reading: Reading) -> bool:
    """Return whether an array holds an estimator's columns, with categories or gaps among them."""
    if reading.estimator is None or data.shape != (reading.estimator.width,):
        return False
    if reading.estimator.encodings or data.raw.dtype.kind not in "fiub":
        return True
    return any(np.isnan(part).any() for _, part in chunks(data.raw))


def _array_as_table(data: Dataset, reading: Reading) -> Dataset:
    with extra("sklearn", "A table for a scikit-learn estimator"):
        import pandas

    train = reading.train
    if train is not None:
        rows = _arrays(*_unpaired(train, Reading(estimator=reading.estimator)))
        labels = rows.labels and rows.labels.values
        train = pandas.DataFrame(rows.raw[:]).infer_objects(), labels
    frame = pandas.DataFrame(data.raw[:]).infer_objects()
    table = _table(frame, replace(reading, labels=None, label=(), train=train))
    table = replace(table, name=data.name, labels=data.labels, source_rows=data.source_rows)
    return replace(table, notes=data.notes + table.notes)


def _images(path: Path, reading: Reading) -> Dataset:
    named = isinstance(reading.labels, Path) and (
        is_table(reading.labels) or not reading.labels.exists()
    )
    apart = reading.labels is not None and not named
    images = read_images(
        path,
        reading.target,
        labels=reading.labels if named else None,
        label=reading.label[0] if reading.label else None,
        first=None if apart else reading.first,
    )
    labels = None
    if apart:
        labels = _labels(reading, len(images.rows), str(path))
    elif images.labels is not None:
        labels = Labels.of(images.labels, len(images.rows), str(path), images.label_names)
    data = _dataset(str(path), images.rows, labels, reading, images.notes)
    if data.source_rows is not None:
        return replace(data, files=[images.files[row] for row in data.source_rows])
    return replace(data, files=images.files[: len(data)], source_rows=images.source_rows)


def _arrays(source: Any, reading: Reading) -> Dataset:
    name, notes, own = "the data", [], None
    rows: Rows
    if isinstance(source, Path):
        name, (rows, own) = str(source), read_inputs(source)
        if own is None and reading.labels is None and (beside := labels_beside(source)):
            reading = replace(reading, labels=beside)
            notes.append(f"The labels come from {beside.name}.")
    elif is_loader(source):
        first = reading.first if reading.labels is None else None
        rows, own, notes = read_loader(source, reading.target, first)
        if spread := spread_loader(source, own, reading.target):
            rows, own, notes = read_loader(spread.source, reading.target, None)
            notes.append(spread_note(spread.rows))
            data = _dataset(name, rows, Labels.of(np.asarray(own), len(rows), name), reading, notes)
            return replace(data, source_rows=spread.rows)
    else:
        rows = _array(source, name)
    _check_inputs(rows, name, reading.estimator.width if reading.estimator else None)
    if reading.label and not isinstance(reading.labels, Path):
        raise InputError(f"--label names a column, but {name} is not a table.\nLeave it out.")
    labels = None if own is None else Labels.of(own, len(rows), name)
    if reading.labels is not None:
        labels = _labels(reading, len(rows), name)
    return _dataset(name, rows, labels, reading, notes)


def _dataset(
    name: str, rows: Rows, labels: Labels | None, reading: Reading, notes: list[str]
) -> Dataset:
    data = Dataset(name=name, raw=rows, count=len(rows), labels=labels, notes=notes)
    return first_inputs(data, reading.first)


def _labels(reading: Reading, inputs: int, name: str) -> Labels:
    """Those that were given apart from the inputs."""
    if not isinstance(path := reading.labels, Path):
        return Labels.of(_array(path, "the labels"), inputs, name)
    if not is_table(path):
        return Labels.of(read_labels(path), inputs, str(path))
    names, columns = text_columns(path, reading.label[0] if reading.label else None)
    if len(names) > 1 and not reading.label:
        raise InputError(f"{path} has {len(names)} columns.\nName that of the labels with --label.")
    chosen = [columns[find(label, names, "--label")] for label in reading.label] or columns
    return Labels.of(np.array(chosen, dtype=str).T, inputs, str(path))


def _with_train(data: Dataset, reading: Reading) -> Dataset:
    if reading.train is None:
        return with_range(data, reading.range, reading.train_extremes)
    train = load_data(reading.train, Reading(range=reading.range, target=reading.target))
    if [size for size in train.shape if size > 1] != [size for size in data.shape if size > 1]:
        raise InputError(
            f"the inputs of --train have shape {shape_text(train.shape)}, and those of {data.name} "
            f"{shape_text(data.shape)}.\nGive both in the same form."
        )
    rows = len(data.shape) == len(train.shape) == 1 and train.divisor == 1
    is_series = train.channel_axis is not None and train.shape == data.shape
    known = scan(train.raw, train.name, len(train), len(train)) if rows or is_series else None
    data = with_range(data, reading.range, known)
    if _is_scaled(data) != _is_scaled(train) and (known is None or data.divisor != 1):
        raise InputError(
            f"one of {data.name} and --train lies in 0..1, and the other does not.\n"
            "Give both on the same scale."
        )
    return replace(data, train=lambda: train)


def _is_scaled(data: Dataset) -> bool:
    """Return whether all features share one range, as pixels do."""
    return data.range is not None and not data.range[0].ndim


def _array(source: Any, name: str) -> Array:
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    try:
        return np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({first_line(error)}).") from None


def _check_inputs(rows: Rows, name: str, width: int | None) -> None:
    """`width` is an estimator's number of columns. Rows of that length may also hold text."""
    if rows.dtype.kind not in ("fiubOU" if rows.shape[1:] == (width,) else "fiub"):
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
