"""From what the user hands over to a `Dataset`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.columns import Column, find, plain
from deepwitness.data.constraints import Constraints, constrained
from deepwitness.data.dataset import Dataset
from deepwitness.data.files import labels_beside, read_inputs, read_labels
from deepwitness.data.first_rows import first_inputs, spread_loader, spread_note
from deepwitness.data.images import is_image, read_images
from deepwitness.data.labels import Labels
from deepwitness.data.loaders import is_loader, read_loader
from deepwitness.data.ranges import scan, with_range
from deepwitness.data.reading import Reading as Reading
from deepwitness.data.rows import Rows
from deepwitness.data.sequences import Sequences, as_dataset
from deepwitness.data.sounds import read_sounds
from deepwitness.data.tables.reading import is_table, read_table, text_columns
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
    data = _with_train(data, reading)
    if hasattr(source, "columns") and data.divisor == 1:
        columns = tuple(Column(str(name), place) for place, name in enumerate(source.columns))
        data = replace(data, columns=columns)
    return constrained(data, reading.constraints, None)


def _sequences(source: Any, reading: Reading) -> Sequences | None:
    found = read_sounds(source, reading) or read_texts(source, reading)
    if found and found.labels is None and reading.labels is not None:
        return replace(found, labels=_labels(reading, len(found.rows), found.name))
    return found


def is_tabular(source: Any, reading: Reading) -> bool:
    """A data frame of numbers alone is an array, unless it has columns that are no features."""
    if isinstance(source, Path):
        return is_table(source)
    if not hasattr(source, "columns") or not hasattr(source, "dtypes"):
        return False
    text = any(getattr(dtype, "kind", "O") not in "fiub" for dtype in source.dtypes)
    return bool(text or reading.categorical or reading.label or reading.ignore)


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
    train, _ = _unpaired(reading.train, Reading())
    if train is not None and not is_tabular(train, Reading(label=["any"])):
        missing = isinstance(train, Path) and not train.exists()
        fault = f"{train} does not exist" if missing else "is not a table, but the data is"
        raise InputError(f"--train {fault}.\nGive the table that the model was trained on.")
    # With a label file, --label names one of that file's columns.
    own = () if isinstance(reading.labels, Path) and is_table(reading.labels) else reading.label
    categorical = [*reading.categorical, *(reading.constraints.one_hot or ())]
    table = read_table(
        source, label=own, ignore=reading.ignore, categorical=categorical, train=train
    )
    labels = None
    if reading.labels is not None:
        labels = _labels(reading, len(table.rows), table.name)
    elif table.labels is not None:
        labels = Labels.of(table.labels, len(table.rows), table.name, table.label_names)
    data = _dataset(table.name, table.rows, labels, reading, table.notes)
    known = reading.train_extremes if train is None else (table.low, table.high)
    data = with_range(replace(data, columns=table.columns), reading.range, known)
    if train is not None:
        own_columns = Constraints(one_hot=reading.constraints.one_hot)
        as_data = replace(
            reading, labels=None, label=own, first=None, train=None, constraints=own_columns
        )
        location = str(train.resolve()) if isinstance(train, Path) else None
        data = replace(data, train=lambda: _table(train, as_data), train_location=location)
    wanted = reading.constraints
    if wanted.one_hot:  # It may also name the label's column, to have that read as text.
        others = [entry for entry in wanted.one_hot if plain(entry) not in map(plain, own)]
        wanted = replace(wanted, one_hot=others)
    return constrained(data, wanted, table.whole)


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
    _check_inputs(rows, name)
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
    known = scan(train.raw, train.name, len(train), len(train)) if rows else None
    data = with_range(data, reading.range, known)
    if (data.range is None) != (train.range is None) and (not rows or data.divisor != 1):
        raise InputError(
            f"one of {data.name} and --train lies in 0..1, and the other does not.\n"
            "Give both on the same scale."
        )
    return replace(data, train=lambda: train)


def _array(source: Any, name: str) -> Array:
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    try:
        return np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({first_line(error)}).") from None


def _check_inputs(rows: Rows, name: str) -> None:
    if rows.dtype.kind not in "fiub":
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
