"""Says when a search for failures is guided by scores in bfloat16.

They decide nothing: the judge runs each proposal in float32, and the original model confirms it.
"""

from dataclasses import replace

import numpy as np

from deepwitness.attacks.parts.rough_scores import SHARE_OF_WORK, RoughScores
from deepwitness.core.budget import round_size
from deepwitness.core.effort import MINIMUM
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.loops import in_batches
from deepwitness.oracles.robustness import Robustness

LEAST_WORK = 2e9
"""Below this many multiply-adds for a pass over all seeds, a second graph is not worth its
set-up."""


def rough_scores_for(search: Search) -> RoughScores | None:
    """Return the rough scores, or None if they would be slower or too far off."""
    work = search.model.cost().per_input * len(search.corpus.expected)
    if type(search.oracle) is not Robustness or work < LEAST_WORK:
        return None
    first_seeds = np.arange(len(search.oracle.ties.first_scores))
    return RoughScores.of(search.model, [search.region.centres[first_seeds]])


def checked(search: Search, rough: RoughScores, proposal: Proposal) -> Proposal:
    """Return an attack's proposal without the effort at points whose rough scores are far off.

    The error is known only for the first seeds, and another seed's may have misled the attack.
    """
    effort = np.array(proposal.effort)
    for rows in in_batches(np.flatnonzero(effort >= MINIMUM), search.model.batch_size):
        search.budget.spend((1 + SHARE_OF_WORK) * search.model.cost().of(len(rows)))
        points = proposal.points[np.resize(rows, round_size(len(rows)))]
        effort[rows[~rough.are_close_at(points)[: len(rows)]]] = 0
    return replace(proposal, effort=effort)
