"""The search for failures among edited texts."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from deepwitness.attacks.parts.editing import NAME, WIDTHS, failing_edit
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search
from deepwitness.regions.edits.region import Edited


def edit_each(search: Search) -> Iterator[Proposal]:
    """Take a step for each seed that has no failure yet."""
    for seed in np.flatnonzero(search.corpus.can_fail & ~search.corpus.broken()).tolist():
        yield edit(search, seed, len(WIDTHS))


def edit(search: Search, seed: int, passes: int) -> Proposal:
    """Edit one text greedily, in so many passes over its places."""
    region, finished_passes = search.region, 0
    assert isinstance(region, Edited)

    def ask(points: Tensor, _: bool) -> tuple[Array, Array]:
        if search.budget.expired:
            return np.zeros(0), np.zeros(0, dtype=bool)
        seeds = np.full(len(points), seed)
        margins = search.failure_margins(points, seeds)
        return margins, search.oracle.fails_clearly(margins, seeds).numpy()

    def after_pass() -> None:
        nonlocal finished_passes
        finished_passes += 1

    found = failing_edit(region, seed, ask, search.rng, passes, after_pass)
    point = region.centres[seed] if found is None else found
    parents = search.corpus.seed_tests[[seed]]
    return Proposal(NAME, point[None], parents, effort.MINIMUM * finished_passes)
