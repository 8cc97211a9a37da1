"""Writing a suite as a run goes. Each batch is one transaction, so a kill loses no finished one."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, astuple
from datetime import UTC, datetime
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from deepwitness.core.answers import Answer
from deepwitness.core.arrays import Array
from deepwitness.core.bits import Bits
from deepwitness.core.errors import InputError, first_line
from deepwitness.suite.codec import encode_array, encode_bits, encode_ids, encode_inputs
from deepwitness.suite.database import FILE_NAME, connect, in_memory, migrate, publish
from deepwitness.suite.records import Case, Progress, Proof, StoredCriterion, Witness
from deepwitness.suite.seal import write_seal

_CASE_COLUMNS = "id seed parent region data_row generator verdict oracle distance".split()  # noqa: SIM905
_CASE = attrgetter(*_CASE_COLUMNS)


class Writer:
    """One run's access to a suite."""

    def __init__(
        self,
        connection: sqlite3.Connection,
        command: str,
        settings: dict[str, Any],
        unborn: Path | None = None,
    ) -> None:
        """An `unborn` file is made from the connection's database, when the first batch ends."""
        self._connection, self._command, self._settings = connection, command, settings
        self._unborn = unborn
        self.begin_run()
        self.next_case: int = connection.execute(
            "SELECT 1 + ifnull(max(id), 0) FROM cases"
        ).fetchone()[0]

    def begin_run(self, **changed: Any) -> None:
        """A command with several stages has a run for each."""
        started = datetime.now(UTC).isoformat(timespec="seconds")
        settings = json.dumps(self._settings | changed)
        self._run = self._insert("runs", command=self._command, started=started, settings=settings)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """All that is added inside is stored, or none of it."""
        with self._connection:
            yield
        if self._unborn is not None:
            file, self._unborn = self._unborn, None
            publish(self._connection, file)
            self._connection.close()
            self._connection = _logging(connect(file, writable=True))

    def close(self) -> None:
        """Seal the suite as its last whole batch left it, and make it one file again."""
        with closing(self._connection):
            with suppress(sqlite3.OperationalError):  # A full disk leaves it unsealed.
                self._connection.rollback()
                write_seal(self._connection, self._run)
            with suppress(sqlite3.OperationalError):  # An open reader may keep the log apart.
                self._connection.executescript(
                    "PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE"
                )

    def roll_back(self) -> None:
        """Drop what has been added since the last batch."""
        self._connection.rollback()

    def describe(self, **meta: Any) -> None:
        rows = [(key, json.dumps(value)) for key, value in meta.items()]
        self._connection.executemany("REPLACE INTO meta VALUES (?, ?)", rows)

    def add_notes(self, notes: list[str]) -> None:
        (earlier,) = self._connection.execute(
            "SELECT value FROM meta WHERE key = 'notes'"
        ).fetchone()
        self.describe(notes=list(dict.fromkeys(json.loads(earlier) + notes)))

    def add_region(self, description: dict[str, Any]) -> int:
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
        query = "SELECT ifnull(state, '{}') FROM criteria WHERE id = ?"
        state = json.loads(self._connection.execute(query, (criterion,)).fetchone()[0])
        update = "UPDATE criteria SET state = ? WHERE id = ?"
        self._connection.execute(update, (json.dumps(state | {"missing": missing}), criterion))

    def add_learned(self, learned: dict[str, Array]) -> None:
        rows = ((key, encode_array(array)) for key, array in learned.items())
        self._connection.executemany("INSERT OR IGNORE INTO learned VALUES (?, ?)", rows)

    def add_cases(self, cases: Sequence[Case], inputs: Array) -> None:
        rows = [
            (
                self._run,
                *_CASE(case),
                _json(case.expected),
                _json(case.observed),
                _json(case.details),
                *encoded,
            )
            for case, encoded in zip(cases, encode_inputs(inputs), strict=True)
        ]
        columns = ["run", *_CASE_COLUMNS, "expected", "observed", "details", "encoding", "input"]
        self._connection.executemany(_insertion("cases", columns), rows)
        self.next_case += len(cases)

    def add_text_case(self, text: str, encoding: str, **columns: Any) -> None:
        """One that stands alone, and whose input is no array."""
        id_, self.next_case = self.next_case, self.next_case + 1
        own = {"id": id_, "run": self._run, "seed": id_, "distance": 0, "encoding": encoding}
        self._insert("cases", **own, input=text.encode(errors="backslashreplace"), **columns)

    def drop_cases(self) -> None:
        """The witnesses of an answer that is being replaced."""
        self._connection.execute("DELETE FROM cases")
        self.next_case = 1

    def add_witness(self, witness: Witness) -> None:
        self._insert(
            "witnesses",
            criterion=witness.criterion,
            witness=witness.case,
            partner=witness.partner,
            requirements=encode_ids(witness.requirements),
        )

    def set_coverage(self, covered: Sequence[Bits], valid: bool = False) -> None:
        """For each criterion, what the stored cases, or the valid ones, cover together."""
        rows = ((id_, bits.size, encode_bits(bits)) for id_, bits in enumerate(covered))
        table = "valid_coverage" if valid else "coverage"
        self._connection.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?)", rows)

    def add_proof(self, proof: Proof) -> None:
        lists = {"seeds": encode_ids(proof.seeds), "requirements": encode_ids(proof.requirements)}
        self._insert(
            "proofs", **vars(proof) | lists | {"details": _json(proof.details)}, run=self._run
        )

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


def _json(value: Answer | dict[str, Any]) -> str:
    return str(value) if isinstance(value, int) or value == {} else json.dumps(value)


@contextmanager
def writing(folder: Path, command: str, settings: dict[str, Any], resume: bool) -> Iterator[Writer]:
    """Begin a run, in a new suite or in the one that is there. The first batch completes it."""
    file = folder / FILE_NAME
    if not resume and file.exists():
        raise InputError(f"{folder} holds a suite already.\nChoose another --out.")
    try:
        if resume:
            migrate(connection := _logging(connect(file, writable=True)))
        else:
            connection = in_memory()
        with closing(Writer(connection, command, settings, None if resume else file)) as writer:
            yield writer
    except sqlite3.OperationalError as error:
        raise _cannot_write(file, error) from None


def _logging(connection: sqlite3.Connection) -> sqlite3.Connection:
    """With a write-ahead log, a commit survives a kill without waiting for the disk."""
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
    full = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))
    remedy = "Make room on the disk, and pass --resume" if full else "Choose another --out"
    return InputError(f"{file} cannot be written: {cause}.\n{remedy}.")


def package_versions() -> dict[str, str]:
    """Return the versions that a run on a network stores among its settings."""
    return {package: version(package) for package in ("deepwitness", "torch", "onnxruntime")}
