"""The protocol for test generators, and what they are handed.

A *point* is what a generator varies: an input, or the parameters that one is made from. The
*region* holds the points that are allowed around each seed, and the *oracle* decides which of them
fail. A *goal* states a requirement as inequalities on neurons. A seed's *context* holds the model's
other inputs, such as a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget
from deepwitness.core.corpus import Corpus
from deepwitness.core.criterion import Criterion
from deepwitness.core.errors import InputError
from deepwitness.core.frontier import Frontier
from deepwitness.core.images import ImageLayout
from deepwitness.core.model import Access, Model
from deepwitness.core.oracle import Oracle
from deepwitness.core.region import Ball, Region
from deepwitness.core.task import Task
from deepwitness.core.tolerances import neuron_margin
from deepwitness.core.trace import Trace


class UnsupportedError(InputError):
    """A generator cannot work in a setting. The message completes "NAME needs ..."."""


@runtime_checkable
class MovingRegion(Protocol):
    """A region that may move a picture, and so the boxes and masks that are expected in it."""

    def moves_labels(self, task: Task) -> bool: ...

    def moved_labels(self, task: Task, expected: Array, points: Tensor) -> Array: ...


@dataclass(frozen=True)
class Setting:
    """The model, region, oracle and criteria of a search.

    A generator is built from this, and raises `UnsupportedError` if it cannot work in it.
    """

    model: Model
    """The model, as a function of the region's points."""
    region: Region
    oracle: Oracle
    criteria: Sequence[Criterion]

    @property
    def gradients(self) -> bool:
        return Access.GRADIENTS in self.model.access

    @property
    def device(self) -> torch.device:
        """Return the device that holds the region's points."""
        return self.region.centres.device

    def batch(self, points: Tensor, seeds: Array) -> Batch:
        """Return points together with the context of their seeds, ready for the model."""
        return self.oracle.batch(points, seeds)

    @property
    def moves_labels(self) -> bool:
        """Return whether a test may be judged by another label than its seed's."""
        if isinstance(self.region, Ball) or not self.oracle.keeps_labels:
            return False
        return isinstance(self.region, MovingRegion) and self.region.moves_labels(self.model.task)

    def oracle_for(self, points: Tensor, seeds: Array) -> tuple[Oracle, Array]:
        """Return the oracle that judges these points, and what it takes as their `seeds`."""
        if not self.moves_labels:
            return self.oracle, seeds
        assert isinstance(self.region, MovingRegion)
        expected = self.oracle.context.expected[seeds]
        moved = self.region.moved_labels(self.model.task, expected, points)
        return self.oracle.expecting(moved, seeds), np.arange(len(seeds))

    def tensor(self, values: Array | Tensor) -> Tensor:
        """Return values as a tensor on the device of the region's points."""
        return torch.as_tensor(values, device=self.device)

    def run_for_gradients(
        self, points: Tensor, seeds: Array, upto: int | None = None, leak: bool = True
    ) -> Trace:
        """Run points in their seeds' context, for a backward pass. The caller charges the work."""
        return self.model.run_for_gradients(self.batch(points, seeds), upto, leak)

    @property
    def pictures(self) -> ImageLayout | None:
        """Return the layout of the points, or None if they are not pictures."""
        return self.region.pictures if isinstance(self.region, Ball) else None

    def require(self, holds: object, need: str) -> None:
        """Refuse the setting unless a condition holds. `need` completes "NAME needs ..."."""
        if not holds:
            raise UnsupportedError(need)

    def require_gradients(self) -> None:
        self.require(self.gradients, "gradients, of the model and of any relation or condition")

    def require_fixed_labels(self) -> None:
        need = "boxes and masks that stay in their places, and so no geometric change"
        self.require(not self.moves_labels, need)

    def require_one_input(self) -> None:
        self.require(not self.oracle.context.seed_context, "a model of one input")

    def require_goals(self) -> None:
        has_goals = any(criterion.has_goals for criterion in self.criteria)
        self.require(has_goals, "a criterion that gives goals, such as nc")


@dataclass(frozen=True)
class Search(Setting):
    """The state of a running search. A generator draws from `rng`, charges its work to `budget`,
    and only reads the rest."""

    corpus: Corpus
    """The stored tests."""
    frontier: Frontier
    """The open goals, each with the stored tests that come closest to it."""
    budget: Budget
    rng: np.random.Generator
    magnitudes: Array
    """Each layer's usual absolute value on the first seeds."""
    findings: dict[str, Any] = field(default_factory=dict)
    """What a generator has learned beside its tests. The suite stores it as JSON."""

    def margin(self, layer: int) -> float:
        """Return how far beyond a goal's threshold to aim, so that every runtime agrees that it is
        met."""
        return neuron_margin(float(self.magnitudes[layer]))

    def random_seeds(self, count: int) -> Array:
        """Return the indices of this many seeds, drawn at random."""
        return self.rng.integers(len(self.corpus.expected), size=count)

    def run(self, points: Tensor, seeds: Array | None = None, upto: int | None = None) -> Trace:
        """Run the model on points, to the end or as far as a layer, and charge the work.

        A model of several inputs needs the index of each point's seed, to find its context.
        """
        self.budget.spend(self.model.cost(upto).of(len(points)))
        return self.model.run(Batch(points) if seeds is None else self.batch(points, seeds), upto)

    def run_tests(self, tests: Array) -> Trace:
        """Run stored tests again, by their indices in the corpus."""
        return self.run(self.corpus.points(tests), self.corpus.seed_of[tests])

    def margins_of(
        self, trace: Trace, seeds: Array, targets: Array | None = None, points: Tensor | None = None
    ) -> Tensor:
        """Return the oracle's margins, and set aside the seeds whose outputs were not finite.

        With the `points` of the trace, boxes and masks are expected where those have moved them.
        """
        assert trace.scores is not None
        if not self.oracle.judges_nan and not trace.scores.isfinite().all():
            usable = self.model.task.usable(to_numpy(trace.scores))
            self.corpus.set_aside[seeds[~usable]] = True
        oracle, keys = (self.oracle, seeds) if points is None else self.oracle_for(points, seeds)
        return oracle.margin(trace, keys, targets)

    def failure_margins(self, points: Tensor, seeds: Array) -> Array:
        """Return the oracle's margin for any number of points. It is positive where a point
        fails."""
        margins = []
        for start in range(0, len(seeds), self.model.batch_size):
            batch = slice(start, start + self.model.batch_size)
            trace = self.run(points[batch], seeds[batch])
            margins.append(self.margins_of(trace, seeds[batch], points=points[batch]))
        return to_numpy(torch.cat(margins).double().nan_to_num(-1e300, 1e300, -1e300))

    def random(self, *shape: int) -> Tensor:
        """Return numbers that are uniform from 0 to 1."""
        return self.tensor(self.rng.random(shape, np.float32))

    def normal(self, *shape: int) -> Tensor:
        return self.tensor(self.rng.standard_normal(shape, np.float32))


@dataclass(frozen=True)
class Proposal:
    """Candidate tests. Only the judge decides whether they cover anything or fail."""

    generator: str
    points: Tensor
    parents: Array
    """For each point, the index of the stored test that it was made from. It has that test's
    seed."""
    effort: Array | float = 0.0
    """How much search for a failure each point took, counted in tried inputs (`core.effort`)."""
    paired: bool = False
    """Whether rows `2i` and `2i + 1` are meant to cover a requirement together."""
    final: bool = False
    """Whether its failures are stored as they are, without being moved nearer to their seeds."""
    are_nearest: bool = False
    """Whether each point is nearer than its seed's stored failures, and so is kept if it fails."""
    seeks_damage: bool = False
    """Whether a point is also kept, whatever its verdict, if it does more damage than its seed's
    stored cases. Only a `GradedTask` has damage."""

    @cached_property
    def kept(self) -> Array:
        """Return each point's index among the stored tests, or -1. The judge fills this in."""
        return np.full(len(self.parents), -1)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, points=self.points[rows], parents=self.parents[rows])

    @classmethod
    def empty(cls, generator: str) -> Self:
        """Return the proposal of a step that found nothing."""
        return cls(generator, torch.zeros(0), np.zeros(0, dtype=np.int64))


class Generator(Protocol):
    """A method that makes tests, one step at a time."""

    def propose(self, search: Search) -> Proposal | None:
        """Take one step, or return None if there is nothing to try."""
