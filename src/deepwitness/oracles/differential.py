"""Oracles that compare with other models (ETSI TR 104 066, 4.3 and 6.3.2; Pei et al., 2017).

An oracle's *margin* is positive where an input fails, and guides the search. `confirm` gives the
verdict, on the user's original model. A disagreement is a *near tie* if rounding alone could
explain it, and otherwise a *real change*. A *tie margin* is the least lead that counts as more than
rounding.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.errors import InputError
from deepwitness.core.oracle import Oracle, OracleContext, Verdicts
from deepwitness.core.task import ComparableTask
from deepwitness.core.ties import TieMargins, with_ties_broken
from deepwitness.core.trace import Trace
from deepwitness.oracles import ORACLES
from deepwitness.oracles.near_ties import NearTies
from deepwitness.oracles.other_scores import scores_beside
from deepwitness.oracles.partial_differential import PartialDifferential


@ORACLES.register("differential")
def differential(context: OracleContext) -> Oracle:
    """A test fails if a model of `--against` gives another answer, by the rule of the task: another
    label, outputs that differ by more than the tolerance, or other objects, pixels or neighbours.

    A failure shows that one of the models is wrong, but not which. Each is stored as a near tie or
    as a real change.
    """
    if not context.against:
        raise InputError(
            "the differential oracle compares with another model.\nPass that as --against."
        )
    is_comparable = isinstance(context.model.task, ComparableTask)
    return Differential(context) if is_comparable else PartialDifferential(context)


class Differential(Oracle):
    """Compares models whose answers are classes or quantities, on which they can vote."""

    def __init__(self, context: OracleContext) -> None:
        super().__init__(context)
        self.against = context.against
        self._quorum = 1
        """The number of other models that it takes to overrule the tested one."""
        seed_count = len(context.expected)
        self._other_ties = [
            TieMargins(other, self.seed_batch, seed_count) for other in self.against
        ]
        self.has_targets = self.task.has_classes
        if not isinstance(self.task, ComparableTask):
            raise InputError(
                "the ensemble oracle takes a vote, and only classes and quantities have a "
                "majority.\nUse --oracle differential, which compares with each model."
            )
        self._comparable = self.task
        self._models = [self.model, *self.against]
        usual_scores = [ties.first_scores for ties in (self.ties, *self._other_ties)]
        self._near_ties = NearTies(self._models, usual_scores)
        self._real_change = (
            self._near_ties.limits[0] if self.task.has_classes else self._near_ties.step
        )
        """By how much the margin of a real change exceeds that of a narrow failure."""

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """Return how clearly a quorum prefers some answer that the tested model does not.

        Once the models disagree about a class, it shows how far that is from a near tie.
        """
        assert trace.scores is not None
        scores = [trace.scores, *(scores_beside(other, trace) for other in self.against)]
        tested, *others = map(with_ties_broken, self._models, scores)
        # Each model's lead is measured in its own tie margins, whatever the size of its scores.
        other_ties = np.stack([ties(seeds) for ties in self._other_ties])
        tiny = np.finfo(np.float32).tiny
        weights = (self.tie_margins(seeds) + tiny) / (other_ties + tiny)
        margin = self._comparable.disagreement(tested, others, self._quorum, weights, targets)
        narrow = torch.as_tensor(2 * self.tie_margins(seeds), device=margin.device)
        if self.task.has_classes:
            sizes = self._near_ties.sizes(self._near_ties.margins([s.detach() for s in scores]))
            size = sizes.topk(self._quorum, dim=0).values[-1]
            gain = narrow + size * self._real_change - margin.detach()
            margin = margin + torch.where(margin > narrow, gain, 0)
        # Another model that gives NaN counts as a clear disagreement.
        unusable = np.sum([~self.task.usable(to_numpy(each)) for each in others], axis=0)
        overruled = torch.as_tensor(unusable >= self._quorum, device=margin.device)
        return torch.where(overruled, 1 + 2 * (narrow + self._real_change), margin)

    def fails_clearly(self, margins: Tensor | Array, seeds: Array) -> Tensor:
        """Return which margins show a real change, so that a search goes on past a near tie."""
        return super().fails_clearly(margins - self._real_change, seeds)

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        batch = self.batch(inputs, seeds)
        prediction = self.model.predict(batch)
        answers = prediction.answers
        votes = [other.original_answers(batch) for other in self.against]
        majority = [
            self._comparable.majority_answer(answer, other_answers, self._quorum)
            for answer, other_answers in zip(answers, np.stack(votes, axis=1), strict=True)
        ]
        expected = np.array(majority)
        failed, labels = self.task.differs(answers, expected), self.context.expected[seeds]
        agrees = np.stack([~self.task.differs(answers, each) for each in votes], axis=1)
        correct = np.stack([~self.task.differs(each, labels) for each in (answers, *votes)], axis=1)
        details: list[dict[str, Any]] = [
            {"expected": as_answer(answer), "agrees": agreeing, "as_labelled": right}
            for answer, agreeing, right in zip(
                expected, agrees.tolist(), correct.tolist(), strict=True
            )
        ]
        if len(rows := np.flatnonzero(failed)):
            for row, closeness in zip(rows, self._closeness(batch[rows]), strict=True):
                details[row] |= closeness
        return Verdicts(failed, answers, details, prediction.outputs)

    def _closeness(self, batch: Batch) -> list[dict[str, Any]]:
        """Return whether each failure is a near tie, by the scores of the original models."""
        scores = [torch.from_numpy(model.original_scores(batch)) for model in self._models]
        usable = np.all([self.task.usable(each.numpy()) for each in scores], axis=0)
        if not self.task.has_classes:
            weights = np.ones((len(self.against), len(batch)))
            tested, *others = scores
            excess = self._comparable.disagreement(tested, others, self._quorum, weights, None)
            is_near = usable & (excess.numpy() <= self._near_ties.step) & (self._near_ties.step > 0)
            return [{"near_tie": near} for near in is_near.tolist()]
        margins = self._near_ties.margins(scores)
        size, deciding = self._near_ties.sizes(margins).topk(self._quorum, dim=0)
        pairs = margins[deciding[-1], torch.arange(len(batch))].tolist()
        return [
            {"near_tie": near, "margins": [round(m, 6) if math.isfinite(m) else None for m in pair]}
            for near, pair in zip((usable & (size[-1].numpy() <= 1)).tolist(), pairs, strict=True)
        ]

    def statement(self) -> str:
        other = "the other model" if len(self.against) == 1 else "one of the other models"
        return self.task.describe_difference(f"that of {other}")


@ORACLES.register("ensemble")
class Ensemble(Differential):
    """A test fails if over half of all models, which are the tested one and those of `--against`,
    agree on another answer than the tested one."""

    def __init__(self, context: OracleContext) -> None:
        if len(context.against) < 2:
            raise InputError(
                "the ensemble oracle needs at least two other models, to outvote this one.\n"
                "Pass each as --against, or use --oracle differential."
            )
        super().__init__(context)
        self._quorum = (len(self.against) + 1) // 2 + 1

    def statement(self) -> str:
        return self.task.describe_difference(f"that of at least {self._quorum} of the other models")
