"""Telling a suite about Python code from one about a model, without loading either."""

import os
from contextlib import closing

from deepwitness.suite.database import connect, locate, reading


def is_program_suite(location: str | os.PathLike[str]) -> bool:
    """Return whether one of the `code` commands wrote this suite."""
    file = locate(location)
    with closing(connect(file, writable=False)) as connection, reading(file):
        return bool(connection.execute("SELECT 1 FROM meta WHERE key = 'program'").fetchone())
