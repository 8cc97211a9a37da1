"""Bounds the global Lipschitz constant of a model's scores from both sides.

The upper bound is a product of the layers' norms. The lower bound is the steepest slope between a
pair of inputs that gradient ascent finds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.lipschitz import lipschitz_bound
from deepwitness.core.batch import Batch
from deepwitness.core.box import Box, per_row
from deepwitness.core.budget import Budget
from deepwitness.graph.network import Graph
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.questions import Answer, Question, box_of

ROUNDS, STEPS = 12, 30
"""The number of searches for a steep pair, and of the steps in each."""
SPANS = (0.003, 0.03, 0.3)
"""The pairs' distances, as shares of the domain's diameter. Nearer pairs would measure rounding."""
ROUNDING = 1e-6
"""The relative error of a score in the model's own runtime."""


@dataclass(frozen=True)
class Lipschitz(Question):
    """Asks for the Lipschitz constant in a `norm`, over the box from `lower` to `upper`."""

    mode = "lipschitz"

    lower: list[float]
    upper: list[float]
    norm: str

    def settle(self, model: GraphModel, budget: Budget, answer: Answer) -> None:
        answer.figures = {"lower": 0.0, "upper": self._bound(model)}
        rng, count = np.random.default_rng(0), min(model.batch_size, 128)
        box = box_of(model, self.lower, self.upper)[np.zeros(count, dtype=int)]
        for round_ in range(ROUNDS):
            if budget.stop_reason:
                answer.reason = budget.stop_reason
                return
            pair = self._climb(_graph(model), box, SPANS[round_ % len(SPANS)], rng, budget)
            budget.steps += 1
            if (ratio := self._witnessed(model, pair)) > answer.figures["lower"]:
                answer.witnesses = list(pair)
                answer.figures |= {"lower": ratio, "pair": pair.flatten(1).tolist()}

    def faults(self, model: GraphModel, stored: Answer, budget: Budget) -> Iterator[str]:
        ratio = self._witnessed(model, torch.stack(stored.witnesses)) if stored.witnesses else 0
        if ratio < stored.figures.get("lower", 0) * 0.999:
            yield "the stored pair does not show the lower bound"
        claimed = stored.figures.get("upper") or math.inf
        if (self._bound(model) or math.inf) * (1 - 1e-9) > claimed:
            yield "the upper bound cannot be proved again"

    def _bound(self, model: GraphModel) -> float | None:
        """Return the proved upper bound, or None if it is infinite."""
        box = box_of(model, self.lower, self.upper, torch.float64)
        bound = lipschitz_bound(_graph(model), self.norm, (box.lower, box.upper))
        return bound if math.isfinite(bound) else None

    def _size(self, vectors: Tensor) -> Tensor:
        order = 2 if self.norm == "l2" else math.inf
        return torch.as_tensor(vectors.flatten(1).norm(p=order, dim=1))

    def _witnessed(self, model: GraphModel, pair: Tensor) -> float:
        """Return the slope that a pair shows, less an allowance for rounding.

        It is the lesser of our graph's and the original model's, unless a softmax hides the scores.
        """
        graph = _graph(model)
        scores = graph(pair.double()).flatten(1)
        change = self._size(scores.diff(dim=0))
        if graph is model.graph_to_outputs:
            outputs = torch.from_numpy(model.original_outputs(Batch(pair)))
            change = change.minimum(self._size(outputs.diff(dim=0)))
        change = change - ROUNDING * self._size(scores).max()
        return float((change / self._size(pair.double().diff(dim=0))).nan_to_num(0, 0, 0))

    def _climb(
        self, graph: Graph, box: Box, span: float, rng: np.random.Generator, budget: Budget
    ) -> Tensor:
        """Return the steepest pair found. In each step, a pair turns to its steepest direction, and
        its centre moves to where the slope is greater."""
        length = span * float(self._size(box.width[:1]))
        centres, heading = box.uniform(rng), box.uniform(rng) - box.uniform(rng)
        best, highest = torch.stack([centres[0]] * 2), 0.0
        for step in range(STEPS):
            heading = heading.sign() if self.norm == "linf" else heading
            scales = per_row(length / 2 / self._size(heading), heading)
            half = (heading * scales).nan_to_num(0, 0, 0)
            ends = torch.stack([box.clamp(centres + half), box.clamp(centres - half)])
            with torch.enable_grad():
                scores = graph(ends.requires_grad_().flatten(0, 1))
                changes = self._size(torch.sub(*scores.chunk(2)))
                (slopes,) = torch.autograd.grad(changes.sum(), ends)
            ends = ends.detach()
            ratios = (changes.detach() / self._size(ends[0] - ends[1])).nan_to_num(0, 0, 0)
            if ratios.max() > highest:
                best, highest = ends[:, ratios.argmax()], float(ratios.max())
            heading = (slopes[0] - slopes[1]).nan_to_num(0, 0, 0) * (box.width > 0)
            centres = box.step(centres, slopes.sum(0).nan_to_num(0), 0.1 * 0.85**step)
            budget.spend(3 * graph.cost([graph.output]).of(2 * len(centres)))
            if budget.expired:
                break
        return best.cpu()


def _graph(model: GraphModel) -> Graph:
    """Return the graph up to the outputs, or up to the scores that enter a softmax."""
    return model.graph_to_outputs or model.graph
