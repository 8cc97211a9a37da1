import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.suite.codec import decode_ids, encode_ids


def test_a_finished_suite_is_one_file_beside_its_report(finished):
    assert sorted(file.name for file in finished.suite.iterdir()) == ["report.html", "suite.db"]


@pytest.mark.parametrize("ids", [[], [0], [7, 3, 2**40]])
def test_lists_of_ids_survive(ids):
    assert decode_ids(encode_ids(np.array(ids, dtype=int))).tolist() == ids


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "format 99"),
        ("PRAGMA application_id = 1", "not a deepwitness suite"),
        ("DROP TABLE proofs", "damaged"),
        ("DELETE FROM cases WHERE id = 1", "damaged"),
        ("UPDATE cases SET input = x'00'", "damaged"),
        ("UPDATE witnesses SET requirements = x'00'", "damaged"),
    ],
)
def test_a_newer_or_damaged_suite_is_refused_and_left_alone(finished, statement, message):
    file = Path(shutil.copy(finished.suite / "suite.db", "suite.db"))
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute(statement)
    before = file.read_bytes()
    for use in (deepwitness.replay, deepwitness.report, lambda s: deepwitness.export(s, "e.npz")):
        with pytest.raises(InputError, match=message):
            use(file)
    assert file.read_bytes() == before
    assert list(Path().iterdir()) == [file]


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9])
def test_a_truncated_suite_is_refused(finished, share):
    content = (finished.suite / "suite.db").read_bytes()
    Path("suite.db").write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match="damaged"):
        deepwitness.replay(".")
