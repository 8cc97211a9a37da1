"""Coverage criteria, and the account of their requirements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self, TypeAlias

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.bits import Bits
from deepwitness.core.goals import Goal, Goals
from deepwitness.core.trace import Trace

Learned: TypeAlias = dict[str, Array]
"""What criteria know of the training data, or of the seeds. A suite keeps it."""


@dataclass(frozen=True)
class Hits:
    """Row `rows[i]` of a batch meets `requirements[i]`. No such pair comes twice."""

    rows: Array
    requirements: Array
    partners: Array | None = None
    """Where it takes two tests: the name under which the earlier one was claimed."""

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
        """From (inputs, requirements) booleans."""
        rows, columns = np.divmod(np.flatnonzero(met), max(met.shape[1], 1))
        return cls(rows, requirements[columns])

    def by_row(self) -> dict[int, Array]:
        """For each row that has any, the places of its hits."""
        order = np.argsort(self.rows.astype(np.uint16), kind="stable")
        ends = np.bincount(self.rows).cumsum().tolist()
        spans = enumerate(zip([0, *ends], ends, strict=False))
        return {row: order[start:stop] for row, (start, stop) in spans if stop > start}


@dataclass(frozen=True)
class NewCoverage:
    """What some rows of a batch have added."""

    hits: Hits
    """Each newly covered requirement, once, with the first row that meets it."""
    kept: Array
    """The rows that added coverage, or that a later test could form a pair with."""


@dataclass(frozen=True)
class Sample:
    """The neurons whose requirements stand for those of all."""

    size: int
    population: int
    effective_size: float
    """How many independent draws tell as much, if each neuron's requirements are all alike."""


class Pivots(Protocol):
    """Requirements whose two tests can lie close together, around a zero of two values.

    `which` holds, for each row of a trace, the index of its requirement.
    """

    @property
    def layer(self) -> int:
        """Traces must reach this far."""

    def values(self, trace: Trace, which: Array) -> Tensor:
        """(rows, 2)."""

    def sides(self, lengths: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The values for the two tests to have, at about these distances from zero."""

    def met(self, first: Trace, second: Trace, which: Array) -> Array: ...


class Criterion:
    """Turns traces into covered requirements. Ids run from 0, group after group, and are stable.

    A criterion holds no state of a run. One that needs earlier tests has its own kind of `Ledger`.
    """

    groups: dict[str, int] | None
    """The number of requirements in each layer. None for a plain count."""
    needs: tuple[str, ...] = ()
    """What must be learned before `fit`."""
    nodes: tuple[int, ...] = ()
    """The graph's nodes that traces must hold."""
    reads_activations = False
    """Whether it reads `v`, which a model can then keep and need not compute twice."""
    sample: Sample | None = None
    takes_pairs = False
    """Whether a requirement takes two tests."""
    has_conjunctions = False
    """Whether it has a `goal` for each requirement."""
    has_neuron_goals = False
    """Whether it has `goals`."""
    has_pivots = False
    bytes_per_test = 0
    """At most, of a ledger's growth."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    @cached_property
    def starts(self) -> Array:
        """The first id of each group, and then the total."""
        return np.cumsum([0, *(self.groups or {}).values()])

    @property
    def total(self) -> int | None:
        return None if self.groups is None else int(self.starts[-1])

    @property
    def has_goals(self) -> bool:
        return self.has_conjunctions or self.has_neuron_goals

    @property
    def has_linear_goals(self) -> bool:
        """Whether they are linear in the values of the graph's nodes."""
        return self.has_goals

    def fit(self, learned: Learned) -> None:
        """It may add what it works out from that."""

    def new_coverage(self) -> "CoverageState":
        return CoverageState(self)

    def hits(self, trace: Trace, covered: Bits) -> Hits:
        """The requirements that the batch meets, among those that are not covered."""
        raise NotImplementedError

    def goals(self, requirements: Array | None = None) -> Goals:
        """For those, or all, that come down to one neuron. No input that misses one meets it."""
        return Goals.join([])

    def goal(self, requirement: int, start: Trace) -> Goal:
        """Inequalities that are enough to meet it, near one test and if need be paired with it."""
        raise NotImplementedError

    def pivots(self, requirements: Array) -> Pivots:
        raise NotImplementedError

    def home(self, requirements: Array) -> Array | None:
        """For each, the one seed in whose region it can be met. None if any will do."""
        return None

    def describe(self, requirement: int) -> str:
        return f"requirement {requirement}"

    def locate(self, requirement: int) -> tuple[int, int]:
        """A requirement's group, and its place in it."""
        group = int(np.searchsorted(self.starts, requirement, side="right")) - 1
        return group, requirement - int(self.starts[group])

    def note(self, text: str) -> None:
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
        return self.covered | self.unreachable

    @property
    def has_open(self) -> bool:
        return self.criterion.total is None or self.closed.count() < self.criterion.total

    def hits(self, trace: Trace) -> Hits:
        """What each row would add. It changes nothing."""
        return self.criterion.hits(trace, self.covered)

    def add_tests(
        self, trace: Trace, rows: Array, names: Array, hits: Hits | None = None
    ) -> NewCoverage:
        """Count these rows as tests, in order. `hits` are the batch's, if they are at hand."""
        hits = self.hits(trace) if hits is None else hits
        firsts = Hits.join([hits[places] for places in self._firsts(hits, rows)])
        return NewCoverage(firsts, np.unique(firsts.rows))

    def _firsts(self, hits: Hits, rows: Array) -> Iterator[Array]:
        by_row = hits.by_row()
        for row in rows.tolist():
            if (places := by_row.get(row)) is not None:
                places = places[~self.covered[hits.requirements[places]]]
                self.covered.add(hits.requirements[places])
                yield places
