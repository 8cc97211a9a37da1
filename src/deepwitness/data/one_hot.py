"""Finding the one-hot groups in a table whose categories were encoded before it arrived."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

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
    bits: Array
    """uint8 (those features, bytes): a bit for each row, and spare bits that are 0."""
    rows: int

    @classmethod
    def among(cls, candidates: Sequence[int], tables: Sequence[Rows]) -> "Indicators":
        features, parts = np.array(candidates, dtype=np.int64), list[Array]()
        for rows in tables:
            for _, part in chunks(rows):
                own = part[:, features]
                ones = own == 1
                if not (binary := (ones | (own == 0)).all(0)).any():
                    return cls([], np.zeros((0, 0), np.uint8), 0)
                parts.append(np.packbits(ones, axis=0))
                if not binary.all():
                    features, parts = features[binary], [bits[:, binary] for bits in parts]
        bits = np.ascontiguousarray(np.concatenate(parts).T)
        return cls(features.tolist(), bits, sum(map(len, tables)))

    @cached_property
    def counts(self) -> Array:
        """For each feature, the number of rows in which it is 1."""
        return np.asarray(np.bitwise_count(self.bits).sum(1, dtype=np.int64))

    def filled_rows(self, group: Sequence[int]) -> int:
        """Return the number of rows in which some feature of the group is 1."""
        bits = self.bits[np.searchsorted(self.features, group)]
        return int(np.bitwise_count(np.bitwise_or.reduce(bits)).sum())

    def exclude_each_other(self, group: Sequence[int]) -> bool:
        ones = self.counts[np.searchsorted(self.features, group)].sum()
        return bool(ones == self.filled_rows(group))

    def without(self, groups: Sequence[Group]) -> "Indicators":
        keep = ~np.isin(self.features, [feature for group in groups for feature in group])
        features = np.array(self.features, np.int64)[keep].tolist()
        return Indicators(features, self.bits[keep], self.rows)

    @property
    def always_zero(self) -> list[int]:
        return [self.features[place] for place in np.flatnonzero(self.counts == 0)]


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
        if len(group) > 1 and indicators.exclude_each_other(group):
            groups.append(group)
            taken.update(group)
    return groups


def unnamed_groups(indicators: Indicators) -> list[Group]:
    """Return the runs of neighbouring columns with one 1 in every row, or else at most one."""
    if indicators.rows < FEWEST_ROWS:
        return []
    full = list(_runs(indicators, may_be_empty=False))
    return full + list(_runs(indicators.without(full), may_be_empty=True))


def _runs(indicators: Indicators, may_be_empty: bool) -> Iterator[Group]:
    features, bits, rows = indicators.features, indicators.bits, indicators.rows
    start = 0
    while start < len(features):
        stop, filled, ones = start + 1, bits[start].copy(), indicators.counts[start]
        while stop < len(features) and features[stop] == features[stop - 1] + 1:
            if ones == rows or (filled & bits[stop]).any():
                break
            filled |= bits[stop]
            stop, ones = stop + 1, ones + indicators.counts[stop]
        counts = indicators.counts[start:stop]
        clashes = (ones**2 - (counts**2).sum()) / 2 / rows
        if stop - start > 1 and (clashes >= FEWEST_CLASHES if may_be_empty else ones == rows):
            yield tuple(features[start:stop])
            start = stop
        elif stop == len(features) or features[stop] != features[stop - 1] + 1:
            start = stop  # A later start would give only a part of the same run.
        else:
            start += 1
