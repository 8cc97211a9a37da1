"""The second pass over a table: from cells to the values that the model sees."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.columns import Column, spans
from deepwitness.data.tables.categories import Categories
from deepwitness.data.tables.cells import to_numbers
from deepwitness.data.tables.sheet import Cells, as_text
from deepwitness.data.tables.survey import Profile

_LARGEST = float(np.finfo(np.float32).max)


class Encoder:
    """Gathers the labels and the features' extremes as the rows go by.

    Profiles and categories are keyed by the place in the leading table.
    """

    def __init__(
        self, columns: Sequence[Column], labels: Sequence[int], categories: Mapping[int, Categories]
    ) -> None:
        self._label_places, self._categories = labels, categories
        self._starts = {c.place: span[0] for c, span in zip(columns, spans(columns), strict=True)}
        self._numeric = [column.place for column in columns if not column.categories]
        self._slots = [self._starts[place] for place in self._numeric]
        self.width = sum(len(column.features) for column in columns)
        self.whole = np.isin(np.arange(self.width), self._slots)
        self.low = np.where(self.whole, np.inf, 0.0)
        self.high = np.where(self.whole, -np.inf, 1.0)
        self._labels: list[Array] = []

    def measure(self, profiles: Mapping[int, Profile]) -> None:
        """Widen the extremes by a table whose rows are not needed."""
        if self._numeric:
            for _, values in self._values({place: profiles[place] for place in self._numeric}):
                self._numbers(values)

    def encode(self, profiles: Mapping[int, Profile]) -> Iterator[Array]:
        for count, values in self._values(profiles):
            rows = np.zeros((count, self.width), np.float32)
            if self._numeric:
                rows[:, self._slots] = self._numbers(values)
            for place in self._categories.keys() & self._starts.keys():
                rows[np.arange(count), self._starts[place] + values[place]] = 1
            if labels := [values[place] for place in self._label_places if place in values]:
                self._labels.append(labels[0] if len(labels) == 1 else np.stack(labels, axis=1))
            yield rows

    def labels(self) -> Array | None:
        if not self._labels:
            return None
        labels, text = np.concatenate(self._labels), self._categories.get(self._label_places[0])
        return np.array(text.names)[labels] if text else labels

    def _values(self, profiles: Mapping[int, Profile]) -> Iterator[tuple[int, dict[int, Array]]]:
        """For each chunk, its size and each column's numbers, or the indices of its categories."""
        sheet = next(iter(profiles.values())).sheet
        for lines, columns in sheet.chunks([profile.place for profile in profiles.values()]):
            values = {}
            for place, profile in profiles.items():
                cells = columns[profile.place]
                if text := self._categories.get(place):
                    values[place] = np.array([text.codes[cell] for cell in as_text(cells)])
                else:
                    values[place] = parse_numbers(profile, lines, cells)
            yield len(lines), values

    def _numbers(self, values: Mapping[int, Array]) -> Array:
        exact, slots = np.stack([values[place] for place in self._numeric], axis=1), self._slots
        rounded = exact.astype(np.float32)
        self.low[slots] = np.minimum(self.low[slots], rounded.min(axis=0))
        self.high[slots] = np.maximum(self.high[slots], rounded.max(axis=0))
        self.whole[slots] &= (exact == np.rint(exact)).all(axis=0)
        return rounded


def parse_numbers(profile: Profile, lines: Sequence[int], cells: Cells) -> Array:
    is_text = not isinstance(cells, np.ndarray)
    values = to_numbers(as_text(cells), profile.mark) if is_text else np.asarray(cells, np.float64)
    if (beyond := np.abs(values) > _LARGEST).any():
        at = int(beyond.argmax())
        raise InputError(
            f"{profile.cell(lines[at], str(cells[at]))}, which is too large for a 32-bit float.\n"
            "Correct the cell or delete the row."
        )
    return values
