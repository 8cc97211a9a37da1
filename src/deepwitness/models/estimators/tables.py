"""Turning a batch of features back into the table that a scikit-learn estimator takes.

deepwitness holds a table's row as numeric features, with each category one-hot encoded. A pipeline
with its own encoder expects the original cells, with their names and types.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, extra
from deepwitness.data.label_names import places
from deepwitness.data.tables.columns import (
    MISSING,
    Column,
    Value,
    feature_names,
    matching,
    plain,
    spans,
)
from deepwitness.data.tables.estimator_inputs import Encoding, EstimatorInputs

_Decoder = Callable[[Array], Any]
"""Returns one column of the estimator's table from a batch of features."""


class TableDecoder:
    """Makes each input column of an estimator from the features of a table's `columns`."""

    def __init__(self, name: str, inputs: EstimatorInputs, columns: Sequence[Column]) -> None:
        with extra("sklearn", "A table for a scikit-learn estimator"):
            import pandas

        self._pandas, self._name, self._inputs = pandas, name, inputs
        self.notes: list[str] = []
        self.incomplete: list[str] = []
        """The names of the columns that have missing values."""
        self._decoders = self._match_columns(columns)

    @classmethod
    def of(cls, name: str, inputs: EstimatorInputs, columns: Sequence[Column]) -> Self | None:
        """Return a decoder, or None if the estimator takes the features as they are."""
        plain_numbers = not any(column.categories or column.gaps for column in columns)
        if not inputs.names and (plain_numbers or _takes_features(inputs, columns)):
            return None
        numbered = [Column(str(position), position) for position in range(inputs.width)]
        return cls(name, inputs, columns or numbered)

    def table(self, features: Array) -> Any:
        """Return a data frame, or an array if the estimator was not fitted on named columns."""
        if not self._decoders:  # The estimator's own error says how many columns it takes.
            return features
        columns = [decode(features) for decode in self._decoders]
        frame = self._pandas.DataFrame(dict(enumerate(columns)))
        if not self._inputs.names:
            return frame.to_numpy()
        return frame.set_axis(self._inputs.names, axis="columns")

    def _match_columns(self, columns: Sequence[Column]) -> list[_Decoder]:
        """Return a decoder for each input of the estimator, matched by name or else by position."""
        inputs = self._inputs
        pairs = list(zip(columns, spans(columns), strict=True))
        headers = [column.name for column in columns]
        if inputs.names and not all(header.isdecimal() for header in headers):
            matches = [matching(name, headers) for name in inputs.names]
            return [
                self._column(*pairs[match[0]], position)
                if len(match) == 1
                else self._absent(columns, position)
                for position, match in enumerate(matches)
            ]
        if len(columns) == inputs.width:
            return [self._column(*pair, position) for position, pair in enumerate(pairs)]
        used = [position for position in range(inputs.width) if position not in inputs.unused]
        if len(columns) == len(used):
            decoders: list[_Decoder] = [partial(_constant, math.nan)] * inputs.width
            for position, pair in zip(used, pairs, strict=True):
                decoders[position] = self._column(*pair, position)
            return decoders
        if len(feature_names(columns)) == inputs.width:
            return [partial(_feature, feature) for feature in range(inputs.width)]
        return []

    def _absent(self, columns: Sequence[Column], position: int) -> _Decoder:
        """Decode an input that is no column of the table: a dummy variable, or an unused one."""
        name = self._inputs.names[position]
        dummies = [feature.replace("=", "_") for feature in feature_names(columns)]
        if matches := matching(name, dummies):
            return partial(_feature, matches[0])
        if position in self._inputs.unused:
            return partial(_constant, math.nan)
        for column, span in zip(columns, spans(columns), strict=True):
            as_dummies = column.categories and not matching(column.name, self._inputs.names)
            if as_dummies and plain(name).startswith(f"{plain(column.name)} "):
                if None in column.values and plain(name) == f"{plain(column.name)} nan":
                    return partial(_feature, span[column.values.index(None)])
                return partial(_constant, 0.0)  # No row of this table has that category.
        raise InputError(
            f"{self._name} takes a column named {name!r}, and the table has only "
            f"{_listed([column.name for column in columns])}.\n"
            "Add the column, and check that --label and --ignore do not name it."
        )

    def _column(self, column: Column, span: range, position: int) -> _Decoder:
        """Decode a column from its `span` of features, for the estimator's input at `position`."""
        if column.gaps or None in column.values:
            self.incomplete.append(column.name)
        if not column.categories:
            return partial(_numbers, column, span)
        encoding = self._inputs.encodings.get(position)
        values = column.values or _values_of_names(column, encoding)
        if encoding is not None and encoding.direct:
            self._report_unknown(column, values, encoding)
        gap = None if encoding is not None and encoding.knows_none else math.nan
        cells = [gap if value is None else value for value in values]
        categories = self._pandas.Series(cells, dtype=column.dtype or None)
        return lambda features: categories.take(features[:, span].argmax(1)).reset_index(drop=True)

    def _report_unknown(self, column: Column, values: Sequence[Value], encoding: Encoding) -> None:
        """Warn about categories that the encoder does not know, or refuse them if it would fail."""
        unknown = [value for value in values if value is not None and not encoding.knows(value)]
        if not unknown:
            return
        known = [value for value in encoding.known if value is not None]
        finding = (
            f"column {column.name!r} holds {_listed(unknown)}, which {self._name} does not know. "
            f"It was fitted on {_listed(known)}."
        )
        if encoding.strict:
            raise InputError(
                f"{finding}\nCorrect or delete those rows, or fit the encoder with handle_unknown."
            )
        self.notes.append(f"Warning: {finding} It gets those cells as they are.")


def _takes_features(inputs: EstimatorInputs, columns: Sequence[Column]) -> bool:
    """Return whether an estimator without names was fitted on the one-hot features."""
    return inputs.width != len(columns) and inputs.width == len(feature_names(columns))


def _values_of_names(column: Column, encoding: Encoding | None) -> list[Value]:
    """Return the encoder's values for a column that has only the names of its categories.

    A column is like that if it was read for another kind of model.
    """
    known = [] if encoding is None else [value for value in encoding.known if value is not None]
    indices = places(list(column.categories), [str(value) for value in known])
    values: list[Value] = []
    for index, name in zip(indices, column.categories, strict=True):
        if index is not None:
            values.append(known[index])
        else:
            values.append(None if known and name == MISSING else name)
    return values


def _numbers(column: Column, span: range, features: Array) -> Array:
    """Decode a numeric column. If it has `gaps`, its second feature marks the missing values."""
    numbers = features[:, span[0]]
    if column.gaps:
        return np.where(features[:, span[1]] > 0.5, math.nan, numbers)
    if not column.dtype:
        return numbers
    with np.errstate(invalid="ignore", over="ignore"):
        typed = numbers.astype(column.dtype)
    # `--integer ''` and `--limits` let a test hold what the column's type cannot.
    return typed if typed.dtype.kind == "f" or (typed == numbers).all() else numbers


def _feature(index: int, features: Array) -> Array:
    return features[:, index]


def _constant(value: float, features: Array) -> Array:
    return np.full(len(features), value)


def _listed(values: Sequence[Value]) -> str:
    more = f" and {len(values) - 8} more" if len(values) > 8 else ""
    return ", ".join(map(repr, values[:8])) + more
