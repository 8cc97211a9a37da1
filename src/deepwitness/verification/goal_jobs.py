"""Turns coverage goals into problems for branch and bound.

A *goal* is a range in which one neuron's value must lie. A goal around one seed is a *clause*, and
clauses on the same part of the network and the same inputs form a *job*.

A neuron of a feature map needs only its receptive field, whose inputs are a *window*. Windows that
have the same bounds, as on a blank background, share one job.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.goals import Goals
from deepwitness.core.norms import NormBox
from deepwitness.core.region import Ball
from deepwitness.graph.fields import Field, receptive_field
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.shaping import Reshape
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.sites import Site
from deepwitness.verification.attempt import Attempt
from deepwitness.verification.problem import Problem
from deepwitness.verification.stepwise import FIRST_WORK

MOST_CLAUSES = 256
"""A job on the whole network has at most this many clauses."""
LEAST_COST = FIRST_WORK / 20
"""The work of a first turn on the smallest network."""
LEAST_BYTES = 2**20
"""Each paused attempt counts for at least this much memory."""

Clause = tuple[int, float, float]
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
class Job:
    """The clauses that one attempt at branch and bound works on together."""

    subnetwork: Callable[[], _Subnetwork]
    """It is built only when needed, since most jobs never get a turn."""
    clauses: dict[Clause, list[_Use]] = field(default_factory=dict)
    turns: int = 0
    cost: float = 0.0
    """The work that the next turn is expected to take."""
    is_large: bool = False
    """Whether an attempt with a low limit on its memory has failed."""
    attempt: Attempt | None = None
    attempted: list[Clause] = field(default_factory=list)
    """The attempt's clauses, in its order."""

    @property
    def nbytes(self) -> int:
        return max(self.attempt.nbytes, LEAST_BYTES) if self.attempt else 0

    @cached_property
    def index(self) -> tuple[list[Clause], Array, Array, Array]:
        """The clauses, the start of each one's uses, and the seeds and goals of those. Read it only
        once complete."""
        starts = [0, *itertools.accumulate(map(len, self.clauses.values()))][:-1]
        pairs = [(use.seed, use.goal) for uses in self.clauses.values() for use in uses]
        seeds, goals = np.array(pairs).T
        return [*self.clauses], np.array(starts), seeds, goals


_Located = tuple[object, int, Array | slice, Callable[[], _Subnetwork]]
"""A neuron's job key, its index in the job's subnetwork, its inputs, and that subnetwork."""


class JobMaker:
    """Puts the goals of one layer into jobs."""

    def __init__(self, model: GraphModel, region: Ball, layer: int) -> None:
        self._model, self._region, self._site = model, region, model.sites[layer]
        site, self._windows = self._site, None
        if site.channel_axis is None and not region.features and not region.relative:
            layer_field = receptive_field(model.graph, site.node, site.turn)
            self._windows = _Windows(layer_field) if layer_field else None
        self._cost = (self._windows.field.cost if self._windows else model.cost(layer)).per_input

    def add(self, jobs: dict[object, Job], seed: int, goals: Goals, chosen: Array) -> None:
        """Add a clause to the jobs for each of the `chosen` goals around one seed."""
        box, neurons = self._region.box(np.array([seed])), goals.neuron[chosen]
        if self._windows:
            located = self._windows.locate(box, neurons)
        else:
            located = self._locate_in_whole(seed, box, neurons)
        ranges = zip(goals.lower[chosen].tolist(), goals.upper[chosen].tolist(), strict=True)
        for goal, ends, location in zip(chosen.tolist(), ranges, located, strict=True):
            key, neuron, features, subnetwork = location
            if (job := jobs.get(key)) is None:
                job = jobs[key] = Job(subnetwork, cost=self._cost)
            job.clauses.setdefault((neuron, *ends), []).append(_Use(goal, seed, features))

    def _locate_in_whole(self, seed: int, box: Box, neurons: Array) -> Iterator[_Located]:
        """Put the neurons into jobs on the whole network up to their layer."""
        model, site = self._model, self._site

        def subnetwork() -> _Subnetwork:
            return _up_to(model.graph, site), box, partial(_neurons, model, site)

        for index, neuron in enumerate(neurons.tolist()):
            yield (seed, index // MOST_CLAUSES), neuron, slice(None), subnetwork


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


def first_cost(job: Job) -> float:
    """Estimate a first turn's work, from the work of one forward pass that `job.cost` holds."""
    return LEAST_COST + 3000 * job.cost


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


def problem_of(job: Job, most_weights: int | None) -> Problem:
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
