"""Which features of a table or a series are frozen, integers or one-hot, and their limits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.features import Features
from deepwitness.core.images import image_layout
from deepwitness.data.columns import Column, feature_names, plain, spans
from deepwitness.data.dataset import Dataset
from deepwitness.data.one_hot import Group, Indicators, named_groups, unnamed_groups
from deepwitness.data.ranges import as_series
from deepwitness.data.rows import chunks


@dataclass(frozen=True)
class Constraints:
    """What the user said. Each entry names columns. None leaves the matter to the data."""

    frozen: Sequence[str] = ()
    integer: Sequence[str] | None = None
    one_hot: Sequence[str] | None = None
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.frozen or self.integer or self.one_hot or self.limits)


def constrained(
    data: Dataset, wanted: Constraints, whole: Array | None = None, known: Features | None = None
) -> Dataset:
    """Return the data with the user's constraints, and with those that its values show.

    `whole` marks the features that hold only whole numbers, if the reader has found that out.
    `known` are the integers and groups of the run from which the rows were exported.
    """
    if len(data.shape) == 1 and data.divisor == 1:
        if wanted or data.columns or known or image_layout(data.shape) is None:
            return _constrained_rows(data, wanted, whole, known)
        return data
    if not wanted:
        return data
    if len(data.shape) == 2 and data.divisor == 1 and not wanted.one_hot:
        return _constrained_series(as_series(data), wanted)
    raise InputError(
        "--one-hot is for tables, and --frozen, --integer and --limits are for tables and series, "
        f"but each input of {data.name} is {shape_text(data.shape)}"
        f"{' of 8 bits' if data.divisor != 1 else ''}.\n"
        "Leave them out, or give rows of features with their --range."
    )


def _constrained_rows(
    data: Dataset, wanted: Constraints, whole: Array | None, known: Features | None
) -> Dataset:
    columns = data.columns or tuple(Column(str(i), i) for i in range(data.shape[0]))
    names, pairs = feature_names(columns), list(zip(columns, spans(columns), strict=True))
    own_groups = [tuple(span) for column, span in pairs if column.categories]
    gap_marks = {span[1] for column, span in pairs if column.gaps}

    def numbers(entry: str, flag: str) -> list[int]:
        return [feature for feature in select(entry, columns, flag) if feature not in gap_marks]

    found: list[Group] = []
    may_be_empty: list[Group] = []
    frozen = gap_marks | {own for entry in wanted.frozen for own in numbers(entry, "--frozen")}
    if wanted.one_hot is not None:
        named = (tuple(select(entry, columns, "--one-hot")) for entry in wanted.one_hot)
        found = [group for group in dict.fromkeys(named) if group not in own_groups]
        for group in found:
            fault = f"is not at most one 1 among 0s in {_listed(group, names)}"
            _require(data, group, _has_at_most_one, fault)
        indicators = _indicators(data, sorted({feature for group in found for feature in group}))
        may_be_empty = [group for group in found if _has_empty_rows(indicators, group)]
    elif known is not None:
        found = [group for group in known.one_hot if group not in own_groups]
        may_be_empty = list(known.may_be_empty)
    elif data.columns or image_layout(data.shape) is None:
        single = [span[0] for column, span in pairs if not (column.categories or column.gaps)]
        found, may_be_empty, never_set = _found_groups(data, single, names)
        frozen |= never_set
    grouped = [feature for group in own_groups + found for feature in group]
    if len(set(grouped)) < len(grouped):
        raise InputError("two groups of --one-hot share a column.\nGive each group once.")

    if wanted.integer is not None:
        integer = {feature for entry in wanted.integer for feature in numbers(entry, "--integer")}
    elif known is not None:
        integer = set(known.integer)
    elif whole is not None:
        integer = set(np.flatnonzero(whole).tolist())
    else:
        # An array counts as a table only if it has names, or groups that the user did not name.
        is_table = data.columns or (found and wanted.one_hot is None)
        integer = _whole_features(data) if is_table else set()
    features = Features(
        tuple(sorted(frozen)),
        tuple(sorted(integer.difference(grouped, gap_marks))),
        tuple(sorted(own_groups + found)),
        tuple(sorted(may_be_empty)),
    )
    for index in features.integer if wanted.integer else ():
        _require(data, [index], _is_whole, f"has no integer in {names[index]}")
    notes = _group_notes(found, may_be_empty, names)
    if features.integer and wanted.integer is None:
        notes.append(
            f"These hold whole numbers, and tests keep them so: {_listed(features.integer, names)}."
            " --integer overrides that."
        )
    data = replace(data, features=features, notes=[*data.notes, *notes])
    # Each category is possible, whether or not a row has it.
    data = _with_ranges(data, [feature for feature in grouped if feature not in frozen], 0, 1)
    return _limited(data, wanted.limits, numbers)


def _constrained_series(data: Dataset, wanted: Constraints) -> Dataset:
    assert data.channel_axis is not None
    indices = np.arange(np.prod(data.shape)).reshape(data.shape)
    by_channel = np.moveaxis(indices, data.channel_axis, 0)
    channels = [Column(str(channel), channel) for channel in range(len(by_channel))]

    def values(entry: str, flag: str) -> list[int]:
        return list(by_channel[select(entry, channels, flag, "channel")].ravel().tolist())

    frozen = {feature for entry in wanted.frozen for feature in values(entry, "--frozen")}
    integer: set[int] = set()
    for entry in wanted.integer or ():
        integer.update(chosen := values(entry, "--integer"))
        _require(data, chosen, _is_whole, f"does not hold integers in channel {entry}")
    features = Features(tuple(sorted(frozen)), tuple(sorted(integer)))
    return _limited(replace(data, features=features), wanted.limits, values)


def _found_groups(
    data: Dataset, candidates: list[int], names: list[str]
) -> tuple[list[Group], list[Group], set[int]]:
    """Return the groups, those of them that may be empty, and features to freeze."""
    indicators = _indicators(data, candidates)
    by_name = named_groups(indicators, names)
    rest = indicators.without(by_name)
    by_values = unnamed_groups(rest)
    # A column of 0s may be an absent category of either neighbour, so it must stay 0.
    never_set = set(rest.always_zero) if by_values else set()
    groups = by_name + by_values
    return groups, [own for own in groups if _has_empty_rows(indicators, own)], never_set


def _indicators(data: Dataset, candidates: list[int]) -> Indicators:
    indicators = Indicators.among(candidates, [data.raw])
    if data.train is None or len(indicators.features) < 2:
        return indicators
    train = data.train().raw
    alike = train.shape[1:] == data.shape
    return Indicators.among(indicators.features, [data.raw, train]) if alike else indicators


def _has_empty_rows(indicators: Indicators, group: Group) -> bool:
    return {*group} <= {*indicators.features} and indicators.filled_rows(group) < indicators.rows


def _whole_features(data: Dataset) -> set[int]:
    whole = np.ones(data.shape, bool)
    for _, part in chunks(data.raw):
        whole &= (part == np.rint(part)).all(0)
    return set(np.flatnonzero(whole).tolist())


def _group_notes(groups: list[Group], may_be_empty: list[Group], names: list[str]) -> list[str]:
    notes = [
        f"{names[group[0]]} to {names[group[-1]]} are one one-hot group"
        f"{', which may be all 0' if group in may_be_empty else ''}."
        for group in sorted(groups)[:3]
    ]
    if len(groups) > 3:
        notes.append(f"So are {len(groups) - 3} further sets of columns.")
    return notes


def _limited(
    data: Dataset, limits: dict[str, tuple[float, float]], choose: Callable[[str, str], list[int]]
) -> Dataset:
    """`choose` returns the flat features that an entry of an option names."""
    if not limits:
        return data
    low, high = (np.full(data.shape, side, float) for side in data.range or (np.nan, np.nan))
    limited = replace(data, range=(low, high))
    for entry, (least, most) in limits.items():
        chosen = choose(entry, "--limits")
        inside = partial(_is_within, np.float32(least), np.float32(most))
        _require(data, chosen, inside, f"lies outside --limits {entry}={least:g}:{most:g}")
        limited = _with_ranges(limited, chosen, least, most)
    if np.isnan(limited.required_range()[0]).any():
        data.required_range()  # It refuses, since some features have no range.
    return limited


def _with_ranges(data: Dataset, features: list[int], least: float, most: float) -> Dataset:
    """Give some features a range, in each of the data's sets of ranges that has one per feature."""

    def changed(bounds: tuple[Array, Array] | None) -> tuple[Array, Array] | None:
        if bounds is None or not bounds[0].ndim:
            return bounds
        low, high = (side.copy() for side in bounds)
        low.flat[features], high.flat[features] = least, most
        return low, high

    return replace(data, range=changed(data.range), own_ranges=changed(data.own_ranges))


def select(entry: str, columns: Sequence[Column], flag: str, kind: str = "column") -> list[int]:
    """The features of a name, an index in the file, a span such as `3-7`, or a pattern."""
    ends = re.fullmatch(r"(\d+)(?:-(\d+))?", entry.strip())
    places = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
    tests: list[Callable[[Column], bool]] = [
        lambda column: column.name == entry,
        lambda column: plain(column.name) == plain(entry),
        lambda column: column.place in places,
        lambda column: fnmatchcase(column.name.casefold(), entry.casefold()),
    ]
    for test in tests:
        pairs = zip(columns, spans(columns), strict=True)
        if chosen := [feature for column, span in pairs if test(column) for feature in span]:
            return chosen
    raise unknown_name(f"{kind} for {flag}", entry, [column.name for column in columns[:50]])


def _is_within(least: np.float32, most: np.float32, values: Array) -> Array:
    return np.asarray(((values >= least) & (values <= most)).all(1))


def _is_whole(values: Array) -> Array:
    return np.asarray((values % 1 == 0).all(1))


def _has_at_most_one(values: Array) -> Array:
    return np.asarray(((values == 0) | (values == 1)).all(1) & (values.sum(1) <= 1))


def _require(
    data: Dataset, features: Sequence[int], holds: Callable[[Array], Array], fault: str
) -> None:
    for start, part in chunks(data.raw):
        used = part.reshape(len(part), -1)[: max(len(data) - start, 0)]
        values = used[:, list(features)].astype(np.float32)
        valid = holds(values)
        if not valid.all():
            raise InputError(
                f"row {start + valid.argmin()} of {data.name} (counting from 0) {fault}: it has "
                f"{' '.join(f'{value:g}' for value in values[valid.argmin(), :12])}.\n"
                "Mend the row, or the option."
            )


def _listed(features: Sequence[int], names: list[str]) -> str:
    more = f" and {len(features) - 8} more" if len(features) > 8 else ""
    return ", ".join(names[feature] for feature in features[:8]) + more
