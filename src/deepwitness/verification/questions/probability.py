"""Decision probabilities (SpaceScanner: Converse et al., 2020), under a histogram of the inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.backward import tighten
from deepwitness.bounds.lowering import FEW_INPUTS, lower
from deepwitness.bounds.robustness import link_margin
from deepwitness.bounds.terms import MEMORY, GaveUpError
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.core.errors import InputError
from deepwitness.models.graph_model import GraphModel
from deepwitness.verification.questions import Answer, Question, box_of

BINS = 10
PRECISION = 1e-3
"""It ends when so little of the mass is undecided."""
BATCH = 256
MOST_BOXES = 2**21


@dataclass(frozen=True)
class Probabilities(Question):
    mode = "probability"

    lower: list[float]
    upper: list[float]
    bins: int
    cells: list[list[int]]
    """Those of the joint histogram that are not empty. Within each, inputs are uniform."""
    counts: list[int]

    @classmethod
    def of(cls, lower: Array, upper: Array, inputs: Array | None) -> Self:
        if (free := int((lower < upper).sum())) > FEW_INPUTS:
            raise InputError(
                f"--mode probability works with up to {FEW_INPUTS} features that vary, and here "
                f"{free:,} do.\nFix the others with --limits."
            )
        bins, inputs = (1, lower[None]) if inputs is None else (BINS, inputs)
        places = (inputs - lower) / np.where(upper > lower, upper - lower, 1) * bins
        cells, counts = np.unique(places.astype(int).clip(0, bins - 1), axis=0, return_counts=True)
        return cls(lower.tolist(), upper.tolist(), bins, cells.tolist(), counts.tolist())

    def settle(self, model: GraphModel, budget: Budget, answer: Answer) -> None:
        answer.figures["probabilities"] = [[0.0, 1.0]] * model.classes
        try:
            for intervals, undecided in self._narrowing(model, budget):
                answer.figures["probabilities"] = intervals.tolist()
                budget.steps += 1
                if undecided <= PRECISION:
                    return
                if budget.stop_reason:
                    raise GaveUpError(budget.stop_reason)
        except GaveUpError as error:
            answer.reason = error.args[0]

    def faults(self, model: GraphModel, stored: Answer, budget: Budget) -> Iterator[str]:
        claimed = torch.tensor(stored.figures.get("probabilities", [[0, 1]]), dtype=torch.float64)
        if (claimed != torch.tensor([0, 1])).any():
            for intervals, _ in self._narrowing(model, budget):
                if ((intervals - claimed) * torch.tensor([1, -1]) > -1e-9).all():
                    return
                if budget.expired:
                    break
            yield "the probabilities cannot be proved again"

    def _narrowing(self, model: GraphModel, budget: Budget) -> Iterator[tuple[Tensor, float]]:
        """Each class's interval, and the undecided mass. The heaviest boxes are halved first."""
        classes = model.classes

        def leads(_: Tensor, outputs: Tensor) -> Tensor:
            if model.outputs == 1:
                outputs = torch.cat([0 * outputs + model.keeps_link / 2, outputs])
            return (outputs[:, None] - outputs).ravel() + link_margin(model)

        flat, frame = lower(
            model.graph, box_of(model, self.lower, self.upper, torch.float64), leads, budget
        )
        width, decided = frame.upper - frame.lower, torch.zeros(classes).double()
        cells = torch.tensor(self.cells)[:, frame.free].double() / self.bins
        boxes, masses = torch.stack([0 * width, 1 + 0 * width])[None], torch.ones(1).double()
        possible = torch.ones(1, classes, dtype=torch.bool)
        while len(boxes):
            taken = torch.zeros(len(boxes), dtype=torch.bool)
            taken[masses.topk(min(BATCH, len(boxes))).indices] = True
            own = boxes[taken]
            sides = flat.lower.repeat(len(own), 1), flat.upper.repeat(len(own), 1)
            for side, shares in zip(sides, own.unbind(1), strict=True):
                side[:, : flat.inputs] = frame.lower + shares * width
            relaxation, _, passes = tighten(flat, *sides)
            plane = relaxation.plane(flat.outputs.rows)
            tops = (relaxation.top(plane) + relaxation.noise(flat.outputs)[:, 0]).view(
                -1, classes, classes
            )
            budget.spend(flat.cost.of(2 * int(passes + classes**2) * len(own)) * 2)
            left = possible[taken] & (tops >= 0).all(2)
            done = left.sum(1) == 1
            decided += masses[taken][done] @ left[done].double()
            if not flat.inputs:
                yield torch.stack([decided, left[0].double()], 1), 0.0
                return
            steepness = plane.slope.abs().mean(1) + 1e-3 * plane.slope.abs().mean((1, 2))[:, None]
            halves = _halves(own[~done], ((steepness + 1e-30) * width)[~done])
            weights = self._mass(halves, cells)
            boxes = torch.cat([boxes[~taken], halves[weights > 0]])
            masses = torch.cat([masses[~taken], weights[weights > 0]])
            possible = torch.cat([possible[~taken], left[~done].repeat(2, 1)[weights > 0]])
            ends = torch.stack([decided, decided + masses @ possible.double()], 1)
            yield ends.clamp(0, 1), float(masses.sum())
            if len(boxes) > MOST_BOXES:
                raise GaveUpError(MEMORY)

    def _mass(self, boxes: Tensor, cells: Tensor) -> Tensor:
        shares = torch.ones(len(boxes), len(cells)).double()
        for (low, high), starts in zip(boxes.permute(2, 1, 0)[..., None], cells.T, strict=True):
            shares *= (high.minimum(starts + 1 / self.bins) - low.maximum(starts)).clamp(
                min=0
            ) * self.bins
        return shares @ torch.tensor(self.counts).double() / sum(self.counts)


def _halves(boxes: Tensor, steepness: Tensor) -> Tensor:
    rows, axes = torch.arange(len(boxes)), (boxes.diff(dim=1)[:, 0] * steepness).argmax(1)
    below, above = boxes.clone(), boxes.clone()
    below[rows, 1, axes] = above[rows, 0, axes] = boxes[rows, :, axes].mean(1)
    return torch.cat([below, above])
