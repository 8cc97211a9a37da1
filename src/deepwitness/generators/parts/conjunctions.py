"""Path-following for requirements that take several inequalities at once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import per_row
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.ascent import ascend
from deepwitness.generators.parts.targets import Targets

NAME = "conjunctions"
MOST_GOALS = 32
STEPS = 16
SHAKE = 0.1
"""A start moves up to this share of the way to a random corner. At its own partner, or on a blank
background, a goal may have no slope."""


@dataclass(frozen=True)
class Conjunctions:
    """Pursues random open requirements, each in an input of its own."""

    criterion: int

    def propose(self, search: Search) -> Proposal | None:
        coverage, model = search.frontier.coverages[self.criterion], search.model
        if not coverage.has_open:
            return None
        targets = Targets.ranked(search, coverage, min(model.batch_size, MOST_GOALS))

        def objective(points: Tensor, rows: Array) -> tuple[Tensor, Tensor]:
            shortfall = targets.shortfall(model.run_for_gradients(points), rows)
            return -shortfall, shortfall == 0

        starts = search.corpus.points(targets.parents)
        box = search.region.box(search.corpus.seed_of[targets.parents])
        shares = per_row(SHAKE * search.random(len(starts)), starts)
        starts = torch.lerp(starts, box.random_corners(search.rng), shares)
        points, _ = ascend(objective, starts, box, STEPS, model.cost(), search.budget)
        return Proposal(NAME, points, targets.parents)
