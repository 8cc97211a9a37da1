"""Typos and synonyms as the options for the words of a text.

A suite stores an edit as its number among the options, so their order must never change.
"""

from collections.abc import Iterator, Mapping, Sequence

from deepwitness.conditions.typos import changeable, match_case, typos_of
from deepwitness.regions.edits.places import Place

TYPOS, SYNONYMS = "typos", "synonyms"


def count_words(text: str) -> int:
    return sum(any(map(str.isalnum, token)) for token in text.split())


def word_places(text: str, typos: bool, synonyms: Mapping[str, Sequence[str]]) -> Iterator[Place]:
    """Yield each word that can be edited, with its synonyms and then its typos as options."""
    for match in changeable(text):
        word = match[0]
        options = [match_case(synonym, word) for synonym in synonyms.get(word.lower(), ())]
        if typos:
            options += typos_of(word)
        if distinct := tuple(option for option in dict.fromkeys(options) if option != word):
            yield Place((match.span(),), distinct, probe="")
