"""What a fitted scikit-learn estimator or pipeline says about the table that it takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from deepwitness.data.tables.columns import Value, matching


@dataclass(frozen=True)
class Encoding:
    """The categories on which the encoder of one column was fitted."""

    known: tuple[Value, ...]
    """Among these categories, None stands for a missing value."""
    direct: bool
    """This is true if the encoder gets the column's values unchanged, but for imputation."""
    strict: bool
    """This is true if the encoder refuses a category that it does not know."""
    fill: Value = None
    """An imputer puts this constant in place of missing values. The column itself lacks it."""
    knows_none: bool = False
    """This is true if its missing values were Python's None, and not NaN."""

    def knows(self, value: Value) -> bool:
        return value in self._exact

    def knows_text(self, text: str) -> bool:
        """Return whether it has a category that is written like this, but for padding."""
        return _unpadded(text) in self._unpadded

    def spelling(self, text: str, value: Value) -> Value:
        """Return a cell of a text file as the encoder knows it, or else as pandas reads it.

        `value` is what pandas makes of `text` by default. The pipeline's owner may have passed
        `dtype=str`, `skipinitialspace=True` or `na_values="?"`, and the encoder's categories show
        which. Case is never changed.
        """
        for candidate in (text, value):
            if candidate is not None and candidate in self._exact:
                return self._exact[candidate]
        if len(alike := self._unpadded.get(_unpadded(text), [])) == 1:
            return alike[0]
        return None if text.strip() in ("", "?") else value

    @cached_property
    def _exact(self) -> dict[Value, Value]:
        return {category: category for category in self.known}

    @cached_property
    def _unpadded(self) -> dict[str | float, list[Value]]:
        by_key: dict[str | float, list[Value]] = {}
        for category in self.known:
            if category is not None:
                by_key.setdefault(_unpadded(str(category)), []).append(category)
        return by_key


@dataclass(frozen=True)
class EstimatorInputs:
    """The columns that an estimator takes, counted in its own order."""

    width: int
    names: tuple[str, ...] = ()
    """There are names only if it was fitted on a data frame with named columns."""
    encodings: Mapping[int, Encoding] = field(default_factory=dict)
    unused: frozenset[int] = frozenset()
    """It drops these columns without reading them."""
    classes: tuple[str, ...] = ()

    def positions(self, headers: Sequence[str]) -> list[int | None] | None:
        """Return each table column's position among the inputs, or None for one that is no input.

        The whole result is None if the estimator takes an encoding of the table, not its columns.
        """
        if not self.names or all(header.isdecimal() for header in headers):
            return list(range(len(headers))) if self.width == len(headers) else None
        positions: list[int | None] = [None] * len(headers)
        for position, name in enumerate(self.names):
            if len(indices := matching(name, headers)) == 1:
                positions[indices[0]] = position
        return positions


def _unpadded(text: str) -> str | float:
    """Return a key under which ` a` equals `a`, and `01` equals `1.0`."""
    with suppress(ValueError):
        return float(text)
    return text.strip()
