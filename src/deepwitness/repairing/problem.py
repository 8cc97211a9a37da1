"""What a repair must achieve, and how much it disturbs the model.

An input's *lead* over a wrong outcome, such as another class, is by how much its expected outcome
scores higher. The suite's *cases* need positive leads. On the *anchors*, which come from the
training data, the scores are kept near the original's. The *checks* are like anchors, but no weight
is fitted to them. A repair's *churn* is the share of the checks whose answer it changes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.task import Task
from deepwitness.repairing.layers import WeightLayer, Weights
from deepwitness.repairing.network import EditableNetwork, Tail, Values, rows_of
from deepwitness.tasks.regression import Regression

REQUIRED_LEAD = 0.01
"""A repaired case gets this share of the anchors' median lead, so that rounding cannot undo it."""
TEMPERATURE = 1 / 3
"""Leads are measured in this share of the anchors' median, whatever the scale of the scores."""
LOW_CHURN = 0.005
"""A repair with no more churn than this costs at most half a point of accuracy on the checks."""
MOST_CACHED = 2**27
"""The values from which a tail starts are kept up to this many numbers, which is 512 MiB."""
PIECE = 512


@dataclass(frozen=True)
class Inputs:
    """Inputs, with the answer that is expected of each and the original's scores."""

    batch: Batch
    expected: Array
    scores: Tensor

    @classmethod
    def as_answered(cls, network: EditableNetwork, batch: Batch) -> Self:
        """Return the inputs that the original has an answer for, and expect that answer."""
        scores, task = network.scores(batch), network.model.task
        usable = np.flatnonzero(task.usable(scores.numpy()))
        return cls(batch[usable], task.answers(scores[usable].numpy()), scores[usable])

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.batch[rows], self.expected[rows], self.scores[rows])


@dataclass(frozen=True)
class Candidate:
    """Weights that a method proposes, and what they achieve."""

    method: str
    layers: Sequence[WeightLayer]
    weights: Weights
    changed: int
    """How many weights differ from the original's."""
    failing: int
    """How many cases fail with them."""
    churn: float


class Problem:
    """Holds the cases, the anchors and the checks. `is_failure` marks the cases that fail now."""

    def __init__(
        self,
        network: EditableNetwork,
        cases: Inputs,
        is_failure: Array,
        anchors: Inputs,
        checks: Inputs,
    ) -> None:
        self.network, self.task = network, network.model.task
        self.cases, self.is_failure, self.anchors, self.checks = cases, is_failure, anchors, checks
        leads = _leads(self.task, anchors.scores, anchors.expected).amin(1)
        self._unit = TEMPERATURE * (float(leads[leads > 0].median().nan_to_num()) or 1.0)
        own = self.leads(cases.scores, cases.expected).amin(1)
        self.required = torch.full((len(cases),), REQUIRED_LEAD / TEMPERATURE)
        """The lead that each case needs. One that passes narrowly need not get any better."""
        passes = torch.from_numpy(~is_failure) & (own > 0)
        self.required[passes] = self.required.minimum(own)[passes]
        self.seed_rows: Tensor | None = None
        """If a test must keep its seed's outputs, whatever they become, the row of each seed."""

    def leads(self, scores: Tensor, expected: Array) -> Tensor:
        """Return each input's lead over each outcome, which is infinite for the expected one."""
        return _leads(self.task, scores, expected) / self._unit

    def log_chances(self, scores: Tensor, expected: Array) -> Tensor:
        """Return the log-softmax of the outcomes' scores, which shows how near each one is."""
        return (self.task.outcome_scores(scores, expected)[0].float() / self._unit).log_softmax(1)

    def random_direction(
        self, scores: Tensor, expected: Array, generator: torch.Generator
    ) -> Tensor:
        """Return a random sum of the scores, whose squared gradient is the Fisher information."""
        logarithms = self.log_chances(scores, expected)
        noise = torch.randn(logarithms.shape, generator=generator)
        return (noise * (logarithms.detach() / 2).exp() * logarithms).sum()

    def churn(self, scores: Tensor) -> float:
        """Return the share of the checks to which these scores give another answer."""
        if isinstance(self.task, Regression):
            # Any move can push an error over the tolerance. If errors are spread evenly within
            # it, this is the share of the inputs to which that happens.
            moves = (scores - self.checks.scores).abs().amax(1) / (2 * self.task.tolerance)
            return float(moves.nan_to_num(1).clamp(max=1).mean())
        return float((~(self.leads(scores, self.checks.expected).amin(1) >= 0)).float().mean())


class _Starts:
    """The values from which a tail starts for a batch. If they are many, none is kept."""

    def __init__(self, tail: Tail, batch: Batch) -> None:
        self._tail, self._batch = tail, batch
        self._kept = tail.start(batch) if tail.size * len(batch) <= MOST_CACHED else None

    def __getitem__(self, rows: Tensor | slice) -> Values:
        if self._kept is None:
            return self._tail.start(self._batch[rows])
        return rows_of(self._kept, rows)

    def pieces(self) -> Iterator[Values]:
        return (self[start : start + PIECE] for start in range(0, len(self._batch), PIECE))


class Subproblem:
    """A problem in which only these layers may change. All that precedes them is computed once."""

    def __init__(self, problem: Problem, layers: Sequence[WeightLayer]) -> None:
        self.problem, self.layers = problem, layers
        names = [name for layer in layers for name in layer.tensors]
        self.original = {name: problem.network.weights[name] for name in names}
        parts = problem.cases, problem.anchors, problem.checks
        self._tail = problem.network.tail(names, MOST_CACHED // sum(map(len, parts)))
        self._cases, self._anchors, self._checks = (_Starts(self._tail, p.batch) for p in parts)

    def case_leads(self, weights: Weights, rows: Tensor | None = None) -> Tensor:
        """Return the leads of some `rows` with gradients, or else of all cases without."""
        problem, chosen = self.problem, slice(None) if rows is None else rows.numpy()
        scores = self._scores(self._cases, weights, rows)
        if problem.seed_rows is not None:
            seeds = problem.seed_rows[chosen]
            of_seeds = scores[seeds] if rows is None else self._scores(self._cases, weights, seeds)
            scores = scores - (of_seeds - problem.cases.scores[seeds])
        return problem.leads(scores, problem.cases.expected[chosen])

    def anchor_leads(self, weights: Weights, rows: Tensor | None = None) -> Tensor:
        """Do the same for the anchors."""
        expected = self.problem.anchors.expected[slice(None) if rows is None else rows.numpy()]
        return self.problem.leads(self._scores(self._anchors, weights, rows), expected)

    def divergence(self, weights: Weights, rows: Tensor) -> Tensor:
        """Return the mean Kullback-Leibler divergence from the original on these anchors."""
        anchors, log_chances = self.problem.anchors, self.problem.log_chances
        expected = anchors.expected[rows.numpy()]
        before = log_chances(anchors.scores[rows], expected)
        after = log_chances(self._scores(self._anchors, weights, rows), expected)
        return (before.exp() * (before - after)).sum(1).mean()

    def _scores(self, starts: _Starts, weights: Weights, rows: Tensor | None = None) -> Tensor:
        if rows is not None:
            return self._tail.scores(starts[rows], weights)
        with torch.no_grad():
            return torch.cat([self._tail.scores(piece, weights) for piece in starts.pieces()])

    def failing(self, leads: Tensor) -> Tensor:
        """Return which cases have too small a lead to count as passing."""
        return ~(leads.amin(1) >= self.problem.required / 4)

    def gradients(self, value: Tensor, weights: Weights) -> list[Tensor]:
        """Return the gradient of a value by each layer's matrix."""
        found = torch.autograd.grad(value, list(weights.values()), materialize_grads=True)
        by_name = dict(zip(weights, found, strict=True))
        return [layer.matrix(by_name).float().nan_to_num(0, 0, 0) for layer in self.layers]

    def changed(self, changes: Sequence[Tensor]) -> Weights:
        """Return the original weights with a change to each layer's matrix, ready for gradients."""
        weights = self.original
        for layer, change in zip(self.layers, changes, strict=True):
            weights = layer.changed(weights, change)
        return {name: tensor.requires_grad_() for name, tensor in weights.items()}

    def candidate(self, method: str, weights: Weights) -> Candidate:
        weights = {name: tensor.detach() for name, tensor in weights.items()}
        return Candidate(
            method=method,
            layers=self.layers,
            weights=weights,
            changed=sum(int((weights[name] != self.original[name]).sum()) for name in weights),
            failing=int(self.failing(self.case_leads(weights)).sum()),
            churn=self.problem.churn(self._scores(self._checks, weights)),
        )


def _leads(task: Task, scores: Tensor, expected: Array) -> Tensor:
    outcomes, passing = task.outcome_scores(scores, expected)
    columns = passing[:, None]
    return (outcomes.gather(1, columns) - outcomes).scatter(1, columns, math.inf).float()
