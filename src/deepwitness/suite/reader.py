"""Reading a suite. Every reported figure comes from here, and never from a run's memory.

A case is a stored input. It is either a seed, which the user gave, or a test made from a seed. A
witness is the case that first covered a requirement. A region holds the changes that are allowed
around a seed. `case_inputs.py` reads the inputs, and `coverage.py` works out what they cover.
"""

import copy
import json
import os
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np

from deepwitness.core.answers import Reference
from deepwitness.core.arrays import Array
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Learned
from deepwitness.core.errors import InputError
from deepwitness.core.source_rows import inputs_not_run
from deepwitness.core.task import DescribedTask, Task, failure_kinds
from deepwitness.core.urls import without_model_paths
from deepwitness.suite import tables
from deepwitness.suite.case_inputs import CaseInputs
from deepwitness.suite.codec import (
    decode_array,
)
from deepwitness.suite.contradictions import contradictions
from deepwitness.suite.coverage import read_coverage
from deepwitness.suite.database import connect, format_of, locate, reading
from deepwitness.suite.integrity import Integrity, check_tables
from deepwitness.suite.mutation_record import MutationRecord
from deepwitness.suite.records import (
    Case,
    Proof,
    StoredCriterion,
    Verdict,
)
from deepwitness.suite.remembering import remembered
from deepwitness.suite.seal import read_seal
from deepwitness.tasks import TASKS
from deepwitness.tasks.choice import stored_task, task_record


class Suite(CaseInputs):
    """A read-only snapshot of a stored suite. Everything but the inputs is read at once."""

    def __init__(
        self, location: str | os.PathLike[str], *, for_replay: bool = False, is_fresh: bool = False
    ) -> None:
        """Open a suite, and refuse it if it is damaged.

        One that is opened `for_replay` is refused only if it cannot be read. The caller must then
        report its `integrity.problems`. One that this process has just sealed `is_fresh`, and its
        checksums are not worked out a second time.
        """
        self.file = locate(location)
        self._connection = connect(self.file, writable=False, checks_pages=not is_fresh)
        try:
            with reading(self.file):
                # One transaction, so that a run that is still writing cannot slip rows in between.
                self._connection.execute("BEGIN")
                if is_fresh and read_seal(self._connection):
                    self.integrity = Integrity(self.file, sealed=True)
                else:
                    self.integrity = check_tables(self._connection, self.file, for_replay)
                if not for_replay:
                    self.integrity.require_whole()
                self._read()
                if not self.integrity.sealed:
                    self._check_inputs()
                    self.integrity.problems.extend(contradictions(self))
                self._connection.commit()
            if not for_replay:
                self.integrity.require_whole()
        except BaseException:
            self._connection.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._connection.close()
        self.integrity.explain(error)

    @cached_property
    def task(self) -> Task:
        """Return the task, which may be code in a user's file that has to be loaded first."""
        return stored_task(self.model)

    @property
    def built_in_task(self) -> Task | None:
        """Return the task for a report, which never runs a user's code, or else None."""
        return self.task if TASKS.is_built_in(self.task_record["name"]) else None

    @cached_property
    def described_task(self) -> DescribedTask | None:
        """Return the built-in task if it puts its own answers into words, or else None."""
        return task if isinstance(task := self.built_in_task, DescribedTask) else None

    @property
    def has_partial_answers(self) -> bool:
        """Return whether an answer can be partly right, so that no input is simply correct."""
        first_case = next(iter(self.cases.values()), None)
        return first_case is not None and isinstance(first_case.expected, Reference)

    @property
    @remembered
    def failures(self) -> list[Case]:
        return [case for case in self.cases.values() if case.verdict is Verdict.FAILED]

    @property
    def distinct_failures(self) -> int:
        """Return the number of different pairs of a seed and an outcome among the failures."""
        return len(set(map(self.kind, self.failures)))

    @property
    def expects_labels(self) -> bool:
        """Return whether the expected answers are labels, and not a regression's own outputs."""
        return self.has_classes or bool(self.data.get("held_to_labels"))

    def require_tests(self) -> None:
        """Refuse a suite that holds the answer to a question, and no tests of data."""
        if self.runs[-1].command == "stress":
            raise InputError(
                f"{self.file} holds the results of `stress`, and only some of its inputs.\n"
                "It can be replayed, reported and exported, and the export can be used as data."
            )
        if self.claim or self.risk:
            content = "the answer to one question of `verify`"
            if self.risk:
                content = "an assessment of `risk`"
            raise InputError(
                f"{self.file} holds {content}, and no tests of data.\n"
                "It can be replayed, reported and exported."
            )

    def kind(self, case: Case) -> tuple[int, int]:
        """Return a case's seed and outcome, such as its wrong class. Failures of one kind count as
        one distinct failure."""
        if "outcome" in case.details:
            return case.seed, case.details["outcome"]
        if isinstance(case.observed, int):
            return case.seed, case.observed
        answers = np.array([case.observed]), np.array([case.expected])
        keeps_labels = self.oracle.get("keeps_labels", True)
        return case.seed, int(failure_kinds(self.task, *answers, keeps_labels)[0])

    def at_hand(self) -> Self:
        """Return a view without the absent seeds, and without the proofs that are about any."""
        if not self.absent:
            return self
        view = copy.copy(self)
        view.absent = set()
        view.cases = {id_: case for id_, case in self.cases.items() if id_ not in self.absent}
        view.proofs = [p for p in self.proofs if self.absent.isdisjoint(p.seeds.tolist())]
        rows = {str(self.row(self.cases[id_])) for id_ in self.absent}
        pixels = self.findings.get("proved_pixels", {})
        view.findings = self.findings | {
            "proved_pixels": {r: pixels[r] for r in pixels if r not in rows}
        }
        return view

    def varies(self, input_name: str | None, context_names: Iterable[str]) -> bool:
        """Return whether the suite's model varies this input, and has these as its context."""
        same_input = not self.context_names or self.model["input"] == input_name
        return same_input and set(self.context_names) == set(context_names)

    def learned(self, keys: Collection[str] | None = None) -> Learned:
        """Return the arrays that criteria have learned from data, such as the neurons' ranges.

        With `keys`, return only those and the arrays under them, such as `KEY/more`.
        """
        with reading(self.file):
            rows = self._connection.execute("SELECT key FROM learned") if self.format > 1 else ()
            query = "SELECT value FROM learned WHERE key = ?"
            return {
                key: decode_array(self._connection.execute(query, (key,)).fetchone()[0])
                for (key,) in list(rows)
                if keys is None or any(f"{key}/".startswith(f"{wanted}/") for wanted in keys)
            }

    def has_learned(self, other: Learned) -> bool:
        """Return whether the arrays that are also in `other` equal those, but for rounding."""
        stored = self.learned(other)
        return all(_alike(key, stored[key], other[key]) for key in stored.keys() & other.keys())

    @property
    def had_training_data(self) -> bool:
        trained = any(not key.startswith("regions") for key in self.learned())
        return bool(self.data.get("train_extremes")) or trained

    def covered(self, criterion: StoredCriterion) -> Bits:
        return self._coverage[criterion.id].covered

    def valid_part(self) -> Self:
        """Return a view of the cases that the validity filter accepts, and of their coverage."""
        view = copy.copy(self)
        view.cases = {id_: case for id_, case in self.cases.items() if case.details.get("valid")}
        view._coverage = {id_: each.of_valid_cases() for id_, each in self._coverage.items()}
        return view

    def one_case(self, id_: int) -> Self:
        """Return a view that holds only one case and its seed."""
        if id_ not in self.cases or self.claim:
            remedy = "Leave --case out." if self.claim else f"Its last case is {len(self.cases)}."
            raise InputError(f"{self.file} has no case {id_} to replay on its own.\n{remedy}")
        view = self.without_claims()
        view.cases = {key: self.cases[key] for key in (self.cases[id_].seed, id_)}
        return view

    def without_claims(self) -> Self:
        """Return a view of the cases alone, with no coverage and no proofs."""
        view = copy.copy(self)
        view.criteria, view.proofs, view.validity = [], [], None
        return view

    def proved_radius(self, proof: Proof) -> float:
        """Return the radius within which a proof holds, which may be less than its region's."""
        return float(proof.details.get("radius", self.regions[proof.region]["radius"]))

    def unreachable(self, criterion: StoredCriterion) -> Bits:
        """Return the requirements that are proved unreachable, and that no stored test covers.

        There are none if the seeds are a sample, since the other inputs may reach any.
        """
        if inputs_not_run(self.data):
            return Bits(criterion.total or 0)
        return self._coverage[criterion.id].proved - self.covered(criterion)

    def contradicted(self, criterion: StoredCriterion) -> Bits:
        """Return the requirements that are both proved unreachable and covered.

        An input without a region may cover anything, so a suite that holds one has none.
        """
        if any(seed.region is None for seed in self.seeds):
            return Bits()
        return self._coverage[criterion.id].proved & self.covered(criterion)

    def _read(self) -> None:
        rows = tables.rows(self._connection, "meta", "key, value")
        meta = {key: json.loads(without_model_paths(value)) for key, value in rows}
        self._read_meta(meta)
        self._read_tables()
        all_seeds = [seed.id for seed in self.seeds]
        scopes = meta.get("scopes", dict.fromkeys(self.regions, all_seeds))
        self.scopes = {int(region): seeds for region, seeds in scopes.items()}
        """For each region, the ids of the seeds that were tested in it."""
        self._coverage = read_coverage(self, self._connection)

    def _read_meta(self, meta: dict[str, Any]) -> None:
        if "program" in meta:
            raise InputError(
                f"{self.file} is about Python code, not a network.\n"
                "It can be replayed and reported."
            )
        self.model: dict[str, Any] = meta["model"]
        self.data = meta["data"]
        self.context_names = self.model.get("context", [])
        self.task_record = task_record(self.model)
        self.has_classes: bool = self.task_record["has_classes"]
        self.notes: list[str] = meta["notes"]
        self.checks: dict[str, Any] = meta.get("checks", {})
        """The findings of the set-up check."""
        self.oracle: dict[str, Any] = meta.get("oracle", {"name": "robustness"})
        self.validity: dict[str, Any] | None = meta.get("validity")
        self.findings: dict[str, Any] = meta.get("findings", {})
        """What the stages have recorded about the seeds, such as which were not attacked."""
        self.claim: dict[str, Any] | None = meta.get("claim")
        """The question and the answer, if `verify` was asked one that is not about seeds."""
        self.risk: dict[str, Any] | None = meta.get("risk")
        """The figures of `risk`, if that wrote the suite. The cases are then its examples."""
        mutation = meta.get("mutation")
        self.mutation = None if mutation is None else MutationRecord.from_description(mutation)
        """The mutants and their evidence, if `mutate` wrote the suite."""

    def _read_tables(self) -> None:
        connection = self._connection
        self.format = format_of(connection)
        self.regions, self.runs = tables.regions(connection), tables.runs(connection)
        self.criteria, self.cases = tables.criteria(connection), tables.cases(connection)
        self._read_references()
        self.witnesses = tables.witnesses(connection, self.cases)
        of_proofs, of_boxes = tables.certificates(connection) if self.format > 3 else ({}, {})
        self.proofs = tables.proofs(connection, of_proofs)
        self.claim_certificates = of_boxes
        """The certificates of a property's boxes, by their indices."""
        self.progress = tables.progress(connection)
        """The points of the coverage curves, each paired with the id of its run."""


def _alike(key: str, first: Array, second: Array) -> bool:
    """Return whether two learned arrays are equal but for rounding."""
    if first.shape != second.shape or not np.allclose(first, second, 1e-4, 1e-5, equal_nan=True):
        return False
    # Behind a saturated sigmoid, a neuron's whole range may be smaller than that tolerance.
    ranges = np.nan_to_num(first[1] - first[0]) if key.startswith("extremes/") else np.inf
    return bool(np.nan_to_num(np.abs(first - second)).mean() <= np.mean(ranges) / 100)
