"""The rule of verification: two embeddings match if their similarity reaches a threshold.

The *gallery* holds the embeddings of all inputs. A test forms a *pair* with each entry, among them
its own seed. A pair is *genuine* if it ought to match: if its two inputs have the same label, or
without labels, if it matches on the seed. `core.task` documents the methods.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import Answer
from deepwitness.core.arrays import Array
from deepwitness.core.task import LOWEST_SCORE
from deepwitness.core.tolerances import MARGIN
from deepwitness.tasks.embeddings.base import Embedding, as_expected, rows_and_groups
from deepwitness.tasks.embeddings.gallery import Gallery

UNDECIDED = 1e-6
"""A seed's pair that is this near the threshold could be on its other side in the next run."""
SOFTNESS = 0.1
"""The attack's loss blurs the threshold by this share of the gallery's spread."""


@dataclass(frozen=True, kw_only=True)
class Pairs(Embedding):
    """A test fails if a pair that was right on its seed crosses the threshold.

    The outcome is 0 if none does, and otherwise 1 plus the row of the entry that crosses farthest.
    """

    threshold: float

    def _check_gallery(self, gallery: Gallery, model_name: str) -> list[str]:
        return [f"A test forms a pair with each of these {len(gallery):,} inputs."]

    def _why_labels_say_nothing(self, groups: Array) -> str | None:
        return "one input forms no pair with another" if len(groups) == 1 else None

    def _gallery_with(self, embeddings: Array) -> Gallery:
        """With labels, a second model must keep the pairs that the first one had right."""
        original = self.gallery if self.gallery.is_labelled else None
        return replace(self.gallery, embeddings=embeddings, original=original)

    def expected(self, answers: Array, labels: Array | None) -> Array:
        if labels is not None:
            return labels.copy()
        rows = self.gallery.rows_of(answers)
        return as_expected(rows, self.gallery.groups[rows])

    def _on_seeds(self, expected: Array, device: torch.device) -> Tensor:
        """Return the similarity of each seed to each entry, shape (N, entries)."""
        directions, _ = (self.gallery.original or self.gallery).on(device)
        return directions[rows_and_groups(expected, device)[0][:, 0]] @ directions.T

    def _genuine(self, expected: Array, device: torch.device) -> Tensor:
        """Return whether each pair ought to match, shape (N, entries)."""
        if not self.gallery.is_labelled:
            return self._on_seeds(expected, device) >= self.threshold
        return self.gallery.on(device)[1] == rows_and_groups(expected, device)[1]

    def _excess(self, similarities: Tensor, genuine: Tensor) -> Tensor:
        """Return how far each pair is on its wrong side."""
        above = similarities - self.threshold
        return torch.where(genuine, -above, above)

    def _outcomes(self, answers: Array, expected: Array) -> Array:
        """A seed's own embedding turns no pair, which saves comparing all inputs with all."""
        own = self.gallery.embeddings[expected[:, 0].astype(np.int64)]
        is_seed = self.gallery.original is None and np.array_equal(answers, own)
        if is_seed and self.usable(answers).all():
            return np.zeros(len(answers), dtype=np.int64)
        return super()._outcomes(answers, expected)

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(self.outcomes(answers, expected) != 0)

    def outcome_count(self, outputs: int) -> int:
        return len(self.gallery) + 1

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        genuine = self._genuine(expected, scores.device)
        on_test = self._excess(self.gallery.similarities(scores), genuine)
        on_seed = self._excess(self._on_seeds(expected, scores.device), genuine)
        crossings = functional.pad(on_test.masked_fill(on_seed > -UNDECIDED, LOWEST_SCORE), (1, 0))
        return crossings, scores.new_zeros(len(scores), dtype=torch.int64)

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        """An error in an embedding moves a cosine in proportion to the sine."""
        return np.full(len(scores), MARGIN * math.sqrt(1 - self.threshold**2))

    def departure(
        self, scores: Tensor, other: Self, other_scores: Tensor, expected: Array
    ) -> tuple[Tensor, Array]:
        ours = self.gallery.similarities(scores) - self.threshold
        theirs = other.gallery.similarities(other_scores) - other.threshold
        return ours.where(theirs < 0, -ours).max(1).values, expected

    def _counts(self, answers: Array, expected: Array) -> Array:
        """Return for each answer, over its pairs with other inputs, the number of true accepts,
        false rejects, false accepts and true rejects. The shape is (N, 4)."""
        return self._once_for_each(self._count_pairs, answers, expected).reshape(-1, 4)

    def _count_pairs(self, answers: Array, expected: Array) -> Array:
        genuine = self._genuine(expected, torch.device("cpu")).numpy()
        accepted = self.gallery.similarities(torch.tensor(answers)).numpy() >= self.threshold
        unusable = ~self.usable(answers)
        accepted[unusable] = ~genuine[unusable]  # Such an answer gets every pair wrong.
        pairs = len(self.gallery)
        if pairs > 1:  # Otherwise the pair with its seed is all that a test has.
            with_seed = np.arange(len(answers)), expected[:, 0].astype(np.int64)
            genuine[with_seed] = accepted[with_seed] = False
            pairs -= 1
        true_accepts, wanted, accepts = (
            np.array([np.count_nonzero(row) for row in flags])
            for flags in (genuine & accepted, genuine, accepted)
        )
        false_accepts = accepts - true_accepts
        kinds = true_accepts, wanted - true_accepts, false_accepts, pairs - wanted - false_accepts
        return np.stack(kinds, axis=1)

    def metrics(self, answers: Array, expected: Array) -> dict[str, float]:
        """The accuracy is the share of right pairs. A rate needs a pair of its kind."""
        counts = self._counts(answers, expected).sum(0)
        true_accepts, false_rejects, false_accepts, true_rejects = counts.tolist()
        metrics = {"accuracy": _share_right(counts)}
        if genuine := true_accepts + false_rejects:
            metrics["true_accept_rate"] = true_accepts / genuine
        if impostors := false_accepts + true_rejects:
            metrics["false_accept_rate"] = false_accepts / impostors
        return metrics

    def class_metrics(self, answers: Array, expected: Array) -> dict[int, tuple[float, int]]:
        if not self.gallery.is_labelled:
            return {}
        counts, labels = self._counts(answers, expected), expected[:, 1].astype(np.int64)
        totals, sizes = np.zeros((labels.max() + 1, 4)), np.bincount(labels)
        np.add.at(totals, labels, counts)
        return {
            label: (_share_right(totals[label]), int(sizes[label]))
            for label in np.flatnonzero(sizes).tolist()
        }

    def damage(self, answers: Array, expected: Array) -> Array:
        counts = self._counts(answers, expected)
        return np.asarray(counts[:, 1:3].sum(1) / counts.sum(1))

    def damage_loss(self, scores: Tensor, expected: Array) -> Tensor:
        """Return the logarithm of a smooth count of the wrong pairs."""
        genuine = self._genuine(expected, scores.device)
        excess = self._excess(self.gallery.similarities(scores), genuine)
        width = SOFTNESS * max(self.gallery.spread, 1e-2) ** 2
        return functional.logsigmoid(excess / width).logsumexp(1)

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        notes = ["The accuracy is the share of all pairs that are on their label's side."]
        metrics = self.metrics(answers, labels)
        if metrics.get("true_accept_rate") == 0 or metrics.get("false_accept_rate") == 1:
            every = "no two inputs of one label" if metrics.get("true_accept_rate") == 0 else "all"
            notes.append(f"Warning: {every} match at {self.threshold:g}. Check --threshold.")
        return notes

    def describe_difference(self, reference: str) -> str:
        crossing = f"its cosine similarity to one of the inputs crosses {self.threshold:g}"
        return f"{crossing}, against their labels" if self.gallery.is_labelled else crossing

    def answer_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        embedding, seed = np.array([answer]), np.array([expected])
        if not self.usable(embedding)[0]:
            return "no embedding"
        true_accepts, false_rejects, false_accepts, _ = self._counts(embedding, seed)[0]
        genuine = true_accepts + false_rejects
        return f"matches {true_accepts:,} of {genuine:,}, and {false_accepts:,} falsely"

    def expected_text(self, expected: Answer, class_names: Sequence[str]) -> str:
        return f"the matches of {self._entry_text(int(np.array(expected)[0]), class_names)}"

    def failure_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        embedding, seed = np.array([answer]), np.array([expected])
        if (row := int(self.outcomes(embedding, seed)[0]) - 1) < 0:
            return self.answer_text(answer, expected, class_names)
        ((_, (similarities,)),) = self.gallery.blocks(embedding)
        verb = "matches" if similarities[row] >= self.threshold else "no longer matches"
        entry = "its seed" if row == seed[0, 0] else self._entry_text(row, class_names)
        return f"{verb} {entry}, at {similarities[row]:.4f}"


def _share_right(counts: Array) -> float:
    return float((counts[0] + counts[3]) / counts.sum())
