"""Scores in bfloat16, which guide a search for failures in little more than half the time.

They decide nothing. A point that they put near a failure is run again in float32.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.losses import USUAL_LEAD, OutcomeScores, usual_lead_factor
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.budget import round_size
from deepwitness.core.model import Model
from deepwitness.graph.half_precision import suits_bfloat16
from deepwitness.models.views.graph_model import GraphModel

SHARE_OF_WORK = 0.6
"""A rough pass takes about this share of the time of an exact one."""
LARGEST_ERROR = 0.1
"""The error may be this share of the median seed's lead over its second class."""
CLOSE_CALL = 2
"""A point is a close call unless it passes by this many times the error."""


@dataclass(frozen=True)
class RoughScores:
    """A classifier's scores in bfloat16."""

    model: GraphModel
    error: float
    """The most by which the gap between two scores is off on the seeds that were tried."""

    @classmethod
    def of(cls, model: Model, batches: Iterable[Tensor]) -> Self | None:
        """Return the model's rough scores, or None if they would be slower, or too far off on any
        of these batches of seeds. One row with far larger values has a far larger error."""
        if not (isinstance(model, GraphModel) and model.task.has_classes):
            return None
        if not suits_bfloat16(model.graph, model.device.place):
            return None
        errors, allowed = [], 0.0
        for seeds in batches:
            exact = model.scores(seeds)
            allowed = allowed or LARGEST_ERROR * USUAL_LEAD / usual_lead_factor(exact)
            errors.append(float(_gap_errors(model.rough_scores(seeds), exact).max()))
            if not errors[-1] <= allowed:  # It may be NaN.
                return None
        return cls(model, max(errors)) if errors else None

    def are_close_at(self, points: Tensor) -> Array:
        """Return for each point whether the rough scores are about as near as `error` says."""
        errors = _gap_errors(self(points), self.model.scores(points))
        return to_numpy(errors <= CLOSE_CALL * self.error)

    @property
    def batch_size(self) -> int:
        """Return twice the model's, since each value takes half the room."""
        return self.model.device.fitting(2 * self.model.usual_batch_size)

    def __call__(self, points: Tensor) -> Tensor:
        return self.model.rough_scores(points)


def _gap_errors(rough: Tensor, exact: Tensor) -> Tensor:
    """Return for each row the most by which the gap between two of its scores is off."""
    differences = rough - exact
    return differences.amax(1) - differences.amin(1)


class MixedPrecision:
    """Gives rough scores and gradients far from a failure, and exact ones for the close calls."""

    def __init__(self, rough: RoughScores) -> None:
        self._rough, self._cost = rough, rough.model.cost()
        self._close_calls = 0
        """Their number in the last batch, which foretells that in the next."""

    def scores(self, points: Tensor, expected: Array) -> Tensor:
        model, cost = self._rough.model, self._cost
        saved = (1 - SHARE_OF_WORK) * cost.per_input * len(points)
        # A rough call has about half as much overhead again, for converting between the types.
        added = cost.per_call / 2 + (cost.of(self._close_calls) if self._close_calls else 0)
        is_rough = saved > added
        scores = self._rough(points) if is_rough else model.scores(points)
        margins = OutcomeScores(*model.task.outcome_scores(scores.detach(), expected)).margin()
        rows = np.flatnonzero(~to_numpy(margins < -CLOSE_CALL * self._rough.error))
        self._close_calls = len(rows)
        if not (is_rough and len(rows)):
            return scores
        exact = model.scores(points[np.resize(rows, round_size(len(rows)))])[: len(rows)]
        return scores.index_copy(0, torch.from_numpy(rows), exact)
