"""What a fitted scikit-learn estimator or pipeline says about the table that it takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from deepwitness.data.columns import Value, matching


@dataclass(frozen=True)
class Encoding:
    """The categories on which the encoder of one column was fitted."""

    known: tuple[Value, ...]
    """None stands for a missing value."""
    direct: bool
    """Whether the encoder gets the column's own values, with at most its gaps filled in."""
    strict: bool
    """Whether the encoder refuses a category that it does not know."""
    fill: Value = None
    """The constant that an imputer writes into gaps, which is no value of the column itself."""
    knows_none: bool = False
    """Whether its missing values were Python's None, and not NaN."""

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
        found: dict[str | float, list[Value]] = {}
        for category in self.known:
            if category is not None:
                found.setdefault(_unpadded(str(category)), []).append(category)
        return found


@dataclass(frozen=True)
class EstimatorInputs:
    """Columns are counted in the order in which the estimator takes them."""

    width: int
    names: tuple[str, ...] = ()
    """Empty unless it was fitted on a data frame with named columns."""
    encodings: Mapping[int, Encoding] = field(default_factory=dict)
    unused: frozenset[int] = frozenset()
    """The columns that it drops without reading them."""
    classes: tuple[str, ...] = ()

    def positions(self, headers: Sequence[str]) -> list[int | None] | None:
        """Return each table column's place among the inputs, or None for one that is no input.

        The whole result is None if the estimator takes an encoding of the table, not its columns.
        """
        if not self.names or all(header.isdecimal() for header in headers):
            return list(range(len(headers))) if self.width == len(headers) else None
        positions: list[int | None] = [None] * len(headers)
        for position, name in enumerate(self.names):
            if len(places := matching(name, headers)) == 1:
                positions[places[0]] = position
        return positions


def _unpadded(text: str) -> str | float:
    """Return a key under which ` a` equals `a`, and `01` equals `1.0`."""
    with suppress(ValueError):
        return float(text)
    return text.strip()
