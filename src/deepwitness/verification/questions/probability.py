"""Bounds the probability of each decision, by boxes on which the decision is proved.

The inputs follow a histogram. The domain is split into boxes, and linear relaxation (CROWN) shows
which classes can win in each. A class's probability lies between the mass of the boxes where only
it can win, and that of all boxes where it can.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.affine_walk import MEMORY, GaveUpError
from deepwitness.bounds.crown import tighten
from deepwitness.bounds.lowering import FEW_INPUTS, lower
from deepwitness.bounds.robustness import link_margin
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.core.lazy_inputs import in_pieces
from deepwitness.graph.network import Graph
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.questions import Answer, Question, box_of
from deepwitness.verification.reasons import ROUNDING
from deepwitness.verification.robustness import output_graph

BINS = 10
"""The number of the histogram's bins along each feature."""
PRECISION = 1e-3
"""The search ends when only this much of the mass is undecided."""
BATCH = 256
"""The number of boxes that are bounded at one time."""
MOST_BOXES = 2**21
"""Limits the memory of the undecided boxes."""


@dataclass(frozen=True)
class Probabilities(Question):
    """Asks how likely each class is, for inputs in the box from `lower` to `upper`."""

    mode = "probability"
    most_features: ClassVar[int] = FEW_INPUTS

    lower: list[float]
    upper: list[float]
    bins: int
    cells: list[list[int]]
    """The cells of the joint histogram that are not empty. Within each, inputs are uniform."""
    counts: list[int]

    @classmethod
    def of(cls, lower: Array, upper: Array, inputs: Tensor | None) -> Self:
        """Return the question for the histogram of these inputs, or else for uniform ones."""
        if (free := int((lower < upper).sum())) > cls.most_features:
            raise InputError(
                f"--mode {cls.mode} works with up to {cls.most_features} features that vary, and "
                f"here {free:,} do.\nFix the others with --limits."
            )
        if inputs is None:
            return cls(lower.tolist(), upper.tolist(), 1, [[0] * len(lower)], [1])
        counts, widths = Counter[tuple[int, ...]](), np.where(upper > lower, upper - lower, 1)
        for piece in in_pieces(inputs):
            positions = ((piece.flatten(1).numpy() - lower) / widths * BINS).astype(int)
            found, sizes = np.unique(positions.clip(0, BINS - 1), axis=0, return_counts=True)
            counts.update(dict(zip(map(tuple, found.tolist()), sizes.tolist(), strict=True)))
        cells = sorted(counts)
        in_order = [counts[cell] for cell in cells]
        return cls(lower.tolist(), upper.tolist(), BINS, [*map(list, cells)], in_order)

    def settle(self, model: GraphModel, budget: Budget, answer: Answer) -> None:
        answer.figures["probabilities"] = [[0.0, 1.0]] * model.classes
        try:
            for intervals, is_finished in self._narrowing(model, budget, answer.figures):
                answer.figures["probabilities"] = intervals.tolist()
                budget.steps += 1
                if is_finished:
                    if intervals[:, 0].sum() < 1 - 1.001 * PRECISION:
                        answer.reason = ROUNDING
                    return
                if budget.stop_reason:
                    raise GaveUpError(budget.stop_reason)
        except GaveUpError as error:
            answer.reason = error.args[0]

    def faults(self, model: GraphModel, stored: Answer, budget: Budget) -> Iterator[str]:
        claimed = torch.tensor(stored.figures.get("probabilities", [[0, 1]]), dtype=torch.float64)
        if (claimed != torch.tensor([0, 1])).any():
            for intervals, _ in self._narrowing(model, budget, {}):
                if ((intervals.cpu() - claimed) * torch.tensor([1, -1]) > -1e-9).all():
                    return
                if budget.expired:
                    break
            yield "the probabilities cannot be proved again"

    def _narrowing(
        self, model: GraphModel, budget: Budget, figures: dict[str, Any]
    ) -> Iterator[tuple[Tensor, bool]]:
        """Yield ever narrower intervals, shape (classes, 2), and whether they are the last. Any
        further results go into `figures`.

        The heaviest boxes are halved first. Boxes have the shape (2, free inputs), in shares of the
        domain.
        """
        classes = model.classes

        def rows(_: Tensor, outputs: Tensor) -> Tensor:
            return leads(model, outputs).ravel() + link_margin(model)

        domain = box_of(model, self.lower, self.upper, torch.float64)
        flat, free_inputs = lower(deciding_graph(model), domain, rows, budget)
        width = free_inputs.upper - free_inputs.lower
        cells = width.new_tensor(self.cells)[:, free_inputs.free] / self.bins
        boxes, masses = torch.stack([0 * width, 1 + 0 * width])[None], width.new_ones(1)
        decided, possible = width.new_zeros(classes), width.new_ones(1, classes, dtype=torch.bool)
        while len(boxes):
            taken = torch.zeros_like(masses, dtype=torch.bool)
            taken[masses.topk(min(BATCH, len(boxes))).indices] = True
            batch = boxes[taken]
            sides = flat.lower.repeat(len(batch), 1), flat.upper.repeat(len(batch), 1)
            for side, shares in zip(sides, batch.unbind(1), strict=True):
                side[:, : flat.inputs] = free_inputs.lower + shares * width
            relaxation, _, passes = tighten(flat, *sides)
            linear = relaxation.linear_bound(flat.outputs.rows)
            errors = relaxation.error_bound(flat.outputs)[:, 0]
            lead_bounds = (relaxation.maximum_of(linear) + errors).view(-1, classes, classes)
            budget.spend(flat.cost.of(2 * int(passes + classes**2) * len(batch)) * 2)
            can_win = possible[taken] & (lead_bounds >= 0).all(2)
            done = can_win.sum(1) == 1
            decided += masses[taken][done] @ can_win[done].double()
            if not flat.inputs:
                yield torch.stack([decided, can_win[0].double()], 1), True
                return
            steepness = linear.slope.abs().mean(1) + 1e-3 * linear.slope.abs().mean((1, 2))[:, None]
            halves = _halves(batch[~done], ((steepness + 1e-30) * width)[~done])
            weights = self._mass(halves, cells)
            boxes = torch.cat([boxes[~taken], halves[weights > 0]])
            masses = torch.cat([masses[~taken], weights[weights > 0]])
            possible = torch.cat([possible[~taken], can_win[~done].repeat(2, 1)[weights > 0]])
            ends = torch.stack([decided, decided + masses @ possible.double()], 1)
            yield ends.clamp(0, 1), float(masses.sum()) <= PRECISION
            if len(boxes) > MOST_BOXES:
                raise GaveUpError(MEMORY)

    def _mass(self, boxes: Tensor, cells: Tensor) -> Tensor:
        """Return the probability of each box under the histogram."""
        shares = boxes.new_ones(len(boxes), len(cells))
        for (low, high), starts in zip(boxes.permute(2, 1, 0)[..., None], cells.T, strict=True):
            overlaps = high.minimum(starts + 1 / self.bins) - low.maximum(starts)
            shares *= overlaps.clamp(min=0) * self.bins
        return shares @ shares.new_tensor(self.counts) / sum(self.counts)


def deciding_graph(model: GraphModel) -> Graph:
    """Return the graph whose highest output is the model's answer."""
    # Several sigmoids may all round to 1, however far apart their logits are.
    return output_graph(model) if model.link == "sigmoid" and model.outputs > 1 else model.graph


def leads(model: GraphModel, outputs: Tensor) -> Tensor:
    """Return each class's score less each other's, in the shape (..., classes, classes)."""
    if model.outputs == 1:
        outputs = torch.cat([0 * outputs + model.keeps_link / 2, outputs], -1)
    return outputs[..., None] - outputs[..., None, :]


def _halves(boxes: Tensor, steepness: Tensor) -> Tensor:
    """Halve each box along the axis on which the scores change most."""
    rows = torch.arange(len(boxes), device=boxes.device)
    axes = (boxes.diff(dim=1)[:, 0] * steepness).argmax(1)
    below, above = boxes.clone(), boxes.clone()
    below[rows, 1, axes] = above[rows, 0, axes] = boxes[rows, :, axes].mean(1)
    return torch.cat([below, above])
