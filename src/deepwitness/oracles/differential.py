"""Oracles that compare with other models (ETSI TR 104 066, 4.3 and 6.3.2; Pei et al., 2017)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access, Model
from deepwitness.core.oracle import Oracle, OracleContext, Verdicts
from deepwitness.core.task import ComparableTask
from deepwitness.core.ties import TieMargins
from deepwitness.core.trace import Trace
from deepwitness.oracles import ORACLES


@ORACLES.register("differential")
class Differential(Oracle):
    """A test fails if a model of `--against` gives another label, or outputs that differ by more
    than the tolerance.

    A failure shows that one of the models is wrong, but not which.
    """

    def __init__(self, context: OracleContext) -> None:
        super().__init__(context)
        if not context.against:
            raise InputError(
                "the differential oracle compares with another model.\nPass that as --against."
            )
        self.against = context.against
        self._quorum = 1
        """The number of other models that it takes to overrule the tested one."""
        seed_count = len(context.expected)
        self._other_ties = [
            TieMargins(other, self.seed_batch, seed_count) for other in self.against
        ]
        self.has_targets = self.task.has_classes
        if not isinstance(self.task, ComparableTask):
            raise InputError("this task cannot compare models.\nLeave --against out.")
        self._comparable = self.task

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """Return how clearly a quorum prefers some answer that the tested model does not."""
        assert trace.scores is not None
        others = [scores_beside(other, trace) for other in self.against]
        # Each model's lead is measured in its own tie margins, whatever the size of its scores.
        other_ties = np.stack([ties(seeds) for ties in self._other_ties])
        tiny = np.finfo(np.float32).tiny
        weights = (self.tie_margins(seeds) + tiny) / (other_ties + tiny)
        margin = self._comparable.disagreement(trace.scores, others, self._quorum, weights, targets)
        # Another model that gives NaN counts as a clear disagreement.
        unusable = np.sum([~self.task.usable(to_numpy(scores)) for scores in others], axis=0)
        clear_margin = torch.as_tensor(1 + 3 * self.tie_margins(seeds), device=margin.device)
        overruled = torch.as_tensor(unusable >= self._quorum, device=margin.device)
        return torch.where(overruled, clear_margin, margin)

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        batch = self.batch(inputs, seeds)
        prediction = self.model.predict(batch)
        answers = prediction.answers
        votes = np.stack([other.original_answers(batch) for other in self.against], axis=1)
        majority = [
            self._comparable.majority_answer(answer, other_answers, self._quorum)
            for answer, other_answers in zip(answers, votes, strict=True)
        ]
        expected = np.array(majority)
        details: list[dict[str, Any]] = [{"expected": as_answer(answer)} for answer in expected]
        return Verdicts(self.task.differs(answers, expected), answers, details, prediction.outputs)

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


def scores_beside(other: Model, trace: Trace) -> Tensor:
    """Return another model's scores on a trace's inputs.

    If that model has no gradients, its scores borrow those of the trace's own scores.
    """
    batch, tested = trace.batch, trace.scores
    assert tested is not None
    gradients = tested.requires_grad and Access.GRADIENTS in other.access
    run = other.run_for_gradients if gradients else other.run
    if not gradients:
        batch = batch.with_inputs(batch.inputs.detach())
    scores = trace.cached(id(other), lambda: run(batch).scores)
    assert scores is not None
    if gradients or scores.shape != tested.shape:
        return scores
    return scores + (tested - tested.detach()).nan_to_num()
