"""A coverage-guided fuzzer in the manner of AFL, a batch at a time (ETSI TR 104 066, 4.2.1).

The `corpus` holds the stored tests, and a mutant's *parent* is the one that it is made from. A
mutant stays within the `box` of inputs that are allowed around its seed.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.masks import blocks
from deepwitness.core.arrays import Array
from deepwitness.core.box import per_row
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.generators import GENERATORS

NAME = "fuzz"
LEAST_ENERGY, MOST_ENERGY = 4, 64
"""The fewest and the most mutants that a chosen test gets. AFL calls that number its energy."""


@GENERATORS.register(NAME)
class Fuzzer:
    """Mutates stored tests. New and fruitful ones are chosen more often, and get more mutants."""

    def __init__(self, setting: Setting) -> None:
        setting.require(setting.criteria, "coverage to guide it")
        self._turns, self._kept = np.zeros(0), np.zeros(0)
        """For each stored test, how often it was mutated and how many of its mutants were kept."""
        self._last: Proposal | None = None

    def propose(self, search: Search) -> Proposal | None:
        corpus, size = search.corpus, search.model.batch_size
        padding = 0, len(corpus) - len(self._turns)
        self._turns, self._kept = np.pad(self._turns, padding), np.pad(self._kept, padding)
        if self._last is not None:
            np.add.at(self._kept, self._last.parents[self._last.kept >= 0], 1)
        yields = (1 + self._kept) / (1 + self._turns)
        # Later tests took more to reach, so more is likely to lie behind them.
        weights = yields * (1 + 9 * np.linspace(0, 1, len(corpus)) ** 4)
        chosen = search.rng.choice(len(corpus), size // LEAST_ENERGY + 1, p=weights / weights.sum())
        energy = (LEAST_ENERGY * 2 * yields[chosen]).clip(LEAST_ENERGY, MOST_ENERGY)
        parents = chosen.repeat(energy.astype(np.int64))[:size]
        self._turns[np.unique(parents)] += 1
        self._last = Proposal(NAME, _mutants(search, parents), parents, effort=1)
        return self._last


def _mutants(search: Search, parents: Array) -> Tensor:
    """Give a part of each parent, from one feature to all, values from one of six sources."""
    corpus, rng, count = search.corpus, search.rng, len(parents)
    points, seeds = corpus.points(parents), corpus.seed_of[parents]
    box = search.region.box(seeds)
    others = rng.integers(len(corpus), size=count)
    borrowed = search.region.box(corpus.seed_of[others]).position(corpus.points(others))
    noise = search.normal(*points.shape) * per_row(0.003 ** search.random(count), points)
    # The sources: a corner, one side, uniform values, another test, a small step, and the seed.
    sources = [
        box.random_corners(rng),
        torch.where(per_row(search.random(count) < 0.5, points), box.lower, box.upper),
        torch.lerp(box.lower, box.upper, search.random(*points.shape)),
        torch.lerp(box.lower, box.upper, borrowed),
        points + noise * box.width,
        search.region.centres[seeds],
    ]
    kinds = rng.choice(len(sources), count, p=[0.2, 0.2, 0.2, 0.1, 0.25, 0.05])
    values = torch.stack(sources)[kinds, np.arange(count)]
    changed = blocks(tuple(points.shape), (0.5 / points[0].numel()) ** rng.random(count), rng)
    return box.project(torch.where(search.tensor(changed), values, points))
