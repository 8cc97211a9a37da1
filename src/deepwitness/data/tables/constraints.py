"""Deciding which features of a table or a time series a test must keep frozen, whole or one-hot.

A one-hot *group* is a set of features of which one is 1 and the others are 0. A *gap mark* is a
feature that is 1 where a number is missing; tests never change it.
"""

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
from deepwitness.data.dataset import Dataset
from deepwitness.data.ranges import Bounds, as_series
from deepwitness.data.rows import chunks
from deepwitness.data.tables.columns import Column, feature_names, plain, spans
from deepwitness.data.tables.one_hot import BinaryFeatures, Group, named_groups, unnamed_groups
from deepwitness.data.tables.sheet import listed


@dataclass(frozen=True)
class Constraints:
    """The values of `--frozen`, `--integer`, `--one-hot` and `--limits`.

    Each entry names columns. None means that they are inferred from the data.
    """

    frozen: Sequence[str] = ()
    integer: Sequence[str] | None = None
    one_hot: Sequence[str] | None = None
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.frozen or self.integer or self.one_hot or self.limits)


def constrained(
    data: Dataset,
    options: Constraints,
    whole: Array | None = None,
    exported: Features | None = None,
) -> Dataset:
    """Return the data with the user's constraints, and with those that its values show.

    `whole` marks the features that hold only whole numbers, if the reader has found that out.
    `exported` holds the integers and groups of the run from which the rows were exported.
    """
    if len(data.shape) == 1 and data.divisor == 1:
        if options or data.columns or exported or image_layout(data.shape) is None:
            return _constrained_rows(data, options, whole, exported)
        return data
    if not options:
        return data
    if len(data.shape) == 2 and data.divisor == 1 and not options.one_hot:
        return _constrained_series(as_series(data), options)
    raise InputError(
        "--one-hot is for tables, and --frozen, --integer and --limits are for tables and series, "
        f"but each input of {data.name} is {shape_text(data.shape)}"
        f"{' of 8 bits' if data.divisor != 1 else ''}.\n"
        "Leave them out, or give rows of features with their --range."
    )


def select(entry: str, columns: Sequence[Column], flag: str, kind: str = "column") -> list[int]:
    """Return the features that a name, an index in the file, a span like 3-7 or a pattern means."""
    ends = re.fullmatch(r"(\d+)(?:-(\d+))?", entry.strip())
    indices = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
    rules: list[Callable[[Column], bool]] = [
        lambda column: column.name == entry,
        lambda column: plain(column.name) == plain(entry),
        lambda column: column.place in indices,
        lambda column: fnmatchcase(column.name.casefold(), entry.casefold()),
    ]
    for matches in rules:
        pairs = zip(columns, spans(columns), strict=True)
        if features := [feature for column, span in pairs if matches(column) for feature in span]:
            return features
    raise unknown_name(f"{kind} for {flag}", entry, [column.name for column in columns[:50]])


@dataclass(frozen=True)
class _Groups:
    """The one-hot groups among columns that were already encoded when the data arrived."""

    groups: Sequence[Group] = ()
    may_be_empty: Sequence[Group] = ()
    always_zero: Sequence[int] = ()
    """These features may be absent categories of either neighbouring group, so they must stay 0."""


def _constrained_rows(
    data: Dataset, options: Constraints, whole: Array | None, exported: Features | None
) -> Dataset:
    """Constrain rows of features. An option wins over an export's record, and that over guesses."""
    columns = data.columns or tuple(Column(str(index), index) for index in range(data.shape[0]))
    names = feature_names(columns)
    pairs = list(zip(columns, spans(columns), strict=True))
    text_groups = [tuple(span) for column, span in pairs if column.categories]
    gap_marks = {span[1] for column, span in pairs if column.gaps}

    def features_of(entry: str, flag: str) -> list[int]:
        return [feature for feature in select(entry, columns, flag) if feature not in gap_marks]

    frozen = gap_marks.union(*(features_of(entry, "--frozen") for entry in options.frozen))
    encoded = _Groups()
    if options.one_hot is not None:
        named = dict.fromkeys(tuple(select(each, columns, "--one-hot")) for each in options.one_hot)
        encoded = _check_groups(data, [group for group in named if group not in text_groups], names)
    elif exported is not None:
        groups = [group for group in exported.one_hot if group not in text_groups]
        encoded = _Groups(groups, exported.may_be_empty)
    elif data.columns or image_layout(data.shape) is None:
        numeric = [span[0] for column, span in pairs if not (column.categories or column.gaps)]
        encoded = _find_groups(data, numeric, names)
    frozen.update(encoded.always_zero)
    groups = [*text_groups, *encoded.groups]
    grouped = [feature for group in groups for feature in group]
    if len(set(grouped)) < len(grouped):
        raise InputError("two groups of --one-hot share a column.\nGive each group once.")

    if options.integer is not None:
        integer = {index for entry in options.integer for index in features_of(entry, "--integer")}
    elif exported is not None:
        integer = set(exported.integer)
    elif whole is not None:
        integer = set(np.flatnonzero(whole).tolist())
    else:
        # An array counts as a table only if it has names, or groups that the user did not name.
        is_table = data.columns or (encoded.groups and options.one_hot is None)
        integer = _whole_features(data) if is_table else set()
    features = Features(
        tuple(sorted(frozen)),
        tuple(sorted(integer.difference(grouped, gap_marks))),
        tuple(sorted(groups)),
        tuple(sorted(encoded.may_be_empty)),
    )
    notes = [*data.notes, *_group_notes(encoded, names)]
    notes += _check_integers(data, features.integer, names, options.integer is not None)
    data = replace(data, features=features, notes=notes)
    # Each category is possible, whether or not a row has it.
    data = _with_ranges(data, [feature for feature in grouped if feature not in frozen], 0, 1)
    return _with_limits(data, options.limits, features_of)


def _constrained_series(data: Dataset, options: Constraints) -> Dataset:
    assert data.channel_axis is not None
    indices = np.arange(np.prod(data.shape)).reshape(data.shape)
    by_channel = np.moveaxis(indices, data.channel_axis, 0)
    channels = [Column(str(channel), channel) for channel in range(len(by_channel))]

    def features_of(entry: str, flag: str) -> list[int]:
        return list(by_channel[select(entry, channels, flag, "channel")].ravel().tolist())

    frozen = {feature for entry in options.frozen for feature in features_of(entry, "--frozen")}
    integer: set[int] = set()
    for entry in options.integer or ():
        chosen = features_of(entry, "--integer")
        _require(data, chosen, _is_whole, f"does not hold integers in channel {entry}")
        integer.update(chosen)
    features = Features(tuple(sorted(frozen)), tuple(sorted(integer)))
    return _with_limits(replace(data, features=features), options.limits, features_of)


def _check_groups(data: Dataset, groups: list[Group], names: list[str]) -> _Groups:
    """Refuse groups of the user's that are not one-hot, and find those that may be empty."""
    for group in groups:
        members = listed([names[feature] for feature in group])
        _require(data, group, _has_at_most_one, f"is not at most one 1 among 0s in {members}")
    binary = _binary_features(data, sorted({feature for group in groups for feature in group}))
    return _Groups(groups, [group for group in groups if binary.has_empty_rows(group)])


def _find_groups(data: Dataset, candidates: list[int], names: list[str]) -> _Groups:
    """Infer one-hot groups among the `candidates`, first by name and then by value."""
    binary = _binary_features(data, candidates)
    by_name = named_groups(binary, names)
    remaining = binary.without(by_name)
    by_values = unnamed_groups(remaining)
    groups = by_name + by_values
    may_be_empty = [group for group in groups if binary.has_empty_rows(group)]
    return _Groups(groups, may_be_empty, remaining.always_zero if by_values else ())


def _binary_features(data: Dataset, candidates: list[int]) -> BinaryFeatures:
    binary = BinaryFeatures.among(candidates, [data.raw])
    if data.train is None or len(binary.features) < 2:
        return binary
    train = data.train().raw
    has_same_shape = train.shape[1:] == data.shape
    return BinaryFeatures.among(binary.features, [data.raw, train]) if has_same_shape else binary


def _group_notes(encoded: _Groups, names: list[str]) -> list[str]:
    notes = [
        f"{names[group[0]]} to {names[group[-1]]} are one one-hot group"
        f"{', which may be all 0' if group in encoded.may_be_empty else ''}."
        for group in sorted(encoded.groups)[:3]
    ]
    if len(encoded.groups) > 3:
        notes.append(f"So are {len(encoded.groups) - 3} further sets of columns.")
    return notes


def _whole_features(data: Dataset) -> set[int]:
    whole = np.ones(data.shape, bool)
    for _, chunk in chunks(data.raw):
        whole &= (chunk == np.rint(chunk)).all(0)
    return set(np.flatnonzero(whole).tolist())


def _check_integers(
    data: Dataset, features: Sequence[int], names: list[str], named_by_user: bool
) -> list[str]:
    """Check the integers that the user named, or return a note on those that were inferred."""
    if features and not named_by_user:
        inferred = listed([names[feature] for feature in features])
        return [
            f"These hold whole numbers, and tests keep them so: {inferred}. "
            "--integer overrides that."
        ]
    for feature in features:
        _require(data, [feature], _is_whole, f"has no integer in {names[feature]}")
    return []


def _with_limits(
    data: Dataset,
    limits: dict[str, tuple[float, float]],
    features_of: Callable[[str, str], list[int]],
) -> Dataset:
    """Apply `--limits`. `features_of` returns the flat indices that an option's entry names."""
    if not limits:
        return data
    low, high = (np.full(data.shape, side, float) for side in data.range or (np.nan, np.nan))
    limited = replace(data, range=(low, high))
    for entry, (least, most) in limits.items():
        features = features_of(entry, "--limits")
        is_inside = partial(_is_within, np.float32(least), np.float32(most))
        _require(data, features, is_inside, f"lies outside --limits {entry}={least:g}:{most:g}")
        limited = _with_ranges(limited, features, least, most)
    if np.isnan(limited.required_range()[0]).any():
        data.required_range()  # This raises the error that asks for --range.
    return limited


def _with_ranges(data: Dataset, features: list[int], least: float, most: float) -> Dataset:
    """Give some features a range, in each of the data's sets of ranges that has one per feature."""

    def changed(bounds: Bounds | None) -> Bounds | None:
        if bounds is None or not bounds[0].ndim:
            return bounds
        low, high = (side.copy() for side in bounds)
        low.flat[features], high.flat[features] = least, most
        return low, high

    return replace(data, range=changed(data.range), own_ranges=changed(data.own_ranges))


def _is_within(least: np.float32, most: np.float32, values: Array) -> Array:
    return np.asarray(((values >= least) & (values <= most)).all(1))


def _is_whole(values: Array) -> Array:
    return np.asarray((values % 1 == 0).all(1))


def _has_at_most_one(values: Array) -> Array:
    return np.asarray(((values == 0) | (values == 1)).all(1) & (values.sum(1) <= 1))


def _require(
    data: Dataset, features: Sequence[int], holds: Callable[[Array], Array], fault: str
) -> None:
    """Refuse the first row in use for whose `features` the condition does not hold."""
    for start, chunk in chunks(data.raw):
        used = chunk.reshape(len(chunk), -1)[: max(len(data) - start, 0)]
        values = used[:, list(features)].astype(np.float32)
        valid = holds(values)
        if not valid.all():
            raise InputError(
                f"row {start + valid.argmin()} of {data.name} (counting from 0) {fault}: it has "
                f"{' '.join(f'{value:g}' for value in values[valid.argmin(), :12])}.\n"
                "Correct the row or the option."
            )
