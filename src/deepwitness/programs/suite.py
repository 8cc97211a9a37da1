"""Writing and reading a suite about Python code.

It has the same tables as a suite about a model, but is written whole at the end of a run. Functions
take the place of layers, and a case is a call or a command. A *witness* is the case, or the pair of
cases, that covers some requirements.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from deepwitness.programs import signatures
from deepwitness.suite.codec import decode_ids
from deepwitness.suite.database import connect, locate, reading
from deepwitness.suite.integrity import check_tables
from deepwitness.suite.records import Proof, StoredCriterion, Witness
from deepwitness.suite.seal import run_settings
from deepwitness.suite.writer import exclusive, writing


@dataclass(frozen=True)
class Entry:
    """A requirement or a mutant, with its evidence."""

    file: str
    function: str
    line: int
    text: str
    cases: tuple[int, ...] = ()
    """The ids of the test, or the pair of tests, that covers it."""
    proof: str | None = None
    """The method that has proved it unreachable."""
    killer: int | None = None
    """The id of a generated test that kills it, if it is a mutant that the user's tests miss."""

    @property
    def state(self) -> str:
        return "covered" if self.cases else "unreachable" if self.proof else "open"

    @property
    def group(self) -> str:
        """Return the full name of its function, by which reports group entries."""
        return f"{self.file}:{self.function}"


@dataclass(frozen=True)
class CriterionRecord:
    """One criterion's requirements. `key` names it in results, and `text` as it was chosen."""

    key: str
    text: str
    parameters: dict[str, Any]
    entries: list[Entry]


@dataclass(frozen=True)
class StoredTest:
    """A call or a command. Its id is its position among the tests, counted from 1."""

    text: str
    generator: str
    arguments: str
    """A call's arguments as the source of a tuple. It is empty for a command."""
    expects: str
    """What the test asserts of the call, such as `== 3` or `raises ValueError`."""
    failure: str | None = None
    """The kind of failure, such as `exception` or `hang`, or None if the test passes."""
    message: str = ""
    line: int | None = None


@dataclass(frozen=True)
class Record:
    """Everything that a run has found."""

    criteria: list[CriterionRecord]
    tests: list[StoredTest]
    notes: list[str]
    stop_reason: str
    steps: int
    seconds: float


def store(
    folder: Path, command: str, program: dict[str, Any], settings: dict[str, Any], record: Record
) -> None:
    """Write the suite. `program` holds the target's `name`, `location` and `sources`."""
    with exclusive(folder), writing(folder, command, settings, False) as writer, writer.batch():
        region = writer.add_region({"kind": "arguments"})
        for test in record.tests:
            writer.add_text_case(
                test.arguments or test.text,
                "python" if test.arguments else "command",
                generator=test.generator,
                expected=json.dumps(test.expects),
                observed=json.dumps(test.message),
                verdict="failed" if test.failure else "passed",
                oracle=test.failure,
                details=json.dumps({"text": test.text, "line": test.line}),
            )
        requirements = {}
        for id_, criterion in enumerate(record.criteria):
            groups = Counter(entry.group for entry in criterion.entries)
            order = {group: index for index, group in enumerate(groups)}
            entries = sorted(criterion.entries, key=lambda entry: order[entry.group])
            requirements[criterion.key] = [
                (e.file, e.function, e.line, e.text, e.killer) for e in entries
            ]
            name = criterion.text.partition(":")[0]
            writer.add_criteria(
                [StoredCriterion(id_, name, criterion.text, criterion.parameters, dict(groups))]
            )
            for cases in sorted({entry.cases for entry in entries} - {()}):
                ids = np.flatnonzero([entry.cases == cases for entry in entries])
                writer.add_witness(Witness(id_, cases[-1], ids, *cases[:-1]))
            for method in sorted({entry.proof for entry in entries if entry.proof}):
                ids = np.flatnonzero([entry.proof == method for entry in entries])
                writer.add_proof(Proof(id_, method, region, ids[:0], ids))
        signature = signatures.signature(_signed_content(program, settings, record))
        writer.describe(
            program=program, requirements=requirements, notes=record.notes, signature=signature
        )
        writer.update_run(record.steps, record.seconds, record.stop_reason)


class ProgramSuite:
    """A stored suite, read whole into memory and checked for damage."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.file = locate(location)
        with closing(connect(self.file, writable=False)) as connection, reading(self.file):
            self.integrity = check_tables(connection, self.file, remeasured=False)
            self.integrity.require_whole()
            self._read(connection.execute)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.integrity.explain(error)

    @property
    def is_signed_by_user(self) -> bool:
        """Return whether this user made the suite, so that the code that it names may be run."""
        content = _signed_content(self.program, self.settings, self.record)
        return self._signature is not None and signatures.signature(content) == self._signature

    def _read(self, query: Any) -> None:
        meta = {key: json.loads(value) for key, value in query("SELECT key, value FROM meta")}
        self.program: dict[str, Any] = meta["program"]
        self._signature = meta["signature"]
        columns = "command, started, settings, stop_reason, steps, search_seconds"
        self.command, self.started, settings, *run = query(f"SELECT {columns} FROM runs").fetchone()
        self.settings: dict[str, Any] = run_settings(settings)
        tests = list(_read_tests(query))
        self.record = Record(
            _read_criteria(query, meta["requirements"]), tests, meta["notes"], *run
        )


def _signed_content(program: dict[str, Any], settings: dict[str, Any], record: Record) -> object:
    """Return everything in a suite that decides which code a replay runs."""
    return program["location"], settings, [test.arguments for test in record.tests]


def _read_tests(query: Any) -> Iterator[StoredTest]:
    columns = "details, generator, encoding, input, expected, oracle, observed"
    for row in query(f"SELECT {columns} FROM cases ORDER BY id"):
        details, generator, encoding, source, expected, failure, observed = row
        details, expects, message = map(json.loads, (details, expected, observed))
        arguments = source.decode() if encoding == "python" else ""
        yield StoredTest(
            details["text"], generator, arguments, expects, failure, message, details["line"]
        )


def _read_criteria(query: Any, requirements: dict[str, list[Any]]) -> list[CriterionRecord]:
    criteria = []
    stored = query("SELECT text, parameters FROM criteria ORDER BY id")
    for (key, rows), (text, parameters) in zip(requirements.items(), stored, strict=True):
        entries = [replace(Entry(*row), killer=killer) for *row, killer in rows]
        criteria.append(CriterionRecord(key, text, json.loads(parameters), entries))

    def add_evidence(criterion: int, ids: bytes, **evidence: Any) -> None:
        entries = criteria[criterion].entries
        for id_ in decode_ids(ids).tolist():
            entries[id_] = replace(entries[id_], **evidence)

    witnesses = query("SELECT criterion, requirements, partner, witness FROM witnesses")
    for criterion, ids, *cases in witnesses:
        add_evidence(criterion, ids, cases=tuple(filter(None, cases)))
    for criterion, ids, method in query("SELECT criterion, requirements, method FROM proofs"):
        add_evidence(criterion, ids, proof=method)
    return criteria
