"""Typos (Pruthi et al., 2019) and synonyms, for the words of a text.

A suite stores an edit as its number among the options, so their order must never change.
"""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from deepwitness.regions.edits.places import Place

TYPOS, SYNONYMS = "typos", "synonyms"
MOST_TYPOS = 64
_WORD = re.compile(r"(?<![\w'\u2019])[^\W\d_]+(?![\w'\u2019])")
_KEYS = "qwertyuiop", "asdfghjkl", "zxcvbnm"
_PROTECTED = frozenset(
    re.findall(
        r"\w+",
        "not never none nothing nobody neither nor without hardly barely cannot but the and for "
        "are was were has had have its this that these those with from than then there their they "
        "them you your his her she who what which when where while will would could should can may "
        "been being does did into about too very more most less least only all any some few",
    )
)
"""No edit changes or produces one of these negations and function words."""


def count_words(text: str) -> int:
    return sum(any(map(str.isalnum, token)) for token in text.split())


def changeable(text: str) -> Iterator[re.Match[str]]:
    """Yield the words that an edit may change."""
    for match in _WORD.finditer(text):
        if len(match[0]) > 2 and match[0].lower() not in _PROTECTED:
            yield match


def word_places(text: str, typos: bool, synonyms: Mapping[str, Sequence[str]]) -> Iterator[Place]:
    """Yield each word that can be edited, with its synonyms and then its typos as options."""
    for match in changeable(text):
        word = match[0]
        options = [_match_case(synonym, word) for synonym in synonyms.get(word.lower(), ())]
        if typos:
            options += _typos(word)
        if distinct := tuple(option for option in dict.fromkeys(options) if option != word):
            yield Place((match.span(),), distinct, probe="")


def _match_case(word: str, like: str) -> str:
    if like.isupper():
        return word.upper()
    return word.capitalize() if like[0].isupper() else word


def _typos(word: str) -> list[str]:
    """Return the word with one slip among its inner letters.

    A letter is swapped with the next, lost or doubled, or a key beside it is hit instead or as
    well. The typos are ordered by hash, so that the first few are of all kinds and positions.
    """
    typos = set[str]()
    for index in range(1, len(word) - 1):
        before, letter, after = word[:index], word[index], word[index + 1 :]
        keys = [_match_case(key, letter) for key in _adjacent_keys(letter.lower())]
        slips = ["", letter * 2, *keys, *(letter + key for key in keys)]
        typos |= {before + slip + after for slip in slips}
        if len(after) > 1:
            typos.add(before + after[0] + letter + after[1:])
    allowed = (typo for typo in typos if typo != word and typo.lower() not in _PROTECTED)
    return sorted(allowed, key=lambda typo: (zlib.crc32(typo.encode()), typo))[:MOST_TYPOS]


@cache
def _adjacent_keys(letter: str) -> list[str]:
    # Each row of keys lies half a key to the right of the one above.
    layout = {key: (y, x + y / 2) for y, row in enumerate(_KEYS) for x, key in enumerate(row)}
    if letter not in layout:
        return []
    row, column = layout[letter]
    return [key for key, (y, x) in layout.items() if 0 < max(abs(y - row), abs(x - column)) <= 1]
