"""How clearly a test must fail, so that it fails in every runtime and at every batch size.

A wrong answer counts only if its score leads by more than the seed's *tie margin*.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.model import Model

NOISE_FACTOR = 2
"""A failure of a random model must lead by this many times the largest difference between runs."""


class TieMargins:
    """Gives one model's tie margin around each seed, from that seed's own scores.

    A seed is run when its margin is first asked for, unless `record` was given its scores.
    """

    def __init__(self, model: Model, batch_of: Callable[[Array], Batch], seeds: int) -> None:
        self._model, self._batch_of = model, batch_of
        self._margins = np.full(seeds, np.nan)
        self.first_scores = model.scores(batch_of(np.arange(min(seeds, model.batch_size))))
        """The scores of the first seeds, which show what is usual for this model."""

    def __call__(self, seeds: Array) -> Array:
        missing = np.unique(seeds[np.isnan(self._margins[seeds])])
        for start in range(0, len(missing), self._model.batch_size):
            batch = missing[start : start + self._model.batch_size]
            self.record(batch, self._model.scores(self._batch_of(batch)))
        return np.asarray(self._margins[seeds])

    def record(self, seeds: Array, scores: Tensor) -> None:
        """Compute the margins of these seeds from their scores."""
        margins = self._model.task.tie_margins(to_numpy(scores), to_numpy(self.first_scores))
        self._margins[seeds] = np.maximum(margins, NOISE_FACTOR * self._model.noise)


def with_ties_broken(model: Model, scores: Tensor) -> Tensor:
    """Return quantised scores in which the first of several highest leads by half a step.

    Such scores are often exactly equal. That does not depend on rounding: the model's answer is the
    first of them every time, so a wrong one is a failure.
    """
    if not model.score_step or not model.task.has_classes:
        return scores
    is_highest = scores == scores.amax(1, keepdim=True)
    is_first = is_highest & (is_highest.cumsum(1) == 1)
    wins_tie = is_first & (is_highest.sum(1, keepdim=True) > 1)
    return scores + wins_tie * (model.score_step / 2)
