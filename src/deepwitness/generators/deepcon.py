"""DeepCon's generator (Zhou et al., 2021): an open contribution and a failure, together."""

from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np
import torch

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.registry import require_parameter
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.ascent import BACKWARD, gradient_of, nudge
from deepwitness.generators.parts.steps import Steps
from deepwitness.generators.parts.targets import Targets, open_ledgers

NAME = "deepcon"
MOST_ROWS = 32


@GENERATORS.register(NAME)
def deepcon(
    setting: Setting, *, weight: float = 0.1, step: float = 0.1, steps: int = 10
) -> Generator:
    """From each seed in turn, gradient ascent on one open requirement, plus `weight` times the
    oracle's margin. It was made for `ncc`."""
    require_parameter(step > 0, f"{NAME}:step", "above 0", step)
    require_parameter(steps > 0, f"{NAME}:steps", "above 0", steps)
    setting.require_gradients()
    setting.require_goals()

    def loop(search: Search) -> Iterator[Proposal]:
        corpus, size = search.corpus, min(search.model.batch_size, MOST_ROWS)
        fresh = cycle(corpus.seed_tests)
        while coverages := open_ledgers(search):
            targets = Targets.draw(search, coverages, np.array([*islice(fresh, size)]))
            seeds, points, made = (
                corpus.seed_of[targets.parents],
                corpus.points(targets.parents),
                [],
            )
            box = search.region.box(seeds)
            for _ in range(steps):
                with torch.enable_grad():
                    trace = search.model.run_for_gradients(
                        current := points.clone().requires_grad_()
                    )
                    gain = weight * search.oracle.margin(trace, seeds) - targets.shortfall(
                        trace, np.arange(size)
                    )
                    gradient = gradient_of(gain, current)
                search.budget.spend(BACKWARD * search.model.cost().of(size))
                made.append(box.snap(points := nudge(box, points, gradient, step)))
                if search.budget.expired:
                    break
            yield Proposal(NAME, torch.cat(made), np.tile(targets.parents, len(made)), weight > 0)

    return Steps(loop)
