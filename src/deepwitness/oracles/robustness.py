"""The robustness oracle."""

import math

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.oracle import Oracle, Verdicts
from deepwitness.core.trace import Trace
from deepwitness.oracles import ORACLES


@ORACLES.register("robustness")
class Robustness(Oracle):
    """A test within the radius keeps its seed's label, in a regression to within a tolerance."""

    keeps_labels = True

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """By how much the best other outcome, or the target, leads."""
        assert trace.scores is not None
        scores, passing = self.task.outcome_scores(trace.scores, self.context.expected[seeds])
        return (
            -lead(scores, passing) if targets is None else lead(scores, torch.from_numpy(targets))
        )

    def may_fail(self, margins: Array, answers: Array, seeds: Array) -> Array:
        return self.task.differs(answers, self.context.expected[seeds]) & self.has_ties

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        answers = self.model.original_answers(inputs)
        return Verdicts(self.task.differs(answers, self.context.expected[seeds]), answers)

    def statement(self) -> str:
        return self.task.describe_difference("its seed's label")


def lead(scores: Tensor, outcomes: Tensor) -> Tensor:
    """By how much one outcome of each row scores above all others."""
    own = outcomes[:, None]
    # `max` picks one of several equals, where `amax` would let their gradients cancel.
    return scores.gather(1, own)[:, 0] - scores.scatter(1, own, -math.inf).max(1).values
