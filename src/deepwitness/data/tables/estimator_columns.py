"""Making a table's features for a scikit-learn estimator, which takes the cells as pandas reads
them.

The search works on numbers, so a column of text is still one feature per category. Each category
keeps its cell, and the estimator is handed that cell again. A *gap* is a missing number.
A `Profile` is what a first pass found in a column, and an `Encoding` holds the categories that the
estimator's own encoder knows. That is *direct* if the encoder gets the cells unchanged.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.data.rows import Rows, spool
from deepwitness.data.tables.categories import looks_like_ids
from deepwitness.data.tables.cells import NUMBERS, TEXTS, CellKind, cell_kind
from deepwitness.data.tables.columns import MISSING, Column, Value, as_value, plain, spans
from deepwitness.data.tables.encoder import parse_numbers
from deepwitness.data.tables.estimator_inputs import Encoding, EstimatorInputs
from deepwitness.data.tables.profiles import MAX_CATEGORIES, Profile, Profiles
from deepwitness.data.tables.sheet import as_text, chunk_rows, listed

_NOT_NUMBERS = TEXTS | {CellKind.BROKEN}


@dataclass(frozen=True)
class _ColumnData:
    """One column of the data, and of the training table if there is one."""

    column: Column
    cells: list[Array]
    """Each table has its numbers, with NaN in the gaps, or the index of each row's category."""

    def features(self, table: int, rows: slice, placeholder: float) -> Array:
        """Return the features of some rows of one table, with `placeholder` in the gaps."""
        cells = self.cells[table][rows]
        if self.column.categories:
            return np.asarray(cells[:, None] == np.arange(len(self.column.categories)))
        gaps = np.isnan(cells)
        numbers = np.where(gaps, placeholder, cells)
        return np.column_stack([numbers, gaps] if self.column.gaps else [numbers])


class EstimatorColumns:
    """The features of the data and of the training table, which share their columns.

    `tables` holds each table's profiles, the training table's first. `positions` maps the index of
    each feature's column to its position among the estimator's inputs.
    """

    def __init__(
        self,
        tables: Sequence[Profiles],
        positions: Mapping[int, int | None],
        estimator: EstimatorInputs,
    ) -> None:
        self._frames = [_Frame(next(iter(table.values()))) for table in tables]
        self._data: list[_ColumnData] = []
        left_out = []
        for index, position in positions.items():
            profiles = [table[index] for table in tables]
            name = profiles[0].name
            encoding = None if position is None else estimator.encodings.get(position)
            has_text = any(profile.count(_NOT_NUMBERS) for profile in profiles)
            used = _is_used(name, position, estimator)
            if not used and has_text and _is_free_text(profiles[0]):
                left_out.append(name)
            elif self._is_categorical(profiles, encoding, has_text, used):
                self._data.append(self._categories(Column(name, index), profiles, encoding))
            else:
                self._data.append(self._numbers(Column(name, index), profiles))
                if used:
                    _refuse_coarse_rounding(name, np.concatenate(self._data[-1].cells))
        if not self._data:
            raise InputError(
                f"the model takes none of the columns {listed(left_out)}.\n"
                "Give the table that it was fitted on."
            )
        self.columns = tuple(data.column for data in self._data)
        self.notes = []
        if left_out:
            self.notes.append(
                f"These hold ids or free text that the model does not read: {listed(left_out)}."
            )
        self._find_extremes()

    def _find_extremes(self) -> None:
        """Set each feature's extremes, and whether it holds only whole numbers."""
        width = spans(self.columns)[-1].stop
        self.low, self.high, self.whole = np.zeros(width), np.ones(width), np.zeros(width, bool)
        for data, span in zip(self._data, spans(self.columns), strict=True):
            if not data.column.categories:
                numbers = np.concatenate(data.cells)
                present = numbers[~np.isnan(numbers)] if np.isfinite(numbers).any() else np.zeros(1)
                self.low[span[0]] = np.float32(present.min())
                self.high[span[0]] = np.float32(present.max())
                self.whole[span[0]] = (present == np.rint(present)).all()

    def rows(self, table: int) -> Rows:
        """Return the features of one table. A gap holds the least number of its column."""
        placeholders = [self.low[span[0]] for span in spans(self.columns)]

        def chunks() -> Iterator[Array]:
            size = chunk_rows(len(self.low))
            for start in range(0, len(self._data[0].cells[table]), size):
                rows = slice(start, start + size)
                pairs = zip(self._data, placeholders, strict=True)
                yield np.hstack([data.features(table, rows, least) for data, least in pairs])

        return spool(chunks(), self.low.shape, np.dtype(np.float32))

    def _is_categorical(
        self, profiles: list[Profile], encoding: Encoding | None, has_text: bool, used: bool
    ) -> bool:
        if profiles[0].one_hot or (encoding is not None and (encoding.direct or has_text)):
            return True
        if encoding is not None:
            # A step before the encoder may only turn codes into text, or it may make bins.
            values = self._frames[0].values(profiles[0].index, None)
            known = sum(encoding.knows_text(str(value)) for value in values)
            return known * 2 > len(values)
        if has_text and used:
            _refuse_stray_text(profiles)
        return has_text

    def _categories(
        self, column: Column, profiles: list[Profile], encoding: Encoding | None
    ) -> _ColumnData:
        direct = encoding if encoding is not None and encoding.direct else None
        pairs = zip(self._frames, profiles, strict=True)
        tables = [frame.values(profile.index, direct) for frame, profile in pairs]
        distinct = {value for values in tables for value in values}
        if direct is not None:  # A row could have any of these, whether or not one here does.
            distinct |= {value for value in direct.known if value is None or value != direct.fill}
        if len(distinct) > MAX_CATEGORIES:
            raise InputError(
                f"{profiles[0].location} has more than {MAX_CATEGORIES:,} different values, "
                "which is the limit for categories.\nGive fewer rows."
            )
        values = tuple(sorted(distinct, key=_order))
        codes = {value: code for code, value in enumerate(values)}
        dtype = str(self._frames[0].dtype(profiles[0].index))
        column = replace(
            column,
            categories=_names(values),
            values=values,
            dtype=dtype if dtype.startswith(("category", "datetime", "object")) else "",
        )
        return _ColumnData(
            column, [np.array([codes[value] for value in table]) for table in tables]
        )

    def _numbers(self, column: Column, profiles: list[Profile]) -> _ColumnData:
        pairs = zip(self._frames, profiles, strict=True)
        tables = [frame.numbers(profile) for frame, profile in pairs]
        gaps = any(np.isnan(numbers).any() for numbers in tables)
        dtype = self._frames[0].dtype(profiles[0].index)
        is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf" and not gaps
        return _ColumnData(replace(column, gaps=gaps, dtype=str(dtype) if is_plain else ""), tables)


class _Frame:
    """One table as pandas reads it, with its columns known by their indices."""

    def __init__(self, profile: Profile) -> None:
        self._sheet, self._rows = profile.sheet, profile.kinds.total()
        self._typed = self._sheet.frame(decimal=profile.decimal_mark)
        self._text = None
        if self._sheet.separator:
            text = self._sheet.frame(dtype=str, na_filter=False)
            filled = (text.apply(lambda cells: cells.str.strip()) != "").any(axis=1)
            self._typed, self._text = self._typed[filled], text[filled]
        if len(self._typed) != self._rows:
            raise InputError(
                f"pandas finds {len(self._typed):,} rows in {self._sheet.name}, which has "
                f"{self._rows:,}.\nSave it again with DataFrame.to_csv, or pass the data frame."
            )

    def dtype(self, index: int) -> Any:
        return self._typed.dtypes.iloc[index]

    def values(self, index: int, encoding: Encoding | None) -> list[Value]:
        """Return a column's cells, spelt as the estimator's encoder knows them if there is one."""
        values = [as_value(value) for value in self._typed.iloc[:, index].tolist()]
        if encoding is None or self._text is None:
            return values
        cells = list(zip(self._text.iloc[:, index].tolist(), values, strict=True))
        spellings = {cell: encoding.spelling(*cell) for cell in set(cells)}
        return [spellings[cell] for cell in cells]

    def numbers(self, profile: Profile) -> Array:
        """Return a column that holds only numbers and gaps, with NaN in the gaps."""
        series = self._typed.iloc[:, profile.index]
        grouped = CellKind.EITHER_POINT if profile.decimal_mark == "," else CellKind.EITHER_COMMA
        if series.dtype.kind in "biuf" and not profile.kinds[grouped]:
            numbers = series.to_numpy(np.float64, na_value=np.nan)
            if not (np.abs(numbers) > np.finfo(np.float32).max).any():
                return np.asarray(numbers)
        # pandas takes `?` and thousands separators for text by default.
        chunks = []
        for lines, columns in self._sheet.chunks([profile.index]):
            texts = as_text(columns[profile.index])
            cells = [
                text if cell_kind(text) in NUMBERS or "inf" in text.lower() else "nan"
                for text in texts
            ]
            chunks.append(parse_numbers(profile, lines, cells))
        return np.concatenate(chunks)


def _is_used(name: str, position: int | None, estimator: EstimatorInputs) -> bool:
    """Return whether the estimator reads a column, as it is or as dummies named after it."""
    if position is not None:
        return position not in estimator.unused
    return any(plain(dummy).startswith(f"{plain(name)} ") for dummy in estimator.names)


def _is_free_text(profile: Profile) -> bool:
    return bool(profile.count(NUMBERS)) or looks_like_ids(profile)


def _refuse_stray_text(profiles: Sequence[Profile]) -> None:
    for profile in profiles:
        cell = profile.first(_NOT_NUMBERS)
        if cell and profile.count(NUMBERS) >= profile.count(_NOT_NUMBERS):
            raise InputError(
                f"{cell}, in a column of numbers.\nCorrect the cell or delete the row. "
                f"{profile.one_hot_remedy} if it holds categories."
            )


def _refuse_coarse_rounding(name: str, numbers: Array) -> None:
    """Inputs are float32. Refuse a column that this moves by a thousandth of its range."""
    present = numbers[~np.isnan(numbers)]
    if not len(present) or not (width := np.ptp(present)):
        return
    errors = np.abs(present.astype(np.float32) - present)
    if errors.max() > width / 1000:
        raise InputError(
            f"column {name!r} holds numbers such as {present[errors.argmax()]:.17g} that differ "
            "only in digits which deepwitness's 32-bit floats do not keep.\nSubtract their offset, "
            f"or pass --one-hot {shlex.quote(name)} to test with exactly these values."
        )


def _order(value: Value) -> tuple[int, float, str]:
    """Return a key that sorts numbers first, then text, and a missing value last."""
    if isinstance(value, str):
        return 1, 0, value
    return (2, 0, "") if value is None else (0, value, "")


def _names(values: Sequence[Value]) -> tuple[str, ...]:
    """Return a name for each category: without padding, unless two differ only in that."""
    exact = [
        str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        for value in values
        if value is not None
    ]
    names = [name.strip() for name in exact]
    if len(set(names)) < len(names) or "" in names:
        names = exact
    if None in values:
        names.append("(missing)" if MISSING in names else MISSING)
    return tuple(names)
