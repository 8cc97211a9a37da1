"""Decides which attacks a search runs to find failures, on which seeds, and for how long.

An *outcome* is a class, or in another task a way to pass or fail, such as a missed object. A seed's
*rivals* are the wrong outcomes that it scores highest. Each public function is a loop whose
proposals are judged before it goes on. A seed is *broken* once it has a failure. The *minimum of
attack* is the least that a seed must withstand to count as unbroken. A *blind* attack uses no
gradients.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from deepwitness.attacks.parts.job import trial_size
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.rough_scores import RoughScores
from deepwitness.core import effort
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.generator import Proposal, Search
from deepwitness.core.model import Access
from deepwitness.core.patches import PATCH
from deepwitness.core.region import Ball
from deepwitness.generators.deepxplore import DeepXplore
from deepwitness.generators.parts.attempts import attempt
from deepwitness.generators.parts.guidance import is_guided
from deepwitness.generators.parts.loops import in_batches, seed_turns
from deepwitness.generators.parts.mildest import SEEDS_PER_STEP, find_mildest
from deepwitness.generators.parts.rough_scores import checked, rough_scores_for
from deepwitness.generators.parts.sweep import COARSE, FINE, relations_of, sweep
from deepwitness.generators.parts.text_edits import edit
from deepwitness.regions.conditions import ConditionRegion
from deepwitness.regions.edits.region import EditRegion

MOST_ROWS = 64
"""After the first round, a batch has at most this many attempts."""
MOST_WORK_PER_STEP = 5e9
"""The first round attacks several batches together, up to this many multiply-adds for a pass."""
FIRST_ROUND_STEP = 1.4
"""Under L-infinity, the first round begins with steps of this many radii. In so few steps, that
breaks more seeds than one radius does."""
RIVALS = 9
"""A seed is driven towards at most this many rivals."""
RIVAL_ROUNDS = 4
"""Each rival gets this many attempts."""
RIVAL_STEPS = 12
"""The first attempt on a rival takes this many steps, and each later one this many more."""
BLIND_ROUNDS = 5
"""Each seed gets this many attempts without gradients."""
BLIND_STEPS = 40
"""The first attempt without gradients takes this many steps, and each later one twice as many."""
BROKEN_ROUNDS = 3
"""A seed that has a failure gets only this many such attempts, which may find other outcomes."""
LONGEST_GUIDED_RESTART = 8 * RIVAL_STEPS
"""The most steps of a restart with gradients."""
BLIND_PERIOD = 4
"""Where there are gradients, one round of restarts in this many also does without them."""
RESTARTS = 4
"""Where a batch has room, an undecided seed is attacked from this many starts at once."""
SHORTEST_RESTART, LONGEST_RESTART = 320, 5120
"""The number of steps of a restart without gradients."""
FEW_SWITCHES = 3
"""The earlier attacks have tried every combination of this many relations that are on or off."""


def first_round(search: Search, seeds: Array) -> Iterator[Proposal]:
    """Give each of these seeds the minimum of attack, a batch at a time."""
    rough = rough_scores_for(search)
    for batch in in_batches(seeds, _first_round_size(search, rough is not None)):
        if search.budget.expired:
            return
        yield from _minimum_of_attack(search, batch, rough)


def attack_each_rival(search: Search) -> Iterator[Proposal]:
    """Follow gradients from each seed to each of its rivals. Unbroken seeds come first."""
    corpus, rivals = search.corpus, _rival_count(search)
    attempts = np.zeros(len(corpus.expected), dtype=np.int64)
    ranked = np.zeros((len(attempts), rivals), dtype=np.int64)
    room = int(np.clip(search.model.batch_size // 2, 1, MOST_ROWS))
    while True:
        rounds = RIVAL_ROUNDS if search.frontier.has_open else 1
        waiting = np.flatnonzero(corpus.can_fail & (attempts < rounds * rivals))
        if not len(waiting := search.rng.permutation(waiting)):
            return
        # The seeds with the fewest attempts come first. A failure counts as a whole round of them.
        order = np.argsort((attempts + rivals * corpus.broken())[waiting], kind="stable")
        chosen = waiting[order[:room]]
        if len(unranked := chosen[attempts[chosen] == 0]):
            ranked[unranked] = _likeliest_rivals(search, unranked)
        # A seed's attempts go through its rivals in the order of their rank, round after round.
        each = min(room // len(chosen), rivals)
        round_numbers, ranks = np.divmod((attempts[chosen, None] + np.arange(each)).ravel(), rivals)
        attempts[chosen] += each
        seeds = chosen.repeat(each)
        outcomes = ranked[seeds, ranks]
        pairs = zip(seeds.tolist(), outcomes.tolist(), strict=True)
        is_new = [pair not in corpus.failures for pair in pairs]
        if any(is_new):
            round_ = int(np.median(round_numbers[is_new]))
            # Without targets, a seed's attempts differ only in their starts.
            random_start = round_ > 0 or not search.oracle.has_targets
            attack = _with_gradients(search, RIVAL_STEPS * (1 + round_), random_start)
            yield attempt(search, attack, seeds[is_new], outcomes[is_new])


def attack_blindly(search: Search) -> Iterator[Proposal]:
    """Attack each seed without gradients, in ever longer turns."""
    for seeds, turn in seed_turns(search, min(search.model.batch_size, MOST_ROWS), BLIND_ROUNDS):
        if turn < BROKEN_ROUNDS or len(seeds := seeds[~search.corpus.broken()[seeds]]):
            yield attempt(search, _without_gradients(search, BLIND_STEPS * 2**turn), seeds)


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
    if isinstance(search.region, ConditionRegion):
        return  # Every condition and every pair of them has been scanned.
    relations = relations_of(search)
    if relations and len(relations.switches) == len(relations.limits[0]) <= FEW_SWITCHES:
        return
    size = min(search.model.batch_size, MOST_ROWS)
    for round_ in itertools.count():
        tried = False
        for batch in in_batches(np.flatnonzero(undecided()), size):
            # A region of one point has nothing more to try.
            if len(batch := batch[to_numpy(search.region.box(batch).width.flatten(1).any(1))]):
                tried = True
                starts = np.resize(batch, min(size, RESTARTS * len(batch)))
                yield from _restart(search, starts, round_, undecided)
        if not tried:
            return


def _first_round_size(search: Search, is_large_job: bool) -> int:
    """Return how many seeds are attacked together."""
    size = search.model.batch_size
    if isinstance(search.region, EditRegion):
        return 1
    if isinstance(search.region, ConditionRegion):
        return min(size, SEEDS_PER_STEP)
    if not is_large_job:
        return size
    # Most seeds drop out after a few steps. Those that are left of several batches still fill one.
    affordable = int(MOST_WORK_PER_STEP / search.model.cost().per_input)
    return max(size, min(4 * size, affordable, trial_size(search.region.centres[0].numel())))


def _minimum_of_attack(
    search: Search, seeds: Array, rough: RoughScores | None
) -> Iterator[Proposal]:
    if isinstance(search.region, EditRegion):
        yield edit(search, int(seeds[0]), passes=1)
        return
    if isinstance(search.region, ConditionRegion):
        yield find_mildest(search, seeds)
        return
    if (relations := relations_of(search)) is not None:
        yield sweep(search, seeds, FINE if len(relations.spans) == 1 else COARSE)
        return
    if is_guided(search) and not search.oracle.judges_nan:
        attack = _with_gradients(search, effort.GRADIENT_STEPS)
        if isinstance(search.region, Ball) and search.region.norm == "linf":
            attack += f":step={FIRST_ROUND_STEP}"
        if rough:
            proposal = checked(search, rough, attempt(search, attack, seeds, rough=rough))
            yield proposal
            if not len(seeds := _still_unattacked(search, seeds, proposal)):
                return
        if search.oracle.against:
            proposal = DeepXplore().attempt(search, seeds)
        else:
            proposal = attempt(search, attack, seeds, leak=False)
        yield proposal
        seeds = _still_unattacked(search, seeds, proposal)  # These had no gradient to follow.
    if len(seeds):
        yield attempt(search, _without_gradients(search, effort.MINIMUM), seeds)


def _still_unattacked(search: Search, seeds: Array, proposal: Proposal) -> Array:
    """Return the seeds to which a judged proposal gave neither a failure nor the minimum."""
    return np.asarray(seeds[(proposal.effort < effort.MINIMUM) & ~search.corpus.broken()[seeds]])


def _restart(
    search: Search, seeds: Array, round_: int, undecided: Callable[[], Array]
) -> Iterator[Proposal]:
    guided, budget = is_guided(search), search.budget
    if guided:
        if search.oracle.against:
            yield DeepXplore().attempt(search, seeds, search.region.sample(seeds, search.rng))
        rivals = _likeliest_rivals(search, seeds)
        ranks = search.rng.integers(min(round_ + 1, rivals.shape[1]), size=len(seeds))
        steps = min(RIVAL_STEPS * (round_ + 2), LONGEST_GUIDED_RESTART)
        attack = _with_gradients(search, steps, random_start=True)
        yield attempt(search, attack, seeds, rivals[np.arange(len(seeds)), ranks])
    # Gradients can mislead, so some rounds do without them.
    period = BLIND_PERIOD if guided else 1
    if round_ % period == 0 and len(seeds := seeds[undecided()[seeds]]):
        steps = min(SHORTEST_RESTART * 2 ** (round_ // period), LONGEST_RESTART)
        # So long an attack counts as several steps of the search, and keeps to their limit.
        if budget.max_steps is not None:
            steps = min(steps, BLIND_STEPS * max(budget.max_steps - budget.steps, 1))
        proposal = attempt(search, _without_gradients(search, steps), seeds)
        budget.steps += max(int(np.max(proposal.effort)) - 1, 0) // BLIND_STEPS
        yield proposal


def _with_gradients(search: Search, steps: int, random_start: bool = False) -> str:
    method = "patch:places=1" if _is_patch(search) else "annealed-pgd"
    return f"{method}:steps={steps}:random_start={random_start}"


def _without_gradients(search: Search, steps: int) -> str:
    region, has_scores = search.region, Access.SCORES in search.model.access
    is_dense = isinstance(region, Ball) and region.norm in ("linf", "l2")
    method = "square" if is_dense and search.pictures and has_scores else "random-search"
    return f"{'patch-search' if _is_patch(search) else method}:steps={steps}"


def _is_patch(search: Search) -> bool:
    return isinstance(search.region, Ball) and search.region.norm == PATCH


def _rival_count(search: Search) -> int:
    return min(search.model.task.outcome_count(search.model.classes) - 1, RIVALS)


def _likeliest_rivals(search: Search, seeds: Array) -> Array:
    """Return each seed's wrong outcomes, shape (seeds, up to `RIVALS`), the highest first."""
    scores = search.run(search.region.centres[seeds], seeds).scores
    assert scores is not None
    outcomes = search.model.task.outcome_scores(scores, search.corpus.expected[seeds])
    return to_numpy(OutcomeScores(*outcomes).rivals(_rival_count(search)))
