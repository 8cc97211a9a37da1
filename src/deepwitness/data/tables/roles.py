"""Deciding which columns are features and labels, and finding them in the data.

Columns are known by their index in the *reference* table. That is the training table if there is
one, and otherwise the data itself.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from deepwitness.core.errors import InputError
from deepwitness.data.tables.columns import find_column, plain
from deepwitness.data.tables.sheet import Sheet, listed


@dataclass(frozen=True)
class Roles:
    """The reference table's columns, by what they are used for."""

    features: list[int]
    labels: list[int]
    one_hot: set[int]
    in_data: dict[int, int]
    """This gives the index in the data of each feature, and of the labels if it has them."""
    notes: list[str]


def find_roles(
    reference: Sheet,
    data: Sheet,
    label: Sequence[str],
    ignore: Sequence[str],
    one_hot: Sequence[str],
) -> Roles:
    """Return the roles that the entries of `--label`, `--ignore` and `--one-hot` give."""
    labels = list(dict.fromkeys(find_column(name, reference.names, "--label") for name in label))
    ignored, ignored_in_data = set(), set()
    for name in ignore:
        if (indices := _columns_named(name, data)) and not _columns_named(name, reference):
            ignored_in_data |= indices
        else:
            ignored.add(find_column(name, reference.names, "--ignore"))
    if both := ignored.intersection(labels):
        raise InputError(
            f"--label and --ignore both name column {reference.names[min(both)]!r}.\nGive only one."
        )
    features = sorted(set(reference.data_columns) - ignored - set(labels))
    if not features:
        raise InputError(
            f"{reference.name} has no column left for the model's inputs: it has "
            f"{listed(reference.names)}.\n"
            "Check --label and --ignore, and that commas, semicolons or tabs separate the columns."
        )
    notes = _row_index_notes(reference, labels)
    if data is not reference:
        notes += _row_index_notes(data, [])
    available = [index for index in data.data_columns if index not in ignored_in_data]
    if data.names == reference.names:
        in_data = {index: index for index in features + labels}
    elif reference.has_names and data.has_names:
        in_data = _match_by_name(reference, data, features, labels)
        known = {plain(name) for name in reference.names}
        if others := [data.names[i] for i in available if plain(data.names[i]) not in known]:
            notes.append(
                f"Columns that {reference.short_name} lacks are left out: {listed(others)}."
            )
    else:
        in_data = _match_by_order(reference, data, available, features, labels)
    if labels and labels[0] not in in_data:
        notes.append(f"{data.short_name} lacks the label column of {reference.short_name}.")
    categorical = {index for name in one_hot for index in _columns_named(name, reference)}
    return Roles(features, labels, categorical, in_data, notes)


def _columns_named(name: str, sheet: Sheet) -> set[int]:
    with suppress(InputError):
        return {find_column(name, sheet.names, "")}
    return {index for index, other in enumerate(sheet.names) if plain(other) == plain(name)}


def _row_index_notes(sheet: Sheet, labels: list[int]) -> list[str]:
    if left_out := set(range(len(sheet.names))) - {*sheet.data_columns, *labels}:
        return [f"Column {min(left_out)} of {sheet.short_name} is an index, and is left out."]
    return []


def _match_by_name(
    reference: Sheet, data: Sheet, features: list[int], labels: list[int]
) -> dict[int, int]:
    in_data = {plain(name): index for index, name in enumerate(data.names)}
    has_labels = any(plain(reference.names[index]) in in_data for index in labels)
    needed = features + labels if has_labels else features
    names = {index: plain(reference.names[index]) for index in needed}
    if lacking := [reference.names[index] for index, name in names.items() if name not in in_data]:
        raise InputError(
            f"{data.name} lacks columns that {reference.name} has: {listed(lacking)}.\n"
            "Give both tables the same columns, or leave these out with --ignore."
        )
    for sheet in (reference, data):
        counts = Counter(map(plain, sheet.names))
        if repeated := next((name for name in names.values() if counts[name] > 1), None):
            raise InputError(
                f"{sheet.name} has {counts[repeated]} columns named {repeated!r}, so those of the "
                "two tables cannot be matched.\nGive each column a name of its own."
            )
    return {index: in_data[name] for index, name in names.items()}


def _match_by_order(
    reference: Sheet, data: Sheet, available: list[int], features: list[int], labels: list[int]
) -> dict[int, int]:
    """Pair the columns in order. The data may have the labels or lack them."""
    columns, needed = set(reference.data_columns), {*features, *labels}
    for expected in (columns.union(labels), columns.difference(labels)):
        if len(expected) == len(available):
            pairs = zip(sorted(expected), available, strict=True)
            return {index: in_data for index, in_data in pairs if index in needed}
    raise InputError(
        f"{data.name} has {len(available)} columns, and {reference.name} has {len(columns)}.\n"
        "Give both tables the same columns in the same order, or give both a header."
    )
