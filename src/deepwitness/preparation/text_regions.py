"""Building the region of edits around texts, from the options.

A test may differ from its seed by a limited number of edits: typos or synonyms in prose, and
renaming or dead code in Python.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from deepwitness.conditions.typos import changeable
from deepwitness.core.errors import InputError, unknown_name
from deepwitness.core.radius import Radius
from deepwitness.core.region import Ball
from deepwitness.core.text import LAST_CHARACTER, decode
from deepwitness.data.dataset import Dataset
from deepwitness.models import embeddings as vectors
from deepwitness.models.hugging_face.repository import is_hub_name
from deepwitness.preparation.balls import require_audio_for_decibels
from deepwitness.preparation.setup import Setup
from deepwitness.regions.edits.python import Function, parse
from deepwitness.regions.edits.region import OF_PYTHON, OF_WORDS, Editor, EditRegion
from deepwitness.regions.edits.words import SYNONYMS, TYPOS


def edited_region(
    setup: Setup, radius: Radius, edits: list[str], embeddings: Any, trust: bool
) -> tuple[EditRegion, list[str]]:
    """Return the region, and notes on it. Without `edits`, they are chosen to suit the texts."""
    data, source, notes = setup.data, setup.model.source, []
    seeds = data.batch()
    texts = decode(seeds.numpy())
    require_audio_for_decibels(radius, data)
    if not radius.relative and radius.amount % 1:
        raise InputError(
            "for texts, --eps limits the changed words.\nPass a count, or a share such as 20%."
        )
    # Nothing is downloaded unasked for a model that did not itself come from the hub.
    from_hub = is_hub_name(source.origin.location or "")
    if not edits and not embeddings and all(map(_defines_something, texts)):
        edits = [*OF_PYTHON]
    elif not edits:
        edits = [*OF_WORDS] if embeddings or from_hub else [TYPOS]
        if SYNONYMS not in edits:
            notes.append("The edits are typos; --embeddings or --edits adds synonyms.")
    _check(edits, embeddings, texts, data)
    synonyms = {}
    if SYNONYMS in edits:
        words = (word[0].lower() for text in texts for word in changeable(text))
        name = str(embeddings or vectors.DEFAULT)
        synonyms = vectors.synonyms_of(words, name, trust)
        notes.append(f"Synonyms are near words in {name} that WordNet gives the same meaning.")
    editor = Editor(sorted(set(edits)), radius.amount, radius.relative, synonyms)
    counts = np.array([len(editor.places(text)) for text in texts])
    if not counts.any():
        raise InputError(
            f"no text of {data.name} has anything that {' or '.join(edits)} could change."
        )
    if stuck := int((counts == 0).sum()):
        notes.append(f"Warning: {stuck:,} of the texts have nothing that these edits could change.")
    valid = Ball(seeds, math.inf, np.array(0), np.array(LAST_CHARACTER))
    editor = replace(editor, width=int(counts.max()))
    return EditRegion(valid, editor, torch.zeros(len(texts), 0)), notes


def _defines_something(text: str) -> bool:
    """Return whether a text is Python code that defines a function or a class."""
    try:
        return any(
            isinstance(node, Function) or hasattr(node, "bases") for node in parse(text).body
        )
    except (SyntaxError, ValueError):
        return False


def _check(edits: list[str], embeddings: Any, texts: list[str], data: Dataset) -> None:
    """Refuse edits that are unknown, or that do not suit each other or the texts."""
    for name in edits:
        if name not in OF_WORDS + OF_PYTHON:
            raise unknown_name("edit", name, OF_WORDS + OF_PYTHON)
    if embeddings and SYNONYMS not in edits:
        raise InputError("--embeddings is for synonyms.\nAdd them to --edits, or leave it out.")
    if {*edits} <= {*OF_WORDS}:
        return
    if {*edits} & {*OF_WORDS}:
        raise InputError("typos and synonyms would break code.\nChoose the edits of one kind.")
    for row, text in enumerate(texts):
        try:
            parse(text)
        except (SyntaxError, ValueError) as error:
            where = data.files[row] if data.files else f"row {row}"
            raise InputError(f"{where} of {data.name} is not Python ({error}).") from None
