"""The rule of retrieval: an embedding's nearest neighbour among the other inputs must not change.

The *gallery* holds the embeddings of all inputs, and a *group* is those of one label, or without
labels one input with its duplicates. `core.task` documents the methods.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import NO_LABEL, Answer
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.class_names import class_name
from deepwitness.core.errors import InputError
from deepwitness.core.task import LOWEST_SCORE
from deepwitness.core.tolerances import MARGIN
from deepwitness.tasks.classification import FEWEST_FOR_MAJORITY
from deepwitness.tasks.embeddings.base import Embedding, as_expected, rows_and_groups
from deepwitness.tasks.embeddings.gallery import Gallery

FEWEST_INPUTS = 3
"""It takes a seed, its neighbour, and another input that could become its neighbour."""
TIE = 1e-12
"""Similarities that differ by less than this are equal but for the rounding of float64."""


@dataclass(frozen=True, kw_only=True)
class NearestNeighbour(Embedding):
    """The outcome is the group of the most similar entry, apart from the seed's own."""

    def _why_labels_say_nothing(self, groups: Array) -> str | None:
        count = len(np.unique(groups))
        if count == len(groups):
            return "no two inputs share one"
        return "all inputs have the same one" if count == 1 else None

    def _check_gallery(self, gallery: Gallery, model_name: str) -> list[str]:
        distinct = np.count_nonzero(gallery.group_sizes)
        if not gallery.is_labelled and distinct < FEWEST_INPUTS:
            finding, remedy = f"the data has {len(gallery)}", "Give more inputs"
            if len(gallery) >= FEWEST_INPUTS:
                finding = f"the embeddings that {model_name} gives point in only {distinct} ways"
                remedy = "Check that the inputs differ and have the right scale"
            raise InputError(
                f"a nearest neighbour can change only among {FEWEST_INPUTS} or more different "
                f"inputs, and {finding}.\n{remedy}, or pass --threshold."
            )
        notes = [f"Neighbours are sought among these {len(gallery):,} inputs."]
        if gallery.is_labelled and (alone := int((gallery.group_sizes == 1).sum())):
            notes.append(
                f"The accuracy leaves out the inputs whose label no other input has ({alone:,}). "
                "Their tests must keep the label of the seed's own nearest neighbour."
            )
        if not gallery.is_labelled and (duplicates := len(gallery) - distinct):
            notes.append(
                f"Inputs with the same embedding count as one neighbour, and {duplicates:,} "
                "repeat an earlier one."
            )
        return notes

    def expected(self, answers: Array, labels: Array | None) -> Array:
        """A seed that no label can judge is expected to keep the neighbour that it has."""
        if labels is None:
            rows = self.gallery.rows_of(answers)
            expected = as_expected(rows, self.gallery.groups[rows])
            unjudged = np.ones(len(rows), dtype=bool)
        else:
            expected, unjudged = labels.copy(), ~self._has_match(labels)
        nearest = self.outcomes(answers[unjudged], expected[unjudged])
        expected[unjudged, 1] = np.where(nearest == NO_LABEL, expected[unjudged, 1], nearest)
        return expected

    def _has_match(self, expected: Array) -> Array:
        """Return for each seed whether it has a label that another input has too."""
        gallery, rows = self.gallery, expected[:, 0].astype(np.int64)
        return np.asarray(gallery.is_labelled & (gallery.group_sizes[gallery.groups[rows]] > 1))

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(self.outcomes(answers, expected) != expected[:, 1])

    def outcome_count(self, outputs: int) -> int:
        return len(self.gallery.group_sizes)

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        """Return the highest similarity within each group."""
        rows, wanted = rows_and_groups(expected, scores.device)
        # In a large gallery, a few rows at a time are more than twice as fast as all at once.
        parts = list(self.gallery.slices(len(scores))) or [slice(0)]
        best = torch.cat([self._best_by_group(scores[part], rows[part]) for part in parts])
        # A label loses a tie, or a model that gives all inputs one embedding would be perfect.
        tie_breaks = np.where(self._has_match(expected), -TIE, TIE)[:, None]
        best = best.scatter_add(1, wanted, torch.as_tensor(tie_breaks, device=scores.device))
        return best, wanted[:, 0]

    def _best_by_group(self, scores: Tensor, own_rows: Tensor) -> Tensor:
        similarities = self.gallery.similarities(scores).scatter_(1, own_rows, LOWEST_SCORE)
        groups = self.gallery.on(scores.device)[1].expand_as(similarities)
        lowest = similarities.new_full((len(scores), self.outcome_count(0)), LOWEST_SCORE)
        return lowest.scatter_reduce(1, groups, similarities, "amax")

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        """An error in an embedding moves a lead in proportion to the distance between entries."""
        return np.full(len(scores), MARGIN * max(self.gallery.spread, 1e-3))

    def departure(
        self, scores: Tensor, other: Self, other_scores: Tensor, expected: Array
    ) -> tuple[Tensor, Array]:
        ours, theirs = (
            task.outcome_scores(values, expected)[0]
            for task, values in ((self, scores), (other, other_scores))
        )
        wanted = theirs.argmax(1, keepdim=True)
        margin = ours.scatter(1, wanted, LOWEST_SCORE).max(1).values - ours.gather(1, wanted)[:, 0]
        return margin, as_expected(expected[:, 0], to_numpy(wanted[:, 0]))

    def metrics(self, answers: Array, expected: Array) -> dict[str, float]:
        """The accuracy is the recall at 1, over the inputs that could have a right neighbour.

        With labels, `macro_accuracy` is its mean over them, so that each counts alike.
        """
        right, has_match = ~self.differs(answers, expected), self._has_match(expected)
        accuracy = float((right[has_match] if has_match.any() else right).mean())
        if not self.gallery.is_labelled:
            return {"accuracy": accuracy}
        by_label = [share for share, _ in self.class_metrics(answers, expected).values()]
        return {"accuracy": accuracy, "macro_accuracy": float(np.mean(by_label or accuracy))}

    def class_metrics(self, answers: Array, expected: Array) -> dict[int, tuple[float, int]]:
        has_match = self._has_match(expected)
        right = ~self.differs(answers[has_match], expected[has_match])
        labels = expected[has_match, 1].astype(np.int64)
        counts, hits = np.bincount(labels), np.bincount(labels, right)
        return {
            label: (float(hits[label] / counts[label]), int(counts[label]))
            for label in np.flatnonzero(counts).tolist()
        }

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        notes = ["Correct means that an input's nearest neighbour has its label."]
        sizes = self.gallery.group_sizes[self.gallery.groups]
        chance = float((sizes[sizes > 1] - 1).mean() / (len(sizes) - 1))
        is_enough = len(labels) >= FEWEST_FOR_MAJORITY
        if is_enough and self.metrics(answers, labels)["accuracy"] <= chance + (1 - chance) / 20:
            notes.append(f"Warning: accuracy is near chance. {remedy}")
        return notes

    def describe_difference(self, reference: str) -> str:
        # Without labels, a seed's own neighbour stands for "its seed's label".
        if reference.endswith("label") and not self.gallery.is_labelled:
            reference = "that of its seed"
        subject = "the label of its" if self.gallery.is_labelled else "its"
        return f"{subject} nearest neighbour among the other inputs differs from {reference}"

    def answer_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        embedding, seed = np.array([answer]), np.array([expected])
        if not self.usable(embedding)[0]:
            return "no embedding"
        ((_, (similarities,)),) = self.gallery.blocks(embedding)
        similarities[self.gallery.groups != self.outcomes(embedding, seed)[0]] = -np.inf
        similarities[int(seed[0, 0])] = -np.inf
        return f"nearest to {self._entry_text(int(similarities.argmax()), class_names)}"

    def expected_text(self, expected: Answer, class_names: Sequence[str]) -> str:
        group = int(np.array(expected)[1])
        if self.gallery.is_labelled:
            return f"nearest to {class_name(group, class_names)}"
        return f"nearest to {self._entry_text(group, class_names)}"

    def failure_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        wanted = self.expected_text(expected, class_names).removeprefix("nearest ")
        return f"{self.answer_text(answer, expected, class_names)}, not {wanted}"
