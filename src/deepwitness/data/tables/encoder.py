"""The second pass over a table, which turns cells into the features that the model sees.

The first pass has made a `Profile` of each column, which says where it is and what it holds.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.rows import Rows, spool
from deepwitness.data.tables.categories import Categories
from deepwitness.data.tables.cells import to_numbers
from deepwitness.data.tables.columns import Column, spans
from deepwitness.data.tables.profiles import Profile, Profiles
from deepwitness.data.tables.sheet import Cells, as_text

_LARGEST = float(np.finfo(np.float32).max)


class Encoder:
    """Encodes rows, and records each feature's extremes and whether it holds only whole numbers.

    Columns are known by their index in the training table if there is one, and else in the data.
    """

    def __init__(
        self, columns: Sequence[Column], labels: Sequence[int], categories: Mapping[int, Categories]
    ) -> None:
        self._label_columns, self._categories = labels, categories
        self._first_feature = {
            column.place: span[0] for column, span in zip(columns, spans(columns), strict=True)
        }
        self._numeric_columns = [column.place for column in columns if not column.categories]
        self._numeric_features = [self._first_feature[index] for index in self._numeric_columns]
        self.width = sum(len(column.features) for column in columns)
        self.whole = np.isin(np.arange(self.width), self._numeric_features)
        self.low = np.where(self.whole, np.inf, 0.0)
        self.high = np.where(self.whole, -np.inf, 1.0)

    def widen_extremes(self, profiles: Profiles) -> None:
        """Record the numbers of a table whose rows are not needed."""
        if numeric := {index: profiles[index] for index in self._numeric_columns}:
            for _, values in self._chunks(numeric):
                self._record_numbers(values)

    def encode(self, profiles: Profiles) -> tuple[Rows, Array | None]:
        """Return the features of a table, shape (rows, width), and its labels if it has any."""
        label_chunks = []

        def feature_chunks() -> Iterator[Array]:
            for count, values in self._chunks(profiles):
                rows = np.zeros((count, self.width), np.float32)
                if self._numeric_columns:
                    rows[:, self._numeric_features] = self._record_numbers(values)
                for index in self._categories.keys() & self._first_feature.keys():
                    rows[np.arange(count), self._first_feature[index] + values[index]] = 1
                if labels := [values[index] for index in self._label_columns if index in values]:
                    label_chunks.append(labels[0] if len(labels) == 1 else np.stack(labels, axis=1))
                yield rows

        features = spool(feature_chunks(), (self.width,), np.dtype(np.float32))
        if not label_chunks:
            return features, None
        labels = np.concatenate(label_chunks)
        classes = self._categories.get(self._label_columns[0])
        return features, np.array(classes.names)[labels] if classes else labels

    def _chunks(self, profiles: Profiles) -> Iterator[tuple[int, dict[int, Array]]]:
        """Yield each chunk's row count, and each column's numbers or indices of categories."""
        sheet = next(iter(profiles.values())).sheet
        for lines, columns in sheet.chunks([profile.index for profile in profiles.values()]):
            values = {}
            for index, profile in profiles.items():
                cells = columns[profile.index]
                if categories := self._categories.get(index):
                    values[index] = np.array([categories.codes[cell] for cell in as_text(cells)])
                else:
                    values[index] = parse_numbers(profile, lines, cells)
            yield len(lines), values

    def _record_numbers(self, values: Mapping[int, Array]) -> Array:
        """Update the extremes with a chunk, and return its numeric features as float32."""
        exact = np.stack([values[index] for index in self._numeric_columns], axis=1)
        rounded, features = exact.astype(np.float32), self._numeric_features
        self.low[features] = np.minimum(self.low[features], rounded.min(axis=0))
        self.high[features] = np.maximum(self.high[features], rounded.max(axis=0))
        self.whole[features] &= (exact == np.rint(exact)).all(axis=0)
        return rounded


def parse_numbers(profile: Profile, lines: Sequence[int], cells: Cells) -> Array:
    """Return cells of numbers as float64, and refuse one that float32 cannot hold."""
    if isinstance(cells, np.ndarray):
        values = np.asarray(cells, np.float64)
    else:
        values = to_numbers(cells, profile.decimal_mark)
    if (too_large := np.abs(values) > _LARGEST).any():
        row = int(too_large.argmax())
        raise InputError(
            f"{profile.cell(lines[row], str(cells[row]))}, which is too large for a 32-bit float.\n"
            "Correct the cell or delete the row."
        )
    return values
