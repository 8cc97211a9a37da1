"""Reading a suite. Every reported figure comes from here, never from a run's memory."""

import copy
import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import Answer, as_answer
from deepwitness.core.arrays import Array
from deepwitness.core.bits import Bits
from deepwitness.core.criterion import Learned, Sample
from deepwitness.core.errors import InputError
from deepwitness.core.task import Task, failure_kinds
from deepwitness.core.urls import without_model_paths
from deepwitness.suite.account import proved
from deepwitness.suite.codec import decode_array, decode_bits, decode_ids, decode_input
from deepwitness.suite.contradictions import contradictions
from deepwitness.suite.database import connect, format_of, locate, reading
from deepwitness.suite.integrity import check_tables
from deepwitness.suite.records import Case, Progress, Proof, Run, StoredCriterion, Verdict, Witness
from deepwitness.suite.seal import run_settings
from deepwitness.tasks.choice import stored_task, task_record

_VERDICTS = {verdict.value: verdict for verdict in Verdict}


class Suite:
    """A snapshot of a stored suite, opened read-only. All but the inputs is read at once."""

    def __init__(self, location: str | os.PathLike[str], *, for_replay: bool = False) -> None:
        """Refuse a damaged suite. One that is opened `for_replay` is refused only if it cannot be
        read, and the caller must report its `integrity.problems`."""
        self.file = locate(location)
        self._connection = connect(self.file, writable=False)
        try:
            with reading(self.file):
                # One transaction, so that a run that is still writing cannot slip rows in between.
                self._connection.execute("BEGIN")
                self.integrity = check_tables(self._connection, self.file, remeasured=for_replay)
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
        """Return the task. Reports do without it, since it may be code in a user's file."""
        return stored_task(self.model)

    @property
    def seeds(self) -> list[Case]:
        return [case for case in self.cases.values() if case.seed == case.id]

    @property
    def failures(self) -> list[Case]:
        return [case for case in self.cases.values() if case.verdict is Verdict.FAILED]

    @property
    def expects_labels(self) -> bool:
        """Whether the expected answers are labels, and not a regression's outputs for its seeds."""
        return self.has_classes or bool(self.data.get("held_to_labels"))

    def require_tests(self) -> None:
        if self.claim or self.risk:
            what = (
                "an assessment of `risk`" if self.risk else "the answer to one question of `verify`"
            )
            raise InputError(
                f"{self.file} holds {what}, and no tests of data.\n"
                "It can be replayed, reported and exported."
            )

    def kind(self, case: Case) -> tuple[int, int]:
        """A case's seed and outcome. Failures of one kind count as one distinct failure."""
        if "outcome" in case.details:
            return case.seed, case.details["outcome"]
        if isinstance(case.observed, int):
            return case.seed, case.observed
        answers = np.array([case.observed]), np.array([case.expected])
        keeps_labels = self.oracle.get("keeps_labels", True)
        return case.seed, int(failure_kinds(self.task, *answers, keeps_labels)[0])

    def inputs(self, ids: Iterable[int]) -> Array:
        query = "SELECT encoding, input FROM cases WHERE id = ?"
        with reading(self.file):
            arrays = [decode_input(*self._connection.execute(query, (i,)).fetchone()) for i in ids]
            return np.array(arrays, dtype=np.float32).reshape(len(arrays), *self.data["shape"])

    def batches(self, size: int) -> Iterator[tuple[list[Case], Tensor]]:
        """Every case in order, with its input."""
        cases = list(self.cases.values())
        for start in range(0, len(cases), size):
            batch = cases[start : start + size]
            yield batch, torch.from_numpy(self.inputs(case.id for case in batch))

    def seed_fingerprint(self) -> str:
        """The SHA-256 of their inputs, in order, as little-endian float32."""
        digest = hashlib.sha256()
        for seed in self.seeds:
            digest.update(self.inputs([seed.id]).astype("<f4").tobytes())
        return digest.hexdigest()

    def learned(self, keys: Collection[str] | None = None) -> Learned:
        """All of it; or these keys, and what was worked out from them."""
        with reading(self.file):
            rows = self._connection.execute("SELECT key FROM learned") if self.format > 1 else ()
            query = "SELECT value FROM learned WHERE key = ?"
            return {
                key: decode_array(self._connection.execute(query, (key,)).fetchone()[0])
                for (key,) in list(rows)
                if keys is None or any(f"{key}/".startswith(f"{wanted}/") for wanted in keys)
            }

    def has_learned(self, other: Learned) -> bool:
        """Whether all that both have learned is the same, but for rounding."""
        own = self.learned(other)
        return all(_alike(key, own[key], other[key]) for key in own.keys() & other.keys())

    @property
    def had_training_data(self) -> bool:
        trained = any(not key.startswith("regions") for key in self.learned())
        return bool(self.data.get("train_extremes")) or trained

    def covered(self, criterion: StoredCriterion) -> Bits:
        return self._covered[criterion.id]

    def valid_part(self) -> Self:
        """A view of the cases that the validity filter has passed, and of what they cover."""
        part = copy.copy(self)
        part.cases = {id_: case for id_, case in self.cases.items() if case.details.get("valid")}
        part._covered = {c.id: self._valid.get(c.id, Bits(c.total)) for c in self.criteria}
        return part

    def one_case(self, id_: int) -> Self:
        """A view of a case and its seed."""
        if id_ not in self.cases or self.claim:
            remedy = "Leave --case out." if self.claim else f"Its last is {len(self.cases)}."
            raise InputError(f"{self.file} has no case {id_} to replay on its own.\n{remedy}")
        part = self.without_claims()
        part.cases = {own: self.cases[own] for own in (self.cases[id_].seed, id_)}
        return part

    def without_claims(self) -> Self:
        """A view of the cases alone, with no coverage and no proof."""
        part = copy.copy(self)
        part.criteria, part.proofs, part.validity = [], [], None
        return part

    def row(self, case: Case) -> int:
        """Of its seed, in the user's data."""
        return self.cases[case.seed].data_row or 0

    def unreachable(self, criterion: StoredCriterion) -> Bits:
        """What is proved around every seed, in every region, and what no stored test covers."""
        return self._proofs[criterion.id] - self._covered[criterion.id]

    def contradicted(self, criterion: StoredCriterion) -> Bits:
        """What is both proved unreachable and covered, where all tests lie in the regions."""
        if any(seed.region is None for seed in self.seeds):
            return Bits()
        return self._proofs[criterion.id] & self._covered[criterion.id]

    def _read(self) -> None:
        def rows(columns: str, table: str) -> Iterable[Any]:
            query = f"SELECT {columns} FROM {table} ORDER BY rowid"
            return self._connection.execute(query)

        meta = {
            key: json.loads(without_model_paths(value)) for key, value in rows("key, value", "meta")
        }
        if "program" in meta:
            raise InputError(
                f"{self.file} is about Python code, not a network.\n"
                "It can be replayed and reported."
            )
        self.model: dict[str, Any] = meta["model"]
        self.data: dict[str, Any] = meta["data"]
        self.task_record = task_record(self.model)
        self.has_classes: bool = self.task_record["has_classes"]
        self.notes: list[str] = meta["notes"]
        self.checks: dict[str, Any] = meta.get("checks", {})
        """What the set-up check found."""
        self.oracle: dict[str, Any] = meta.get("oracle", {"name": "robustness"})
        self.validity: dict[str, Any] | None = meta.get("validity")
        self.findings: dict[str, Any] = meta.get("findings", {})
        self.claim: dict[str, Any] | None = meta.get("claim")
        """A question to `verify` that is not about seeds, and its answer."""
        self.risk: dict[str, Any] | None = meta.get("risk")
        """The figures of `risk`. The cases are then its exhibits."""
        self.regions = {id_: json.loads(text) for id_, text in rows("id, description", "regions")}
        self.runs = [
            Run(row[0], row[1], row[2], run_settings(row[3]), *row[4:])
            for row in rows(
                "id, command, started, settings, steps, search_seconds, stop_reason", "runs"
            )
        ]
        self.criteria = [
            _criterion(*row)
            for row in rows("id, name, text, parameters, groups, state", "criteria")
        ]
        columns = "id, seed, parent, region, data_row, generator, expected, observed, verdict"
        columns += ", oracle, distance, details"
        self.cases = {row[0]: _case(*row) for row in rows(columns, "cases")}
        self.witnesses = [
            Witness(criterion, self.cases[case].id, decode_ids(ids), partner)
            for criterion, case, ids, partner in rows(
                "criterion, witness, requirements, partner", "witnesses"
            )
        ]
        self.format = format_of(self._connection)
        stored = rows("criterion, size, bits", "coverage") if self.format > 1 else ()
        together = {criterion: decode_bits(size, blob) for criterion, size, blob in stored}
        stored = rows("criterion, size, bits", "valid_coverage") if self.validity else ()
        self._valid = {criterion: decode_bits(size, blob) for criterion, size, blob in stored}
        self.proofs = [
            Proof(
                criterion, method, region, decode_ids(seeds), decode_ids(ids), json.loads(details)
            )
            for criterion, method, region, seeds, ids, details in rows(
                "criterion, method, region, seeds, requirements, details", "proofs"
            )
        ]
        self.progress = [
            (row[0], Progress(*row[1:]))
            for row in rows("run, criterion, series, seconds, inputs, covered", "progress")
        ]
        """Each with the id of its run."""
        everywhere = dict.fromkeys(self.regions, [seed.id for seed in self.seeds])  # noqa: RUF024
        self.scopes = {int(key): seeds for key, seeds in meta.get("scopes", everywhere).items()}
        """For each region, the seeds that it was around."""
        self._covered = {
            c.id: self._witnessed(c, together.get(c.id, Bits())) for c in self.criteria
        }
        self._proofs = {
            c.id: proved(
                [p for p in self.proofs if p.criterion == c.id], self.regions, self.scopes, c.total
            )
            for c in self.criteria
        }

    def _check_inputs(self) -> None:
        """Decode each input once, so that a damaged one is found even where it is not used."""
        for id_ in self.cases:
            self.inputs([id_])

    def _witnessed(self, criterion: StoredCriterion, together: Bits) -> Bits:
        own = [w.requirements for w in self.witnesses if w.criterion == criterion.id]
        ids = np.concatenate([np.zeros(0, dtype=np.int64), *own])
        most = len(self.cases) if criterion.groups is None else criterion.total
        if max(together.size, ids.max(initial=-1) + 1) > most or ids.min(initial=0) < 0:
            raise ValueError("it covers requirements that do not exist")
        return together | Bits.of(ids, criterion.total)


def _alike(key: str, first: Array, second: Array) -> bool:
    if first.shape != second.shape or not np.allclose(first, second, 1e-4, 1e-5, equal_nan=True):
        return False
    # Behind a saturated sigmoid, whole ranges are smaller than that.
    ranges = np.nan_to_num(first[1] - first[0]) if key.startswith("extremes/") else np.inf
    return bool(np.nan_to_num(np.abs(first - second)).mean() <= np.mean(ranges) / 100)


def _criterion(id_: int, name: str, text: str, *encoded: str | None) -> StoredCriterion:
    parameters, groups, state = (json.loads(column or "null") for column in encoded)
    state = state or {}
    sample = Sample(**state["sample"]) if state.get("sample") else None
    missing = {int(key): words for key, words in state.get("missing", {}).items()}
    return StoredCriterion(
        id_, name, text, parameters, groups, sample, state.get("takes_pairs", False), missing
    )


@lru_cache(maxsize=4096)
def _answer(text: str) -> Answer:
    return as_answer(json.loads(text))


def _case(*row: Any) -> Case:
    id_, seed, parent, region, data_row, generator, expected, observed, verdict = row[:9]
    oracle, distance, details = row[9:]
    labels = _answer(expected), _answer(observed)
    return Case(
        id_,
        seed,
        parent,
        region,
        data_row,
        sys.intern(generator),
        *labels,
        _VERDICTS[verdict],
        oracle,
        distance,
        {} if details == "{}" else json.loads(details),
    )
