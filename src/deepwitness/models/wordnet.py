"""Whether two English words mean the same, according to WordNet 3.0 (Miller, 1995).

`scripts/wordnet_table.py` writes the table. A meaning in it is a WordNet synset, which for an
adjective is joined with the one that it is "similar to". It lists only the words for which that
meaning is a usual one.
"""

import json
import lzma
from collections import defaultdict
from importlib.resources import files

_REGULAR_ENDINGS = {
    "n": {"s": [""], "ses": ["s"], "xes": ["x"], "hes": ["h"], "ies": ["y"]},
    "v": {"s": [""], "es": [""], "ies": ["y"], "ed": ["", "e"], "ing": ["", "e"]},
    "a": {"er": ["", "e"], "est": ["", "e"]},
}
"""For nouns, verbs and adjectives: an inflected word's ending, and the lemma's possible endings."""


class WordNet:
    def __init__(self) -> None:
        packed = files("deepwitness.models").joinpath("wordnet.json.xz").read_bytes()
        table = json.loads(lzma.decompress(packed))
        self._antonyms = {frozenset(pair) for pair in table["antonyms"]}
        self._meanings: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number, (part, *lemmas) in enumerate(table["meanings"]):
            for lemma in lemmas:
                self._meanings[part, lemma].append(number)
        self._irregular: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for part, form, lemma in table["irregular"]:
            self._irregular[form].append((part, lemma))

    def are_synonyms(self, first: str, second: str) -> bool:
        """Return whether two lower-case words share a usual meaning in the same inflection, and
        are neither antonyms nor forms of one word. A word that WordNet lacks has no synonyms."""
        left, right = self._analyses(first), self._analyses(second)
        lemmas = [frozenset((a, b)) for _, a, _ in left for _, b, _ in right]
        if any(len(pair) == 1 or pair in self._antonyms for pair in lemmas):
            return False
        return bool(self._senses(left) & self._senses(right))

    def _senses(self, analyses: list[tuple[str, str, str]]) -> set[tuple[int, str]]:
        return {
            (meaning, inflection)
            for part, lemma, inflection in analyses
            for meaning in self._meanings.get((part, lemma), ())
        }

    def _analyses(self, word: str) -> list[tuple[str, str, str]]:
        """Return each (part of speech, lemma, inflection) that the word could be."""
        lemmas = [*self._irregular.get(word, ())]
        for part, endings in _REGULAR_ENDINGS.items():
            for ending, replacements in endings.items():
                if word.endswith(ending):
                    lemmas += [
                        (part, word.removesuffix(ending) + suffix) for suffix in replacements
                    ]
        inflected = [(part, lemma, _inflection(part, word)) for part, lemma in lemmas]
        # The word may itself be the lemma of a noun, verb, adjective or adverb ("r").
        return [(part, word, "none") for part in "nvar"] + inflected


def _inflection(part: str, word: str) -> str:
    if part == "n":
        return "plural"
    if part == "v":
        if word.endswith("ing"):
            return "-ing"
        return "-s" if word.endswith("s") else "past"
    return "superlative" if word.endswith("st") else "comparative"
