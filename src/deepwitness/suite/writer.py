"""Writing a suite while a run goes on.

Each batch is one transaction, so a run that is killed loses no finished batch. A *case* is a stored
seed or test. A run that ends *seals* the suite with a checksum of each table.
"""

import json
import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, astuple
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from deepwitness.core.answers import answer_json
from deepwitness.core.arrays import Array, NamedArrays
from deepwitness.core.bits import Bits
from deepwitness.core.errors import InputError, data_changed, first_line
from deepwitness.suite.case_rows import CASE_COLUMNS, CaseRows, as_json
from deepwitness.suite.codec import (
    DIGEST,
    decode_array,
    digest_of,
    encode_array,
    encode_bits,
    encode_dense_ids,
    encode_ids,
    encode_inputs,
)
from deepwitness.suite.database import FILE_NAME, connect, in_memory, migrate, publish
from deepwitness.suite.records import PAIR_BOUNDS, Case, Progress, Proof, StoredCriterion, Witness
from deepwitness.suite.seal import write_seal

SEEDS_READ_TOGETHER = 32


class Writer:
    """Adds one run's cases, proofs and figures to a suite."""

    def __init__(
        self,
        connection: sqlite3.Connection,
        command: str,
        settings: dict[str, Any],
        new_file: Path | None = None,
    ) -> None:
        """Begin a run. For a new suite, the `connection` is to a database in memory, which is
        written to `new_file` when the first batch ends."""
        self._connection, self._command, self._settings = connection, command, settings
        self._new_file = new_file
        self.first_referred_row = math.inf
        """A seed from this row of the data on is stored as a digest, until its input is needed."""
        self.seed_source: Callable[[Array], Array] | None = None
        """Returns the seeds in these rows of the data."""
        self.begin_run()
        self.next_case = self.last_case() + 1

    def last_case(self) -> int:
        """Return the id of the last case that the suite holds, or 0."""
        return int(self._connection.execute("SELECT ifnull(max(id), 0) FROM cases").fetchone()[0])

    def begin_run(self, **changed: Any) -> None:
        """Add a row for a run, with `changed` settings. Each stage of a command has its own."""
        started = datetime.now(UTC).isoformat(timespec="seconds")
        settings = json.dumps(self._settings | changed)
        self._run = self._insert("runs", command=self._command, started=started, settings=settings)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Store all that is added within the block, or none of it."""
        with self._connection:
            yield
        if self._new_file is not None:
            file, self._new_file = self._new_file, None
            publish(self._connection, file)
            self._connection.close()
            self._connection = _with_write_ahead_log(connect(file, writable=True))

    def close(self) -> None:
        """Seal the suite as its last whole batch left it, and make it one file again."""
        with closing(self._connection):
            with suppress(sqlite3.OperationalError):  # A full disk leaves it unsealed.
                self._connection.rollback()
                write_seal(self._connection, self._run)
            with suppress(sqlite3.OperationalError):  # An open reader keeps the WAL file alive.
                self._connection.executescript(
                    "PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE"
                )

    def roll_back(self) -> None:
        """Drop what has been added since the last batch."""
        self._connection.rollback()

    def describe(self, **meta: Any) -> None:
        """Store or replace records such as `model` and `data`, as JSON."""
        rows = [(key, json.dumps(value, default=answer_json)) for key, value in meta.items()]
        self._connection.executemany("REPLACE INTO meta VALUES (?, ?)", rows)

    def add_notes(self, notes: list[str]) -> None:
        query = "SELECT value FROM meta WHERE key = 'notes'"
        (earlier,) = self._connection.execute(query).fetchone()
        self.describe(notes=list(dict.fromkeys(json.loads(earlier) + notes)))

    def add_region(self, description: dict[str, Any]) -> int:
        """Store a region unless the suite has it already, and return its id."""
        text = json.dumps(description, sort_keys=True)
        self._connection.execute("INSERT OR IGNORE INTO regions (description) VALUES (?)", (text,))
        query = "SELECT id FROM regions WHERE description = ?"
        return int(self._connection.execute(query, (text,)).fetchone()[0])

    def add_criteria(self, criteria: Sequence[StoredCriterion]) -> None:
        for criterion in criteria:
            row = asdict(criterion)
            state = {key: row.pop(key) for key in ("sample", "takes_pairs", "missing")}
            row["parameters"], row["state"] = json.dumps(row["parameters"]), json.dumps(state)
            row["groups"] = None if row["groups"] is None else json.dumps(row["groups"])
            self._insert("criteria", **row)

    def set_missing(self, criterion: int, missing: dict[int, str]) -> None:
        """Store descriptions of some of a criterion's open requirements, by their ids."""
        query = "SELECT ifnull(state, '{}') FROM criteria WHERE id = ?"
        state = json.loads(self._connection.execute(query, (criterion,)).fetchone()[0])
        update = "UPDATE criteria SET state = ? WHERE id = ?"
        self._connection.execute(update, (json.dumps(state | {"missing": missing}), criterion))

    def add_learned(self, learned: dict[str, Array]) -> None:
        rows = ((key, encode_array(array)) for key, array in learned.items())
        self._connection.executemany("INSERT OR IGNORE INTO learned VALUES (?, ?)", rows)

    def learned(self, key: str) -> dict[str, Array]:
        """Return the arrays that have been stored under a key, such as `KEY/more`."""
        # In the order of keys, "0" is the character that follows "/".
        query = "SELECT key, value FROM learned WHERE key > ? AND key < ?"
        rows = self._connection.execute(query, (f"{key}/", f"{key}0"))
        return {name: decode_array(blob) for name, blob in rows}

    def add_cases(
        self,
        cases: Sequence[Case],
        inputs: Array,
        context: NamedArrays | None = None,
        outputs: Sequence[NamedArrays] = (),
    ) -> None:
        """Store cases. Each other argument has a row per case, and a seed keeps its context."""
        whole = [row for row, case in enumerate(cases) if not self.refers_to(case)]
        encoded = dict(zip(whole, encode_inputs(inputs[whole]), strict=True))
        in_order = (
            encoded.get(row) or (DIGEST, digest_of(inputs[row])) for row in range(len(cases))
        )
        self.add_encoded_cases(cases, in_order, context, outputs)

    def add_encoded_cases(
        self,
        cases: Sequence[Case],
        inputs: Iterable[tuple[str, bytes]],
        context: NamedArrays | None = None,
        outputs: Sequence[NamedArrays] = (),
    ) -> None:
        """Store cases, each with the name of its input's encoding and those bytes."""
        self.add_rows(CaseRows.of(cases, inputs, context, outputs))
        self.keep_inputs(case.seed for case in cases if case.seed != case.id)

    def add_rows(self, rows: CaseRows) -> None:
        """Store the next cases. For tests, the caller must also keep their seeds' inputs."""
        columns, values = ", ".join(CASE_COLUMNS), ", ".join("?" * len(CASE_COLUMNS))
        insertion = f"INSERT INTO cases (run, {columns}) VALUES ({self._run}, {values})"
        self._connection.executemany(insertion, rows.cases)
        self.next_case += len(rows.cases)
        if rows.contexts:
            self._connection.executemany("INSERT INTO contexts VALUES (?, ?, ?)", rows.contexts)
        if rows.outputs:
            self._connection.executemany("INSERT INTO outputs VALUES (?, ?, ?)", rows.outputs)

    def refers_to(self, case: Case) -> bool:
        """Return whether a case is a seed that is first stored as a digest."""
        return case.seed == case.id and (case.data_row or 0) >= self.first_referred_row

    def keep_inputs(self, cases: Iterable[int]) -> None:
        """Replace the digest of any of these cases with its input, since something rests on it."""
        if self.seed_source is None:
            return
        query = "SELECT data_row, input FROM cases WHERE id = ? AND encoding = ?"
        found = (
            (case, self._connection.execute(query, (case, DIGEST)).fetchone())
            for case in sorted(set(map(int, cases)))
        )
        referred = [(case, *columns) for case, columns in found if columns]
        for start in range(0, len(referred), SEEDS_READ_TOGETHER):
            ids, rows, digests = zip(*referred[start : start + SEEDS_READ_TOGETHER], strict=True)
            inputs = self.seed_source(np.array(rows))
            if tuple(map(digest_of, inputs)) != digests:
                raise data_changed("the data")
            for case, encoded in zip(ids, encode_inputs(inputs), strict=True):
                self.set_input(case, encoded)

    def set_input(self, case: int, encoded: tuple[str, bytes]) -> None:
        """Give a seed its input in place of its digest."""
        update = "UPDATE cases SET encoding = ?, input = ? WHERE id = ? AND encoding = ?"
        self._connection.execute(update, (*encoded, case, DIGEST))

    def add_text_case(self, text: str, encoding: str, **columns: Any) -> None:
        """Store a case that has no seed, and whose input is text, such as a call of a function."""
        self._insert(
            "cases",
            id=self.next_case,
            run=self._run,
            seed=self.next_case,
            distance=0,
            encoding=encoding,
            input=text.encode(errors="backslashreplace"),
            **columns,
        )
        self.next_case += 1

    def drop_cases(self) -> None:
        """Delete all cases, because the answer that they were evidence for is being replaced."""
        for table in ("contexts", "outputs", "cases"):
            self._connection.execute(f"DELETE FROM {table}")
        self.next_case = 1

    def add_witness(self, witness: Witness) -> None:
        self.keep_inputs(filter(None, [witness.case, witness.partner]))
        row = witness.criterion, witness.case, witness.partner, encode_ids(witness.requirements)
        self._connection.execute("INSERT INTO witnesses VALUES (?, ?, ?, ?)", row)

    def set_coverage(self, covered: Sequence[Bits], valid: bool = False) -> None:
        """Store what all cases, or only the `valid` ones, cover together for each criterion."""
        rows = ((id_, bits.size, encode_bits(bits)) for id_, bits in enumerate(covered))
        table = "valid_coverage" if valid else "coverage"
        self._connection.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?)", rows)

    def add_proof(self, proof: Proof) -> None:
        encode = encode_dense_ids if proof.method == PAIR_BOUNDS else encode_ids
        row = self._insert(
            "proofs",
            run=self._run,
            criterion=proof.criterion,
            method=proof.method,
            region=proof.region,
            seeds=encode_ids(proof.seeds),
            requirements=encode(proof.requirements),
            details=as_json(proof.details),
        )
        if proof.certificate is not None:
            self._insert("certificates", proof=row, content=proof.certificate)

    def set_claim_certificates(self, by_box: dict[int, bytes]) -> None:
        """Store or replace the certificates of a property's boxes."""
        self._connection.execute("DELETE FROM certificates WHERE box NOTNULL")
        insertion = _insertion("certificates", ["box", "content"])
        self._connection.executemany(insertion, sorted(by_box.items()))

    def add_progress(self, points: Sequence[Progress]) -> None:
        rows = [(self._run, *astuple(point)) for point in points]
        self._connection.executemany("INSERT INTO progress VALUES (?, ?, ?, ?, ?, ?)", rows)

    def update_run(self, steps: int, seconds: float, stop_reason: str | None = None) -> None:
        self._connection.execute(
            "UPDATE runs SET steps = ?, search_seconds = ?, stop_reason = ? WHERE id = ?",
            (steps, seconds, stop_reason, self._run),
        )

    def _insert(self, table: str, **values: Any) -> int:
        query = _insertion(table, list(values))
        return self._connection.execute(query, list(values.values())).lastrowid or 0


def _insertion(table: str, columns: list[str]) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"


@contextmanager
def writing(folder: Path, command: str, settings: dict[str, Any], resume: bool) -> Iterator[Writer]:
    """Begin a run in a new suite, or in the existing one. A new file appears with the first
    batch."""
    file = folder / FILE_NAME
    if not resume and file.exists():
        raise InputError(f"{folder} holds a suite already.\nChoose another --out.")
    try:
        if resume:
            connection = _with_write_ahead_log(connect(file, writable=True))
            migrate(connection)
        else:
            connection = in_memory()
        with closing(Writer(connection, command, settings, None if resume else file)) as writer:
            yield writer
    except sqlite3.OperationalError as error:
        raise _cannot_write(file, error) from None


def _with_write_ahead_log(connection: sqlite3.Connection) -> sqlite3.Connection:
    """Turn on the log with which a commit survives a kill, without waiting for the disk."""
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
    return connection


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The system frees the lock of a killed run."""
    lock = FileLock(folder / f"{FILE_NAME}.lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another run is writing to {folder}.\nWait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise _cannot_write(folder / FILE_NAME, error) from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _cannot_write(file: Path, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or first_line(error)
    is_full = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))
    remedy = "Make room on the disk, and pass --resume" if is_full else "Choose another --out"
    return InputError(f"{file} cannot be written: {cause}.\n{remedy}.")


@cache
def package_versions() -> dict[str, str]:
    """Return the versions that a run on a network stores among its settings."""
    return {package: version(package) for package in ("deepwitness", "torch", "onnxruntime")}
