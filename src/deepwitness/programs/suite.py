"""A suite about Python code. It has the tables of any other, and is written whole."""

import json
import os
from collections import Counter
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
    """A requirement, or a mutant."""

    file: str
    function: str
    line: int
    text: str
    cases: tuple[int, ...] = ()
    """The one or two that cover it."""
    proof: str | None = None
    """How it is known to be unreachable."""
    killer: int | None = None
    """For a mutant that has survived the user's tests: a generated one that kills it."""

    @property
    def state(self) -> str:
        return "covered" if self.cases else "unreachable" if self.proof else "open"

    @property
    def group(self) -> str:
        return f"{self.file}:{self.function}"


@dataclass(frozen=True)
class Account:
    key: str
    text: str
    parameters: dict[str, Any]
    entries: list[Entry]


@dataclass(frozen=True)
class StoredTest:
    """A call, or a command. Its id is its place, from 1."""

    text: str
    generator: str
    arguments: str
    """A tuple, as Python source."""
    expects: str
    failure: str | None = None
    message: str = ""
    line: int | None = None


@dataclass(frozen=True)
class Record:
    accounts: list[Account]
    tests: list[StoredTest]
    notes: list[str]
    stop_reason: str
    steps: int
    seconds: float


def store(
    folder: Path, command: str, program: dict[str, Any], settings: dict[str, Any], record: Record
) -> None:
    """`program` has its `name`, `location` and `sources`."""
    with exclusive(folder), writing(folder, command, settings, False) as writer, writer.batch():
        region, lists = writer.add_region({"kind": "arguments"}), {}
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
        for id_, own in enumerate(record.accounts):
            groups = Counter(entry.group for entry in own.entries)
            order = {group: place for place, group in enumerate(groups)}
            entries = sorted(own.entries, key=lambda entry: order[entry.group])
            lists[own.key] = [(e.file, e.function, e.line, e.text, e.killer) for e in entries]
            name = own.text.partition(":")[0]
            writer.add_criteria(
                [StoredCriterion(id_, name, own.text, own.parameters, dict(groups))]
            )
            for cases in sorted({entry.cases for entry in entries} - {()}):
                ids = np.flatnonzero([entry.cases == cases for entry in entries])
                writer.add_witness(Witness(id_, cases[-1], ids, *cases[:-1]))
            for method in sorted({entry.proof for entry in entries if entry.proof}):
                ids = np.flatnonzero([entry.proof == method for entry in entries])
                writer.add_proof(Proof(id_, method, region, ids[:0], ids))
        signed = signatures.signature(_runnable(program, settings, record))
        writer.describe(program=program, requirements=lists, notes=record.notes, signature=signed)
        writer.update_run(record.steps, record.seconds, record.stop_reason)


class ProgramSuite:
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
    def is_own(self) -> bool:
        """Whether this user made it, so that what it names may be run."""
        return signatures.is_own(
            _runnable(self.program, self.settings, self.record), self._signature
        )

    def _read(self, query: Any) -> None:
        meta = {key: json.loads(value) for key, value in query("SELECT key, value FROM meta")}
        self.program: dict[str, Any] = meta["program"]
        self._signature = meta["signature"]
        columns = "command, started, settings, stop_reason, steps, search_seconds"
        self.command, self.started, settings, *run = query(f"SELECT {columns} FROM runs").fetchone()
        self.settings: dict[str, Any] = run_settings(settings)
        columns = "details, generator, encoding, input, expected, oracle, observed"
        tests = [_test(*row) for row in query(f"SELECT {columns} FROM cases ORDER BY id")]
        criteria = query("SELECT text, parameters FROM criteria ORDER BY id")
        accounts = [
            Account(
                key,
                text,
                json.loads(parameters),
                [replace(Entry(*own), killer=killer) for *own, killer in rows],
            )
            for (key, rows), (text, parameters) in zip(
                meta["requirements"].items(), criteria, strict=True
            )
        ]

        def note(criterion: int, ids: bytes, **evidence: Any) -> None:
            entries = accounts[criterion].entries
            for id_ in decode_ids(ids).tolist():
                entries[id_] = replace(entries[id_], **evidence)

        for criterion, ids, *cases in query(
            "SELECT criterion, requirements, partner, witness FROM witnesses"
        ):
            note(criterion, ids, cases=tuple(filter(None, cases)))
        for criterion, ids, method in query("SELECT criterion, requirements, method FROM proofs"):
            note(criterion, ids, proof=method)
        self.record = Record(accounts, tests, meta["notes"], *run)


def _test(
    details: str,
    generator: str,
    encoding: str,
    input: bytes,
    expected: str,
    oracle: str | None,
    observed: str,
) -> StoredTest:
    own, arguments = json.loads(details), input.decode() if encoding == "python" else ""
    return StoredTest(
        own["text"],
        generator,
        arguments,
        json.loads(expected),
        oracle,
        json.loads(observed),
        own["line"],
    )


def _runnable(program: dict[str, Any], settings: dict[str, Any], record: Record) -> object:
    return program["location"], settings, [own.arguments for own in record.tests]
