"""Decides whether a property from a VNN-LIB or RLV file holds.

The property lists *unsafe boxes*: boxes of inputs, each with conditions on the outputs that must
not occur. Each box gets its own attempt at branch and bound, and the attempts take turns.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.graph.network import Graph
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.attempt import FIRST_WORK, GROWTH, Attempt
from deepwitness.verification.certifier import MOST_PAUSED_ATTEMPTS
from deepwitness.verification.problem import Problem
from deepwitness.verification.questions import FALSIFIED, PROVED, UNKNOWN, Answer, Question, box_of
from deepwitness.verification.robustness import output_graph
from deepwitness.verification.softmax_ties import with_softmax_rounding
from deepwitness.verification.unsafe import Unsafe


@dataclass(frozen=True)
class Property(Question):
    """Asks whether any input meets the conditions of one of the `unsafe` boxes of a `file`."""

    mode = "property"

    file: str
    unsafe: list[dict[str, Any]]

    @cached_property
    def _boxes(self) -> list[Unsafe]:
        return list(map(Unsafe.from_description, self.unsafe))

    def check(self, model: GraphModel) -> None:
        for box in self._boxes:
            _graph(model, box)

    def failing(self, model: LoadedModel, witnesses: Tensor) -> Array:
        values = witnesses.flatten(1).numpy(), model.original_outputs(Batch(witnesses))
        return np.asarray(np.any([box.is_met(*values) for box in self._boxes], 0))

    def settle(self, model: GraphModel, budget: Budget, answer: Answer) -> None:
        def confirm(points: Tensor) -> Tensor:
            points = points.cpu()
            failing = torch.from_numpy(self.failing(model, points))
            if failing.any():
                point = points[failing][0]
                answer.witnesses = [point]
                answer.figures["counterexample"] = point.ravel().tolist()
                answer.figures["outputs"] = model.original_outputs(Batch(point[None]))[0].tolist()
                answer.verdict, answer.reason = FALSIFIED, None
            return failing

        answer.verdict = UNKNOWN
        problems = list(map(partial(_problem, model), self._boxes))
        # The search runs on our graph, and would miss a failure that only rounding causes.
        middle = torch.tensor(0.5, device=model.device.home)
        if confirm(torch.cat([problem.box.at(middle) for problem in problems])).any():
            return
        unfinished, work = [Attempt(problem) for problem in problems], FIRST_WORK
        while unfinished and not budget.stop_reason:
            waiting, unfinished = unfinished[::-1], []
            while waiting:
                attempt = waiting.pop()
                for candidates in attempt.run(budget, attempt.work + work):
                    candidates.confirmed[:] = confirm(candidates.points)
                if attempt.falsified.any():
                    return
                if attempt.goes_on:
                    can_pause = len(unfinished) < MOST_PAUSED_ATTEMPTS
                    unfinished.append(attempt if can_pause else Attempt(attempt.problem))
                elif not attempt.proved.all():
                    answer.reason = attempt.reason
            work *= GROWTH
        answer.reason = budget.stop_reason if unfinished else answer.reason
        answer.verdict = UNKNOWN if answer.reason else PROVED


def _graph(model: GraphModel, box: Unsafe) -> Graph:
    """Return the graph on which the box's conditions can be checked.

    Some can be checked on the logits, since a softmax keeps their order and a log-softmax their
    differences.
    """
    on_inputs, on_outputs, constant = np.split(box.matrix(model.outputs), [len(box.lower), -1], 1)
    holds_on_logits = np.abs(on_outputs.sum(1)) <= 1e-12 * np.abs(on_outputs).sum(1)
    if model.link == "softmax":
        compares_two = (on_outputs != 0).sum(1) == 2
        only_compares = compares_two & ~on_inputs.any(1) & ~constant.any(1)
        holds_on_logits &= only_compares | ~on_outputs.any(1)
    if model.graph_to_outputs is None and holds_on_logits.all():
        return model.graph
    return output_graph(model)


def _problem(model: GraphModel, box: Unsafe) -> Problem:
    """Pose an unsafe box as a problem, with each row scaled to weights of at most 1."""
    matrix = torch.from_numpy(box.matrix(model.outputs))
    matrix /= matrix[:, :-1].abs().amax(1, keepdim=True).clamp(min=1e-100)
    graph, clauses = _graph(model, box), box.clauses
    if model.graph_to_outputs is None:
        matrix, clauses = with_softmax_rounding(matrix, clauses, model.outputs)
    matrix = matrix.to(model.device.home)
    weights, members = matrix[:, :-1].T, max(map(len, clauses))
    return Problem(
        graph,
        box_of(model, *box.in_float32()),
        lambda inputs, outputs: torch.cat([inputs, outputs], -1) @ weights + matrix[:, -1],
        # Shorter clauses repeat their rows, so that all have one length.
        torch.tensor([(clause * members)[:members] for clause in clauses]),
        box_of(model, box.lower, box.upper, torch.float64),
    )
