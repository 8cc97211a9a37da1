"""The default generator: each step goes to the method that has lately found most for its work."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.region import Ball
from deepwitness.generators import GENERATORS
from deepwitness.generators.concolic_lp import ConcolicLp
from deepwitness.generators.deepxplore import Explorer
from deepwitness.generators.fuzz import Fuzzer
from deepwitness.generators.parts.blind_search import BlindSearch
from deepwitness.generators.parts.conjunctions import Conjunctions
from deepwitness.generators.parts.editing import edit_each
from deepwitness.generators.parts.failure_search import FailureSearch
from deepwitness.generators.parts.guidance import is_guided
from deepwitness.generators.parts.on_path import MOST_ROWS, in_a_box, solvable_layers
from deepwitness.generators.parts.packed import PackedPaths
from deepwitness.generators.parts.persistence import persist_while_open
from deepwitness.generators.parts.pivots import PivotPairs
from deepwitness.generators.parts.steps import Steps
from deepwitness.generators.parts.sweep import relations_of, sweep_unbroken
from deepwitness.generators.parts.windows import Windows
from deepwitness.generators.sampling import BlockCorners, RandomCorners
from deepwitness.graph.fields import receptive_field
from deepwitness.models.graph_model import GraphModel
from deepwitness.regions.edits.region import Edited

LEAST_SHARE, MOST_SHARE = 0.25, 0.85
"""Of the work, for the failure search, for as long as it has something to try."""
COVERAGE_WEIGHT = 5
"""One percent more coverage is taken to be worth so many percent more distinct failures."""


@dataclass
class Rung:
    """One method, with what its last step found and the work that took, in passes.

    While a method finds nothing its work piles up. So when none pays, they share the budget in
    proportion to their `hope`.
    """

    generator: Generator
    hope: float
    work: float
    gain: int = 0

    @property
    def promise(self) -> float:
        return (self.gain + self.hope) / self.work


class Ladder:
    """Methods that are after the same thing, of which `found` counts how much there is."""

    def __init__(self, rungs: Iterator[Rung], found: Callable[[Search], int]) -> None:
        self._rungs, self._found = list(rungs), found
        self._last: tuple[Rung, int, float] | None = None
        """Whose turn it was, and what was found and spent before."""
        self.work = 0.0
        self._recent = 0.0, 0.0
        """The gain and work of its steps, of which the older count less."""

    def propose(self, search: Search) -> Proposal | None:
        self.settle(search)
        before = self._found(search), search.budget.work
        for rung in sorted(self._rungs, key=lambda rung: -rung.promise):
            if (proposal := rung.generator.propose(search)) is not None:
                self._last = (rung, *before)
                return proposal
        return None

    def settle(self, search: Search) -> None:
        """Credit the last step with what the campaign has since made of its proposal."""
        if self._last is not None:
            (rung, found, spent), self._last = self._last, None
            rung.gain, work = self._found(search) - found, search.budget.work - spent
            passes = max(work / search.model.cost().per_input, 1e-3)
            rung.work = passes if rung.gain else rung.work + passes
            self.work += work
            self._recent = 0.8 * self._recent[0] + rung.gain, 0.8 * self._recent[1] + work

    def growth(self, search: Search) -> float:
        """By what share its finds have lately grown, for each unit of work."""
        gain, work = self._recent
        return gain / max(self._found(search), 1) / work if work else math.inf


@GENERATORS.register("auto")
class Auto:
    """Sampling, fuzzing and concolic search, beside the failure search, each as it pays."""

    def __init__(self, setting: Setting) -> None:
        self._covering = Ladder(_covering(setting), lambda search: search.frontier.closed)
        self._failing = Ladder(_failing(setting), lambda search: len(search.corpus.failures))

    def propose(self, search: Search) -> Proposal | None:
        ladders = [self._failing, self._covering]
        for ladder in ladders:
            ladder.settle(search)
        pays = self._failing.growth(search) > COVERAGE_WEIGHT * self._covering.growth(search)
        if not search.frontier.has_open:
            ladders.pop()
        elif self._failing.work > (MOST_SHARE if pays else LEAST_SHARE) * search.budget.work:
            ladders.reverse()
        return next(filter(None, (ladder.propose(search) for ladder in ladders)), None)


@GENERATORS.register("concolic")
def concolic(setting: Setting) -> Generator:
    """Concolic search alone: follow a stored test's path to an open goal, in any norm."""
    setting.require_gradients()
    setting.require_goals()
    return Ladder(_concolic(setting), lambda search: search.frontier.closed)


def _covering(setting: Setting) -> Iterator[Rung]:
    """Cheapest first. A rung gets its turn when no other yields `hope / work` finds per pass."""
    yield Rung(BlockCorners(), hope=0.1, work=0.001)
    yield Rung(RandomCorners(setting), hope=0.1, work=0.01)
    if setting.criteria:
        # With few parameters, or no goals, there is little for a path to follow.
        guided = setting.gradients and isinstance(setting.region, Ball)
        guided &= all(criterion.has_goals for criterion in setting.criteria)
        yield Rung(Fuzzer(setting), hope=0.02 if guided else 1, work=5 if guided else 0.1)
    if setting.gradients:
        yield from _concolic(setting)


def _concolic(setting: Setting) -> Iterator[Rung]:
    model = setting.model
    for layer in range(len(model.layers)):
        field = None
        if isinstance(model, GraphModel) and model.neurons == "position":
            field = receptive_field(model.graph, model.sites[layer].node, model.sites[layer].turn)
        if field and field.window.size.prod() < math.prod(field.canvas[1:]) / 2:
            # Packed goals make fewer tests, but windows are far cheaper for the hard ones.
            yield Rung(PackedPaths(layer, field), hope=0.1, work=0.05)
            yield Rung(Windows(layer, field), hope=1, work=0.6)
        else:
            yield Rung(PackedPaths(layer, field), hope=1, work=0.5)
    for index, criterion in enumerate(setting.criteria):
        for group in range(len(criterion.groups or {}) if criterion.has_pivots else 0):
            yield Rung(PivotPairs(index, group), hope=1, work=0.1 * (1 + group))
        if criterion.has_conjunctions:
            yield Rung(Conjunctions(index), hope=1, work=0.5)
    if isinstance(model, GraphModel) and in_a_box(setting) and (layers := solvable_layers(model)):
        yield Rung(ConcolicLp(model, layers, MOST_ROWS), hope=0.1, work=50)


def _failing(setting: Setting) -> Iterator[Rung]:
    if isinstance(setting.region, Edited):
        yield Rung(Steps(edit_each), hope=1000, work=0.1)
    if relations_of(setting) is not None:
        yield Rung(Steps(sweep_unbroken), hope=10, work=0.1)
    guided = is_guided(setting)
    if guided and setting.oracle.against:
        yield Rung(Steps(Explorer(rounds=4).loop), hope=10, work=0.1)
    if guided:
        yield Rung(FailureSearch(), hope=1, work=1)
    if not guided or setting.oracle.judges_nan:
        yield Rung(BlindSearch(), hope=1, work=1)
    if not guided and setting.criteria:
        yield Rung(Steps(persist_while_open), hope=1, work=2)
