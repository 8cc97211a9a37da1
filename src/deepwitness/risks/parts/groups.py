"""The groups into which a sensitive column divides a table's rows.

The model sees a column as *features*: one for a number, or a one-hot group for a category. A
numeric column with missing values (`gaps`) has a further feature that flags them.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.lazy_inputs import in_pieces
from deepwitness.data.dataset import Dataset
from deepwitness.data.rows import chunks
from deepwitness.data.tables.columns import Column, feature_names, spans
from deepwitness.data.tables.constraints import select
from deepwitness.risks.parts.assessment import Assessment

MOST_GROUPS = 10
"""A numeric column with more values is split at its median to form the groups."""


@dataclass(frozen=True)
class Groups:
    features: list[int]
    """The indices of the column's features, which are none if the model does not take it."""
    names: list[str]
    of_rows: Array
    """Each row's group."""
    values: Tensor
    """Every value of the column in the data or the training data, and every category that it could
    have, shape (values, features)."""

    @classmethod
    def of(cls, job: Assessment) -> Self:
        """Return the groups of the column that `--sensitive` names, even if it is ignored."""
        data, pattern = job.setup.data, str(job.options.sensitive)
        if len(data.shape) > 1:
            raise InputError(f"--sensitive names a column, but {data.name} is not a table.")
        try:
            select(pattern, _columns(data), "--sensitive")
        except InputError:
            if data.read_ignored is None:
                raise
            return replace(cls._of_column(job, data.read_ignored(pattern), "*"), features=[])
        return cls._of_column(job, data, pattern)

    @classmethod
    def _of_column(cls, job: Assessment, data: Dataset, pattern: str) -> Self:
        columns, sensitive = _columns(data), job.options.sensitive
        chosen = select(pattern, columns, "--sensitive")
        # One feature of a one-hot group cannot change alone.
        chosen = next((list(g) for g in data.features.one_hot if {*chosen} <= {*g}), chosen)
        inputs = job.inputs if data is job.setup.data else data.inputs()
        cells = torch.cat([piece[:, chosen] for piece in in_pieces(inputs)])
        pairs = zip(columns, spans(columns), strict=True)
        has_gaps = any(column.gaps and list(span) == chosen for column, span in pairs)
        is_category = len(chosen) > 1 and not has_gaps
        if is_category and not (((cells == 0) | (cells == 1)).all() and cells.sum(1).max() <= 1):
            raise InputError(f"--sensitive {sensitive} names {len(chosen)} columns.\nName one.")
        if len(torch.unique(cells, dim=0)) == 1:
            raise InputError(
                f"every row of {data.name} has the same {sensitive}, so it has no groups."
            )
        names = feature_names(columns)
        chosen_names = [names[feature] for feature in chosen]
        if is_category:
            codes, labels = _by_category(cells, chosen_names)
            values = _categories(data, chosen, cells)
        else:
            codes, labels = _by_number(cells, chosen_names, job.notes)
            values = _numbers(data, chosen)
        present, of_rows = np.unique(codes, return_inverse=True)
        return cls(chosen, [labels[code] for code in present], of_rows, values)

    @property
    def sizes(self) -> Array:
        return np.bincount(self.of_rows)


def _columns(data: Dataset) -> tuple[Column, ...]:
    return data.columns or tuple(Column(str(i), i) for i in range(data.shape[0]))


def _by_category(cells: Tensor, names: list[str]) -> tuple[Array, list[str]]:
    """Return each row's group and the groups' names. Rows of 0s are the last group."""
    codes = cells.argmax(1).where(cells.any(1), len(names))
    return codes.numpy(), [*names, f"none of {', '.join(names)}"]


def _by_number(cells: Tensor, names: list[str], notes: list[str]) -> tuple[Array, list[str]]:
    """Return each row's group and the groups' names. Rows without a number are the last group."""
    numbers, name = cells[:, 0], names[0]
    missing = cells[:, 1:].any(1)
    distinct = torch.unique(numbers[~missing])
    if len(distinct) <= MOST_GROUPS:
        codes = torch.searchsorted(distinct, numbers.contiguous())
        labels = [f"{name}={value:g}" for value in distinct]
    else:
        median = min(float(numbers[~missing].median()), float(distinct[-2]))
        notes.append(f"{name} has many values, so its groups are split at its median.")
        codes, labels = (numbers > median).long(), [f"{name}<={median:g}", f"{name}>{median:g}"]
    return codes.where(~missing, len(labels)).numpy(), [*labels, *names[1:]]


def _categories(data: Dataset, features: list[int], cells: Tensor) -> Tensor:
    """Return every category of a one-hot group, also those that no row has."""
    values = torch.eye(len(features))
    # A column that is all 0 and frozen (not to be changed) may not belong to the group at all.
    values = values[cells.any(0) | torch.tensor([f not in data.features.frozen for f in features])]
    if tuple(features) in data.features.may_be_empty or not cells.any(1).all():
        return torch.cat([values, torch.zeros(1, len(features))])
    return values


def _numbers(data: Dataset, features: list[int]) -> Tensor:
    """Return every value of a column, also from the rows beyond `--first` and from `--train`."""
    tables = [data] if data.train is None else [data, data.train()]
    distinct = [
        np.unique(chunk[:, features].astype(np.float32), axis=0) / np.float32(table.divisor)
        for table in tables
        if table.shape == data.shape
        for _, chunk in chunks(table.raw)
    ]
    values = np.unique(np.concatenate(distinct), axis=0)
    return torch.from_numpy(values[np.isfinite(values).all(1)])
