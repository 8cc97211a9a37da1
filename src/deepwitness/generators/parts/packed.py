"""Path-following on whole inputs, with several goals in each."""

import math

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search
from deepwitness.core.norms import NormBox
from deepwitness.generators.parts.ascent import ascend
from deepwitness.generators.parts.packing import pack
from deepwitness.generators.parts.pursuit import Pursuit
from deepwitness.graph.fields import Field

GOALS_PER_INPUT = 32
OVERLAP = 0.25
"""The share of each side of a receptive field that may overlap another, at the first attempt."""


class PackedPaths:
    """Pursues goals of one layer. Without a receptive field, each goal has an input to itself."""

    def __init__(self, layer: int, field: Field | None) -> None:
        self._pursuit = Pursuit(layer)
        self._field = field

    def propose(self, search: Search) -> Proposal | None:
        pursuit, model = self._pursuit, search.model
        layer, capacity = pursuit.layer, max(model.batch_size // 2, 1)
        chosen = pursuit.choose(search, capacity * (GOALS_PER_INPUT if self._field else 1))
        if not len(chosen):
            return None
        parents = pursuit.parents(search, chosen)
        row_of = np.arange(len(chosen))
        if self._field:
            _, positions = self._field.locate(search.frontier.goals.neuron[chosen])
            trim = 0 if pursuit.attempts[chosen[0]] else OVERLAP
            costs = np.full(len(chosen), self._cost(search, pursuit.attempts[chosen[0]]))
            row_of = pack(self._field, positions, search.corpus.seed_of[parents], trim, costs)
            chosen, parents, row_of = (a[row_of < capacity] for a in (chosen, parents, row_of))
        goals = search.frontier.goals[chosen]
        _, leaders = np.unique(row_of, return_index=True)
        parents = parents[leaders]
        reached = np.full(len(chosen), -np.inf, dtype=np.float32)

        def objective(points: Tensor, rows: Array) -> tuple[Tensor, Tensor]:
            place = np.full(len(parents), -1)
            place[rows] = np.arange(len(rows))
            live = np.flatnonzero(place[row_of] >= 0)
            trace = model.run_for_gradients(points, layer)
            slack = goals[live].slack(trace.values(layer, goals.neuron[live], place[row_of[live]]))
            reached[live] = np.fmax(reached[live], slack.detach().numpy())
            # A goal that is met stops pulling. The score counts the unmet ones, and the gradient
            # comes from their slack alone.
            slack = slack.clamp(min=-1e30)
            unmet = slack < search.margin(layer)
            terms = (slack - slack.detach() + slack.detach().tanh() / 2 - 1) * unmet
            index = torch.from_numpy(place[row_of[live]])
            score = terms.new_zeros(len(rows)).index_add(0, index, terms)
            return score, score == 0

        box = search.region.box(search.corpus.seed_of[parents])
        starts = pursuit.shake(search, chosen[leaders], search.corpus.points(parents), box)
        inputs, _ = ascend(
            objective, starts, box, pursuit.steps(chosen), model.cost(layer), search.budget
        )
        pursuit.record(chosen, reached)
        return Proposal("packed-paths", inputs, parents)

    def _cost(self, search: Search, attempts: int) -> float:
        """The share of an input's allowance that a goal gets: on a retry, more."""
        assert self._field is not None
        box = search.region.box(np.zeros(1, dtype=np.int64))
        if not isinstance(box, NormBox):
            return 0.0
        everything = float(box.spent(box.lower) + box.spent(box.upper))
        share = self._field.window.size.prod() / math.prod(self._field.canvas[1:])
        return float(min(everything * share * (1 + attempts) / 4, 1))
