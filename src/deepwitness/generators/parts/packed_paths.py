"""Gradient ascent on whole inputs, each of which pursues several coverage goals at once.

A goal is a range for one neuron, and its *slack* is positive once the neuron is within it. Goals
can share an input if their neurons' receptive fields barely overlap.
"""

import math

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search
from deepwitness.core.norms import NormBox
from deepwitness.generators.parts.ascent import ascend
from deepwitness.generators.parts.bin_packing import pack
from deepwitness.generators.parts.goal_scheduler import GoalScheduler
from deepwitness.graph.fields import Field

GOALS_PER_INPUT = 32
OVERLAP = 0.25
"""The share of each side of a receptive field that may overlap another, at the first attempt."""


class PackedPaths:
    """Pursues goals of one layer. Without a receptive field, each goal has an input to itself."""

    def __init__(self, layer: int, field: Field | None) -> None:
        self._scheduler = GoalScheduler(layer)
        self._field = field

    def propose(self, search: Search) -> Proposal | None:
        scheduler, model = self._scheduler, search.model
        layer, capacity = scheduler.layer, max(model.batch_size // 2, 1)
        chosen = scheduler.choose(search, capacity * (GOALS_PER_INPUT if self._field else 1))
        if not len(chosen):
            return None
        parents = scheduler.parents(search, chosen)
        input_of = np.arange(len(chosen))  # The input in which each goal is pursued.
        if self._field:
            _, positions = self._field.locate(search.frontier.goals.neuron[chosen])
            attempts = scheduler.attempts[chosen[0]]
            costs = np.full(len(chosen), self._cost(search, attempts))
            seeds = search.corpus.seed_of[parents]
            input_of = pack(self._field, positions, seeds, 0 if attempts else OVERLAP, costs)
            fits = input_of < capacity
            chosen, parents, input_of = chosen[fits], parents[fits], input_of[fits]
        goals = search.frontier.goals[chosen]
        _, first_goals = np.unique(input_of, return_index=True)
        parents = parents[first_goals]
        seeds = search.corpus.seed_of[parents]
        best_slack = torch.full((len(chosen),), -torch.inf, device=search.device)

        def objective(points: Tensor, inputs: Array) -> tuple[Tensor, Tensor]:
            row_of_input = np.full(len(parents), -1)
            row_of_input[inputs] = np.arange(len(inputs))
            live = np.flatnonzero(row_of_input[input_of] >= 0)
            rows = row_of_input[input_of[live]]
            trace = search.run_for_gradients(points, seeds[inputs], layer)
            slack = goals[live].slack(trace.values(layer, goals.neuron[live], rows))
            best_slack[live] = best_slack[live].maximum(slack.detach().float())
            # The score counts the unmet goals, and the gradient comes from their slack alone.
            slack = slack.clamp(min=-1e30)
            unmet = slack < search.margin(layer)
            terms = (slack - slack.detach() + slack.detach().tanh() / 2 - 1) * unmet
            score = terms.new_zeros(len(inputs)).index_add(0, search.tensor(rows), terms)
            return score, score == 0

        box, starts = search.region.box(seeds), search.corpus.points(parents)
        starts = scheduler.perturb_starts(search, chosen[first_goals], starts, box)
        steps = scheduler.steps(chosen)
        points, _ = ascend(objective, starts, box, steps, model.cost(layer), search.budget)
        scheduler.record(chosen, best_slack)
        return Proposal("packed-paths", points, parents)

    def _cost(self, search: Search, attempts: int) -> float:
        """Return the share of an input's allowed norm that one goal gets. A retry gets more."""
        assert self._field is not None
        box = search.region.box(np.zeros(1, dtype=np.int64))
        if not isinstance(box, NormBox):
            return 0.0
        everything = float(box.spent(box.lower) + box.spent(box.upper))
        share = self._field.window.size.prod() / math.prod(self._field.canvas[1:])
        return float(min(everything * share * (1 + attempts) / 4, 1))
