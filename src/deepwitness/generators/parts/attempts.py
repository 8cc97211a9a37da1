"""Runs the attacks of `deepwitness.attacks` within a search, under any oracle and in any region.

An *attempt* is one row of an attack's trial: a seed, and perhaps an outcome to drive it towards. A
seed may have several attempts in one trial. A *trial* runs one attack on a batch. The oracle's
*margin* is positive where an input fails.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks import ATTACKS
from deepwitness.attacks.parts.failures import NearestPerSeed
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.rough_scores import SHARE_OF_WORK, RoughScores
from deepwitness.attacks.parts.space import Space
from deepwitness.attacks.parts.target import Target
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.budget import round_size
from deepwitness.core.generator import Proposal, Search
from deepwitness.core.region import Ball, Region
from deepwitness.core.task import LOWEST_SCORE
from deepwitness.core.trace import Trace
from deepwitness.generators.parts.ascent import GRADIENT_COST
from deepwitness.generators.parts.guidance import run_guided


def attempt(
    search: Search,
    attack: str,
    seeds: Array,
    outcomes: Array | None = None,
    leak: bool = True,
    rough: RoughScores | None = None,
) -> Proposal:
    """Run a registered attack, such as `apgd:steps=12`, from each seed towards its outcome.

    Without a `leak` of the gradient through inactive neurons, a step may be faster. With `rough`
    scores it is faster still, but an attempt that comes within their error of failing earns no
    effort, since only exact scores can settle it.
    """
    choice = ATTACKS.choose(attack)
    return run_trial(search, choice.name, choice.build, seeds, outcomes, leak, rough)


def run_trial(
    search: Search,
    name: str,
    attack: Callable[[Trial], None],
    seeds: Array,
    outcomes: Array | None = None,
    leak: bool = True,
    rough: RoughScores | None = None,
) -> Proposal:
    """Propose each attempt's failure, or else its point that came nearest to failing."""
    target = _OracleTarget(search, seeds, outcomes if search.oracle.has_targets else None)
    target.leak, target.rough = leak, rough
    try:
        attack(Trial(target, _space(search.region, seeds), np.arange(len(seeds))))
    except BaseException:
        # After Ctrl-C or an error no failure gets judged, so its seed must not count as robust.
        search.corpus.set_aside[seeds[target.best.distances < 0]] = True
        raise
    # An attack along gradients gets no credit for the steps at which they were zero.
    followed_gradients = target.had_gradient | target.had_zero_gradient
    effort = np.where(followed_gradients, target.effort, target.queries)
    if rough:
        effort[-target.best.distances > -rough.error] = 0
    return Proposal(name, target.best.values, search.corpus.seed_tests[seeds], effort)


class _OracleTarget(Target):
    """Shows an attack two outcomes: passing, which scores 0, and failing, which scores the oracle's
    margin. What the trial calls seeds are the numbers of the attempts."""

    rough: RoughScores | None = None

    def __init__(self, search: Search, seeds: Array, outcomes: Array | None) -> None:
        super().__init__(
            model=search.model,
            region=search.region,
            pictures=search.pictures,
            expected=search.corpus.expected[seeds],
            target_labels=None,
            scale=1.0,
            tie_margins=search.oracle.tie_margins(seeds),
            budget=search.budget,
            rng=search.rng,
            batch=lambda points, attempts: search.batch(points, seeds[attempts]),
        )
        self._search, self._seeds, self._outcomes = search, seeds, outcomes
        self.best = NearestPerSeed(len(seeds), search.region.centres)
        """Each attempt's point with the highest margin. Until one is tried, that is its seed."""
        self.best.values[:] = search.region.centres[seeds]
        self._is_doubtful = search.corpus.set_aside[seeds] & (not search.oracle.confirm_overrides)
        """Whether the judge has refused a failure of the seed, as it may where the search runs a
        copy of a quantised model. The attempt then goes on until the original fails too."""

    @property
    def batch_size(self) -> int:
        return (self.rough or self.model).batch_size

    def query(
        self,
        points: Tensor,
        attempts: Array,
        targets: Tensor | None,
        in_region: bool,
        for_damage: bool = False,
    ) -> tuple[OutcomeScores, Array]:
        np.add.at(self.queries, attempts, 1)
        margins = self._margins(points, attempts)
        points, seeds, ranks = points.detach(), self._seeds[attempts], -to_numpy(margins)
        surely = margins - self.rough.error if self.rough else margins
        failed = to_numpy(self._search.oracle.fails_clearly(surely, seeds))
        if len(rows := np.flatnonzero(failed & self._is_doubtful[attempts])):
            failed[rows] = self._confirm(points[rows], seeds[rows])
            ranks[failed] = -np.inf
        if in_region:
            self.best.offer(attempts, points, ranks)
        scores = torch.stack([torch.zeros_like(margins), margins], dim=1)
        passing = torch.zeros_like(margins, dtype=torch.int64)
        return OutcomeScores(scores, passing), failed

    def _confirm(self, points: Tensor, seeds: Array) -> Array:
        search = self._search
        search.budget.spend(search.model.cost().of(len(seeds)))
        oracle, keys = search.oracle_for(points, seeds)
        return oracle.confirm(search.region.render(points), keys).failed

    def _margins(self, points: Tensor, attempts: Array) -> Tensor:
        """Run points, in a batch of a size that runs fast, and return their finite margins."""
        search, count = self._search, len(attempts)
        if search.gradients and (padding := round_size(count) - count):
            points = torch.cat([points, points[:padding].detach()])
            attempts = np.concatenate([attempts, attempts[:padding]])
        seeds = self._seeds[attempts]
        if self.rough:
            passes = GRADIENT_COST if points.requires_grad else 1
            search.budget.spend(SHARE_OF_WORK * passes * search.model.cost().of(len(seeds)))
            trace = Trace([], self.rough(points))
        elif points.requires_grad:
            search.budget.spend(GRADIENT_COST * search.model.cost().of(len(seeds)))
            trace = run_guided(search, points, seeds, self.leak)
        else:
            trace = search.run(points, seeds)
        outcomes = None if self._outcomes is None else self._outcomes[attempts]
        margins = search.margins_of(trace, seeds, outcomes, points)[:count]
        return margins.nan_to_num(LOWEST_SCORE, -LOWEST_SCORE, LOWEST_SCORE)


def _space(region: Region, seeds: Array) -> Space:
    """Return the space of changes. Outside a ball, they change parameters such as an angle."""
    if isinstance(region, Ball):
        return Space.of(region, seeds)
    centres, allowed = region.centres[seeds], region.box(seeds)
    box = replace(allowed, lower=allowed.lower - centres, upper=allowed.upper - centres)
    return Space(centres, allowed, centres.new_ones(()), box, box, "linf", float(box.upper.max()))
