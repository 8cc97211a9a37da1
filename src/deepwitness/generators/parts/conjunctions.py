"""Gradient ascent for requirements that take several inequalities on neurons at once.

Those inequalities are the requirement's *goal*, and the *shortfall* is how far an input is from it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import per_row
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.ascent import ascend
from deepwitness.generators.parts.goal_batch import GoalBatch

NAME = "conjunctions"
MOST_GOALS = 32
STEPS = 16
START_NOISE = 0.1
"""A start moves up to this share of the way to a random corner, since a goal may have no gradient
on a blank background, or at the test that it is to be paired with."""


@dataclass(frozen=True)
class Conjunctions:
    """Pursues random open requirements, each in an input of its own."""

    criterion: int
    """The criterion's index among those of the search."""

    def propose(self, search: Search) -> Proposal | None:
        coverage, model = search.frontier.coverages[self.criterion], search.model
        if not coverage.has_open:
            return None
        batch = GoalBatch.ranked(search, coverage, min(model.batch_size, MOST_GOALS))
        seeds = search.corpus.seed_of[batch.parents]

        def objective(points: Tensor, rows: Array) -> tuple[Tensor, Tensor]:
            shortfall = batch.shortfall(search.run_for_gradients(points, seeds[rows]), rows)
            return -shortfall, shortfall == 0

        box, starts = search.region.box(seeds), search.corpus.points(batch.parents)
        shares = per_row(START_NOISE * search.random(len(starts)), starts)
        starts = torch.lerp(starts, box.random_corners(search.rng), shares)
        points, _ = ascend(objective, starts, box, STEPS, model.cost(), search.budget)
        return Proposal(NAME, points, batch.parents)
