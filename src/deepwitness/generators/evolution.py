"""Differential evolution (Storn and Price, 1997) on the oracle's margin.

The oracle's *margin* is positive where an input fails. It is each member's fitness.
"""

from collections.abc import Iterator

import numpy as np
import torch

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.loops import LoopGenerator, seed_turns

NAME = "evolution"


@GENERATORS.register(NAME)
def evolution(
    setting: Setting,
    *,
    population: int = 32,
    generations: int = 20,
    scale: float = 0.5,
    crossover: float = 0.7,
) -> Generator:
    """Differential evolution, of the kind rand/1/bin, with a population for each seed. A seed's
    later turns start afresh, and take more `generations`."""
    require_parameter(population >= 4, f"{NAME}:population", "at least 4", population)
    require_parameter(generations > 0, f"{NAME}:generations", "above 0", generations)
    require_parameter(0 < scale <= 2, f"{NAME}:scale", "above 0 and at most 2", scale)
    require_parameter(0 <= crossover <= 1, f"{NAME}:crossover", "from 0 to 1", crossover)

    def loop(search: Search) -> Iterator[Proposal]:
        room = search.model.batch_size // population
        groups = max(min(room, int(search.corpus.can_fail.sum())), 1)
        for chosen, turn in seed_turns(search, groups):
            seeds = chosen.repeat(population)
            box, rows = search.region.box(seeds), np.arange(len(seeds))
            members = search.region.sample(seeds, search.rng)
            margins = search.failure_margins(members, seeds)
            tries = 1
            for _ in range(generations * (1 + turn)):
                broken = search.oracle.fails_clearly(margins, seeds).view(groups, -1).any(1)
                if broken.all() or search.budget.expired:
                    break
                # Three others of the same population, all different.
                shifts = 1 + search.rng.random((len(rows), population - 1)).argpartition(2)[:, :3].T
                base, plus, minus = members[rows - rows % population + (rows + shifts) % population]
                crossed = search.random(*members.shape) < crossover
                always_crossed = search.rng.integers(base[0].numel(), size=len(rows))
                crossed.view(len(rows), -1)[rows, always_crossed] = True
                trials = box.project(torch.where(crossed, base + scale * (plus - minus), members))
                trial_margins = search.failure_margins(trials, seeds)
                tries += 1
                better = np.flatnonzero(trial_margins >= margins)
                members[better], margins[better] = trials[better], trial_margins[better]
            yield Proposal(NAME, members, search.corpus.seed_tests[seeds], effort=tries)

    return LoopGenerator(loop)
