"""Coverage criteria, and the account of their requirements."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.core.goals import Goals
from deepwitness.core.model import Trace


@dataclass(frozen=True)
class Hits:
    """Which inputs of a batch meet which requirements."""

    requirements: Array
    """(R,) ids, each met by at least one input."""
    by_input: Array
    """(inputs, R) booleans."""


class Criterion(Protocol):
    """Turns traces into covered requirements. Ids run from 0, group after group, and are stable."""

    @property
    def groups(self) -> dict[str, int]:
        """The number of requirements in each layer."""

    def hits(self, trace: Trace, wanted: Array) -> Hits:
        """The `wanted` requirements (a mask) that the batch meets."""

    def goals(self) -> Goals:
        """A goal for each requirement that has one. No input that misses the goal meets it."""


class Ledger:
    """The state of each requirement of one criterion: covered, unreachable or open."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion
        total = sum(criterion.groups.values())
        self.covered = np.zeros(total, dtype=bool)
        self.unreachable = np.zeros(total, dtype=bool)

    @property
    def open(self) -> Array:
        return ~(self.covered | self.unreachable)
