"""A base class for tasks that judge a model's outputs as they are.

A *task* says what the outputs mean. An *outcome* numbers the ways in which they can relate to the
expected ones. `core.task` documents the methods.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import NO_LABEL
from deepwitness.core.arrays import Array
from deepwitness.core.tolerances import MARGIN


class OutputTask:
    """A task whose answer is the row of outputs.

    The expected answer is the input's row of labels, or without labels the outputs for its seed. A
    subclass implements `outcome_scores`, `outcome_count` and `describe_difference`.
    """

    has_classes = False

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def outcome_count(self, outputs: int) -> int:
        raise NotImplementedError

    def describe_difference(self, reference: str) -> str:
        raise NotImplementedError

    def answers(self, scores: Array) -> Array:
        return scores.astype(np.float64)

    def usable(self, scores: Array) -> Array:
        return np.asarray(np.isfinite(scores).all(1))

    def differs(self, answers: Array, expected: Array) -> Array:
        _, passing = self.outcome_scores(torch.from_numpy(answers), expected)
        return np.asarray(self.outcomes(answers, expected) != passing.numpy())

    def outcomes(self, answers: Array, expected: Array) -> Array:
        scores, _ = self.outcome_scores(torch.from_numpy(answers), expected)
        return np.where(self.usable(answers), scores.argmax(1).numpy(), NO_LABEL)

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        return np.asarray(MARGIN * np.abs(np.nan_to_num(scores)).max(1).astype(np.float64))

    def repeats(self, answer: Array, stored: Array) -> bool:
        return bool(np.allclose(answer, stored, rtol=0, atol=MARGIN * np.abs(stored).max() + 1e-6))

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        return []

    def precision_notes(self, answers: Array) -> list[str]:
        return []

    def why_useless(
        self, answers: Array, original: Array, expected: Array, has_labels: bool
    ) -> str | None:
        if not np.isfinite(answers).all():
            return "the model gives NaN or infinite outputs for some of the seeds"
        if np.ptp(original, axis=0).any() and not np.ptp(answers, axis=0).any():
            return "the model gives every seed the same outputs"
        return None
