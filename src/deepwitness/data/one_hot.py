"""Finding the one-hot groups in a table whose categories were encoded before it arrived."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.data.rows import Rows, chunks

FEWEST_ROWS = 16
"""In fewer, unnamed columns of 0 and 1 could look like a one-hot group by chance."""
FEWEST_CLASHES = 8
"""Unnamed columns are taken to exclude each other if independent ones would have had a 1 in the
same row this often. The chance that they never do is about 1 in 3,000."""

Group = tuple[int, ...]


@dataclass(frozen=True)
class Indicators:
    """The features that hold only 0 and 1, over all rows of the data and the training data."""

    features: list[int]
    values: Array
    """bool (rows, those features)."""

    @classmethod
    def among(cls, candidates: Sequence[int], tables: Sequence[Rows]) -> "Indicators":
        features = np.array(candidates, dtype=np.int64)
        for rows in tables:
            for _, part in chunks(rows):
                own = part[:, features]
                features = features[((own == 0) | (own == 1)).all(0)]
                if not len(features):
                    return cls([], np.zeros((0, 0), bool))
        parts = [part[:, features] == 1 for rows in tables for _, part in chunks(rows)]
        return cls(features.tolist(), np.concatenate(parts))

    def ones(self, group: Sequence[int]) -> Array:
        """Return for each row how many features of the group are 1."""
        return np.asarray(self.values[:, np.searchsorted(self.features, group)].sum(1))

    def without(self, groups: Sequence[Group]) -> "Indicators":
        keep = ~np.isin(self.features, [feature for group in groups for feature in group])
        return Indicators(np.array(self.features, np.int64)[keep].tolist(), self.values[:, keep])

    @property
    def always_zero(self) -> list[int]:
        return [self.features[place] for place in np.flatnonzero(~self.values.any(0))]


def named_groups(indicators: Indicators, names: Sequence[str]) -> list[Group]:
    """Return the columns that are named like `race_Black, race_White`, and never have two 1s.

    The shortest prefix is tried first, since the name of a category may hold a separator too.
    """
    members: dict[str, list[int]] = {}
    for feature in indicators.features:
        for separator in re.finditer(r"[_=.:\[ -](?=.)", names[feature]):
            members.setdefault(names[feature][: separator.end()], []).append(feature)
    # The blank pixels among `pixel_0, pixel_1, ...` are no group.
    members = {
        prefix: own
        for prefix, own in members.items()
        if len(own) > 1 and 2 * len(own) > sum(name.startswith(prefix) for name in names)
    }
    groups: list[Group] = []
    taken: set[int] = set()
    prefixes = sorted(members, key=len)
    # On the way back, `job_` is tried again without the columns that `job_level_` has taken.
    for prefix in [*prefixes, *reversed(prefixes)]:
        group = tuple(feature for feature in members[prefix] if feature not in taken)
        if len(group) > 1 and indicators.ones(group).max() <= 1:
            groups.append(group)
            taken.update(group)
    return groups


def unnamed_groups(indicators: Indicators) -> list[Group]:
    """Return the runs of neighbouring columns with one 1 in every row, or else at most one."""
    if len(indicators.values) < FEWEST_ROWS:
        return []
    full = list(_runs(indicators, may_be_empty=False))
    return full + list(_runs(indicators.without(full), may_be_empty=True))


def _runs(indicators: Indicators, may_be_empty: bool) -> Iterator[Group]:
    features, values = indicators.features, indicators.values
    start = 0
    while start < len(features):
        stop, filled = start + 1, values[:, start].copy()
        while stop < len(features) and features[stop] == features[stop - 1] + 1:
            if filled.all() or (filled & values[:, stop]).any():
                break
            filled |= values[:, stop]
            stop += 1
        counts = values[:, start:stop].sum(0)
        clashes = (counts.sum() ** 2 - (counts**2).sum()) / 2 / len(values)
        if stop - start > 1 and (clashes >= FEWEST_CLASHES if may_be_empty else filled.all()):
            yield tuple(features[start:stop])
            start = stop
        else:
            start += 1
