"""Other models as the oracle (ETSI TR 104 066, 4.3 and 6.3.2; Pei et al., DeepXplore, 2017)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.model import Access, Model
from deepwitness.core.oracle import Evidence, Oracle, Verdicts
from deepwitness.core.task import LOWEST_SCORE, Regression
from deepwitness.core.ties import TieMargins
from deepwitness.core.trace import Trace
from deepwitness.oracles import ORACLES


@ORACLES.register("differential")
class Differential(Oracle):
    """The model gives the same label as each model of `--against`, or outputs within the tolerance.

    A failure shows that one of them is wrong, and not which.
    """

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        if not evidence.against:
            raise InputError(
                "the differential oracle compares with another model.\nPass that as --against."
            )
        self.against, self._quorum = evidence.against, 1
        """How many of them it takes to overrule the model."""
        seeds = len(evidence.expected)
        self._their_ties = [TieMargins(other, evidence.seeds, seeds) for other in self.against]
        self.has_targets = not isinstance(self.task, Regression)

    def margin(self, trace: Trace, seeds: Array, targets: Array | None = None) -> Tensor:
        """For the likeliest objection: how clearly enough others hold it, and the model not."""
        assert trace.scores is not None
        ours, theirs = trace.scores, [scores_beside(other, trace) for other in self.against]
        margin = self._margin(ours, theirs, seeds, targets)
        lost = np.sum([~self.task.usable(scores.detach().numpy()) for scores in theirs], axis=0)
        beyond_ties = torch.from_numpy(1 + 3 * self.tie_margins(seeds))
        return torch.where(torch.from_numpy(lost >= self._quorum), beyond_ties, margin)

    def _margin(
        self, ours: Tensor, theirs: list[Tensor], seeds: Array, targets: Array | None
    ) -> Tensor:
        if isinstance(self.task, Regression):
            gaps = torch.stack(theirs) - ours
            allowed = self.task.tolerance + torch.from_numpy(
                self.task.allowance(ours.detach().numpy())
            )
            return (self._enough(torch.cat([gaps, -gaps], 2)) - allowed.repeat(1, 2)).amax(1)
        classes = max(scores.shape[1] for scores in (ours, *theirs))
        own, *others = (
            _leads(functional.pad(s, (0, classes - s.shape[1]))) for s in (ours, *theirs)
        )
        # Each model's lead is measured in its own tie margins, whatever the size of its scores.
        their_ties = np.stack([ties(seeds) for ties in self._their_ties])
        tiny = np.finfo(np.float32).tiny
        weights = (self.tie_margins(seeds) + tiny) / (their_ties + tiny)
        support = torch.stack(others) * torch.from_numpy(weights)[:, :, None]
        margin = torch.minimum(self._enough(support), -own).amax(1)
        if targets is None:
            return margin
        return margin.minimum(own.gather(1, torch.from_numpy(targets)[:, None])[:, 0])

    def confirm(self, inputs: Tensor, seeds: Array) -> Verdicts:
        answers = self.model.original_answers(inputs)
        theirs = np.stack([other.original_answers(inputs) for other in self.against], axis=1)
        wanted = np.array([self._wanted(*row) for row in zip(answers, theirs, strict=True)])
        details: list[dict[str, Any]] = [{"expected": as_answer(answer)} for answer in wanted]
        return Verdicts(self.task.differs(answers, wanted), answers, details)

    def statement(self) -> str:
        other = "the other model" if len(self.against) == 1 else "one of the other models"
        return self._differing(f"that of {other}")

    def _differing(self, what: str) -> str:
        if self.task.tolerance is None:
            return f"its label is not {what}"
        return f"an output lies more than {self.task.tolerance:g} from {what}"

    def _enough(self, support: Tensor) -> Tensor:
        return support.nan_to_num(-torch.inf).topk(self._quorum, dim=0).values[-1]

    def _wanted(self, own: Array, theirs: Array) -> Any:
        """The answer with which enough others overrule the model's, or else its own."""
        if isinstance(self.task, Regression):
            if (~np.isfinite(theirs).all(1)).sum() >= self._quorum:
                return np.full_like(own, np.nan)
            ranked = np.sort(np.where(np.isfinite(theirs), theirs, own), axis=0)
            below, above = ranked[self._quorum - 1], ranked[-self._quorum]
            return np.where(above - own > own - below, np.fmax(above, own), np.fmin(below, own))
        labels, votes = np.unique(theirs[theirs != own], return_counts=True)
        return labels[votes.argmax()] if votes.max(initial=0) >= self._quorum else own


@ORACLES.register("ensemble")
class Ensemble(Differential):
    """The model is not outvoted by over half of all models: itself and those of `--against`."""

    def __init__(self, evidence: Evidence) -> None:
        if len(evidence.against) < 2:
            raise InputError(
                "the ensemble oracle needs at least two other models, to outvote this one.\n"
                "Pass each as --against, or use --oracle differential."
            )
        super().__init__(evidence)
        self._quorum = (len(self.against) + 1) // 2 + 1

    def statement(self) -> str:
        return self._differing(f"that of at least {self._quorum} of the other models")


def scores_beside(other: Model, trace: Trace) -> Tensor:
    """Another model's scores on a trace's inputs. If it has no gradient, it borrows the trace's."""
    inputs, ours = trace.inputs, trace.scores
    assert inputs is not None
    assert ours is not None
    gradients = ours.requires_grad and Access.GRADIENTS in other.access
    run = other.run_for_gradients if gradients else other.run
    scores = trace.once(id(other), lambda: run(inputs if gradients else inputs.detach()).scores)
    assert scores is not None
    if gradients or scores.shape != ours.shape:
        return scores
    return scores + (ours - ours.detach()).nan_to_num()


def _leads(scores: Tensor) -> Tensor:
    """By how much each class scores above the best other one."""
    scores = scores.clamp(min=LOWEST_SCORE)
    first, second = scores.topk(2).values.split(1, dim=1)  # type: ignore[no-untyped-call]
    return scores - torch.where(scores >= first, second, first)
