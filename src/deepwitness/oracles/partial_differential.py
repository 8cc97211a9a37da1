"""The differential oracle for answers of many parts: boxes, masks, sets of labels and embeddings.

Two models *disagree* if the answer of either fails the task's rule, with the other's answer as its
label. A *departure* says by how much it does. A disagreement is a *near tie* if rounding the scores
to 8 bits could explain both departures, and otherwise a *real change*. A *tie margin* is the least
lead that counts as more than the rounding of float32.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.model import Model
from deepwitness.core.oracle import Oracle, OracleContext, Verdicts
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace
from deepwitness.oracles.departure import departure
from deepwitness.oracles.near_ties import EIGHT_BIT_STEPS
from deepwitness.oracles.other_scores import scores_beside

NEAR_TIE = 2 / MARGIN / EIGHT_BIT_STEPS
"""A tie margin is about `MARGIN / 2` of the size of the scores. So many make one step of 8 bits."""


class _Departures(NamedTuple):
    """The two departures of a pair of models for each input, and what the other model expects."""

    smaller: Tensor
    larger: Tensor
    wanted: Array


class PartialDifferential(Oracle):
    has_targets = False

    def __init__(self, context: OracleContext) -> None:
        super().__init__(context)
        self.against = context.against

    def _departures(self, other: Model, ours: Tensor, theirs: Tensor, seeds: Array) -> _Departures:
        expected = self.context.expected[seeds]
        forth, wanted = departure(self.task, ours, other.task, theirs, expected)
        back, _ = departure(other.task, theirs, self.task, ours, expected)
        # A model that gives NaN disagrees clearly.
        usable = self.task.usable(to_numpy(ours)) & other.task.usable(to_numpy(theirs))
        clear = torch.as_tensor(1 + 2 * NEAR_TIE * self.tie_margins(seeds), device=ours.device)
        both = torch.stack([forth.double(), back.double()])
        both = both.where(torch.as_tensor(usable, device=ours.device), clear)
        return _Departures(both.min(0).values, both.max(0).values, wanted)

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        assert trace.scores is not None
        narrow = torch.as_tensor(2 * self.tie_margins(seeds), device=trace.scores.device)
        margins = []
        for other in self.against:
            theirs = scores_beside(other, trace)
            smaller, larger, _ = self._departures(other, trace.scores, theirs, seeds)
            # Where one model is all but tied, its rounding could end the disagreement.
            margins.append(smaller.where((smaller.abs() <= narrow) & (larger > 0), larger))
        return torch.stack(margins).max(0).values

    def fails_clearly(self, margins: Tensor | Array, seeds: Array) -> Tensor:
        """Return which margins show a real change, so that a search goes on past a near tie."""
        margins = torch.as_tensor(margins)
        limits = torch.as_tensor(NEAR_TIE * self.tie_margins(seeds), device=margins.device)
        return super().fails_clearly(margins - limits, seeds)

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        batch = self.batch(inputs, seeds)
        prediction = self.model.predict(batch)
        ours, *theirs = (
            torch.from_numpy(model.original_scores(batch)) for model in (self.model, *self.against)
        )
        compared = [
            self._departures(other, ours, scores, seeds)
            for other, scores in zip(self.against, theirs, strict=True)
        ]
        sizes = np.stack([each.larger.numpy() for each in compared], axis=1)
        correct = np.stack(
            [
                self._are_as_labelled(model, scores, seeds)
                for model, scores in zip((self.model, *self.against), (ours, *theirs), strict=True)
            ],
            axis=1,
        )
        failed, limits = sizes.max(1) > 0, NEAR_TIE * self.tie_margins(seeds)
        details: list[dict[str, Any]] = []
        for row, row_sizes in enumerate(sizes):
            details.append(
                {"agrees": (row_sizes <= 0).tolist(), "as_labelled": correct[row].tolist()}
            )
            if failed[row]:
                details[row]["expected"] = as_answer(compared[row_sizes.argmax()].wanted[row])
                details[row]["near_tie"] = bool(row_sizes.max() <= limits[row])
        return Verdicts(failed, prediction.answers, details, prediction.outputs)

    def _are_as_labelled(self, model: Model, scores: Tensor, seeds: Array) -> Array:
        answers = model.task.answers(scores.numpy())
        return ~model.task.differs(answers, self.context.expected[seeds])

    def statement(self) -> str:
        other = "the other model" if len(self.against) == 1 else "one of the other models"
        return (
            f"the tested model and {other} disagree on it: the answer of one would be a failure "
            "if that of the other were the label"
        )
