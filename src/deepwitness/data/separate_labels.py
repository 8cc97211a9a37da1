"""Reading labels that are given apart from the inputs, and in the same order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.data.annotations.in_memory import picture_labels
from deepwitness.data.annotations.layouts import is_annotation_path
from deepwitness.data.array_files import read_labels
from deepwitness.data.folders.label_file import are_flags, as_flags
from deepwitness.data.labels import Labels
from deepwitness.data.read_options import Reading
from deepwitness.data.tables.columns import find_column
from deepwitness.data.tables.formats import is_table, text_columns


def separate_labels(options: Reading, inputs: int, name: str) -> Labels:
    """Return the labels of `options` for this many inputs, which messages call `name`."""
    given = options.labels
    if not isinstance(given, Path):
        return _in_memory(given, inputs, name, options.label_sets)
    if is_annotation_path(given) and given.exists():
        raise InputError(
            f"labels such as {given} name image files, and {name} is not a folder of images.\n"
            "Give that folder, or give the labels as an array or a table with a row for each input."
        )
    if not is_table(given):
        return Labels.of(read_labels(given), inputs, str(given))
    return label_columns(given, options.label, inputs, str(given))


def label_columns(table: object, wanted: Sequence[str], inputs: int, origin: str) -> Labels:
    """Return a table's `wanted` columns, or its only one, or all if they hold 0 and 1."""
    names, columns = text_columns(table, wanted[0] if wanted else None)
    if len(names) > 1 and not wanted and not all(map(are_flags, columns)):
        raise InputError(
            f"{origin} has {len(names)} columns.\nName that of the labels with --label."
        )
    chosen = [find_column(name, names, "--label") for name in wanted] or range(len(names))
    cells = [columns[index] for index in chosen]
    if len(cells) > 1 and all(map(are_flags, cells)):
        cells = list(map(as_flags, cells))
    labels = Labels.of(np.array(cells, dtype=str).T, inputs, origin)
    return replace(labels, columns=tuple(names[index] for index in chosen))


def as_array(source: Any, name: str) -> Array:
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    try:
        return np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array ({first_line(error)}).") from None


def _in_memory(given: Any, inputs: int, name: str, label_sets: bool) -> Labels:
    if spatial := picture_labels(given, name):
        return Labels.of_pictures(spatial, inputs, name)
    if _are_sets_of_names(given, label_sets):
        joined = np.array(["".join(f"{label};" for label in entry) for entry in given])
        return replace(Labels.of(joined, inputs, name), are_joined=True)
    labels = Labels.of(as_array(given, "the labels"), inputs, name)
    return replace(labels, columns=tuple(map(str, getattr(given, "columns", ()))))


def _are_sets_of_names(given: Any, label_sets: bool) -> bool:
    """Return whether each input has a collection of labels, and not a row of numbers."""
    if not isinstance(given, list | tuple):
        return False
    if not all(isinstance(entry, list | tuple | set | frozenset) for entry in given):
        return False
    has_names = any(isinstance(label, str) for entry in given for label in entry)
    has_sets = any(isinstance(entry, set | frozenset) for entry in given)
    is_ragged = len({len(entry) for entry in given}) > 1
    return has_sets or (has_names and is_ragged) or (label_sets and (has_names or is_ragged))
