"""Distinguishes a near tie from a real change, where two models give different classes.

A model's *margin* is by how much it scores its own class above the other model's class, before any
final softmax. The disagreement is a *near tie* if neither margin is more than one quantisation
step: both models were undecided, and rounding alone could have tipped either. Otherwise it is a
*real change*.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.model import Access, Model

EIGHT_BIT_STEPS = 255
MASKED = 1e3
"""A score that is this far below the highest is taken for a mask, and not for a prediction."""


class NearTies:
    """Holds each model's largest margin in a near tie. The tested model always comes first."""

    def __init__(self, models: Sequence[Model], usual_scores: Sequence[Tensor]) -> None:
        """`usual_scores` holds each model's scores for some of the seeds."""
        self._models = models
        self.step = max((model.score_step or 0.0 for model in models), default=0.0)
        """The coarsest step of the models whose scores are quantised, or 0 if there is none."""
        self.limits = [
            self._limit(model, to_numpy(scores))
            for model, scores in zip(models, usual_scores, strict=True)
        ]

    def _limit(self, model: Model, scores: Array) -> float:
        if model.score_step:
            # Its margins are whole steps, but they may be read back from rounded probabilities.
            return 1.5 * model.score_step
        if self.step and Access.SCORES in model.access:
            return self.step
        # Where no scores are quantised, the step is the one that 8 bits would give them.
        gaps = scores.max(1, keepdims=True) - scores
        return float(gaps[gaps < MASKED].max(initial=0) or 1) / EIGHT_BIT_STEPS

    def margins(self, scores: Sequence[Tensor]) -> Tensor:
        """Return the margins of the tested model and of each other, shape (others, N, 2).

        Both are 0 where the two agree. That of a model without scores is NaN.
        """
        classes = max(each.shape[1] for each in scores)
        tested, *others = (functional.pad(each, (0, classes - each.shape[1])) for each in scores)
        pairs = []
        for model, other in zip(self._models[1:], others, strict=True):
            ours = _margin(self._models[0], tested, other.argmax(1))
            pairs.append(torch.stack([ours, _margin(model, other, tested.argmax(1))], dim=1))
        return torch.stack(pairs)

    def sizes(self, margins: Tensor) -> Tensor:
        """Return how large each disagreement is, shape (others, N). Above 1 it is a real change."""
        limits = margins.new_tensor([[self.limits[0], limit] for limit in self.limits[1:]])
        ours, theirs = (margins / limits[:, None]).unbind(2)
        # Without any scores, nothing shows that a disagreement is only a near tie.
        return torch.fmax(ours, theirs).nan_to_num(2.0).clamp(max=MASKED)


def _margin(model: Model, scores: Tensor, rival: Tensor) -> Tensor:
    margin = (scores.amax(1) - scores.gather(1, rival[:, None])[:, 0]).float()
    return margin if Access.SCORES in model.access else torch.full_like(margin, np.nan)
