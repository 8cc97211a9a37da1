"""DeepXplore (Pei et al., 2017): gradient ascent on disagreement and coverage together.

The oracle's *margin* is positive where the models disagree. A row's *shortfall* is how far its
neurons are from meeting a requirement, and its *effort* counts how hard its seed was attacked.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.failures import NearestPerSeed
from deepwitness.attacks.parts.masks import blocks
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import per_row
from deepwitness.core.effort import PER_GRADIENT_STEP
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.generators import GENERATORS, require_positive
from deepwitness.generators.parts.ascent import (
    GRADIENT_COST,
    gradient_of,
    gradient_step,
    still_running,
)
from deepwitness.generators.parts.goal_batch import GoalBatch, open_coverages
from deepwitness.generators.parts.guidance import run_guided
from deepwitness.generators.parts.loops import LoopGenerator, seed_turns
from deepwitness.oracles.other_scores import scores_beside
from deepwitness.oracles.robustness import lead

NAME = "deepxplore"
CONSTRAINTS = ("none", "lighting", "occlusion", "blackout")
MOST_ROWS = 64


@GENERATORS.register(NAME)
def deepxplore(
    setting: Setting,
    *,
    constraint: str = "none",
    lambda1: float = 2.0,
    lambda2: float = 0.1,
    step: float = 0.1,
    steps: int = 30,
) -> Generator:
    """Drives one model away from the seed's label, and keeps the others on it. Needs `--against`.

    `lambda1` weighs that model, and `lambda2` an open requirement. The `constraint` is `none`,
    `lighting`, `occlusion` or `blackout`. A `step` is a share of the region's width.
    """
    require_parameter(
        constraint in CONSTRAINTS, f"{NAME}:constraint", " or ".join(CONSTRAINTS), constraint
    )
    require_positive(NAME, step=step, steps=steps)
    setting.require(setting.oracle.against, "other models, as --against")
    setting.require_gradients()
    setting.require(
        constraint == "none" or setting.pictures, f"pictures and --eps for {constraint}"
    )
    return LoopGenerator(DeepXplore(constraint, lambda1, lambda2, step, steps).loop)


@dataclass(frozen=True)
class DeepXplore:
    """DeepXplore's search. The defaults leave coverage out, and look only for disagreement."""

    constraint: str = "none"
    lambda1: float = 2.0
    lambda2: float = 0.0
    step: float = 0.1
    steps: int = 30
    rounds: float = np.inf

    def loop(self, search: Search) -> Iterator[Proposal]:
        for seeds, _ in seed_turns(search, min(search.model.batch_size, MOST_ROWS), self.rounds):
            yield self.attempt(search, seeds)

    def attempt(self, search: Search, seeds: Array, starts: Tensor | None = None) -> Proposal:
        """Try once to make the models disagree near each seed, from the seed or another start."""
        coverages = open_coverages(search) if self.lambda2 else []
        batch = GoalBatch.draw(search, coverages, search.corpus.seed_tests[seeds])
        points = search.corpus.points(batch.parents) if starts is None else starts.clone()
        effort = np.zeros(len(batch.parents))
        points = self._ascend(search, batch, points, effort)
        return Proposal(NAME, points, batch.parents, effort)

    def _ascend(self, search: Search, batch: GoalBatch, points: Tensor, effort: Array) -> Tensor:
        """Follow the objective's gradient until the models disagree, and add to `effort`.

        Return each row's point with the highest margin. Models that are alike leave the label in
        the same step. A row that has `overshot` in this way bisects between its last points
        `before` and `beyond`. Once it has met a near tie, it tries random points between those,
        since a quantised model rounds differently at each.
        """
        seeds, oracle = search.corpus.seed_of[batch.parents], search.oracle
        boxes, rows = search.region.box(seeds), np.arange(len(seeds))
        before, beyond, best = points.clone(), points.clone(), NearestPerSeed(len(seeds), points)
        best.values[:] = points
        overshot, tied = np.zeros((2, len(seeds)), dtype=bool)
        deviant = search.tensor(search.rng.integers(len(oracle.against) + 1, size=len(seeds)))
        constrain, labels = _constrainer(search, self.constraint, len(points)), None
        # On a grid, rounding would otherwise move all features of a row together.
        dither = (search.random(*points.shape) - 0.5) / (boxes.levels or np.inf)
        dither *= 0 if self.constraint == "lighting" else 0.99
        for _ in range(self.steps):
            box, gradient = boxes[rows], torch.zeros_like(points)
            current = box.project(points[rows] + dither[rows])
            with torch.enable_grad():
                trace = run_guided(search, current.requires_grad_(), seeds[rows])
                assert trace.scores is not None
                labels = trace.scores.argmax(1) if labels is None else labels
                margins = search.margins_of(trace, seeds[rows])
                best.offer(rows, current.detach(), -to_numpy(margins))
                done = to_numpy(oracle.fails_clearly(margins, seeds[rows]))
                gain, left = self._disagreement(
                    search, trace, labels[rows], deviant[rows], seeds[rows]
                )
                if self.lambda2:
                    gain = gain - self.lambda2 * batch.shortfall(trace, rows)
                gradient[rows] = gradient_of(gain, current)
            effort[rows] += PER_GRADIENT_STEP * to_numpy(gradient[rows].flatten(1).any(1))
            passes = GRADIENT_COST * (1 + len(oracle.against))
            search.budget.spend(passes * search.model.cost().of(len(rows)))
            if done.all() or search.budget.expired:
                break
            tied[rows] |= to_numpy(margins) > oracle.tie_margins(seeds[rows])
            narrows = ~done & ~(tied & overshot)[rows]
            over, short = rows[left & narrows], rows[~left & narrows]
            overshot[over] = True
            beyond[over], before[short] = points[over], points[short]
            stepped = gradient_step(box, points[rows], constrain(gradient)[rows], self.step)
            shares = torch.where(search.tensor(tied[rows]), search.random(len(rows)), 0.5)
            between = torch.lerp(before[rows], beyond[rows], per_row(shares, stepped))
            moved = torch.where(per_row(search.tensor(overshot[rows]), stepped), between, stepped)
            points[rows[~done]] = moved[~done]
            rows = rows[still_running(done)]
        return best.values

    def _disagreement(
        self, search: Search, trace: Trace, labels: Tensor, deviant: Tensor, seeds: Array
    ) -> tuple[Tensor, Array]:
        """Return the paper's first objective, and whether the models on balance left the label.

        `deviant` is the model that is to leave it in each row. Where the leads of the label add up
        to zero, some models have left it and some have not.
        """
        assert trace.scores is not None
        if not search.model.task.has_classes:
            return search.oracle.margin(trace, seeds), np.zeros(len(seeds), dtype=bool)
        # A model that gives only labels has no slope to add, and is taken to be like this one.
        others = (scores_beside(other, trace) for other in search.oracle.against)
        alike = [s if s.shape == trace.scores.shape else trace.scores for s in others]
        leads = torch.stack([lead(scores, labels) for scores in (trace.scores, *alike)], dim=1)
        deviant_lead = leads.gather(1, deviant[:, None])[:, 0]
        others_lead = (leads.sum(1) - deviant_lead) / len(alike)
        return others_lead - self.lambda1 * deviant_lead, to_numpy(leads.sum(1) < 0)


def _constrainer(search: Search, constraint: str, count: int) -> Callable[[Tensor], Tensor]:
    """Return the function that restricts a batch of gradients to the paper's realistic changes."""
    layout = search.pictures

    def square(share: float) -> Tensor:
        assert layout is not None
        masks = blocks((count, layout.height, layout.width), share**2, search.rng)
        return layout.spread(search.tensor(masks))

    def blackout(gradient: Tensor) -> Tensor:
        mask = square(0.2)
        return -1.0 * (mask & per_row((gradient * mask).flatten(1).sum(1) < 0, mask))

    if constraint == "occlusion":
        occluded = square(0.35)
        return lambda gradient: occluded * gradient
    if constraint == "lighting":
        return lambda gradient: per_row(gradient.flatten(1).mean(1), gradient).expand_as(gradient)
    return blackout if constraint == "blackout" else lambda gradient: gradient
