"""Checking that a suite's tables are whole, for every kind of suite.

A finished run leaves a seal, which holds each table's number of rows and their checksum.
"""

import sqlite3
from dataclasses import dataclass, field
from pathlib import Path

from deepwitness.core.errors import InputError, first_line
from deepwitness.suite.database import damaged, format_of, tables_of
from deepwitness.suite.seal import read_seal, table_checksum

FIRST_SEALED_FORMAT = 2
TABLES_WITH_GAPS = "meta", "coverage", "valid_coverage", "contexts", "outputs"
"""These replace rows, or have one for only some cases. The row ids of the others have no gaps."""


@dataclass(frozen=True)
class Integrity:
    """What the checks have shown about a suite, without running its model."""

    file: Path
    sealed: bool
    problems: list[str] = field(default_factory=list)
    """The rows that have changed since the run ended, or that contradict each other."""

    def require_whole(self) -> None:
        """Refuse a suite that has any problem."""
        if self.problems:
            raise damaged(self.file, self.problems[0])

    def explain(self, error: BaseException | None) -> None:
        """Raise a message in place of an error that a damaged row may have caused."""
        if not isinstance(error, Exception):
            return
        self.require_whole()
        # Without a seal, a missing key or a wrong value shows only where it is used.
        if not self.sealed and not isinstance(
            error, InputError | OSError | MemoryError | AssertionError
        ):
            raise InputError(
                f"{self.file} cannot be used, and may be damaged ({type(error).__name__}: "
                f"{first_line(error)}).\nUse another copy of it, or repeat the run."
            ) from error


def check_tables(connection: sqlite3.Connection, file: Path, remeasured: bool) -> Integrity:
    """Refuse missing rows and cells of the wrong type, and compare the tables with the seal.

    If the caller measures the coverage again (`remeasured`), rows that were added to `witnesses`,
    the table of which test covers what, are left for it to check.
    """
    tables = tables_of(connection)
    for table in tables:
        _check_cells(connection, file, table)
        query = f"SELECT count(*), ifnull(max(rowid) + 1, 0) FROM {table}"
        count, end = connection.execute(query).fetchone()
        first_id = 0 if table == "criteria" else 1
        has_gaps = count > 0 and table not in TABLES_WITH_GAPS and count != end - first_id
        if has_gaps or (table == "runs" and count == 0):
            raise damaged(file, f"rows are missing from its table {table}")
    if dangling := connection.execute("PRAGMA foreign_key_check").fetchone():
        table, _, parent, _ = dangling
        raise damaged(file, f"its table {table} names rows that are missing from {parent}")
    if (seal := read_seal(connection)) is None:
        return Integrity(file, sealed=False)
    if seal.keys() != set(tables) or format_of(connection) < FIRST_SEALED_FORMAT:
        raise damaged(file, "its tables or its format are not those that it was written with")
    problems = []
    for table in tables:
        sealed_count = seal[table][0]
        limit = sealed_count if remeasured and table == "witnesses" else -1
        count, checksum = table_checksum(connection, table, limit)
        if count < sealed_count:
            raise damaged(file, f"its table {table} has {count:,} of {sealed_count:,} rows left")
        if [count, checksum] != seal[table]:
            problems.append(f"the table {table} has changed since the run ended")
    return Integrity(file, sealed=True, problems=problems)


def _check_cells(connection: sqlite3.Connection, file: Path, table: str) -> None:
    """SQLite stores a value of any type in any column, so compare each with the schema."""
    cursor = connection.execute("SELECT name, type FROM pragma_table_info(?)", (table,))
    checks = []
    for position, (name, declared) in enumerate(columns := cursor.fetchall()):
        kind = "text" if (table, name) == ("criteria", "state") else declared.lower()
        column = '"' + name.replace('"', '""') + '"'
        checks.append((f"WHEN typeof({column}) NOT IN (?, 'null') THEN {position}", kind))
    clauses, kinds = zip(*checks, strict=True)
    query = f"SELECT rowid, CASE {' '.join(clauses)} END AS wrong FROM {table} WHERE wrong NOTNULL"
    if row := connection.execute(query, kinds).fetchone():
        name = columns[row[1]][0]
        raise damaged(file, f"{name} in row {row[0]} of its table {table} has the wrong type")
