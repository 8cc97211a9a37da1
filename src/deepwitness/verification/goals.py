"""Settling open goals: a proof around every seed that a neuron cannot get there, or an input.

A neuron of a map is a problem on its receptive field alone. Fields that see the same bounds, as on
a blank background, are one problem.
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
from deepwitness.bounds.terms import MEMORY
from deepwitness.core import heap
from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.budget import Budget
from deepwitness.core.goals import Goals
from deepwitness.core.norms import NormBox
from deepwitness.core.region import Ball
from deepwitness.graph.fields import Field, receptive_field
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.shaping import Reshape
from deepwitness.models.graph_model import GraphModel
from deepwitness.models.sites import Site
from deepwitness.verification.attempt import FIRST_WORK, GROWTH, Attempt
from deepwitness.verification.problem import Problem

MOST_PAIRS = 2**17
"""Of a goal and a seed, that are taken on at one time."""
MOST_CLAUSES = 256
KEPT_BYTES, LEAST_BYTES = 2**25, 2**20
"""Of a layer's attempts that wait for their next turn, and of each. The others begin again."""
FIRST_WEIGHTS = 2**22
"""A larger flat network has so many unsettled units that it seldom proves anything, so it waits."""

_Clause = tuple[int, float, float]
"""A neuron, and the ends that it is to lie between."""
_Parts = tuple[Graph, Box, Callable[[Tensor], Tensor]]
"""The last leads from the graph's flat outputs to neurons."""


class _Place(NamedTuple):
    """Where a clause stands for a goal."""

    goal: int
    seed: int
    features: Array | slice


@dataclass
class _Job:
    parts: Callable[[], _Parts]
    """Most jobs never get a turn."""
    clauses: dict[_Clause, list[_Place]] = field(default_factory=dict)
    turns: int = 0
    cost: float = 0.0
    """What its next turn is expected to take."""
    attempt: Attempt | None = None
    tried: list[_Clause] = field(default_factory=list)
    """The attempt's clauses."""

    @property
    def nbytes(self) -> int:
        return max(self.attempt.nbytes, LEAST_BYTES) if self.attempt else 0

    @cached_property
    def flat(self) -> tuple[list[_Clause], Array, Array]:
        """Once all are gathered: the clauses, where each one's goals begin, and those goals."""
        starts = [0, *itertools.accumulate(map(len, self.clauses.values()))][:-1]
        goals = [place.goal for own in self.clauses.values() for place in own]
        return [*self.clauses], np.array(starts), np.array(goals)


_Found = tuple[object, int, Array | slice, Callable[[], _Parts]]
"""For a neuron: the key of its problem, its place there, its inputs, and that problem."""


class GoalProver:
    def __init__(
        self,
        model: GraphModel,
        region: Ball,
        goals: Goals,
        offer: Callable[[Array, Tensor], None],
        budget: Budget,
    ) -> None:
        """`offer` is shown seeds and points that seem to meet goals, and may close those."""
        self._model, self._region, self._goals = model, region, goals
        self._offer, self._budget = offer, budget
        self.open = np.ones(len(goals), dtype=bool)
        """A caller may close goals."""
        self.proved = np.zeros(len(goals), dtype=bool)
        self._left = np.zeros(len(goals), dtype=np.int64)
        """For each goal, the seeds around which it is still to be ruled out."""
        self._windows: dict[int, _Windows | None] = {}
        self.steps = self._run()

    def _run(self) -> Iterator[None]:
        if self._model.low_precision:
            return
        jobs: dict[tuple[int, object], _Job] = {}
        seeds, size = len(self._region.centres), max(self._model.batch_size // 4, 1)
        for start in range(0, seeds, size):
            with heap.uncollected():
                self._gather(np.arange(start, min(start + size, seeds)), jobs)
            yield
        self._conclude()
        yield from self._work_on(jobs, FIRST_WEIGHTS)
        yield from self._work_on({key: job for key, job in jobs.items() if job.clauses}, None)

    def _work_on(self, jobs: dict[tuple[int, object], _Job], room: int | None) -> Iterator[None]:
        """Until each is through, or needs a flat network with more weights than there is `room`."""
        order, queues = itertools.count(), dict[int, list[tuple[float, int, _Job]]]()
        shares = (self.open / np.maximum(self._left, 1)).tolist()
        for (layer, _), job in jobs.items():
            worth = sum(shares[place.goal] for own in job.clauses.values() for place in own)
            entry = _first_cost(job) / worth if worth else np.inf, next(order), job
            heapq.heappush(queues.setdefault(layer, []), entry)
        kept, wasted = dict.fromkeys(queues, 0), dict.fromkeys(queues, 0.0)
        """For each layer, the work since its last success. Deep ones may be beyond all bounds."""
        while layers := [layer for layer, queue in queues.items() if queue]:
            layer = min(layers, key=lambda own: (queues[own][0][0] + wasted[own]) * (1 + own) ** 2)
            known, _, job = heapq.heappop(queue := queues[layer])
            kept[layer] -= job.nbytes
            if self._price(job) <= 1.5 * known:
                before, left = self._budget.work, self._left.sum()
                yield from self._take_turn(job, room)
                wasted[layer] += self._budget.work - before
                wasted[layer] *= bool(self._left.sum() == left)
            too_large = job.attempt is not None and job.attempt.reason == MEMORY
            price = np.inf if too_large else self._price(job)
            if price == np.inf or kept[layer] + job.nbytes > KEPT_BYTES:
                job.attempt = None
            if too_large:
                heap.trim()
            if price < np.inf:
                kept[layer] += job.nbytes
                heapq.heappush(queue, (price, next(order), job))

    def _gather(self, seeds: Array, jobs: dict[tuple[int, object], _Job]) -> None:
        """Intervals settle most seeds for most goals. The rest become clauses."""
        model, goals, boxes = self._model, self._goals, self._region.box(seeds)
        excluded = intervals.excluded(model, boxes, goals)
        self._budget.spend(intervals.COST * model.cost(int(goals.layer.max())).of(len(seeds)))
        self._left += (~excluded).sum(0)
        for layer in np.unique(goals.layer).tolist():
            site = model.sites[layer]
            if layer not in self._windows:
                self._windows[layer] = _Windows(own) if (own := self._field(site)) else None
            windows = self._windows[layer]
            cost = (windows.field.cost if windows else model.cost(layer)).per_input
            for row, seed in enumerate(seeds.tolist()):
                chosen, box = np.flatnonzero(~excluded[row] & (goals.layer == layer)), boxes[[row]]
                ids = goals.neuron[chosen]
                found = windows.find(box, ids) if windows else self._whole(site, seed, box, ids)
                ends = zip(goals.lower[chosen].tolist(), goals.upper[chosen].tolist(), strict=True)
                for goal, end, (key, neuron, features, parts) in zip(
                    chosen.tolist(), ends, found, strict=True
                ):
                    if (job := jobs.get((layer, key))) is None:
                        job = jobs[layer, key] = _Job(parts, cost=cost)
                    job.clauses.setdefault((neuron, *end), []).append(_Place(goal, seed, features))

    def _whole(self, site: Site, seed: int, box: Box, neurons: Array) -> Iterator[_Found]:
        def parts() -> _Parts:
            return _up_to(self._model.graph, site), box, partial(_neurons, self._model, site)

        for place, neuron in enumerate(neurons.tolist()):
            yield (seed, place // MOST_CLAUSES), neuron, slice(None), parts

    def _field(self, site: Site) -> Field | None:
        plain = (
            site.channel_axis is None and not self._region.features and not self._region.relative
        )
        return receptive_field(self._model.graph, site.node, site.turn) if plain else None

    def _worths(self, job: _Job) -> dict[_Clause, float]:
        """How many open goals each clause that is left would settle, in parts of goals."""
        clauses, starts, goals = job.flat
        sums = np.add.reduceat(self.open[goals] / np.maximum(self._left[goals], 1), starts).tolist()
        return {own: worth for own, worth in zip(clauses, sums, strict=True) if own in job.clauses}

    def _price(self, job: _Job) -> float:
        """The work for each goal that a turn may settle. It also drops what no longer matters."""
        worths = self._worths(job)
        job.clauses = {clause: job.clauses[clause] for clause, worth in worths.items() if worth}
        if not job.clauses:
            return np.inf
        worth = max(worths.values()) if job.turns else sum(worths.values())
        return (job.cost if job.turns else _first_cost(job)) / worth

    def _take_turn(self, job: _Job, room: int | None) -> Iterator[None]:
        if not job.clauses:
            return
        if job.attempt is None:
            job.tried = list(job.clauses)
            job.attempt = Attempt(_problem(job, room), partial(self._confirm, job), attack=False)
        attempt = job.attempt
        end = attempt.work + (job.cost if job.turns else FIRST_WORK / 4)
        while not attempt.rounds or attempt.work < end:
            known = self._worths(job)
            worths = torch.tensor([known.get(own, 0.0) for own in job.tried], dtype=torch.float64)
            attempt.open &= worths > 0
            if not attempt.open.any():
                break
            # The easiest of those that are worth most.
            attempt.focus = attempt.open & (worths >= worths[attempt.open].max() / 2)
            if job.turns:
                attempt.focus &= attempt.tops <= attempt.tops[attempt.focus].min()
            attempt.advance(self._budget)
            if room and attempt.reason == MEMORY:
                return
            for place in (~attempt.open).nonzero()[:, 0].tolist():
                for own in job.clauses.pop(job.tried[place], []):
                    self._left[own.goal] -= bool(attempt.proved[place])
                    self.open[own.goal] &= bool(attempt.proved[place])
            self._conclude()
            yield
        job.cost = GROWTH**0.5 * max(attempt.work, job.cost * bool(job.turns), FIRST_WORK / 4)
        job.turns += 1

    def _conclude(self) -> None:
        self.proved |= self.open & (self._left == 0)
        self.open &= ~self.proved

    def _confirm(self, job: _Job, points: Tensor, clauses: Tensor) -> Tensor:
        """Each window is pasted into its seeds, at each of its places."""
        places = [job.clauses.get(job.tried[clause], []) for clause in clauses.tolist()]
        pasted, seeds = [], []
        for point, own in zip(points, places, strict=True):
            for place in (place for place in own if self.open[place.goal]):
                pasted.append(
                    whole := self._region.centres[place.seed].clone(
                        memory_format=torch.contiguous_format
                    )
                )
                whole.view(-1)[place.features] = point.ravel()
                seeds.append(place.seed)
        if seeds:
            self._offer(np.array(seeds), torch.stack(pasted))
        return torch.tensor([not any(self.open[p.goal] for p in own) for own in places])


class _Windows:
    """The receptive fields of one layer."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self._known: dict[tuple[int, ...], tuple[bytes, Array]] = {}

    def find(self, box: Box, neurons: Array) -> Iterator[_Found]:
        sides = [box.lower, box.upper, *([box.centres] if isinstance(box, NormBox) else [])]
        stacked = torch.stack([side.ravel() for side in sides], 1).numpy()
        channels, positions = self.field.locate(neurons)
        windows: dict[tuple[int, ...], tuple[bytes, Array, Callable[[], _Parts]]] = {}
        problem = partial(self._problem, box)
        for channel, at in zip(channels.tolist(), map(tuple, positions.tolist()), strict=True):
            if at not in windows:
                padding, features = self._known.get(at) or self._learn(at)
                key = padding + sha256(stacked.take(features, 0).data).digest()
                windows[at] = key, features, partial(problem, at)
            key, features, parts = windows[at]
            yield key, channel, features, parts

    def _learn(self, at: tuple[int, ...]) -> tuple[bytes, Array]:
        position = np.array(at)
        self._known[at] = self.field.padding_at(position), self.field.inputs_at(position).ravel()
        return self._known[at]

    def _problem(self, box: Box, at: tuple[int, ...]) -> _Parts:
        own = box.windows(partial(_cut, self.field.inputs_at(position := np.array(at))))
        return self.field.graph_at(position), own, torch.positive


def _first_cost(job: _Job) -> float:
    return FIRST_WORK / 20 + 3000 * job.cost


def _cut(features: Array, values: Tensor) -> Tensor:
    return values.flatten(1)[:, features]


def _up_to(graph: Graph, site: Site) -> Graph:
    whole = Graph(graph.nodes[: site.node + 1], site.node)
    return whole.then(Reshape(shape := (graph.nodes[site.node].size,)), shape)


def _neurons(model: GraphModel, site: Site, outputs: Tensor) -> Tensor:
    maps = outputs.reshape(-1, *model.graph.nodes[site.node].shape)
    return site.laid_out(maps).reshape(*outputs.shape[:-1], -1)


def _problem(job: _Job, room: int | None) -> Problem:
    """A row for each finite end of a goal."""
    rows, clauses = [], []
    for neuron, low, high in job.tried:
        own = [(neuron, sign, end) for sign, end in ((1, low), (-1, high)) if np.isfinite(end)]
        rows += own or [(neuron, 0, 0)]
        clauses.append([len(rows) - max(len(own), 1), len(rows) - 1])
    neurons, signs, ends = torch.tensor(rows, dtype=torch.float64).T
    members = torch.tensor(clauses)[:, : 1 + (len(rows) > len(clauses))]
    graph, box, values = job.parts()
    return Problem(
        graph,
        box,
        lambda _, y: (values(y)[..., neurons.long()] - ends) * signs,
        members,
        most_weights=room,
    )
