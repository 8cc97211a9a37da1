"""Attacks with random restarts, for the seeds that still have neither a failure nor a proof."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.deepxplore import DeepXplore
from deepwitness.generators.parts.blind_search import MOST_ROWS, climb
from deepwitness.generators.parts.failure_search import STEPS, ascend_margin, likeliest_outcomes
from deepwitness.generators.parts.guidance import is_guided
from deepwitness.generators.parts.sweep import relations_of

STARTS = 4
"""Where a batch has room, each seed is attacked from so many starts at once."""
PROPOSE_EVERY = 40
"""So many steps of hill climbing count as one step of the search."""
SHORTEST_CLIMB, LONGEST_CLIMB = 320, 5120
FEW_SWITCHES = 3
"""The earlier searches have tried every combination of so many relations that are on or off."""


def attack_while_open(search: Search) -> Iterator[Proposal]:
    """Attack the seeds without a failure for as long as some requirement is open.

    Without gradients failures take long to find, so that search must not wait for full coverage.
    """
    corpus = search.corpus
    for proposal in attack_with_restarts(search, lambda: corpus.can_fail & ~corpus.broken()):
        yield proposal
        if not search.frontier.has_open:
            return


def attack_with_restarts(search: Search, undecided: Callable[[], Array]) -> Iterator[Proposal]:
    """Attack the `undecided` seeds from new starts, in ever longer rounds, while there are any."""
    relations = relations_of(search)
    if relations and len(relations.switches) == len(relations.limits[0]) <= FEW_SWITCHES:
        return
    size = min(search.model.batch_size, MOST_ROWS)
    for round_ in itertools.count():
        seeds, tried = np.flatnonzero(undecided()), False
        for batch in np.split(seeds, range(size, len(seeds), size)):
            # A region of one point has nothing more to try.
            batch = batch[search.region.box(batch).width.flatten(1).any(1).numpy()]
            if len(batch):
                tried = True
                starts = np.resize(batch, min(size, STARTS * len(batch)))
                yield from _attack(search, starts, round_, undecided)
        if not tried:
            return


def _attack(
    search: Search, seeds: Array, round_: int, undecided: Callable[[], Array]
) -> Iterator[Proposal]:
    guided = is_guided(search)
    if guided:
        starts = search.region.sample(seeds, search.rng)
        if search.oracle.against:
            yield DeepXplore().attempt(search, seeds, starts)
        outcomes = likeliest_outcomes(search, seeds)
        ranks = search.rng.integers(min(round_ + 1, outcomes.shape[1]), size=len(seeds))
        targets = outcomes[np.arange(len(seeds)), ranks]
        yield ascend_margin(search, seeds, starts, STEPS * min(round_ + 2, 8), targets)
    # Gradients can mislead, so some rounds do without them.
    if (not guided or round_ % 4 == 0) and len(seeds := seeds[undecided()[seeds]]):
        doublings = round_ // 4 if guided else round_
        steps = min(SHORTEST_CLIMB * 2**doublings, LONGEST_CLIMB)
        yield from climb(search, seeds, steps, PROPOSE_EVERY)
