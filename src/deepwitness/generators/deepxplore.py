"""DeepXplore (Pei et al., 2017): gradient ascent on disagreement and coverage together."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import per_row
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.core.trace import Trace
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.ascent import BACKWARD, gradient_of, nudge, still_running
from deepwitness.generators.parts.guidance import count_gradient_step, run_guided
from deepwitness.generators.parts.steps import Steps, seed_turns
from deepwitness.generators.parts.targets import Targets, open_ledgers
from deepwitness.oracles.differential import scores_beside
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
    """Takes one model off the seed's label and keeps those of `--against` on it, or the reverse.

    `lambda1` weighs that model, and `lambda2` an open requirement. The `constraint` is `none`,
    `lighting`, `occlusion` or `blackout`. A `step` is a share of the region's width.
    """
    require_parameter(
        constraint in CONSTRAINTS, f"{NAME}:constraint", " or ".join(CONSTRAINTS), constraint
    )
    require_parameter(step > 0, f"{NAME}:step", "above 0", step)
    require_parameter(steps > 0, f"{NAME}:steps", "above 0", steps)
    setting.require(setting.oracle.against, "other models, as --against")
    setting.require_gradients()
    setting.require(
        constraint == "none" or setting.pictures, f"pictures and --eps for {constraint}"
    )
    return Steps(Explorer(constraint, (lambda1, lambda2), step, steps).loop)


class Explorer:
    def __init__(
        self,
        constraint: str = "none",
        weights: tuple[float, float] = (2.0, 0.0),
        step: float = 0.1,
        steps: int = 30,
        rounds: float = np.inf,
    ) -> None:
        self._constraint, self._weights, self._step, self._steps = constraint, weights, step, steps
        self._rounds = rounds

    def loop(self, search: Search) -> Iterator[Proposal]:
        for seeds, _ in seed_turns(search, min(search.model.batch_size, MOST_ROWS), self._rounds):
            yield self.attempt(search, seeds)

    def attempt(self, search: Search, seeds: Array, starts: Tensor | None = None) -> Proposal:
        """Try once to part the models near each seed, from the seed or from another start."""
        coverages = open_ledgers(search) if self._weights[1] else []
        targets = Targets.draw(search, coverages, search.corpus.seed_tests[seeds])
        points = search.corpus.points(targets.parents) if starts is None else starts.clone()
        effort = np.zeros(len(targets.parents))
        points = self._ascend(search, targets, points, effort)
        return Proposal(NAME, points, targets.parents, effort)

    def _ascend(self, search: Search, targets: Targets, points: Tensor, effort: Array) -> Tensor:
        """Models that are alike leave the label in the same step. Such a step is then halved."""
        seeds, oracle = search.corpus.seed_of[targets.parents], search.oracle
        boxes = search.region.box(seeds)
        before, beyond, result = points.clone(), points.clone(), points.clone()
        crossed, rows = torch.zeros(len(seeds), dtype=torch.bool), np.arange(len(seeds))
        chosen = torch.from_numpy(search.rng.integers(len(oracle.against) + 1, size=len(seeds)))
        constrain, labels = _constrainer(search, self._constraint, points), None
        # On a grid, rounding would otherwise move all features of a row together.
        dither = (search.random(*points.shape) - 0.5) / (boxes.levels or np.inf)
        dither *= 0.99 * (self._constraint != "lighting")
        for _ in range(self._steps):
            box, gradient = boxes[rows], torch.zeros_like(points)
            result[rows] = current = box.project(points[rows] + dither[rows])
            with torch.enable_grad():
                trace = run_guided(search, current.requires_grad_())
                assert trace.scores is not None
                labels = trace.scores.argmax(1) if labels is None else labels
                margins = search.margins_of(trace, seeds[rows])
                done = oracle.fails_clearly(margins, seeds[rows]).numpy()
                gain, left = self._parting(search, trace, labels[rows], chosen[rows], seeds[rows])
                if self._weights[1]:
                    gain = gain - self._weights[1] * targets.shortfall(trace, rows)
                gradient[rows] = gradient_of(gain, current)
            count_gradient_step(effort, rows, gradient[rows])
            passes = BACKWARD * (1 + len(oracle.against))
            search.budget.spend(passes * search.model.cost().of(len(rows)))
            if done.all() or search.budget.expired:
                break
            over, short = rows[left.numpy() & ~done], rows[~left.numpy() & ~done]
            crossed[over], beyond[over], before[short] = True, points[over], points[short]
            onward = nudge(box, points[rows], constrain(gradient)[rows], self._step)
            halfway = (before[rows] + beyond[rows]) / 2
            moved = torch.where(per_row(crossed[rows], onward), halfway, onward)
            points[rows[~done]] = moved[torch.from_numpy(~done)]
            rows = rows[still_running(done)]
        return result

    def _parting(
        self, search: Search, trace: Trace, labels: Tensor, chosen: Tensor, seeds: Array
    ) -> tuple[Tensor, Tensor]:
        """Return the objective's first term, and whether the models have on balance left the label.

        Where their leads add up to zero, some have left it and some have not.
        """
        assert trace.scores is not None
        if not search.model.task.has_classes:
            return search.oracle.margin(trace, seeds), torch.zeros(len(seeds), dtype=torch.bool)
        # A model that gives only labels has no slope to add, and is taken to be like this one.
        others = (scores_beside(other, trace) for other in search.oracle.against)
        alike = [s if s.shape == trace.scores.shape else trace.scores for s in others]
        leads = torch.stack([lead(scores, labels) for scores in (trace.scores, *alike)], dim=1)
        own = leads.gather(1, chosen[:, None])[:, 0]
        return (leads.sum(1) - own) / len(alike) - self._weights[0] * own, leads.sum(1) < 0


def _constrainer(search: Search, constraint: str, like: Tensor) -> Callable[[Tensor], Tensor]:
    layout, count = search.pictures, len(like)

    def square(share: float) -> Tensor:
        assert layout is not None
        sides = []
        for size in (layout.height, layout.width):
            length = max(round(share * size), 1)
            offsets = np.arange(size) - search.rng.integers(size - length + 1, size=(count, 1))
            sides.append(torch.from_numpy((offsets >= 0) & (offsets < length)))
        return layout.spread(sides[0][:, :, None] & sides[1][:, None])

    def blackout(gradient: Tensor) -> Tensor:
        mask = square(0.2)
        return -1.0 * (mask & per_row((gradient * mask).flatten(1).sum(1) < 0, mask))

    if constraint == "occlusion":
        return square(0.35).__mul__
    if constraint == "lighting":
        return lambda gradient: per_row(gradient.flatten(1).mean(1), gradient).expand_as(gradient)
    return blackout if constraint == "blackout" else torch.positive
