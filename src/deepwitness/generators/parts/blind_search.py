"""A search for failures without gradients, which keeps each random change that helps."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import Box, per_row
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.masks import blocks

NAME = "blind-search"
ROUNDS = 6
"""Each seed gets this many attempts. After its first failure, one more is enough."""
STEPS = 40
"""The first attempt takes so many steps, and each further one twice as many."""
MOST_STEPS = 640
MOST_ROWS = 64
INTERIOR = 0.2
"""This share of the steps draws values between the bounds, since a tree's leaf may lie there."""
ONE_SIDED = 0.6
"""In a picture or a series, this share of the steps takes a whole block to the same bound, since
deep layers average independent noise away."""


class BlindSearch:
    """Climbs the oracle's margin. With labels alone that is flat, and this is a random walk."""

    def __init__(self) -> None:
        self._attempts = np.zeros(0, dtype=np.int64)

    def propose(self, search: Search) -> Proposal | None:
        corpus = search.corpus
        if not len(self._attempts):
            self._attempts = np.zeros(len(corpus.expected), dtype=np.int64)
        broken = corpus.broken()
        waiting = np.flatnonzero(corpus.can_fail & (self._attempts < np.where(broken, 2, ROUNDS)))
        if not len(waiting):
            return None
        capacity = min(search.model.batch_size, MOST_ROWS)
        order = np.argsort(self._attempts[waiting] + ROUNDS * broken[waiting], kind="stable")
        chosen = waiting[order[:capacity]]
        steps = min(STEPS << int(np.median(self._attempts[chosen])), MOST_STEPS)
        self._attempts[chosen] += 1
        seeds = np.resize(chosen, capacity)
        return next(climb(search, seeds, steps, steps), Proposal.empty(NAME))


def climb(search: Search, seeds: Array, steps: int, propose_every: int) -> Iterator[Proposal]:
    """Climb from each seed for so many `steps`, and propose the best points at intervals."""
    box, rng, parents = search.region.box(seeds), search.rng, search.corpus.seed_tests[seeds]
    best, margin = search.corpus.points(parents), np.full(len(seeds), -np.inf)
    tries = np.zeros(len(seeds))
    for step in range(steps):
        rows = np.flatnonzero(~search.oracle.fails_clearly(margin, seeds).numpy())
        if not len(rows) or search.budget.expired:
            break
        unbroken = box[rows]
        values = _new_values(unbroken, rng)
        # The changed part shrinks from the whole input to 1 % of it.
        changed = blocks(tuple(values.shape), 0.01 ** (step / steps), rng)
        points = unbroken.project(torch.where(changed, values, best[rows]))
        new_margins = search.failure_margins(points, seeds[rows])
        better = np.flatnonzero(new_margins >= margin[rows])
        best[rows[better]], margin[rows[better]] = points[better], new_margins[better]
        tries[rows] += 1
        if (step + 1) % propose_every == 0:
            yield Proposal(NAME, best.clone(), parents, tries)
            tries = np.zeros(len(seeds))
    if tries.any():
        yield Proposal(NAME, best, parents, tries)


def _new_values(box: Box, rng: np.random.Generator) -> Tensor:
    choice, shape = rng.random(), box.lower.shape
    if choice < INTERIOR:
        return box.uniform(rng)
    if len(shape) == 2 or choice > INTERIOR + ONE_SIDED:
        return box.random_corners(rng)
    sides = torch.from_numpy(rng.random(len(box.lower)) < 0.5)
    return box.corners(per_row(sides, box.lower).expand(shape), rng)
