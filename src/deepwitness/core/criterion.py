"""The base class of coverage criteria, and the state of their requirements during a run.

A `Trace` holds the neuron values and the scores of one batch. A *hit* is a row of the batch that
meets a requirement. A *goal* states a requirement as inequalities on neurons, so that generators
and provers can aim at it. `Bits` is a set of requirement ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, narrowest, to_numpy
from deepwitness.core.bits import Bits
from deepwitness.core.errors import InputError
from deepwitness.core.goals import Goal, Goals
from deepwitness.core.trace import Trace

Learned: TypeAlias = dict[str, Array]
"""The arrays that criteria learn from the training data or the seeds, by name. A suite stores
them."""

HITS_PER_PART = 4096
"""This many hits are marked as covered together."""


@dataclass(frozen=True)
class Hits:
    """Pairs of a row of a batch and a requirement: `rows[i]` meets `requirements[i]`. No pair comes
    twice."""

    rows: Array
    requirements: Array
    partners: Array | None = None
    """For requirements that take two tests, the id of the earlier test of each pair."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Array) -> Self:
        partners = None if self.partners is None else self.partners[index]
        return type(self)(self.rows[index], self.requirements[index], partners)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        none = np.zeros(0, dtype=np.int64)
        paired = [part.partners for part in parts if part.partners is not None]
        return cls(
            np.concatenate([none, *(part.rows for part in parts)]),
            np.concatenate([none, *(part.requirements for part in parts)]),
            np.concatenate(paired) if paired else None,
        )

    @classmethod
    def where(cls, met: Array, requirements: Array) -> Self:
        """Build the pairs from booleans of shape (inputs, requirements)."""
        rows, columns = np.divmod(np.flatnonzero(met), max(met.shape[1], 1))
        return cls(rows, requirements[columns])

    @classmethod
    def of_open(cls, met: Tensor, requirements: Tensor, covered: Bits) -> Self:
        """Build the pairs that are new, on the device, so that only those reach the host.

        `met` holds booleans of shape (inputs, columns). `requirements` has the id of each column,
        or of each entry.
        """
        rows, columns = (met & ~covered.contains(requirements)).nonzero().unbind(1)
        return cls(*to_numpy(torch.stack([rows, requirements.expand_as(met)[rows, columns]])))

    @classmethod
    def among_open(cls, met: Tensor | Array, covered: Bits) -> Self:
        """Build the pairs that are new, from booleans of shape (inputs, all requirements)."""
        met = torch.as_tensor(met)
        if met.dtype != torch.bool or met.shape[1:] != (covered.size,):
            raise InputError(
                f"Hits.among_open takes booleans of shape (inputs, {covered.size}), but it got "
                f"{str(met.dtype).removeprefix('torch.')} of shape {tuple(met.shape)}.\n"
                "Give a column for each requirement that the criterion's `groups` count."
            )
        return cls.of_open(met, torch.arange(covered.size, device=met.device), covered)

    def by_row(self) -> dict[int, Array]:
        """Return the indices of each row's hits, for the rows that have any."""
        # NumPy uses a radix sort for 16-bit keys, which is much faster.
        order = np.argsort(narrowest(self.rows), kind="stable")
        ends = np.bincount(self.rows).cumsum().tolist()
        spans = enumerate(zip([0, *ends], ends, strict=False))
        return {row: order[start:stop] for row, (start, stop) in spans if stop > start}


@dataclass(frozen=True)
class NewCoverage:
    """What some rows of a batch have added to the coverage."""

    hits: Hits
    """Each newly covered requirement, with the first row that meets it."""
    kept: Array
    """The rows that added coverage, or that a later test could form a pair with."""


@dataclass(frozen=True)
class Sample:
    """A random sample of the neurons or of the seeds' regions, whose requirements are counted."""

    size: int
    population: int
    effective_size: float
    """The number of independent draws that would be as precise, if the requirements of each neuron
    were all met or all missed."""


class Pivots(Protocol):
    """Requirements whose two tests can lie close together, on either side of a point where two
    values are zero.

    In each method, `which` holds the index of the requirement for each row of the trace.
    """

    @property
    def layer(self) -> int:
        """Return the deepest layer that a trace must reach."""

    def values(self, trace: Trace, which: Array) -> Tensor:
        """Return the two values, shape (rows, 2)."""

    def sides(self, lengths: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return the values that the first and the second test should have, about `lengths` away
        from zero."""

    def met(self, first: Trace, second: Trace, which: Array) -> Array:
        """Return whether each pair of rows meets its requirement."""


class Criterion:
    """A coverage criterion, which says which requirements a batch of inputs meets.

    A subclass sets `groups` and implements `hits`. Requirements are numbered from 0, group after
    group. A criterion holds no state of a run: one that depends on earlier tests returns its own
    kind of `CoverageState` from `new_coverage`.
    """

    groups: dict[str, int] | None
    """The number of requirements in each group, which is usually a layer. It is None for a
    criterion that only counts, and has no total."""
    needs: tuple[str, ...] = ()
    """The names of what must be learned from the training data before `fit`."""
    nodes: tuple[int, ...] = ()
    """The nodes of the graph whose values each trace must hold."""
    reads_activations = False
    """Whether it reads the values after the activation functions, which the model then keeps."""
    reads_negatives = True
    """Whether it matters to `hits` how far a pre-activation lies below 0."""
    sample: Sample | None = None
    takes_pairs = False
    """Whether a requirement takes two tests."""
    has_conjunctions = False
    """Whether it implements `goal`."""
    has_neuron_goals = False
    """Whether it implements `goals`."""
    has_pivots = False
    """Whether it implements `pivots`."""
    bytes_per_test = 0
    """The most memory that its coverage state needs for each test."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    @cached_property
    def starts(self) -> Array:
        """Return the first requirement id of each group, followed by the total."""
        return np.cumsum([0, *(self.groups or {}).values()])

    @property
    def total(self) -> int | None:
        return None if self.groups is None else int(self.starts[-1])

    @property
    def has_goals(self) -> bool:
        return self.has_conjunctions or self.has_neuron_goals

    @property
    def has_linear_goals(self) -> bool:
        """Return whether its goals are linear in the values of the graph's nodes."""
        return self.has_goals

    def fit(self, learned: Learned) -> None:
        """Take in what was learned. It may add arrays that it derives, for the suite to store."""

    def new_coverage(self) -> "CoverageState":
        """Return a state in which nothing is covered yet."""
        return CoverageState(self)

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        """Return the requirements that each row of the batch meets, leaving out those already
        `covered`."""
        raise NotImplementedError

    def goals(self, requirements: Array | None = None) -> Goals:
        """Return an interval of one neuron for each of these requirements, or for all, that has
        one.

        An input meets the requirement only if the neuron lies in the interval. So a proof that it
        never does shows the requirement to be unreachable.
        """
        return Goals.join([])

    def goal(self, requirement: int, start: Trace) -> Goal:
        """Return inequalities that suffice to meet a requirement, near the test `start` or paired
        with it."""
        raise NotImplementedError

    def pivots(self, requirements: Array) -> Pivots:
        """Return what guides a search to the pairs of tests that meet these requirements."""
        raise NotImplementedError

    def home(self, requirements: Array) -> Array | None:
        """Return for each requirement the only seed in whose region it can be met, or None if any
        seed will do."""
        return None

    def describe(self, requirement: int) -> str:
        """Return a requirement in words, for the report."""
        return f"requirement {requirement}"

    def locate(self, requirement: int) -> tuple[int, int]:
        """Return a requirement's group, and its index within that group."""
        group = int(np.searchsorted(self.starts, requirement, side="right")) - 1
        return group, requirement - int(self.starts[group])

    def note(self, text: str) -> None:
        """Add a sentence to the report, unless it is there already."""
        if text not in self.notes:
            self.notes.append(text)


class CoverageState:
    """The state of each requirement of one criterion: covered, unreachable or open."""

    depends_on_order = False
    """Whether what a test covers depends on the tests before it."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion
        self.covered = Bits(criterion.total or 0)
        self.unreachable = Bits(criterion.total or 0)

    @property
    def closed(self) -> Bits:
        """Return the requirements that are covered or unreachable."""
        return self.covered | self.unreachable

    @property
    def has_open(self) -> bool:
        return self.criterion.total is None or self.closed.count() < self.criterion.total

    def hits(self, trace: Trace) -> Hits:
        """Return what each row would newly cover, without changing the state."""
        return self.criterion.hits(trace, self.covered)

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        """Count these rows of a batch as tests, in order, under the ids `names`.

        A caller that already has the batch's `hits` can pass them.
        """
        hits = self.hits(trace) if hits is None else hits
        turns = np.full(len(trace), len(rows))
        turns[rows] = np.arange(len(rows))
        turn = turns[hits.rows]
        order = np.argsort(narrowest(turn), kind="stable")[: np.count_nonzero(turn < len(rows))]
        # Each part is rid of what the earlier ones have covered, which leaves little to sort.
        parts = np.array_split(order, len(order) // HITS_PER_PART + 1)
        firsts = hits[np.concatenate([self._firsts(hits, part) for part in parts])]
        return NewCoverage(firsts, np.unique(firsts.rows))

    def measure(self, trace: Trace, names: Array) -> Array:
        """Count every row of a batch as a test, and return only the rows to keep."""
        return self.add_tests(trace, np.arange(len(trace)), names).kept

    def _firsts(self, hits: Hits, indices: Array) -> Array:
        """Return the indices of the first hits of open requirements, and mark those covered."""
        indices = indices[~self.covered[hits.requirements[indices]]]
        requirements, firsts = np.unique(hits.requirements[indices], return_index=True)
        self.covered.add(requirements)
        return indices[np.sort(firsts)]
