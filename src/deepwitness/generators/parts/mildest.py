"""The search for each seed's mildest failing conditions, alone and combined.

A *ray* is a row of weights, one per severity, whose absolute values add up to 1. Its point at a
*total* has the severities `total * ray`, and the mildest failure is that with the least total.
Failure need not be monotonic, so rays are scanned upwards from 0, and only the step in which the
first failure lies is bisected. The oracle's *margin* is positive where an input fails.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np

from deepwitness.conditions.condition import MOST_SEVERE
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search
from deepwitness.generators.parts.loops import in_batches
from deepwitness.regions.conditions import MOST_COMBINED, ConditionRegion

NAME = "mildest"
RESOLUTION = 1 / 64
"""Every severity that is tried is a multiple of this."""
COARSEST_STEP, FINEST_STEP = 1 / 2, 1 / 16
"""A scan's step lies between these. The fewer rays there are, the finer it is."""
MIXES = ((1, 1), (2, 1), (1, 2))
"""Two conditions are combined in these proportions."""
PAIRS_PER_TURN = 8
SEEDS_PER_STEP = 16
"""This keeps one step short enough for other methods to get their turn."""

Queries: TypeAlias = Generator[Array, tuple[Array, Array], None]
"""Yields severities, shape (points, axes), and is sent each point's margin and whether it fails."""


@dataclass
class _SeedSearch:
    """The search around one seed. Its methods are run by `_run`, which batches many seeds."""

    limit: float
    """Only a total below this is of interest, since the seed has a failure there."""
    failure: Array | None = None
    nearest_miss: Array | None = None
    """The passing severities with the highest margin."""
    highest_margin: float = -math.inf
    harm: Array = field(default_factory=lambda: np.zeros(0))
    """The highest margin on each ray of the last scan."""

    def scan(self, rays: Array, step: float | None = None) -> Queries:
        """Go up all rays together, until one fails or all have ended."""
        step, ends = step or _step(len(rays)), MOST_SEVERE / np.abs(rays).max(1)
        self.harm, passed = np.full(len(rays), -math.inf), 0.0
        last = min(ends.max(), self.limit - RESOLUTION)
        while passed < last:
            total, rows = min(passed + step, last), np.flatnonzero(ends > passed)
            margins, failed = yield _points(rays[rows], total)
            self._note_misses(_points(rays[rows], total), margins, failed)
            self.harm[rows] = np.maximum(self.harm[rows], margins)
            if failed.any():
                yield from self._bisect(rays[rows[failed]], passed, total)
                return
            passed = total

    def _bisect(self, rays: Array, passed: float, total: float) -> Queries:
        """Narrow the step in which these rays begin to fail, and follow those that fail first."""
        self._keep(_points(rays, total))
        while total - passed > RESOLUTION:
            middle = (passed + total) / 2
            _, failed = yield _points(rays, middle)
            if failed.any():
                rays, total = rays[failed], middle
                self._keep(_points(rays, total))
            else:
                passed = middle
        yield from self._ease()

    def _ease(self) -> Queries:
        """Lower each severity of a failing combination in turn, as far as it still fails."""
        if self.failure is None or np.count_nonzero(self.failure) == 1:
            return
        for axis in np.flatnonzero(self.failure):
            point, sign = self.failure.copy(), np.sign(self.failure[axis])
            passed, fails = -1, round(abs(point[axis]) / RESOLUTION)
            while fails - passed > 1:
                middle = (passed + fails) // 2
                point[axis] = sign * middle * RESOLUTION
                _, failed = yield point[None]
                passed, fails = (passed, middle) if failed[0] else (middle, fails)
                self._keep(point[None][failed])

    def _keep(self, failing: Array) -> None:
        for point in failing:
            if 0 < (total := float(np.abs(point).sum())) < self.limit:
                self.failure, self.limit = point.copy(), total

    def _note_misses(self, points: Array, margins: Array, failed: Array) -> None:
        best = int(np.where(failed, -math.inf, margins).argmax())
        if not failed[best] and margins[best] > self.highest_margin:
            self.nearest_miss, self.highest_margin = points[best], float(margins[best])


Plan: TypeAlias = Callable[[_SeedSearch], Queries]


def find_mildest(search: Search, seeds: Array) -> Proposal:
    """Scan every condition alone, and then the combinations of those that did most harm."""
    singles, names = _single_rays(search)

    def plan(seed: _SeedSearch) -> Queries:
        yield from seed.scan(singles)
        # A model that gives only labels makes all margins equal, and then the choice is random.
        order = np.lexsort((search.rng.random(len(singles)), -seed.harm))
        worst_ways = order[np.sort(np.unique(names[order], return_index=True)[1])]
        worst = singles[worst_ways[:MOST_COMBINED]]
        if len(worst) > 1:
            rays = _mixed(list(itertools.combinations(worst, 2)))
            yield from seed.scan(np.unique(np.vstack([rays, worst.mean(0)]), axis=0))

    return _run(search, seeds, plan, effort.MINIMUM)


def refine(search: Search) -> Iterator[Proposal]:
    """Look below each seed's mildest failure in the finest steps, and along every pair."""
    singles, _ = _single_rays(search)
    pairs = [
        (first, second)
        for first, second in itertools.combinations(singles, 2)
        if not (first * second).any()
    ]
    plans: list[Plan] = []
    if _step(len(singles)) > FINEST_STEP:
        plans.append(partial(_SeedSearch.scan, rays=singles, step=FINEST_STEP))
    for chosen in in_batches(search.rng.permutation(len(pairs)), PAIRS_PER_TURN):
        plans.append(partial(_SeedSearch.scan, rays=_mixed([pairs[index] for index in chosen])))
    for plan in plans:
        for seeds in in_batches(np.flatnonzero(search.corpus.can_fail), SEEDS_PER_STEP):
            yield _run(search, seeds, plan, 0)


def _run(search: Search, seeds: Array, plan: Plan, credit: float) -> Proposal:
    """Follow a plan for all these seeds at once, and propose what each has found.

    A seed gets the `credit` of effort only if it went through the whole plan without a failure.
    """
    region = search.region
    assert isinstance(region, ConditionRegion)
    searches = [_SeedSearch(float(limit)) for limit in search.corpus.nearest_failure[seeds]]
    running = {index: plan(seed) for index, seed in enumerate(searches)}
    asked = {index: next(queries, None) for index, queries in running.items()}
    while waiting := {index: points for index, points in asked.items() if points is not None}:
        if search.budget.expired:
            break
        owners = np.repeat(list(waiting), [len(points) for points in waiting.values()])
        points = region.points(seeds[owners], np.concatenate(list(waiting.values())))
        margins = search.failure_margins(points, seeds[owners])
        failed = search.oracle.fails_clearly(margins, seeds[owners]).numpy()
        for index in waiting:
            rows = owners == index
            try:
                asked[index] = running[index].send((margins[rows], failed[rows]))
            except StopIteration:
                asked[index] = None

    # The judge sets a seed aside if its nearest miss fails within rounding error.
    severities = np.zeros((len(seeds), len(region.renderer.limits[0])))
    efforts = np.zeros(len(seeds))
    for index, seed in enumerate(searches):
        if seed.failure is not None:
            severities[index] = seed.failure
        elif seed.nearest_miss is not None:
            severities[index], efforts[index] = seed.nearest_miss, credit * (asked[index] is None)
    parents = search.corpus.seed_tests[seeds]
    return Proposal(NAME, region.points(seeds, severities), parents, efforts, final=True)


def _single_rays(search: Search) -> tuple[Array, Array]:
    """Return a ray for each condition and direction, and the name of each ray's condition."""
    assert isinstance(search.region, ConditionRegion)
    conditions = search.region.renderer
    names = np.array([name for name in conditions.names for _ in range(conditions[name].axes)])
    rays, signed = np.eye(len(names)), conditions.limits[0].numpy() < 0
    return np.vstack([rays, -rays[signed]]), np.concatenate([names, names[signed]])


def _mixed(pairs: list[tuple[Array, Array]]) -> Array:
    weights = np.array(MIXES) / np.sum(MIXES, axis=1, keepdims=True)
    return np.vstack([weights @ np.stack(pair) for pair in pairs])


def _step(rays: int) -> float:
    """Return the largest step, a power of 2, with which a scan has the minimum of attack."""
    step = 2.0 ** math.floor(math.log2(rays * MOST_SEVERE / effort.MINIMUM))
    return min(max(step, FINEST_STEP), COARSEST_STEP)


def _points(rays: Array, total: float) -> Array:
    severities = (total * rays / RESOLUTION).round() * RESOLUTION
    return np.asarray(severities.clip(-MOST_SEVERE, MOST_SEVERE))
