"""The first round of a search: the minimum of attack on every seed, before anything else."""

from collections.abc import Iterator

import numpy as np

from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.deepxplore import DeepXplore
from deepwitness.generators.parts.blind_search import climb
from deepwitness.generators.parts.failure_search import ascend_margin
from deepwitness.generators.parts.guidance import is_guided
from deepwitness.generators.parts.sweep import COARSE, FINE, relations_of, sweep
from deepwitness.generators.parts.text_edits import edit
from deepwitness.regions.edits.region import EditRegion


def first_round(search: Search, seeds: Array) -> Iterator[Proposal]:
    """Attack the seeds a batch at a time. Each proposal is judged before the next is made."""
    size = 1 if isinstance(search.region, EditRegion) else search.model.batch_size
    for batch in np.split(seeds, range(size, len(seeds), size)):
        if search.budget.expired:
            return
        yield from _attack(search, batch)


def _attack(search: Search, seeds: Array) -> Iterator[Proposal]:
    if isinstance(search.region, EditRegion):
        yield edit(search, int(seeds[0]), passes=1)
        return
    if (relations := relations_of(search)) is not None:
        yield sweep(search, seeds, FINE if len(relations.spans) == 1 else COARSE)
        return
    if is_guided(search) and not search.oracle.judges_nan:
        if search.oracle.against:
            proposal = DeepXplore().attempt(search, seeds)
        else:
            starts = search.region.centres[seeds]
            proposal = ascend_margin(search, seeds, starts, effort.GRADIENT_STEPS)
        yield proposal
        # What is left had no gradient to follow.
        seeds = seeds[(proposal.effort < effort.MINIMUM) & ~search.corpus.broken()[seeds]]
    if len(seeds):
        yield from climb(search, seeds, effort.MINIMUM, effort.MINIMUM)
