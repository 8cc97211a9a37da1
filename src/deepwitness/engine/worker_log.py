"""What a Dask worker writes in place of a suite.

It is sent to the *coordinator*, the process that the user started, whose judge runs the tests
again. A test travels as a *point*: its input, or the parameters that made it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from deepwitness.core.arrays import Array
from deepwitness.suite.database import in_memory
from deepwitness.suite.records import Case, Progress, Proof, Verdict, Witness
from deepwitness.suite.writer import Writer


class TestBatch(NamedTuple):
    generator: str
    seeds: Array
    points: Array
    failed: Array


@dataclass
class WorkerResults:
    """What a worker has found. Its seeds are numbered from 0 within its shard."""

    tests: list[TestBatch] = field(default_factory=list)
    proofs: list[Proof] = field(default_factory=list)
    proposed: Counter[str] = field(default_factory=Counter)
    not_finite: int = 0
    set_aside: list[int] = field(default_factory=list)
    """The seeds that count as unknown, for a near tie or outputs that were not finite."""
    warnings: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)
    model_notes: list[str] = field(default_factory=list)


class WorkerLog(Writer):
    """Collects tests and proofs in memory. Seeds come first, so seed `i` is case `i + 1`."""

    def __init__(self) -> None:
        super().__init__(in_memory(), "worker", {})
        self._results = WorkerResults()

    def take(self) -> WorkerResults:
        """Return what has been added since the last call."""
        results, self._results = self._results, WorkerResults()
        return results

    def add_cases(self, cases: Sequence[Case], inputs: Array, *_: Any, **__: Any) -> None:
        """Keep the tests' points. The coordinator has their context, and works out the outputs."""
        self.next_case += len(cases)
        if cases[0].parent is None:
            return  # The coordinator has the seeds already.
        seeds, points = np.array([case.seed - 1 for case in cases]), inputs
        if "parameters" in cases[0].details:
            # In a region of transformations, a point is its seed's index and then its parameters.
            parameters = [case.details["parameters"] for case in cases]
            points = np.column_stack([seeds, parameters]).astype(np.float32)
        failed = np.array([case.verdict is Verdict.FAILED for case in cases])
        self._results.tests.append(TestBatch(cases[0].generator, seeds, points, failed))

    def add_proof(self, proof: Proof) -> None:
        self._results.proofs.append(replace(proof, seeds=proof.seeds - 1))

    def add_witness(self, witness: Witness) -> None:
        """Do nothing, since the coordinator works out which test covers what."""

    def add_progress(self, points: Sequence[Progress]) -> None:
        """Do nothing, since only the coordinator's progress is reported."""
