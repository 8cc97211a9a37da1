"""Embedding: the outputs are a vector, which is compared with others by cosine similarity."""

from typing import Any

import numpy as np

from deepwitness.core.errors import InputError
from deepwitness.tasks import TASKS
from deepwitness.tasks.embeddings.base import Embedding
from deepwitness.tasks.embeddings.gallery import Gallery
from deepwitness.tasks.embeddings.neighbours import NearestNeighbour
from deepwitness.tasks.embeddings.pairs import Pairs


@TASKS.register("embedding")
def embedding(*, threshold: float | None = None, gallery: Any = None) -> Embedding:
    """The outputs are a vector, whose nearest neighbour among the data must not change. With a
    `threshold`, its cosine similarity to an input must not cross that.

    The `gallery` holds the embeddings of the data, and is set when the task is fitted.
    """
    stored = None if gallery is None else Gallery.from_json(gallery)
    if threshold is None:
        return NearestNeighbour(stored_gallery=stored)
    values = np.ravel(threshold)
    if len(values) != 1 or not -1 < values[0] < 1:
        raise InputError(
            f"--threshold is {','.join(f'{value:g}' for value in values)}, but for embeddings it "
            "is one cosine similarity.\nPass one number above -1 and below 1."
        )
    return Pairs(stored_gallery=stored, threshold=float(values[0]))
