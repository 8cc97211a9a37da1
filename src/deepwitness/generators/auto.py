"""The default generator: each step goes to the method that has lately found most for its work.

The choice is a multi-armed bandit. One bandit holds the methods that raise coverage, and another
those that look for failures. A *goal* is a requirement stated as inequalities on neurons, and the
search's `frontier` tracks which are open.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.region import Ball
from deepwitness.generators import GENERATORS
from deepwitness.generators.concolic_lp import ConcolicLp
from deepwitness.generators.deepxplore import DeepXplore
from deepwitness.generators.fuzz import Fuzzer
from deepwitness.generators.parts.attack_schedule import (
    attack_blindly,
    attack_each_rival,
    attack_while_open,
)
from deepwitness.generators.parts.conjunctions import Conjunctions
from deepwitness.generators.parts.guidance import is_guided
from deepwitness.generators.parts.loops import LoopGenerator
from deepwitness.generators.parts.mildest import refine
from deepwitness.generators.parts.packed_paths import PackedPaths
from deepwitness.generators.parts.path_lps import MOST_ROWS, is_linf_ball, solvable_layers
from deepwitness.generators.parts.pivots import PivotPairs
from deepwitness.generators.parts.sweep import relations_of, sweep_unbroken
from deepwitness.generators.parts.text_edits import edit_each
from deepwitness.generators.parts.tiles import Tiles, can_tile
from deepwitness.generators.parts.tours import can_tour, tour_broken_seeds
from deepwitness.generators.parts.windows import Windows
from deepwitness.generators.sampling import BlockCorners, RandomCorners
from deepwitness.graph.fields import receptive_field
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.regions.conditions import ConditionRegion
from deepwitness.regions.edits.region import EditRegion

LEAST_SHARE, MOST_SHARE = 0.25, 0.85
"""The search for failures gets between these shares of the work, while it has anything to try."""
COVERAGE_WEIGHT = 5
"""One percent more coverage is taken to be worth this many percent more distinct failures."""
DECAY = 0.8
"""With each step, the earlier steps' weight in a bandit's recent growth falls by this factor."""


@dataclass
class Arm:
    """One method that the bandit can choose.

    While a method finds nothing its work piles up. So when none finds anything, they share the
    budget in proportion to their priors.
    """

    generator: Generator
    prior: float
    """The reward that the method is credited with, on top of what it has earned."""
    work: float
    """The forward passes that it has spent since before its last reward. At first, an estimate."""
    reward: int = 0
    """What its last step found."""
    left: int = 1
    """How much was left to find before that step."""

    def priority(self, left: int) -> float:
        """Return the expected reward per pass. A step is taken to find the same share of what is
        `left` as the last one did."""
        return (self.reward * min(left / self.left, 1) + self.prior) / self.work


class Bandit:
    """A greedy bandit over methods with one aim.

    A reward is the number of requirements that a step covered if the bandit `covers`, and else that
    of its new distinct failures.
    """

    def __init__(self, arms: Iterator[Arm], covers: bool) -> None:
        self._arms, self._covers = list(arms), covers
        self._last: tuple[Arm, int, float] | None = None
        """The arm of the last step, with the count of results and the work before that step."""
        self.work = 0.0
        self._recent_reward = self._recent_work = 0.0

    def propose(self, search: Search) -> Proposal | None:
        self.credit_last_step(search)
        results, work = self._count_results(search), search.budget.search_work
        left = 1 + int(search.frontier.open.sum()) if self._covers else 1
        for arm in sorted(self._arms, key=lambda arm: -arm.priority(left)):
            if (proposal := arm.generator.propose(search)) is not None:
                self._last, arm.left = (arm, results, work), left
                return proposal
        return None

    def credit_last_step(self, search: Search) -> None:
        """Reward the last arm, now that its proposal has been judged."""
        if self._last is None:
            return
        arm, results_before, work_before = self._last
        self._last = None
        arm.reward = self._count_results(search) - results_before
        work = search.budget.search_work - work_before
        passes = max(work / search.model.cost().per_input, 1e-3)
        arm.work = passes if arm.reward else arm.work + passes
        self.work += work
        self._recent_reward = DECAY * self._recent_reward + arm.reward
        self._recent_work = DECAY * self._recent_work + work

    def growth(self, search: Search) -> float:
        """Return the share by which the results have lately grown, per unit of work."""
        if not self._recent_work:
            return math.inf
        return self._recent_reward / max(self._count_results(search), 1) / self._recent_work

    def _count_results(self, search: Search) -> int:
        return search.frontier.covered if self._covers else len(search.corpus.failures)


@GENERATORS.register("auto")
class Auto:
    """Combines sampling, fuzzing, concolic search and attacks, and favours what finds most."""

    def __init__(self, setting: Setting) -> None:
        self._covering = Bandit(_coverage_arms(setting), covers=True)
        self._failing = Bandit(_failure_arms(setting), covers=False)

    def propose(self, search: Search) -> Proposal | None:
        failing, covering = self._failing, self._covering
        failing.credit_last_step(search)
        covering.credit_last_step(search)
        if not search.frontier.has_open:
            return failing.propose(search)
        allowed = LEAST_SHARE * search.budget.search_work
        if failing.growth(search) > COVERAGE_WEIGHT * covering.growth(search):
            allowed = max(allowed, MOST_SHARE * (failing.work + covering.work))
        if failing.work >= allowed:
            return covering.propose(search) or failing.propose(search)
        return failing.propose(search) or covering.propose(search)


@GENERATORS.register("concolic")
def concolic(setting: Setting) -> Generator:
    """Concolic search alone: follow a stored test's path to an open goal, in any norm."""
    setting.require_gradients()
    setting.require_goals()
    return Bandit(_concolic_arms(setting), covers=True)


def _coverage_arms(setting: Setting) -> Iterator[Arm]:
    """Yield the cheapest first. An arm gets a turn when no other earns `prior / work` per pass."""
    # With few parameters, or no goals, there is little for a path to follow.
    guided = setting.gradients and isinstance(setting.region, Ball)
    guided &= all(criterion.has_goals for criterion in setting.criteria)
    yield Arm(BlockCorners(), prior=0.1, work=0.001)
    # What the blocks leave, random corners cover with many more tests than an ascent needs.
    yield Arm(RandomCorners(setting), prior=0.1, work=0.1 if guided and setting.criteria else 0.01)
    if setting.criteria:
        yield Arm(Fuzzer(setting), prior=0.02 if guided else 1, work=5 if guided else 0.1)
    if setting.gradients:
        yield from _concolic_arms(setting)


def _concolic_arms(setting: Setting) -> Iterator[Arm]:
    model = setting.model
    for layer in range(len(model.layers)):
        field = None
        if isinstance(model, GraphModel) and model.neurons == "position":
            field = receptive_field(model.graph, model.sites[layer].node, model.sites[layer].turn)
        if field and field.window.size.prod() < math.prod(field.canvas[1:]) / 2:
            if can_tile(setting):
                # The deeper layers go first, since their tests cover much of the earlier ones.
                yield Arm(Tiles(layer, field), prior=1, work=0.05 / (1 + layer))
            # Packed goals make fewer tests, but windows are far cheaper for the hard ones.
            yield Arm(PackedPaths(layer, field), prior=0.1, work=0.05)
            yield Arm(Windows(layer, field), prior=1, work=0.6)
        else:
            yield Arm(PackedPaths(layer, field), prior=1, work=0.5)
    for index, criterion in enumerate(setting.criteria):
        for group in range(len(criterion.groups or {}) if criterion.has_pivots else 0):
            yield Arm(PivotPairs(index, group), prior=1, work=0.1 * (1 + group))
        if criterion.has_conjunctions:
            yield Arm(Conjunctions(index), prior=1, work=0.5)
    layers = solvable_layers(model) if is_linf_ball(setting) else []
    if isinstance(model, GraphModel) and layers:
        yield Arm(ConcolicLp(model, layers, MOST_ROWS), prior=0.1, work=50)


def _failure_arms(setting: Setting) -> Iterator[Arm]:
    if isinstance(setting.region, ConditionRegion):
        yield Arm(LoopGenerator(refine), prior=1, work=1)
        return
    if isinstance(setting.region, EditRegion):
        yield Arm(LoopGenerator(edit_each), prior=1000, work=0.1)
    if relations_of(setting) is not None:
        # A fine sweep takes hundreds of passes for each seed, so it waits until the others stall.
        yield Arm(LoopGenerator(sweep_unbroken), prior=1, work=1000)
    guided = is_guided(setting)
    if guided and setting.oracle.against:
        yield Arm(LoopGenerator(DeepXplore(rounds=4).loop), prior=10, work=0.1)
    if can_tour(setting):
        yield Arm(LoopGenerator(tour_broken_seeds), prior=10, work=1)
    if guided:
        # A targeted attack costs several times as much for each failure as a tour does.
        work = 50 if can_tour(setting) else 1
        yield Arm(LoopGenerator(attack_each_rival), prior=1, work=work)
    if not guided or setting.oracle.judges_nan:
        yield Arm(LoopGenerator(attack_blindly), prior=1, work=1)
    if not guided and setting.criteria:
        yield Arm(LoopGenerator(attack_while_open), prior=1, work=2)
