"""DeepConcolic's loop (Sun et al., 2018): rank, solve for the nearest input, run again.

A goal is a range for one neuron, and its *slack* is negative while the neuron is outside it. With a
test's activation pattern fixed, the nearest input that meets it solves a linear program (LP). The
search's `frontier` holds the open goals, with the stored tests closest to each. The *grid* is the
set of values that the data can take.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Generator, Proposal, Search, Setting
from deepwitness.core.goals import Goals
from deepwitness.generators import GENERATORS
from deepwitness.generators.parts.lazy_lp import Solution, nearest
from deepwitness.generators.parts.loops import LoopGenerator
from deepwitness.generators.parts.path_lps import (
    ConjunctionLp,
    is_linf_ball,
    lp_bounds,
    solvable_layers,
)
from deepwitness.graph.path import follow
from deepwitness.models.views.graph_model import GraphModel

NAME = "concolic-lp"
FIRST_SECONDS = 0.25
"""Under a time budget alone, a longer LP is put off until all the quick ones have been solved."""


@GENERATORS.register(NAME)
def concolic_lp(setting: Setting) -> Generator:
    """DeepConcolic's loop alone: an LP for the nearest input that meets each goal."""
    model, solvable = setting.model, solvable_layers(setting.model)
    names = ",".join(model.layers[layer].name for layer in solvable)
    example = f", as with --layers {names}" if names else ""
    setting.require_one_input()
    setting.require(is_linf_ball(setting), "--eps under --norm linf")
    setting.require(
        solvable and len(solvable) == len(model.layers),
        "a model that fits the graph, --neurons position, and only piecewise linear operators "
        f"before them{example}",
    )
    linear = any(criterion.has_linear_goals for criterion in setting.criteria)
    setting.require(linear, "a criterion whose goals are linear in the neurons, such as nc")
    assert isinstance(model, GraphModel)
    solvers = ConcolicLp(model, solvable, seconds=FIRST_SECONDS), ConjunctionLp(model, NAME)

    def loop(search: Search) -> Iterator[Proposal]:
        has_work = True
        while has_work:
            has_work = False
            for solver in solvers:
                if proposal := solver.propose(search):
                    has_work = True
                    yield proposal

    return LoopGenerator(loop)


class ConcolicLp:
    """Each step takes the untried (test, open goal) pair with the largest scaled slack.

    It keeps that test's activation pattern in all earlier layers, and proposes the nearest input
    that meets the goal.
    """

    def __init__(
        self,
        model: GraphModel,
        layers: list[int],
        max_rows: float = np.inf,
        seconds: float = np.inf,
    ) -> None:
        self._model, self._layers = model, layers
        self._max_rows, self._seconds = max_rows, seconds
        self._tried: list[tuple[int, int]] = []
        """The (goal, test) pairs that have had their LP."""
        self._postponed: set[int] = set()
        self._epoch = 0
        """The frontier's version that these records refer to."""

    def propose(self, search: Search) -> Proposal | None:
        if self._epoch != search.frontier.epoch:
            self._epoch, self._tried, self._postponed = search.frontier.epoch, [], set()
        pair = self._best_pair(search)
        if pair is None and self._postponed:
            self._postponed.clear()
            self._seconds *= 8
            pair = self._best_pair(search)
        if pair is None:
            return None
        goal, test = pair
        self._tried.append(pair)
        goals, parents = search.frontier.goals[np.array([goal])], np.array([test])
        seeds = search.corpus.seed_of[parents]
        layer = int(goals.layer[0])
        site = self._model.sites[layer]
        path = follow(self._model.graph, search.corpus.points(parents)[0].cpu(), site.node)
        search.budget.spend(10 * self._model.cost(layer).of(1))
        margin = search.margin(layer)
        bounds = goals.lower[0] + margin, goals.upper[0] - margin
        sides = lp_bounds(search.region.box(seeds), path.point)
        # A step limit promises a run that repeats, so only without one does the clock decide.
        seconds = self._seconds if search.budget.max_steps is None else np.inf
        neuron = int(site.node_indices(goals.neuron)[0])
        started = search.budget.elapsed
        solution = nearest(path, neuron, bounds, sides, search.budget, self._max_rows, seconds)
        if solution is None:
            if search.budget.elapsed - started >= seconds:
                self._tried.pop()
                self._postponed.add(goal)
            return Proposal.empty(NAME)
        return Proposal(NAME, _rounded(search, solution, seeds, goals), parents)

    def _best_pair(self, search: Search) -> tuple[int, int] | None:
        frontier = search.frontier
        goals = np.concatenate([frontier.open_in(layer) for layer in self._layers])
        goals = goals[~np.isin(goals, list(self._postponed))]
        if not len(goals):
            return None
        slack = frontier.slack.clone()
        tried_goals, tried_tests = search.tensor(np.array(self._tried, np.int64).reshape(-1, 2)).T
        rows, columns = (frontier.closest[tried_goals] == tried_tests[:, None]).nonzero().T
        slack[tried_goals[rows], columns] = -torch.inf
        rank = slack[goals] / search.tensor(search.magnitudes[frontier.goals.layer[goals], None])
        row, column = divmod(int(rank.argmax()), rank.shape[1])
        if rank[row, column] == -torch.inf:
            return None
        return int(goals[row]), int(frontier.closest[goals[row], column])


def _rounded(search: Search, solution: Solution, seeds: Array, goals: Goals) -> Tensor:
    """Return the nearest grid point if that meets the goal, and else the next towards it."""
    box, point = search.region.box(seeds), search.tensor(solution.point.float()[None])
    rounded = box.project(point)
    if box.levels is None and not box.features.integer:
        return rounded
    layer = int(goals.layer[0])
    margin = search.margin(layer)
    value = search.run(rounded, seeds, layer).values(layer, goals.neuron)
    if goals.slack(value).item() >= margin / 2:
        return rounded
    sign = 1 if value.item() < goals.lower[0] + margin else -1
    assert solution.direction is not None
    # A push of just under half a grid step makes each value round in that direction.
    push = torch.sign(sign * solution.direction).float() * 0.499 / (box.levels or 1)
    if box.levels is None:
        push *= torch.isin(torch.arange(len(push)), torch.tensor(box.features.integer))
    return box.project(point + search.tensor(push))
