"""What a Dask worker writes in place of a suite.

It is sent to the *coordinator*, the process that the user started. The worker has judged and
encoded each case, so the coordinator has only to number it and to insert it. The seeds' numbers are
known in advance, so those come as finished rows of the suite.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from deepwitness.core.answers import Answer
from deepwitness.core.arrays import Array, NamedArrays, narrowest
from deepwitness.core.corpus import Failures
from deepwitness.core.criterion import Hits
from deepwitness.suite.case_rows import CaseRows
from deepwitness.suite.database import in_memory
from deepwitness.suite.records import Case, Progress, Proof, Verdict, Witness
from deepwitness.suite.writer import Writer


class JudgedCase(NamedTuple):
    """A seed or a test, without the ids that only the coordinator can give it."""

    seed: int
    generator: str
    observed: Answer
    verdict: Verdict
    distance: float
    details: dict[str, Any]
    encoded_input: tuple[str, bytes]
    outputs: NamedArrays

    @property
    def outcome(self) -> int:
        """Return the way in which a failing case fails, such as its wrong class."""
        outcome: int = self.details.get("outcome", self.observed)
        return outcome


def failures_among(cases: Sequence[JudgedCase]) -> Failures:
    rows = [row for row, case in enumerate(cases) if case.verdict is Verdict.FAILED]
    outcomes = np.array([cases[row].outcome for row in rows], dtype=np.int64)
    distances = np.array([cases[row].distance for row in rows])
    return Failures(np.array(rows, dtype=np.int64), outcomes, distances)


@dataclass
class WorkerResults:
    """What a worker has found. Its seeds are numbered from 0 within its shard."""

    batches: list[list[JudgedCase]] = field(default_factory=list)
    first_hits: dict[int, Hits] = field(default_factory=dict)
    """By criterion, each newly covered requirement with the index of its witness in `cases`."""
    proofs: list[Proof] = field(default_factory=list)
    proposed: Counter[str] = field(default_factory=Counter)
    not_finite: int = 0
    unconfirmed: int = 0
    set_aside: list[int] = field(default_factory=list)
    """The seeds that count as unknown, for a near tie or outputs that were not finite."""
    warnings: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)
    notes: list[list[str]] = field(default_factory=list)
    """The model's notes, and then those of each criterion."""

    @property
    def cases(self) -> list[JudgedCase]:
        return list(chain.from_iterable(self.batches))


class WorkerLog(Writer):
    """Collects cases and proofs in memory. Seeds come first, so seed `i` is case `i + 1`."""

    def __init__(self) -> None:
        super().__init__(in_memory(), "worker", {})
        self._results, self._first_case = WorkerResults(), self.next_case
        self._hits: dict[int, list[Hits]] = defaultdict(list)
        self.keeps_witnesses = True

    def take(self) -> WorkerResults:
        """Return what has been added since the last call."""
        results = self._results
        for criterion, parts in self._hits.items():
            hits = Hits.join(parts)
            results.first_hits[criterion] = Hits(narrowest(hits.rows), narrowest(hits.requirements))
        self._results, self._first_case = WorkerResults(), self.next_case
        self._hits.clear()
        return results

    def add_encoded_cases(
        self,
        cases: Sequence[Case],
        inputs: Iterable[tuple[str, bytes]],
        context: NamedArrays | None = None,
        outputs: Sequence[NamedArrays] = (),
    ) -> None:
        """Keep the cases without their context, which the coordinator has."""
        self.next_case += len(cases)
        batch = [
            JudgedCase(
                seed=case.seed - 1,
                generator=case.generator,
                observed=case.observed,
                verdict=case.verdict,
                distance=case.distance,
                details=case.details,
                encoded_input=encoded,
                outputs=named,
            )
            for case, encoded, named in zip(cases, inputs, outputs or repeat({}), strict=False)
        ]
        self._results.batches.append(batch)

    def add_proof(self, proof: Proof) -> None:
        self._results.proofs.append(replace(proof, seeds=proof.seeds - 1))

    def add_witness(self, witness: Witness) -> None:
        if self.keeps_witnesses:
            rows = np.full(len(witness.requirements), witness.case - self._first_case)
            self._hits[witness.criterion].append(Hits(rows, witness.requirements))

    def add_progress(self, points: Sequence[Progress]) -> None:
        """Do nothing, since only the coordinator's progress is reported."""


class JudgedSeeds(NamedTuple):
    """Consecutive seeds that a worker has run, for the coordinator to store."""

    rows: CaseRows
    failures: Failures
    """The seeds that fail as they are, as they can under a property."""
    most_damage: Array
    results: WorkerResults
    """All but the cases."""


class SeedLog(WorkerLog):
    """Also collects the seeds as the rows that they will have in the coordinator's suite."""

    def __init__(self, first_id: int, first_data_row: int, region_id: int) -> None:
        super().__init__()
        self._first_id, self._first_data_row, self._region_id = first_id, first_data_row, region_id
        self.rows = CaseRows([], [], [])

    def add_encoded_cases(
        self,
        cases: Sequence[Case],
        inputs: Iterable[tuple[str, bytes]],
        context: NamedArrays | None = None,
        outputs: Sequence[NamedArrays] = (),
    ) -> None:
        inputs = list(inputs)
        super().add_encoded_cases(cases, inputs)
        self.rows.extend(CaseRows.of([*map(self._renumbered, cases)], inputs, context, outputs))

    def _renumbered(self, seed: Case) -> Case:
        case_id, data_row = self._first_id + seed.id - 1, self._first_data_row + seed.id - 1
        return replace(seed, id=case_id, seed=case_id, data_row=data_row, region=self._region_id)
