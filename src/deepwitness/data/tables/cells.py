"""Classifying the text of a table's cell, and converting the cells that are numbers."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from deepwitness.core.arrays import Array


class CellKind(Enum):
    PLAIN = auto()
    """This is the same number with either decimal mark: 12, 1e5, 1 234, true."""
    POINT = auto()
    """This is a number only if the decimal mark is a point: 1.5, 1,234,567."""
    COMMA = auto()
    """This is a number only if the decimal mark is a comma: 1,5 or 1.234.567."""
    EITHER_POINT = auto()
    """This is like 1.234, whose point may be the decimal mark or separate thousands."""
    EITHER_COMMA = auto()
    GAP = auto()
    """The cell is empty, or a question mark."""
    NO_VALUE = auto()
    """NA, None, inf and the like are missing values among numbers, but plain words in text."""
    BROKEN = auto()
    """A spreadsheet left this where a formula failed, or it is half of a quoted cell."""
    QUANTITY = auto()
    """This is a number with a unit or a currency: 12 kg, $5.50, 45%."""
    DATE = auto()
    WORD = auto()


NUMBERS = frozenset(
    {CellKind.PLAIN, CellKind.POINT, CellKind.COMMA, CellKind.EITHER_POINT, CellKind.EITHER_COMMA}
)
TEXTS = frozenset({CellKind.QUANTITY, CellKind.DATE, CellKind.WORD})
IMAGE_SUFFIX = r"\.(?i:jpe?g|png|bmp|gif|tiff?|webp|p[bgpn]m|avif)"

_MINUS = "\N{MINUS SIGN}"
_GROUPING = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\u2019"
"""These separate thousands with either decimal mark."""
_LONGEST = 64
"""A longer cell counts as a word, which keeps the patterns quick."""


def _number_pattern(decimal_mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|(?!0)\d{{1,3}}([{thousands}{_GROUPING}]\d{{3}})+)"
    sign, mark = f"[-+{_MINUS}]?", re.escape(decimal_mark)
    return re.compile(rf"{sign}({whole}({mark}\d*)?|{mark}\d+)(e{sign}\d+)?")


_POINT, _COMMA = _number_pattern(".", ","), _number_pattern(",", ".")
_NO_VALUE = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|<na>|nat|null|none|-+|\.")
_BROKEN = re.compile(r'#(n/a|nv|[a-z/0]+[!?]|#+)|[^"]+"|"[^"]+')
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}([ t].*)?|(.* )?\d\d?:\d\d\b.*|\d{{4}}[-/]\d\d"
    rf"|\d\d?/\d{{4}}|\d\d?\w{{0,2}}[-. ]+{_MONTH}([-, ].*)?|{_MONTH}[- ]\d\d?(\d\d|\W.*)?"
)
_CURRENCY = r"([a-z]{0,2}[$€£¥₹₩₽]|(usd|eur|gbp|chf|jpy|cny|inr|cad|aud))\s?"
_QUANTITY = re.compile(
    rf"[-+({_MINUS}]?({_CURRENCY})?[-+]?[.,]?\d[\d.,{_GROUPING}]*"
    r"(?!(st|nd|rd|th)\b)([^\d]{1,12}|[^\d-]{1,4}m\d)?"
)
_DIGITS_TO_ONE = str.maketrans("23456789", "1" * 8)
_TO_PYTHON = {
    ".": str.maketrans(_MINUS, "-", "," + _GROUPING),
    ",": str.maketrans(_MINUS + ",", "-.", "." + _GROUPING),
}


def digit_patterns(cells: Sequence[str]) -> list[str]:
    """Return the cells with every digit but 0 turned into 1.

    That never changes a cell's kind, and leaves a column of numbers with few different cells to
    classify.
    """
    return "\n".join(cells).translate(_DIGITS_TO_ONE).split("\n")


def cell_kind(cell: str) -> CellKind:
    return _lower_case_kind(cell.lower()) if len(cell) <= _LONGEST else CellKind.WORD


@lru_cache(maxsize=4096)
def _lower_case_kind(cell: str) -> CellKind:
    if cell in ("", "?"):
        return CellKind.GAP
    if cell in ("true", "false"):
        return CellKind.PLAIN
    point, comma = _POINT.fullmatch(cell), _COMMA.fullmatch(cell)
    if point and comma:
        if "." in cell:
            return CellKind.EITHER_POINT
        return CellKind.EITHER_COMMA if "," in cell else CellKind.PLAIN
    if point or comma:
        return CellKind.POINT if point else CellKind.COMMA
    others = (
        (CellKind.NO_VALUE, _NO_VALUE),
        (CellKind.BROKEN, _BROKEN),
        (CellKind.DATE, _DATE),
        (CellKind.QUANTITY, _QUANTITY),
    )
    return next((kind for kind, pattern in others if pattern.fullmatch(cell)), CellKind.WORD)


def to_numbers(cells: Sequence[str], decimal_mark: str) -> Array:
    """Return cells that are known to be numbers with this decimal mark as float64."""
    text = "\n".join(cells).translate(_TO_PYTHON[decimal_mark]).lower()
    return np.array(text.replace("true", "1").replace("false", "0").split("\n"), np.float64)


def is_image_name(cell: str) -> bool:
    return re.search(IMAGE_SUFFIX + "$", cell) is not None
