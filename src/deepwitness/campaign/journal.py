"""What a worker's campaign writes in place of a suite. The coordinator judges its tests again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.suite.database import in_memory
from deepwitness.suite.records import Case, Progress, Proof, Witness
from deepwitness.suite.writer import Writer


@dataclass
class Yield:
    """Seeds are numbered from 0, in the worker's own region."""

    tests: list[tuple[str, Array, Array]] = field(default_factory=list)
    """In batches: the generator, the seeds and the points."""
    proofs: list[Proof] = field(default_factory=list)
    proposed: Counter[str] = field(default_factory=Counter)
    not_finite: int = 0
    set_aside: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """The model's."""


class Journal(Writer):
    def __init__(self) -> None:
        super().__init__(in_memory(), "worker", {})
        self._kept = Yield()

    def take(self) -> Yield:
        kept, self._kept = self._kept, Yield()
        return kept

    def add_cases(self, cases: Sequence[Case], inputs: Array) -> None:
        self.next_case += len(cases)
        if cases[0].parent is not None:
            seeds = np.array([case.seed - 1 for case in cases])
            self._kept.tests.append((cases[0].generator, seeds, points_of(cases, inputs, seeds)))

    def add_proof(self, proof: Proof) -> None:
        self._kept.proofs.append(replace(proof, seeds=proof.seeds - 1))

    def add_witness(self, witness: Witness) -> None:
        pass

    def add_progress(self, points: Sequence[Progress]) -> None:
        pass


def points_of(cases: Sequence[Case], inputs: Array, seeds: Array) -> Array:
    """Of generated tests. In a region of parameters, a point begins with its seed's index."""
    if "parameters" not in cases[0].details:
        return inputs
    return np.column_stack([seeds, [c.details["parameters"] for c in cases]]).astype(np.float32)
