"""Which of the words that lie near each other in an embedding count as synonyms."""

from pathlib import Path

import pytest

from deepwitness.models.embeddings import synonyms_of

SYNONYMS = (
    "film/movie big/large begins/starts children/kids loved/adored bad/awful often/frequently"
)
OPPOSITES = (
    "superior/inferior increase/decrease increased/decreased best/worst happy/sad love/hate "
    "before/after early/late buy/sell interesting/boring useful/useless legal/illegal male/female"
)
NEGATIONS = "both/neither always/never everybody/nobody ever/never with/without mostly/hardly"
SAME_ONLY_IN_A_RARE_SENSE = "awful/awesome terrible/terrific"
OTHER_MEANINGS = "red/green seven/eight monday/tuesday good/better film/films"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Every word gets the same vector, so the embedding tells nothing apart."""
    pairs = [SYNONYMS, OPPOSITES, NEGATIONS, SAME_ONLY_IN_A_RARE_SENSE, OTHER_MEANINGS]
    words = " ".join(pairs).replace("/", " ").split()
    file = tmp_path_factory.mktemp("vectors") / "vectors.txt"
    file.write_text("".join(f"{word} 1 0\n" for word in words))
    synonyms = synonyms_of(words, str(file), trust=False)
    return {f"{word}/{other}" for word, others in synonyms.items() for other in others}


def both_ways(pairs):
    return {"/".join(pair.split("/")[::step]) for pair in pairs.split() for step in (1, -1)}


def test_synonyms_are_found(found):
    assert both_ways(SYNONYMS) <= found


@pytest.mark.parametrize("pairs", [OPPOSITES, NEGATIONS, SAME_ONLY_IN_A_RARE_SENSE, OTHER_MEANINGS])
def test_near_words_of_another_meaning_are_left_out(found, pairs):
    assert not both_ways(pairs) & found


def test_a_synonym_that_is_far_in_the_embedding_is_left_out():
    Path("vectors.txt").write_text("film 1 0\nmovie 0 1\n")
    assert synonyms_of(["film"], "vectors.txt", trust=False) == {}
