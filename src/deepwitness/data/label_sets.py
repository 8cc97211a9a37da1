"""Reading the labels of a multi-label model, of which each input may have several or none."""

import re
from collections.abc import Sequence

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.task_fitting import ReadLabels
from deepwitness.data.label_names import ASK_FOR_CLASSES, are_numbered_names, class_key, places
from deepwitness.data.tables.sheet import counted, listed

SEPARATORS = ";|,"
"""One of these joins the names in a cell. In labels that have none of them, a blank does."""
_PYTHON_LIST = re.compile(r"[\[({](.*)[\])}]", re.DOTALL)


def sets_from_columns(
    values: Array, columns: Sequence[str], classes: int, known: Sequence[str], origin: str
) -> ReadLabels:
    """Return zeros and ones with a column for each class, in the order of the model's outputs.

    `columns` holds the names of the columns, if they have any.
    """
    if values.shape[1] != classes:
        raise InputError(
            f"{origin} has {counted(values.shape[1], 'label')} for each input, but the model has "
            f"{counted(classes, 'output')}.\nGive a column of zeros and ones for each output; "
            "--label chooses them."
        )
    if are_numbered_names(known) or all(map(str.isdecimal, columns)) or classes == 1:
        names = known if not are_numbered_names(known) else columns or known
        return ReadLabels(values, list(names), [])
    outputs = places(list(columns), known)
    if set(outputs) == set(range(classes)):
        return ReadLabels(values[:, np.argsort(np.array(outputs))], list(known), [])
    if any(output not in (None, column) for column, output in enumerate(outputs)):
        raise InputError(
            f"the columns of {origin} ({listed(columns)}) do not match the model's classes "
            f"({listed(known)}).\nRename them, or list them with --classes in the order of the "
            "model's outputs."
        )
    note = f"The columns {listed(columns)} are taken to be the classes {listed(known)}, in order."
    return ReadLabels(values, list(known), [note])


def sets_from_names(
    cells: Sequence[str], every_cell: Sequence[str], classes: int, known: Sequence[str], origin: str
) -> ReadLabels:
    """Return zeros and ones for cells such as `cat;dog`, `0 3` or `['cat', 'dog']`.

    `every_cell` also has those of the rows that are not used.
    """
    has_names = not are_numbered_names(known)
    parts = _split(list(dict.fromkeys([*every_cell, *cells])), known, classes)
    labels = sorted({name for names in parts.values() for name in names})
    if not labels:
        raise InputError(f"all labels of {origin} are empty.\nCheck the column, or leave it out.")
    names, notes = list(known), []
    outputs = places(labels, known)
    if None in outputs and all(map(str.isdecimal, labels)):
        outputs = [int(label) if int(label) < classes else None for label in labels]
    elif None in outputs and not has_names:
        names = _alphabetical(labels, classes, origin)
        outputs = places(labels, names)
        notes.append(
            f"Labels are numbered in sorted order: {listed(names)}; --classes gives another order."
        )
    if None in outputs:
        raise InputError(
            f"{origin} has the label {labels[outputs.index(None)]!r}, which is not among the "
            f"model's {classes} classes ({listed(names) or 'numbered from 0'}).\n{ASK_FOR_CLASSES}"
        )
    output_of = dict(zip(labels, np.array(outputs, dtype=np.int64), strict=True))
    values = np.zeros((len(cells), classes))
    for row, cell in zip(values, cells, strict=True):
        row[[output_of[name] for name in parts[cell]]] = 1
    return ReadLabels(values, names, notes)


def joined_label(cells: Sequence[str]) -> str | None:
    """Return a label that seems to join others, as `cat;dog` does beside `cat`, if there is one."""
    keys = set(map(class_key, cells))
    for cell in cells:
        first, *others = re.split(f"[{SEPARATORS}]", cell)
        if others and all(class_key(part) in keys for part in (first, *others)):
            return cell
    return None


def _split(cells: list[str], known: Sequence[str], classes: int) -> dict[str, list[str]]:
    """Return the names in each cell. A cell that is one of the model's classes stays whole."""
    is_class = [index is not None for index in places(cells, known)]
    lists = [_PYTHON_LIST.fullmatch(cell) for cell in cells]
    texts = [found[1] if found else cell for cell, found in zip(cells, lists, strict=True)]
    joined = "".join(text for text, whole in zip(texts, is_class, strict=True) if not whole)
    separator = next((mark for mark in SEPARATORS if mark in joined), None)
    words = {class_key(word) for text in texts for word in text.split()}
    # Blanks may also lie within the names of single labels.
    blanks_are_within = not known and len(set(texts) - {""}) == classes != len(words)
    parts = {}
    for cell, text, whole in zip(cells, texts, is_class, strict=True):
        if whole or (separator is None and blanks_are_within):
            names = [cell if whole else text]
        else:
            names = text.split(separator)
        parts[cell] = [name for name in (name.strip().strip("'\"") for name in names) if name]
    return parts


def _alphabetical(labels: list[str], classes: int, origin: str) -> list[str]:
    spellings = {class_key(label): label for label in reversed(labels)}
    if len(spellings) != classes:
        raise InputError(
            f"{origin} has {len(spellings)} different labels ({listed(labels)}), but the model has "
            f"{classes} classes, so their order among its outputs is not known.\n{ASK_FOR_CLASSES}"
        )
    return sorted(spellings.values(), key=str.casefold)
