"""One open requirement for each row of a batch, of whichever criterion, as a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.criterion import CoverageState
from deepwitness.core.generator import Search
from deepwitness.core.goals import Goal, Inequalities, Neurons
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace, gather

WORST = 16
"""Of thousands of inequalities, only so many pull at one time."""
CANDIDATES = 4
"""A requirement is pursued from the closest of so many stored tests."""


def open_ledgers(search: Search, conjunctions: bool = False) -> list[CoverageState]:
    """Those with open requirements that have goals; or only goals of several inequalities."""
    return [
        coverage
        for coverage in search.frontier.coverages
        if (coverage.criterion.has_conjunctions if conjunctions else coverage.criterion.has_goals)
        and coverage.has_open
    ]


def some_open(
    coverage: CoverageState, count: int, rng: np.random.Generator, group: int | None = None
) -> Array:
    """Random open requirements, of all or of one group. None if there are none."""
    closed, starts = coverage.closed, coverage.criterion.starts
    start, stop = (0, closed.size) if group is None else starts[group : group + 2].tolist()
    drawn = rng.integers(start, stop, size=8 * count)
    if len(drawn := drawn[~closed[drawn]]) >= count:
        return drawn[:count]
    still_open = start + np.flatnonzero(~closed.mask(start, stop))
    return rng.choice(still_open, count) if len(still_open) else still_open


@dataclass(frozen=True)
class Targets:
    goals: list[Goal]
    parents: Array
    """The stored test that each is pursued from."""

    @classmethod
    def draw(cls, search: Search, coverages: list[CoverageState], parents: Array) -> Self:
        """Of one of the ledgers, or none if there is none. A goal with a home moves there."""
        if not coverages:
            return cls([()] * len(parents), parents)
        coverage = coverages[search.rng.integers(len(coverages))]
        criterion, requirements = coverage.criterion, some_open(coverage, len(parents), search.rng)
        if not criterion.has_conjunctions:
            return cls([_bounded(coverage, one) for one in requirements[:, None]], parents)
        if (homes := criterion.home(requirements)) is not None:
            parents = search.corpus.seed_tests[homes]
        starts = search.run(search.corpus.points(parents))
        pairs = enumerate(requirements.tolist())
        return cls(
            [criterion.goal(requirement, starts.row(row)) for row, requirement in pairs], parents
        )

    @classmethod
    def ranked(cls, search: Search, coverage: CoverageState, count: int) -> Self:
        """Each from the closest of a few stored tests. A pair's goal holds for its start alone."""
        criterion, pool = coverage.criterion, search.rng.integers(len(search.corpus), size=count)
        if criterion.takes_pairs:
            return cls.draw(search, [coverage], pool)
        trace, goals, parents = search.run(search.corpus.points(pool)), [], []
        for requirement in some_open(coverage, count, search.rng).tolist():
            rows = search.rng.integers(count, size=CANDIDATES).tolist()
            goal = criterion.goal(requirement, trace.row(rows[0]))
            best = rows[int(np.argmax([_least_slack(goal, trace, row) for row in rows]))]
            goals.append(criterion.goal(requirement, trace.row(best)))
            parents.append(pool[best])
        return cls(goals, np.array(parents))

    def shortfall(self, trace: Trace, rows: Array) -> Tensor:
        """For the trace's rows, which are these of the batch: 0 where the goal is met."""
        groups: dict[Callable[[Trace], Tensor], list[tuple[int, Inequalities]]] = {}
        for place, row in enumerate(rows.tolist()):
            for part in self.goals[row]:
                groups.setdefault(part.values, []).append((place, part))
        total = torch.zeros(len(rows), dtype=torch.float64)
        for read, members in groups.items():
            values = read(trace)
            flat = values.detach().flatten(1).numpy()
            for width in sorted({part.indices.shape[1] for _, part in members}):
                worst = [
                    (at, _worst(p, flat[at])) for at, p in members if p.indices.shape[1] == width
                ]
                places = np.concatenate([np.full(len(part.bounds), at) for at, part in worst])
                joined = Inequalities.join([part for _, part in worst])
                terms = gather(values, joined.indices, places[:, None])
                slack = (terms * torch.from_numpy(joined.weights)).sum(1) - torch.from_numpy(
                    joined.bounds
                )
                total = total.index_add(
                    0, torch.from_numpy(places), (MARGIN - slack.nan_to_num()).relu()
                )
        return total


def _least_slack(goal: Goal, trace: Trace, row: int) -> float:
    return float(min(part.slack(trace, row).numpy().min(initial=np.inf) for part in goal))


def _worst(part: Inequalities, values: Array) -> Inequalities:
    if len(part.bounds) <= WORST:
        return part
    slack = np.einsum("ij,ij->i", values[part.indices], part.weights) - part.bounds
    return part[np.argpartition(slack, WORST)[:WORST]]


def _bounded(coverage: CoverageState, requirement: Array) -> Goal:
    goal = coverage.criterion.goals(requirement)
    signs, bounds = np.array([[1.0], [-1.0]]), np.concatenate([goal.lower, -goal.upper])
    rows = Inequalities(Neurons(int(goal.layer[0])), np.full((2, 1), goal.neuron[0]), signs, bounds)
    return (rows[np.isfinite(bounds)],)
