"""Finding the one-hot groups in a table whose categories were encoded before it arrived."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.data.rows import Rows, chunks

FEWEST_ROWS = 16
"""In fewer rows, unnamed columns of 0 and 1 could look like a one-hot group by chance."""
FEWEST_CLASHES = 8
"""Unnamed columns are taken to exclude each other if independent ones would have had a 1 in the
same row this often. The chance that they never do is about 1 in 3,000."""

Group = tuple[int, ...]
"""A group lists features of which at most one is 1 in any row."""


@dataclass(frozen=True)
class BinaryFeatures:
    """The features that hold only 0 and 1, over all rows of the data and the training data."""

    features: list[int]
    bits: Array
    """Each feature has a bit per row, packed as uint8 (features, bytes). Spare bits are 0."""
    rows: int

    @classmethod
    def among(cls, candidates: Sequence[int], tables: Sequence[Rows]) -> "BinaryFeatures":
        """Return those of the candidates that hold only 0 and 1 in all of the tables."""
        features = np.array(candidates, dtype=np.int64)
        packed: list[Array] = []
        for rows in tables:
            for _, chunk in chunks(rows):
                values = chunk[:, features]
                ones = values == 1
                if not (is_binary := (ones | (values == 0)).all(0)).any():
                    return cls([], np.zeros((0, 0), np.uint8), 0)
                packed.append(np.packbits(ones, axis=0))
                if not is_binary.all():
                    features, packed = features[is_binary], [bits[:, is_binary] for bits in packed]
        bits = np.ascontiguousarray(np.concatenate(packed).T)
        return cls(features.tolist(), bits, sum(map(len, tables)))

    @cached_property
    def counts(self) -> Array:
        """Return for each feature the number of rows in which it is 1."""
        return np.asarray(np.bitwise_count(self.bits).sum(1, dtype=np.int64))

    def filled_rows(self, group: Sequence[int]) -> int:
        """Return the number of rows in which some feature of the group is 1."""
        bits = self.bits[np.searchsorted(self.features, group)]
        return int(np.bitwise_count(np.bitwise_or.reduce(bits)).sum())

    def has_empty_rows(self, group: Sequence[int]) -> bool:
        return {*group} <= {*self.features} and self.filled_rows(group) < self.rows

    def exclude_each_other(self, group: Sequence[int]) -> bool:
        ones = self.counts[np.searchsorted(self.features, group)].sum()
        return bool(ones == self.filled_rows(group))

    def without(self, groups: Sequence[Group]) -> "BinaryFeatures":
        keep = ~np.isin(self.features, [feature for group in groups for feature in group])
        features = np.array(self.features, np.int64)[keep].tolist()
        return BinaryFeatures(features, self.bits[keep], self.rows)

    @property
    def always_zero(self) -> list[int]:
        return [self.features[index] for index in np.flatnonzero(self.counts == 0)]


def named_groups(binary: BinaryFeatures, names: Sequence[str]) -> list[Group]:
    """Return the columns that are named like `race_Black, race_White`, and never have two 1s.

    The shortest prefix is tried first, since the name of a category may hold a separator too.
    """
    members: dict[str, list[int]] = {}
    for feature in binary.features:
        for separator in re.finditer(r"[_=.:\[ -](?=.)", names[feature]):
            members.setdefault(names[feature][: separator.end()], []).append(feature)
    # The blank pixels among `pixel_0, pixel_1, ...` are no group.
    members = {
        prefix: features
        for prefix, features in members.items()
        if len(features) > 1 and 2 * len(features) > sum(name.startswith(prefix) for name in names)
    }
    groups: list[Group] = []
    grouped: set[int] = set()
    prefixes = sorted(members, key=len)
    # On the way back, `job_` is tried again without the columns that `job_level_` has taken.
    for prefix in [*prefixes, *reversed(prefixes)]:
        group = tuple(feature for feature in members[prefix] if feature not in grouped)
        if len(group) > 1 and binary.exclude_each_other(group):
            groups.append(group)
            grouped.update(group)
    return groups


def unnamed_groups(binary: BinaryFeatures) -> list[Group]:
    """Return the runs of neighbouring columns with one 1 in every row, or else at most one."""
    if binary.rows < FEWEST_ROWS:
        return []
    full = list(_runs(binary, may_be_empty=False))
    return full + list(_runs(binary.without(full), may_be_empty=True))


def _runs(binary: BinaryFeatures, may_be_empty: bool) -> Iterator[Group]:
    """Yield the longest runs of neighbouring features that never have two 1s in the same row."""
    features, bits, rows = binary.features, binary.bits, binary.rows
    start = 0
    while start < len(features):
        stop = start + 1
        filled, ones = bits[start].copy(), binary.counts[start]
        while stop < len(features) and features[stop] == features[stop - 1] + 1:
            if ones == rows or (filled & bits[stop]).any():
                break
            filled |= bits[stop]
            ones += binary.counts[stop]
            stop += 1
        counts = binary.counts[start:stop]
        # Independent features would have had two 1s in one row about this often.
        clashes = (ones**2 - (counts**2).sum()) / 2 / rows
        if stop - start > 1 and (clashes >= FEWEST_CLASHES if may_be_empty else ones == rows):
            yield tuple(features[start:stop])
            start = stop
        elif stop == len(features) or features[stop] != features[stop - 1] + 1:
            start = stop  # A later start would give only a part of the same run.
        else:
            start += 1
