"""How much each feature of a table or a series varies, and what stands in for a missing value."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.data.dataset import Dataset
from deepwitness.data.rows import row_bytes
from deepwitness.data.tables.columns import MISSING, spans

MOST_BYTES = 2**26
"""The statistics come from the data's first rows, up to this size."""


@dataclass(frozen=True)
class FeatureStatistics:
    """Each list has a value per feature of a table, or per channel of a series."""

    medians: list[float]
    spreads: list[float]
    """The standard deviations."""
    missing: list[float]
    """What the model gets for a missing value: the table's own mark for one if it has any, and
    otherwise the median or the most frequent category."""
    gap_marks: list[int]
    """Each of these features is 1 where the number in the feature before it is missing."""

    @classmethod
    def of(cls, data: Dataset) -> Self:
        rows: Array = data.raw[: max(MOST_BYTES // row_bytes(data.raw), 1)].astype(np.float32)
        rows = rows[np.isfinite(rows).reshape(len(rows), -1).all(1)] / data.divisor
        low, high = data.own_ranges or data.required_range()
        widths = np.broadcast_to(high - low, data.shape)
        if data.channel_axis is not None:
            rows = np.moveaxis(rows, 1 + data.channel_axis, -1)
            rows, widths = rows.reshape(-1, rows.shape[-1]), widths.max(1 - data.channel_axis)
        pairs = list(zip(data.columns, spans(data.columns), strict=True))
        gap_marks = [span[1] for column, span in pairs if column.gaps]
        medians, spreads = np.median(rows, 0), rows.std(0, dtype=np.float64)
        for mark in gap_marks:
            if len(present := rows[rows[:, mark] == 0, mark - 1]):
                medians[mark - 1], spreads[mark - 1] = np.median(present), present.std()
        if len(rows) == 1:
            # One row shows no spread, so its features are taken to be uniform in their ranges.
            spreads = widths / np.sqrt(12)

        missing = medians.copy()
        missing[gap_marks] = 1
        for group in map(list, data.features.one_hot):
            missing[group] = _most_frequent(rows[:, group])
        for column, span in pairs:
            if MISSING in column.categories:
                missing[list(span)] = np.array(column.categories) == MISSING
        # Six digits keep a sum's rounding on another machine from making this another region.
        spreads = [float(f"{spread:.6g}") for spread in spreads]
        return cls(medians.tolist(), spreads, missing.tolist(), gap_marks)

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_description(cls, stored: dict[str, Any]) -> Self:
        return cls(**stored)


def _most_frequent(rows: Array) -> Array:
    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    return np.asarray(distinct[counts.argmax()])
