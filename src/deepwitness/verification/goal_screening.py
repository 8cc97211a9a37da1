"""Rules out all goals of one layer at once by linear relaxation, for a batch of seeds at a time.

A *goal* is a range in which one neuron's value must lie, and a *pair* is a goal around one seed.
Branch and bound would prove the same, but it pays for a whole attempt on each receptive field.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.affine_walk import GaveUpError
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.region import Ball
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.verification.bisection import MOST_INPUTS, Bisection
from deepwitness.verification.goal_pairs import GoalPairs
from deepwitness.verification.neuron_bounds import MOST_WORK, Effort, LayerCost, NeuronBounds

MOST_PAIRS = 2**20
"""Limits the pairs in one batch."""
TIGHT_COST = 2
"""Tight bounds take about this many times the work of plain ones."""
STEP_WORK = 1e10
"""One step optimises about as many bounds as this work allows."""
KEPT_VALUES = 2**22
"""A layer starts no more bisections while its earlier ones hold this many numbers."""


@dataclass(eq=False)
class PairBisection:
    """A bisection, with the seed and the goal that each of its sums stands for."""

    bisection: Bisection | None
    """It is dropped once it has nothing left to do."""
    seeds: Array
    goals: Array
    price: float = 0.0

    def step(self, pairs: GoalPairs, budget: Budget) -> None:
        assert self.bisection is not None
        # The work so far says more about a problem than its miss does.
        self.bisection.step(pairs.worths(self.seeds, self.goals, despair=1), budget)
        proved = self.bisection.proved
        pairs.rule_out(self.seeds[proved], self.goals[proved])
        self.price = self.bisection.price(pairs.worths(self.seeds, self.goals, despair=1))
        if self.price == math.inf:
            self.bisection = None


class Screening:
    """Goes through the seeds, and rules out what `pairs` it can. Only the goals with the indices
    `own` are its own, which are all in one layer."""

    def __init__(
        self,
        model: GraphModel,
        region: Ball,
        goals: Goals,
        own: Array,
        pairs: GoalPairs,
        effort: Effort,
    ) -> None:
        self._graph, self._region, self._own, self._pairs = model.graph, region, own, pairs
        self._goals, self._effort = goals[own], effort
        self._site = model.sites[int(self._goals.layer[0])]
        self._cost = cost = LayerCost.of(model.graph, self._site.node)
        neurons = len(np.unique(self._goals.neuron))
        work = cost.work(neurons)
        self._work_per_seed = work * (TIGHT_COST if effort.tight else 1)
        self._batch_size = min(cost.batch_size(neurons), max(MOST_PAIRS // len(own), 1))
        can_screen = self._site.channel_axis is None and work <= MOST_WORK
        self._seeds = np.flatnonzero((pairs.is_left[:, own] & pairs.open[own]).any(1) & can_screen)
        """The seeds that are still to be screened."""
        self._steps: Iterator[bool] | None = None
        """The steps that are left of the current batch."""
        self._tried = self._ruled_out = 0
        self._misses = np.zeros(len(own))
        self.bisections: list[PairBisection] = []
        """What goes on with the pairs that are left, if the layer is the network's second."""

    @property
    def finished(self) -> bool:
        return self._steps is None and not len(self._seeds)

    @property
    def work_left(self) -> float:
        return len(self._seeds) * self._work_per_seed + (0 if self._steps is None else STEP_WORK)

    @property
    def is_full(self) -> bool:
        """Whether its bisections leave no memory for another."""
        held = sum(each.bisection.values for each in self.bisections if each.bisection)
        return held > KEPT_VALUES

    def success(self, default: float) -> float:
        """Return the share of the pairs so far that it has ruled out."""
        return self._ruled_out / self._tried if self._tried else default

    def price(self, success: float) -> float:
        """Return the work for each goal that it is expected to settle, if so many are ruled out."""
        if self.finished:
            return math.inf
        return self.work_left / max(success * int(self._pairs.open[self._own].sum()), 1)

    def advance(self, budget: Budget) -> None:
        """Take one step on the current batch of seeds, or else on the next."""
        if self._steps is None:
            seeds, self._seeds = np.split(self._seeds, [self._batch_size])
            self._steps = self._screen(seeds, budget)
        try:
            has_more = next(self._steps, False)
        except GaveUpError:
            has_more = False
        if not has_more:
            self._steps = None
        if self.finished:
            self._pairs.misses[self._own] = self._misses

    def _screen(self, seeds: Array, budget: Budget) -> Iterator[bool]:
        """Screen one batch, and yield True between its steps."""
        goals, device, pairs, own = self._goals, self._region.device, self._pairs, self._own
        wanted = pairs.is_left[np.ix_(seeds, own)] & pairs.open[own]
        if not wanted.any():
            return
        box, tight = self._region.box(seeds), self._effort.tight
        bounds = NeuronBounds(self._graph, self._site.node, box, budget, tight)
        values, least, most, is_wanted = (
            torch.as_tensor(array, device=device)
            for array in (self._site.node_indices(goals.neuron), goals.lower, goals.upper, wanted)
        )
        centre = bounds.centre[:, values]
        lies_above, lies_below = centre <= least, centre >= most  # The goal, seen from the centre.
        ends = least.double().where(lies_above, most.double())

        def aims(ends: Tensor, applies: Tensor) -> Tensor:
            """Return for each neuron the lowest of the ends that apply to it."""
            ends = ends.double().where(applies & is_wanted, math.inf)
            lowest = torch.full_like(bounds.centre, math.inf)
            lowest.scatter_reduce_(1, values.expand_as(ends), ends, "amin")
            return lowest.where(lowest.isfinite(), math.nan)

        def record() -> Array:
            """Rule out what the bounds allow. Return the miss of each other pair, from 0 to 1."""
            lower, upper = bounds.lower[:, values], bounds.upper[:, values]
            bound = upper.where(lies_above, lower)
            shares = ((bound - ends) / (bound - centre)).nan_to_num(1).clamp(0, 1)
            misses = to_numpy(shares.masked_fill((upper < least) | (lower > most), -1))
            rows, columns = np.nonzero(wanted & (misses < 0))
            pairs.rule_out(seeds[rows], own[columns])
            wanted[rows, columns] = False
            self._ruled_out += len(rows)
            return np.asarray(misses * wanted)

        self._tried += int(wanted.sum())
        optimising = 3 * self._effort.steps * self._cost.per_neuron * len(seeds)
        size = math.ceil(STEP_WORK / max(optimising, 1))
        both = aims(least, lies_above), -aims(-most, lies_below)
        for _ in bounds.tightening(*both, self._effort, size):
            record()
            yield True
        self._misses = np.maximum(self._misses, record().max(0))
        if bounds.is_sum_of_relus:
            is_left = torch.as_tensor(wanted & pairs.open[own], device=device)
            signs = lies_above.double() * 2 - 1
            chosen = is_left & (lies_above | lies_below)
            yield from self._bisect(bounds, seeds, values, chosen, signs, ends)

    def _bisect(
        self,
        bounds: NeuronBounds,
        seeds: Array,
        values: Tensor,
        chosen: Tensor,
        signs: Tensor,
        ends: Tensor,
    ) -> Iterator[bool]:
        """Start bisections that show `signs * values < signs * ends` for the chosen pairs."""
        self.bisections = [each for each in self.bisections if each.bisection]
        limits = signs * ends
        for rows, columns, sums, constants in bounds.relu_sums(values, signs, chosen):
            if self.is_full:
                yield True  # The earlier bisections may end before the next step.
            if self.is_full or int(sums.half_widths.count_nonzero(1).max()) > MOST_INPUTS:
                return
            bisection = Bisection(sums, limits[rows, columns] - constants)
            own = self._own[to_numpy(columns)]
            self.bisections.append(PairBisection(bisection, seeds[to_numpy(rows)], own))
