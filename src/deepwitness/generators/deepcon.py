"""DeepCon's generator (Zhou et al., 2021), which seeks coverage and a failure together.

The oracle's *margin* is positive where an input fails. A row's *shortfall* is how far its neurons
are from meeting its requirement.
"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

import numpy as np
from torch import Tensor

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.trace import Trace
from deepwitness.generators import GENERATORS, require_positive
from deepwitness.generators.parts.ascent import trajectories
from deepwitness.generators.parts.goal_batch import GoalBatch, open_coverages
from deepwitness.generators.parts.loops import LoopGenerator

NAME = "deepcon"
MOST_ROWS = 32


@GENERATORS.register(NAME)
def deepcon(
    setting: Setting, *, weight: float = 0.1, step: float = 0.1, steps: int = 10
) -> Generator:
    """From each seed in turn, gradient ascent on one open requirement, plus `weight` times the
    oracle's margin. It was made for `ncc`."""
    require_positive(NAME, step=step, steps=steps)
    setting.require_gradients()
    setting.require_fixed_labels()
    setting.require_goals()

    def gain(search: Search, batch: GoalBatch, trace: Trace) -> Tensor:
        margin = search.oracle.margin(trace, search.corpus.seed_of[batch.parents])
        return weight * margin - batch.shortfall(trace, np.arange(len(trace)))

    def loop(search: Search) -> Iterator[Proposal]:
        seed_tests, size = cycle(search.corpus.seed_tests), min(search.model.batch_size, MOST_ROWS)
        while coverages := open_coverages(search):
            batch = GoalBatch.draw(search, coverages, np.array([*islice(seed_tests, size)]))
            objective = partial(gain, search, batch)
            points, parents = trajectories(search, batch.parents, objective, step, steps)
            yield Proposal(NAME, points, parents, effort=int(weight > 0))

    return LoopGenerator(loop)
