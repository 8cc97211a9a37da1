"""Finding, creating, migrating and opening a suite's SQLite file."""

import os
import sqlite3
import uuid
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import resources
from pathlib import Path

from deepwitness.core.errors import InputError, first_line

FILE_NAME = "suite.db"
FORMAT = 5
IN_MEMORY_KIB = 2**15
APPLICATION_ID = int.from_bytes(b"dwit")
TABLES = (
    *("meta", "runs", "regions", "cases", "criteria", "witnesses", "proofs", "progress"),
    *("learned", "coverage", "valid_coverage", "contexts", "outputs", "certificates"),
)


def is_suite(location: object) -> bool:
    """Return whether this names a run's folder or an SQLite file, which is then read as a suite."""
    if not isinstance(location, str | os.PathLike):
        return False
    file = Path(location, FILE_NAME) if Path(location).is_dir() else Path(location)
    try:
        with file.open("rb") as stream:
            return stream.read(15) == b"SQLite format 3"
    except OSError:
        return False


def locate(suite: str | os.PathLike[str]) -> Path:
    """Return the file of a suite, which may be named by its folder or by the file itself."""
    path = Path(suite)
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{file} does not exist.\nGive the folder that holds a run's {FILE_NAME}.")
    return file


def connect(file: Path, *, writable: bool, checks_pages: bool = True) -> sqlite3.Connection:
    """Open a suite whose format this version knows. To check its pages takes reading them all."""
    with reading(file):
        # A kill while the write-ahead log is switched on or off leaves a journal to roll back.
        mode = "rw" if writable or file.with_name(f"{file.name}-journal").exists() else "ro"
        connection = sqlite3.connect(f"{file.resolve().as_uri()}?mode={mode}", uri=True)
        try:
            _check_header(connection, file)
            if checks_pages:
                _check_pages(connection)
        except BaseException:
            connection.close()
            raise
    return connection


def in_memory() -> sqlite3.Connection:
    """Return a database with the empty tables of a new suite, which is in memory while it is small.

    Beyond the size of its cache, SQLite moves a database without a name to a temporary file.
    """
    connection = sqlite3.connect("", check_same_thread=False)
    connection.execute(f"PRAGMA cache_size = -{IN_MEMORY_KIB}")
    header = f"PRAGMA page_size = 16384; PRAGMA application_id = {APPLICATION_ID};"
    connection.executescript(f"{header} {_script('schema.sql')} {_migrations(1)}")
    return connection


def publish(connection: sqlite3.Connection, file: Path) -> None:
    """Write a database from memory to its file, which appears whole or not at all."""
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    # A removed suite's write-ahead log must not be taken for this one's.
    for ending in ("wal", "journal"):
        file.with_name(f"{file.name}-{ending}").unlink(missing_ok=True)
    try:
        with closing(sqlite3.connect(draft)) as copy:
            copy.execute("PRAGMA journal_mode = OFF")
            connection.backup(copy)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def migrate(connection: sqlite3.Connection) -> None:
    """Bring a suite up to today's format. The caller commits the transaction that this begins."""
    connection.executescript(f"BEGIN; {_migrations(format_of(connection))}")


def format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def tables_of(connection: sqlite3.Connection) -> list[str]:
    """Return the tables of ours that the suite has. An earlier release wrote fewer."""
    existing = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    return [table for table in TABLES if table in existing]


def _migrations(version: int) -> str:
    return "".join(_script(f"format_{later}.sql") for later in range(version + 1, FORMAT + 1))


def _script(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn the many errors that a damaged file can raise into one message for the user."""
    try:
        yield
    except InputError:
        raise
    except (
        sqlite3.Error,
        zlib.error,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
    ) as error:
        cause = "rows are missing" if isinstance(error, LookupError) else first_line(error)
        raise InputError(
            f"{file} is not a deepwitness suite, or it is damaged ({cause}).\nIt was left as it is."
        ) from None


def damaged(file: Path, cause: str) -> InputError:
    return InputError(f"{file} is damaged: {cause}.\nUse another copy of it, or repeat the run.")


def _check_header(connection: sqlite3.Connection, file: Path) -> None:
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    version = format_of(connection)
    if application != APPLICATION_ID or version < 1:
        raise ValueError("it lacks the application id of one")
    if version > FORMAT:
        raise InputError(
            f"{file} has format {version}, and this deepwitness reads formats up to {FORMAT}.\n"
            "Upgrade deepwitness to open it."
        )


def _check_pages(connection: sqlite3.Connection) -> None:
    (state,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    if state != "ok":
        raise ValueError(state.splitlines()[-1])
