"""The default oracle, under which a test must keep its seed's label.

An oracle's *margin* is positive where an input fails, and guides the search. `confirm` gives the
verdict, on the user's original model. An *outcome* is a way in which an answer can relate to the
expected one, such as a class.
"""

import math

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.oracle import Oracle, Verdicts
from deepwitness.core.ties import with_ties_broken
from deepwitness.core.trace import Trace
from deepwitness.oracles import ORACLES


@ORACLES.register("robustness")
class Robustness(Oracle):
    """A test fails if it does not keep its seed's label. Each task has its own rule for that: in a
    regression, an output must stay within `--tolerance` of the label."""

    keeps_labels = True

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """Return by how much the best wrong outcome, or the target, leads."""
        assert trace.scores is not None
        decided = with_ties_broken(self.model, trace.scores)
        scores, passing = self.task.outcome_scores(decided, self.context.expected[seeds])
        if targets is None:
            return -lead(scores, passing)
        return lead(scores, torch.as_tensor(targets, device=scores.device))

    def may_fail(self, margins: Array, answers: Array, seeds: Array) -> Array:
        return self.task.differs(answers, self.context.expected[seeds]) & self.has_ties

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        prediction = self.model.predict(self.batch(inputs, seeds))
        failed = self.task.differs(prediction.answers, self.context.expected[seeds])
        return Verdicts(failed, prediction.answers, outputs=prediction.outputs)

    def statement(self) -> str:
        return self.task.describe_difference("its seed's label")


def lead(scores: Tensor, outcomes: Tensor) -> Tensor:
    """Return by how much each row's given outcome scores above the best other one."""
    columns = outcomes[:, None]
    # `max` picks one of several equals, where `amax` would let their gradients cancel.
    return scores.gather(1, columns)[:, 0] - scores.scatter(1, columns, -math.inf).max(1).values
