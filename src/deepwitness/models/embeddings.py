"""Synonyms: the words that lie near a word in an embedding, and that WordNet confirms.

Nearness alone is not enough, since a word's opposite is used in the same contexts as the word.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.models.hugging_face import download, is_hub_name
from deepwitness.models.wordnet import WordNet

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
SIMILARITY, MOST_SYNONYMS, MOST_WORDS = 0.6, 12, 100_000


def synonyms_of(words: Iterable[str], embeddings: str, trust: bool) -> dict[str, list[str]]:
    """Return the synonyms of each word that has some, nearest first.

    `embeddings` is a text file of word vectors, or a Hugging Face encoder.
    """
    asked = sorted(set(words))
    if Path(embeddings).is_file():
        known, vectors = _read(Path(embeddings))
    elif Path(embeddings).is_dir() or is_hub_name(embeddings):
        known, vectors = _encoded(embeddings, asked, trust)
    else:
        raise InputError(f"{embeddings} does not exist.\nCheck the path of --embeddings.")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12
    places, found = {word: place for place, word in enumerate(known)}, {}
    wordnet = WordNet()
    for word in filter(places.__contains__, asked):
        similarity = vectors @ vectors[places[word]]
        near = np.flatnonzero(similarity >= SIMILARITY)
        others = (known[own] for own in near[np.argsort(-similarity[near], kind="stable")])
        found[word] = [own for own in others if wordnet.are_synonyms(word, own)][:MOST_SYNONYMS]
    return {word: own for word, own in found.items() if own}


def _read(file: Path) -> tuple[list[str], Array]:
    """As GloVe, word2vec and fastText write them: a word and its numbers in each line."""
    rows: dict[str, Array] = {}
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for word, *numbers in filter(None, map(str.split, lines)):
                if word.isalpha() and word.islower() and len(rows) < MOST_WORDS:
                    rows.setdefault(word, np.array(numbers, dtype=np.float32))
        return [*rows], np.stack([*rows.values()])
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file} cannot be read as word vectors ({first_line(error)}).\n"
            "Each line has a word, and then its numbers."
        ) from None


@torch.no_grad()
def _encoded(name: str, asked: list[str], trust: bool) -> tuple[list[str], Array]:
    """Each whole word of its vocabulary, as a sentence. It would know others only by spelling."""
    model, tokenizer = download(name, trust, "AutoModel", "AutoTokenizer")
    words = sorted(own for own in tokenizer.get_vocab() if re.fullmatch("[a-z]{3,}", own))
    if not {*words} & {*asked}:
        return [], np.zeros((0, 1))
    parts = []
    for start in range(0, len(words), 1024):
        tokens = tokenizer(words[start : start + 1024], padding=True, return_tensors="pt")
        parts.append((model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1))
    return words, torch.cat(parts).numpy()
