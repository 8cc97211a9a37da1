"""Other models as the oracle (ETSI TR 104 066, 4.3 and 6.3.2; Pei et al., DeepXplore, 2017)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access, Model
from deepwitness.core.oracle import Oracle, OracleContext, Verdicts
from deepwitness.core.task import ComparableTask
from deepwitness.core.ties import TieMargins
from deepwitness.core.trace import Trace
from deepwitness.oracles import ORACLES


@ORACLES.register("differential")
class Differential(Oracle):
    """The model gives the same label as each model of `--against`, or outputs within the tolerance.

    A failure shows that one of them is wrong, and not which.
    """

    def __init__(self, context: OracleContext) -> None:
        super().__init__(context)
        if not context.against:
            raise InputError(
                "the differential oracle compares with another model.\nPass that as --against."
            )
        self.against, self._quorum = context.against, 1
        """How many of them it takes to overrule the model."""
        seeds = len(context.expected)
        self._their_ties = [TieMargins(other, context.seeds, seeds) for other in self.against]
        self.has_targets = self.task.has_classes
        if not isinstance(self.task, ComparableTask):
            raise InputError("this task cannot compare models.\nLeave --against out.")
        self._comparable = self.task

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """For the likeliest objection: how clearly enough others hold it, and the model not."""
        assert trace.scores is not None
        ours, theirs = trace.scores, [scores_beside(other, trace) for other in self.against]
        # Each model's lead is measured in its own tie margins, whatever the size of its scores.
        their_ties = np.stack([ties(seeds) for ties in self._their_ties])
        tiny = np.finfo(np.float32).tiny
        weights = (self.tie_margins(seeds) + tiny) / (their_ties + tiny)
        margin = self._comparable.disagreement(ours, theirs, self._quorum, weights, targets)
        lost = np.sum([~self.task.usable(scores.detach().numpy()) for scores in theirs], axis=0)
        beyond_ties = torch.from_numpy(1 + 3 * self.tie_margins(seeds))
        return torch.where(torch.from_numpy(lost >= self._quorum), beyond_ties, margin)

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        answers = self.model.original_answers(inputs)
        theirs = np.stack([other.original_answers(inputs) for other in self.against], axis=1)
        wanted = np.array(
            [
                self._comparable.majority_answer(answer, others, self._quorum)
                for answer, others in zip(answers, theirs, strict=True)
            ]
        )
        details: list[dict[str, Any]] = [{"expected": as_answer(answer)} for answer in wanted]
        return Verdicts(self.task.differs(answers, wanted), answers, details)

    def statement(self) -> str:
        other = "the other model" if len(self.against) == 1 else "one of the other models"
        return self.task.describe_difference(f"that of {other}")


@ORACLES.register("ensemble")
class Ensemble(Differential):
    """The model is not outvoted by over half of all models: itself and those of `--against`."""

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


def scores_beside(other: Model, trace: Trace) -> Tensor:
    """Another model's scores on a trace's inputs. If it has no gradient, it borrows the trace's."""
    inputs, ours = trace.inputs, trace.scores
    assert inputs is not None
    assert ours is not None
    gradients = ours.requires_grad and Access.GRADIENTS in other.access
    run = other.run_for_gradients if gradients else other.run
    scores = trace.cached(id(other), lambda: run(inputs if gradients else inputs.detach()).scores)
    assert scores is not None
    if gradients or scores.shape != ours.shape:
        return scores
    return scores + (ours - ours.detach()).nan_to_num()
