"""What the two rules for embeddings have in common.

The *gallery* holds the embeddings of all inputs of the data, in *groups* (see `gallery.py`). An
answer is an embedding. What is expected of a seed's tests is two numbers: the seed's row in the
gallery, and the group that they must match. `core.task` documents the methods.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array, shape_text
from deepwitness.core.class_names import class_name
from deepwitness.core.errors import InputError
from deepwitness.core.gallery_task import GALLERY
from deepwitness.core.task_fitting import Fit, LabelSource, ModelFacts
from deepwitness.tasks.base import OutputTask
from deepwitness.tasks.embeddings.gallery import DUPLICATE, Gallery, unit_length


@dataclass(frozen=True, kw_only=True)
class Embedding(OutputTask):
    """The base of both rules. It fits the task to the data, and keeps the gallery."""

    stored_gallery: Gallery | None
    """There is none until the task has been fitted to the data."""
    _results: dict[str, dict[bytes, Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def gallery(self) -> Gallery:
        if self.stored_gallery is None:
            raise InputError(
                "an embedding is judged among those of other inputs, and there are none.\n"
                "Give data."
            )
        return self.stored_gallery

    def fit(self, model: ModelFacts, labels: LabelSource | None) -> Fit:
        read = None if labels is None else labels.identities()
        embeddings = _embeddings_of(model)
        notes = _zero_notes(embeddings)
        if read is not None and (reason := self._why_labels_say_nothing(read.values)):
            read, notes = None, [*notes, f"The labels are not used, since {reason}."]
        if read is None:
            gallery = Gallery.unlabelled(embeddings)
        else:
            gallery = Gallery(embeddings, read.values.astype(np.int64), is_labelled=True)
        gallery = replace(gallery, names=model.input_names)
        notes += self._check_gallery(gallery, model.name)
        fit = Fit(parameters={GALLERY: gallery.to_json()}, notes=notes)
        if read is None:
            return fit
        own_groups = as_expected(np.arange(len(gallery)), gallery.groups)
        return replace(
            fit, labels=own_groups, class_names=read.class_names, notes=[*read.notes, *notes]
        )

    def _why_labels_say_nothing(self, groups: Array) -> str | None:
        """Return why no test could be judged by these labels, or None."""
        return None

    def _check_gallery(self, gallery: Gallery, model_name: str) -> list[str]:
        """Refuse a gallery in which no test could fail, and return notes on it."""
        return []

    def gallery_size(self) -> int:
        return len(self.gallery)

    def gallery_of(self, answers: Array) -> Any:
        usable = np.where(self.usable(answers)[:, None], answers, 0)
        return self._gallery_with(usable).to_json()

    def _gallery_with(self, embeddings: Array) -> Gallery:
        return replace(self.gallery, embeddings=embeddings)

    def are_alike(self, answers: Array, other_answers: Array) -> Array:
        """Two models may have other spaces, but they should find the same nearest neighbours."""
        return np.asarray(_nearest_rows(answers) == _nearest_rows(other_answers))

    def has_gallery_of(self, other: Self) -> bool:
        return self.gallery.is_like(other.gallery)

    def labels_in(self, expected: Array) -> Array | None:
        gallery = self.gallery
        return gallery.groups[expected[:, 0].astype(np.int64)] if gallery.is_labelled else None

    def usable(self, scores: Array) -> Array:
        """A row of zeros has no direction, and so no similarity to anything."""
        return np.asarray(np.isfinite(scores).all(1) & scores.any(1))

    def outcomes(self, answers: Array, expected: Array) -> Array:
        return self._once_for_each(self._outcomes, answers, expected)

    def _outcomes(self, answers: Array, expected: Array) -> Array:
        winners = self.outcome_scores(torch.tensor(answers), expected)[0].argmax(1).numpy()
        return np.where(self.usable(answers), winners, NO_LABEL)

    def _once_for_each(
        self, compute: Callable[[Array, Array], Array], answers: Array, expected: Array
    ) -> Array:
        """Return a function's result for each answer, from a few rows at a time or from memory.

        Comparing all seeds with all entries takes long, and a run asks for that many times.
        """
        if not len(answers):
            return np.zeros(0, dtype=np.int64)
        known = self._results.setdefault(compute.__name__, {})
        if len(known) > 4 * len(self.gallery):
            known.clear()
        keys = [blake2b(row.tobytes(), digest_size=16).digest() for row in np.c_[answers, expected]]
        missing = np.flatnonzero([key not in known for key in keys])
        for rows in (missing[part] for part in self.gallery.slices(len(missing))):
            results = compute(answers[rows], expected[rows])
            known.update(zip((keys[row] for row in rows), results.tolist(), strict=True))
        return np.array([known[key] for key in keys])

    def why_useless(
        self, answers: Array, original: Array, expected: Array, has_labels: bool
    ) -> str | None:
        if not np.isfinite(answers).all():
            return "the model gives NaN or infinite outputs for some of the seeds"
        if _are_all_alike(answers) and not _are_all_alike(original):
            return "the model gives every seed the same embedding"
        if self.differs(answers, expected).all():
            return "the model gets none of the seeds right"
        return None

    def _entry_text(self, row: int, class_names: Sequence[str]) -> str:
        """Return how an entry of the gallery is named, such as `row 7 (cat)`."""
        name = self.gallery.name(row)
        if not self.gallery.is_labelled:
            return name
        return f"{name} ({class_name(int(self.gallery.groups[row]), class_names)})"


def as_expected(rows: Array, groups: Array) -> Array:
    """Return what is expected of the seeds in these rows, whose tests must match these groups."""
    return np.stack([rows, groups], axis=1).astype(np.float64)


def rows_and_groups(expected: Array, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the two parts of `expected` as indices on a device, each of shape (N, 1)."""
    indices = torch.as_tensor(expected.astype(np.int64), device=device)
    return indices[:, :1], indices[:, 1:]


def _embeddings_of(model: ModelFacts) -> Array:
    """Return the embedding of each input, or refuse outputs that are not embeddings."""
    if sum(size > 1 for size in model.output_shape) > 1:
        raise InputError(
            f"{model.name} gives {shape_text(model.output_shape)} values for each input, as for "
            "each token or position, and not one embedding.\n"
            "Pick its pooled output with --output, or make the model pool them."
        )
    if model.sample_scores.shape[1] == 1:
        raise InputError(
            f"{model.name} gives one number for each input, which is no embedding.\n"
            "Pick another output with --output, or pass another --task."
        )
    embeddings = model.all_scores().astype(np.float32)
    if not (finite := np.isfinite(embeddings).all(1)).all():
        raise InputError(
            f"{model.name} gives a NaN or infinite embedding for row {finite.argmin()} of the "
            "data.\nCheck the scale of that input."
        )
    return embeddings


def _zero_notes(embeddings: Array) -> list[str]:
    if not (zeros := int((~embeddings.any(1)).sum())):
        return []
    return [
        f"Warning: the embedding is all zeros for {zeros:,} of the inputs. It has no direction, "
        "so they count as wrong."
    ]


def _nearest_rows(embeddings: Array) -> Array:
    directions = unit_length(torch.tensor(embeddings))
    return (directions @ directions.T).fill_diagonal_(-torch.inf).argmax(1).numpy()


def _are_all_alike(embeddings: Array) -> bool:
    directions = unit_length(torch.tensor(embeddings))
    return bool(((directions - directions[0]).square().sum(1) <= 2 * (1 - DUPLICATE)).all())
