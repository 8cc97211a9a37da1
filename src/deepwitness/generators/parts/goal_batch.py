"""Gives each row of a batch one open requirement, and turns those into a loss.

A requirement's *goal* is a tuple of blocks of linear inequalities on neurons. An inequality's
*slack* is positive where it holds. A criterion has *conjunctions* if its goals involve several
neurons.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.criterion import CoverageState
from deepwitness.core.generator import Search
from deepwitness.core.goals import Goal, Inequalities, Neurons
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace

MOST_VIOLATED = 16
"""Of a block's thousands of inequalities, only this many count in the loss: the most violated."""
CANDIDATES = 4
"""A requirement is pursued from the closest of this many stored tests."""


def open_coverages(search: Search, only_conjunctions: bool = False) -> list[CoverageState]:
    """Return the coverage of each criterion that has goals and open requirements."""
    return [
        state
        for state in search.frontier.coverages
        if (state.criterion.has_conjunctions if only_conjunctions else state.criterion.has_goals)
        and state.has_open
    ]


def draw_open_requirements(
    coverage: CoverageState, count: int, rng: np.random.Generator, group: int | None = None
) -> Array:
    """Return `count` random open requirements, of one group if given, or an empty array."""
    closed, starts = coverage.closed, coverage.criterion.starts
    start, stop = (0, closed.size) if group is None else starts[group : group + 2].tolist()
    # While many are open, drawing too many and dropping the closed ones is faster than listing.
    drawn = rng.integers(start, stop, size=8 * count)
    if len(drawn := drawn[~closed[drawn]]) >= count:
        return drawn[:count]
    still_open = start + np.flatnonzero(~closed.mask(start, stop))
    return rng.choice(still_open, count) if len(still_open) else still_open


@dataclass(frozen=True)
class GoalBatch:
    """A goal for each row of a batch."""

    goals: list[Goal]
    parents: Array
    """The stored test from which each goal is pursued."""

    @classmethod
    def draw(cls, search: Search, coverages: list[CoverageState], parents: Array) -> Self:
        """Draw goals from one of the `coverages`. Without any, each goal is empty.

        A requirement that belongs to one seed starts from that seed, in place of the given parent.
        """
        if not coverages:
            return cls([()] * len(parents), parents)
        coverage = coverages[search.rng.integers(len(coverages))]
        criterion = coverage.criterion
        requirements = draw_open_requirements(coverage, len(parents), search.rng)
        if not criterion.has_conjunctions:
            return cls([_neuron_goal(coverage, one) for one in requirements[:, None]], parents)
        if (homes := criterion.home(requirements)) is not None:
            parents = search.corpus.seed_tests[homes]
        starts = search.run_tests(parents)
        goals = [criterion.goal(one, starts.row(i)) for i, one in enumerate(requirements.tolist())]
        return cls(goals, parents)

    @classmethod
    def ranked(cls, search: Search, coverage: CoverageState, count: int) -> Self:
        """Draw goals, and start each from the closest of a few stored tests.

        The goal for a pair of tests depends on its start, so those starts are simply random.
        """
        criterion, pool = coverage.criterion, search.rng.integers(len(search.corpus), size=count)
        if criterion.takes_pairs:
            return cls.draw(search, [coverage], pool)
        trace, goals, parents = search.run_tests(pool), [], []
        for requirement in draw_open_requirements(coverage, count, search.rng).tolist():
            rows = search.rng.integers(count, size=CANDIDATES).tolist()
            goal = criterion.goal(requirement, trace.row(rows[0]))
            best = rows[int(np.argmax([_least_slack(goal, trace, row) for row in rows]))]
            goals.append(criterion.goal(requirement, trace.row(best)))
            parents.append(pool[best])
        return cls(goals, np.array(parents))

    def shortfall(self, trace: Trace, rows: Array) -> Tensor:
        """Return how far each row is from its goal, or 0. The trace holds these batch `rows`."""
        # Inequalities that read the same values, with as many terms, are evaluated together.
        groups: dict[Callable[[Trace], Tensor], list[tuple[int, Inequalities]]] = {}
        for trace_row, row in enumerate(rows.tolist()):
            for block in self.goals[row]:
                groups.setdefault(block.values, []).append((trace_row, block))
        assert trace.scores is not None
        total = trace.scores.new_zeros(len(rows), dtype=torch.float64)
        for read, members in groups.items():
            flat = read(trace).detach().flatten(1)
            for width in sorted({block.indices.shape[1] for _, block in members}):
                alike = [(row, block) for row, block in members if block.indices.shape[1] == width]
                worst = [(row, _most_violated(block, flat[row])) for row, block in alike]
                owners = np.concatenate([np.full(len(block.bounds), row) for row, block in worst])
                joined = Inequalities.join([block for _, block in worst])
                missing = (MARGIN - joined.slack(trace, owners[:, None]).nan_to_num()).relu()
                total = total.index_add(
                    0, torch.as_tensor(owners, device=total.device), missing.double()
                )
        return total


def _least_slack(goal: Goal, trace: Trace, row: int) -> float:
    slacks = (block.slack(trace, row) for block in goal if len(block.bounds))
    return min((float(slack.min()) for slack in slacks), default=np.inf)


def _most_violated(block: Inequalities, values: Tensor) -> Inequalities:
    if len(block.bounds) <= MOST_VIOLATED:
        return block
    slack = block.slack_of(values[block.indices])
    return block[to_numpy(slack.topk(MOST_VIOLATED, largest=False).indices)]


def _neuron_goal(coverage: CoverageState, requirement: Array) -> Goal:
    """Return a range of one neuron's value as inequalities, one for each finite end."""
    goal = coverage.criterion.goals(requirement)
    signs, bounds = np.array([[1.0], [-1.0]]), np.concatenate([goal.lower, -goal.upper])
    rows = Inequalities(Neurons(int(goal.layer[0])), np.full((2, 1), goal.neuron[0]), signs, bounds)
    return (rows[np.isfinite(bounds)],)
