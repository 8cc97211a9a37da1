"""Proves coverage goals unreachable by branch and bound, or finds inputs that reach them.

A *goal* is a range in which one neuron's value must lie. It is unreachable once it is ruled out
around every seed. Interval bounds do that for most pairs of a goal and a seed. Each other pair
becomes a *clause*, and clauses on the same part of the network and the same inputs form a *job*.
Jobs take turns, in the order of their expected work per goal.

A neuron of a feature map needs only its receptive field, whose inputs are a *window*. Windows that
have the same bounds, as on a blank background, share one job.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds import intervals
from deepwitness.bounds.affine_walk import MEMORY
from deepwitness.core import heap
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.norms import NormBox
from deepwitness.core.region import Ball
from deepwitness.graph.fields import Field, receptive_field
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.shaping import Reshape
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.sites import Site
from deepwitness.verification.attempt import FIRST_WORK, GROWTH, Attempt
from deepwitness.verification.candidates import Candidates, SeedCandidates
from deepwitness.verification.problem import Problem

MOST_PAIRS = 2**17
"""One prover is given at most this many pairs of a goal and a seed."""
MOST_CLAUSES = 256
"""A job on the whole network has at most this many clauses."""
KEPT_BYTES = 2**25
"""A layer's paused attempts may hold this much memory. The other attempts begin again."""
LEAST_BYTES = 2**20
"""Each paused attempt counts for at least this much memory."""
FIRST_WEIGHTS = 2**22
"""A job that needs more weights than this waits until the others have finished. It has so many
neurons of unknown sign that it seldom proves anything."""

_Clause = tuple[int, float, float]
"""A neuron, and the two ends between which its value is to lie."""
_Subnetwork = tuple[Graph, Box, Callable[[Tensor], Tensor]]
"""A graph, the box of its inputs, and a function from its flat outputs to neuron values."""


class _Use(NamedTuple):
    """A goal and a seed that a clause stands for, with the flat indices of its inputs in the
    seed."""

    goal: int
    seed: int
    features: Array | slice


@dataclass
class _Job:
    """The clauses that one attempt at branch and bound works on together."""

    subnetwork: Callable[[], _Subnetwork]
    """It is built only when needed, since most jobs never get a turn."""
    clauses: dict[_Clause, list[_Use]] = field(default_factory=dict)
    turns: int = 0
    cost: float = 0.0
    """The work that the next turn is expected to take."""
    attempt: Attempt | None = None
    attempted: list[_Clause] = field(default_factory=list)
    """The attempt's clauses, in its order."""

    @property
    def nbytes(self) -> int:
        return max(self.attempt.nbytes, LEAST_BYTES) if self.attempt else 0

    @cached_property
    def index(self) -> tuple[list[_Clause], Array, Array]:
        """The clauses, the start of each one's goals, and those goals. Read it only once
        complete."""
        starts = [0, *itertools.accumulate(map(len, self.clauses.values()))][:-1]
        goals = [use.goal for uses in self.clauses.values() for use in uses]
        return [*self.clauses], np.array(starts), np.array(goals)


_Located = tuple[object, int, Array | slice, Callable[[], _Subnetwork]]
"""A neuron's job key, its index in the job's subnetwork, its inputs, and that subnetwork."""


class ReachabilityProver:
    """Decides goals around all seeds, as its `search` is iterated."""

    def __init__(self, model: GraphModel, region: Ball, goals: Goals, budget: Budget) -> None:
        self._model, self._region, self._goals, self._budget = model, region, goals, budget
        self.open = np.ones(len(goals), dtype=bool)
        """Marks the goals that are still to be decided. A caller may close goals."""
        self.proved = np.zeros(len(goals), dtype=bool)
        self._seeds_left = np.zeros(len(goals), dtype=np.int64)
        """For each goal, the number of seeds around which it is still to be ruled out."""
        self._windows: dict[int, _Windows | None] = {}

    def search(self) -> Iterator[SeedCandidates | None]:
        """Yield inputs that seem to meet goals, and None at the end of each step.

        The caller closes, in `open`, the goals that they really meet.
        """
        if self._model.low_precision:
            return
        jobs: dict[tuple[int, object], _Job] = {}
        seeds, size = len(self._region.centres), max(self._model.batch_size // 4, 1)
        for start in range(0, seeds, size):
            with heap.uncollected():
                self._gather(np.arange(start, min(start + size, seeds)), jobs)
            yield None
        self._conclude()
        yield from self._work_on(jobs, FIRST_WEIGHTS)
        yield from self._work_on({key: job for key, job in jobs.items() if job.clauses}, None)

    def _work_on(
        self, jobs: dict[tuple[int, object], _Job], most_weights: int | None
    ) -> Iterator[SeedCandidates | None]:
        """Give the jobs turns until each has finished, or needs more than `most_weights`."""
        order, queues = itertools.count(), dict[int, list[tuple[float, int, _Job]]]()
        shares = (self.open / np.maximum(self._seeds_left, 1)).tolist()
        for (layer, _), job in jobs.items():
            worth = sum(shares[use.goal] for uses in job.clauses.values() for use in uses)
            entry = _first_cost(job) / worth if worth else np.inf, next(order), job
            heapq.heappush(queues.setdefault(layer, []), entry)
        paused_bytes = dict.fromkeys(queues, 0)
        # The work since a layer's last success counts against it, since no bounds may be tight
        # enough for a deep one.
        wasted = dict.fromkeys(queues, 0.0)
        while layers := [layer for layer, queue in queues.items() if queue]:
            layer = min(layers, key=lambda i: (queues[i][0][0] + wasted[i]) * (1 + i) ** 2)
            old_price, _, job = heapq.heappop(queues[layer])
            paused_bytes[layer] -= job.nbytes
            # A job whose goals have largely been closed since it was queued goes back in line.
            if self._price(job) <= 1.5 * old_price:
                work_before, pairs_before = self._budget.work, self._seeds_left.sum()
                yield from self._take_turn(job, most_weights)
                wasted[layer] += self._budget.work - work_before
                if self._seeds_left.sum() != pairs_before:
                    wasted[layer] = 0.0
            too_large = job.attempt is not None and job.attempt.reason == MEMORY
            price = np.inf if too_large else self._price(job)
            if price == np.inf or paused_bytes[layer] + job.nbytes > KEPT_BYTES:
                job.attempt = None
            if too_large:
                heap.trim()
            if price < np.inf:
                paused_bytes[layer] += job.nbytes
                heapq.heappush(queues[layer], (price, next(order), job))

    def _gather(self, seeds: Array, jobs: dict[tuple[int, object], _Job]) -> None:
        """Add a clause to the jobs for each goal and seed that interval bounds do not rule out."""
        model, goals, boxes = self._model, self._goals, self._region.box(seeds)
        excluded = intervals.excluded(model, boxes, goals)
        self._budget.spend(intervals.COST * model.cost(int(goals.layer.max())).of(len(seeds)))
        self._seeds_left += (~excluded).sum(0)
        for layer in np.unique(goals.layer).tolist():
            site = model.sites[layer]
            if layer not in self._windows:
                self._windows[layer] = self._windows_of(site)
            windows = self._windows[layer]
            cost = (windows.field.cost if windows else model.cost(layer)).per_input
            for row, seed in enumerate(seeds.tolist()):
                chosen = np.flatnonzero(~excluded[row] & (goals.layer == layer))
                box, neurons = boxes[[row]], goals.neuron[chosen]
                if windows:
                    located = windows.locate(box, neurons)
                else:
                    located = self._locate_in_whole(site, seed, box, neurons)
                ranges = zip(
                    goals.lower[chosen].tolist(), goals.upper[chosen].tolist(), strict=True
                )
                for goal, ends, location in zip(chosen.tolist(), ranges, located, strict=True):
                    key, neuron, features, subnetwork = location
                    if (job := jobs.get((layer, key))) is None:
                        job = jobs[layer, key] = _Job(subnetwork, cost=cost)
                    job.clauses.setdefault((neuron, *ends), []).append(_Use(goal, seed, features))

    def _locate_in_whole(
        self, site: Site, seed: int, box: Box, neurons: Array
    ) -> Iterator[_Located]:
        """Put the neurons into jobs on the whole network up to their layer."""

        def subnetwork() -> _Subnetwork:
            return _up_to(self._model.graph, site), box, partial(_neurons, self._model, site)

        for index, neuron in enumerate(neurons.tolist()):
            yield (seed, index // MOST_CLAUSES), neuron, slice(None), subnetwork

    def _windows_of(self, site: Site) -> "_Windows | None":
        """Return a layer's receptive fields, or None if its jobs need the whole network."""
        if site.channel_axis is not None or self._region.features or self._region.relative:
            return None
        layer_field = receptive_field(self._model.graph, site.node, site.turn)
        return _Windows(layer_field) if layer_field else None

    def _worths(self, job: _Job) -> dict[_Clause, float]:
        """Return how many open goals each remaining clause would settle.

        A goal with N seeds left counts as 1 / N.
        """
        clauses, starts, goals = job.index
        sums = np.add.reduceat(
            self.open[goals] / np.maximum(self._seeds_left[goals], 1), starts
        ).tolist()
        return {
            clause: worth
            for clause, worth in zip(clauses, sums, strict=True)
            if clause in job.clauses
        }

    def _price(self, job: _Job) -> float:
        """Return the work for each goal that a turn may settle, and drop worthless clauses."""
        worths = self._worths(job)
        job.clauses = {clause: job.clauses[clause] for clause, worth in worths.items() if worth}
        if not job.clauses:
            return np.inf
        worth = max(worths.values()) if job.turns else sum(worths.values())
        return (job.cost if job.turns else _first_cost(job)) / worth

    def _take_turn(self, job: _Job, most_weights: int | None) -> Iterator[SeedCandidates | None]:
        """Advance the job's attempt by one turn's work, and record the clauses that it decides."""
        if not job.clauses:
            return
        if job.attempt is None:
            job.attempted = list(job.clauses)
            job.attempt = Attempt(_problem(job, most_weights), attack=False)
        attempt = job.attempt
        end = attempt.work + (job.cost if job.turns else FIRST_WORK / 4)
        while not attempt.rounds or attempt.work < end:
            worth_of = self._worths(job)
            listed = [worth_of.get(clause, 0.0) for clause in job.attempted]
            worths = torch.tensor(listed, dtype=torch.float64)
            attempt.open &= worths > 0
            if not attempt.open.any():
                break
            # Work on the easiest of the clauses that are worth most.
            attempt.focus = attempt.open & (worths >= worths[attempt.open].max() / 2)
            if job.turns:
                attempt.focus &= attempt.root_bounds <= attempt.root_bounds[attempt.focus].min()
            for candidates in attempt.advance(self._budget):
                yield from self._paste_into_seeds(job, candidates)
            if most_weights and attempt.reason == MEMORY:
                return
            for index in (~attempt.open).nonzero()[:, 0].tolist():
                for use in job.clauses.pop(job.attempted[index], []):
                    self._seeds_left[use.goal] -= bool(attempt.proved[index])
                    self.open[use.goal] &= bool(attempt.proved[index])
            self._conclude()
            yield None
        last_cost = job.cost if job.turns else 0.0
        job.cost = GROWTH**0.5 * max(attempt.work, last_cost, FIRST_WORK / 4)
        job.turns += 1

    def _conclude(self) -> None:
        """Mark as proved the open goals that have been ruled out around every seed."""
        self.proved |= self.open & (self._seeds_left == 0)
        self.open &= ~self.proved

    def _paste_into_seeds(self, job: _Job, candidates: Candidates) -> Iterator[SeedCandidates]:
        """Yield the windows as whole inputs, and confirm those whose goals are then all closed."""
        clauses = [job.attempted[index] for index in candidates.clauses.tolist()]
        uses_by_point = [job.clauses.get(clause, []) for clause in clauses]
        inputs, seeds = [], []
        for point, uses in zip(candidates.points, uses_by_point, strict=True):
            for use in (use for use in uses if self.open[use.goal]):
                pasted = self._region.centres[use.seed].clone(memory_format=torch.contiguous_format)
                pasted.view(-1)[use.features] = point.ravel()
                inputs.append(pasted)
                seeds.append(use.seed)
        if seeds:
            yield SeedCandidates(np.array(seeds), torch.stack(inputs))
        for index, uses in enumerate(uses_by_point):
            candidates.confirmed[index] = not any(self.open[use.goal] for use in uses)


class _Windows:
    """The receptive fields of one layer."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self._described: dict[tuple[int, ...], tuple[bytes, Array]] = {}

    def locate(self, box: Box, neurons: Array) -> Iterator[_Located]:
        """Put the neurons into jobs on their windows. Windows with equal bounds get equal keys."""
        sides = [box.lower, box.upper, *([box.centres] if isinstance(box, NormBox) else [])]
        stacked = to_numpy(torch.stack([side.ravel() for side in sides], 1))
        channels, positions = self.field.locate(neurons)
        windows: dict[tuple[int, ...], tuple[bytes, Array, Callable[[], _Subnetwork]]] = {}
        build = partial(self._problem, box)
        for channel, position in zip(
            channels.tolist(), map(tuple, positions.tolist()), strict=True
        ):
            if position not in windows:
                padding, features = self._described.get(position) or self._describe(position)
                key = padding + sha256(stacked.take(features, 0).data).digest()
                windows[position] = key, features, partial(build, position)
            key, features, subnetwork = windows[position]
            yield key, channel, features, subnetwork

    def _describe(self, at: tuple[int, ...]) -> tuple[bytes, Array]:
        """Return a key for the window's padding, and its flat indices into an input."""
        position = np.array(at)
        self._described[at] = (
            self.field.padding_at(position),
            self.field.inputs_at(position).ravel(),
        )
        return self._described[at]

    def _problem(self, box: Box, at: tuple[int, ...]) -> _Subnetwork:
        position = np.array(at)
        window = box.windows(partial(_cut, self.field.inputs_at(position)))
        return self.field.graph_at(position), window, torch.positive


def _first_cost(job: _Job) -> float:
    """Estimate a first turn's work, from the work of one forward pass that `job.cost` holds."""
    return FIRST_WORK / 20 + 3000 * job.cost


def _cut(features: Array, values: Tensor) -> Tensor:
    return values.flatten(1)[:, features]


def _up_to(graph: Graph, site: Site) -> Graph:
    """Return the graph that ends in a layer's flattened pre-activations."""
    shape = (graph.nodes[site.node].size,)
    return Graph(graph.nodes[: site.node + 1], site.node).then(Reshape(shape), shape)


def _neurons(model: GraphModel, site: Site, outputs: Tensor) -> Tensor:
    """Put a layer's flat values into the order in which its neurons are numbered."""
    maps = outputs.reshape(-1, *model.graph.nodes[site.node].shape)
    return site.laid_out(maps).reshape(*outputs.shape[:-1], -1)


def _problem(job: _Job, most_weights: int | None) -> Problem:
    """Pose the job's clauses as a problem, with a row for each finite end of a range."""
    rows, clauses = [], []
    for neuron, low, high in job.attempted:
        clause_rows = [
            (neuron, sign, end) for sign, end in ((1, low), (-1, high)) if np.isfinite(end)
        ]
        rows += clause_rows or [(neuron, 0, 0)]
        clauses.append([len(rows) - max(len(clause_rows), 1), len(rows) - 1])
    members = torch.tensor(clauses)[:, : 2 if len(rows) > len(clauses) else 1]
    graph, box, values = job.subnetwork()
    neurons, signs, ends = torch.tensor(rows, dtype=torch.float64, device=box.device).T
    return Problem(
        graph,
        box,
        lambda _, y: (values(y)[..., neurons.long()] - ends) * signs,
        members,
        most_weights=most_weights,
    )
