"""Finding synonyms: the words that are near a word in an embedding, and that WordNet confirms.

Nearness alone is not enough, since a word's opposite is used in the same contexts as the word.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError, first_line
from deepwitness.models.hugging_face.hub import download
from deepwitness.models.hugging_face.repository import is_hub_name
from deepwitness.models.wordnet import WordNet

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
LEAST_SIMILARITY = 0.6
"""The cosine similarity that a synonym must reach."""
MOST_SYNONYMS = 12
MOST_WORDS = 100_000
"""How many words are read from a file of vectors."""


def synonyms_of(words: Iterable[str], embeddings: str, trust: bool) -> dict[str, list[str]]:
    """Return the synonyms of each word that has some, nearest first.

    `embeddings` is a text file of word vectors, or a Hugging Face encoder. With `trust`, the
    encoder may run code of its own.
    """
    wanted = sorted(set(words))
    if Path(embeddings).is_file():
        vocabulary, vectors = _read_vectors(Path(embeddings))
    elif Path(embeddings).is_dir() or is_hub_name(embeddings):
        vocabulary, vectors = _encode_vocabulary(embeddings, wanted, trust)
    else:
        raise InputError(f"{embeddings} does not exist.\nCheck the path of --embeddings.")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12
    rows = {word: row for row, word in enumerate(vocabulary)}
    wordnet = WordNet()
    synonyms = {}
    for word in (word for word in wanted if word in rows):
        similarity = vectors @ vectors[rows[word]]
        near = np.flatnonzero(similarity >= LEAST_SIMILARITY)
        neighbours = (vocabulary[row] for row in near[np.argsort(-similarity[near], kind="stable")])
        if confirmed := [other for other in neighbours if wordnet.are_synonyms(word, other)]:
            synonyms[word] = confirmed[:MOST_SYNONYMS]
    return synonyms


def _read_vectors(file: Path) -> tuple[list[str], Array]:
    """Read a file of GloVe, word2vec or fastText, with a word and its numbers in each line."""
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
def _encode_vocabulary(name: str, wanted: list[str], trust: bool) -> tuple[list[str], Array]:
    """Return each whole word in an encoder's vocabulary, and its vector as a one-word sentence.

    Other words are left out, since the encoder would know them only by their spelling.
    """
    model, tokenizer = download(name, trust, "AutoModel", "AutoTokenizer")
    words = sorted(word for word in tokenizer.get_vocab() if re.fullmatch("[a-z]{3,}", word))
    if set(words).isdisjoint(wanted):
        return [], np.zeros((0, 1))
    vectors = []
    for start in range(0, len(words), 1024):
        tokens = tokenizer(words[start : start + 1024], padding=True, return_tensors="pt")
        states = model(**tokens).last_hidden_state
        vectors.append((states * tokens.attention_mask[..., None]).sum(1))
    return words, torch.cat(vectors).numpy()
