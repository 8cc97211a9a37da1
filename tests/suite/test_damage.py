"""Damage to any table or column of a suite is noticed, and is reported in a message."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.suite.database import TABLES
from deepwitness.suite.reader import Suite
from tests import two_inputs
from tests.compatibility.test_released_suites import restore

UNSEAL = "UPDATE runs SET settings = json_remove(settings, '$.seal')"
OTHER_VALUES = {"TEXT": ["'[77]'", "x'00'"], "BLOB": ["x'00'", "7"]}
OTHER_NUMBERS = ["77", "'abc'"]


def edit(statement):
    with closing(sqlite3.connect("suite.db")) as connection, connection:
        assert connection.execute(statement).rowcount, statement


def all_damage(file):
    """Yield statements that each delete a table's last row, or change one cell of that row."""
    with closing(sqlite3.connect(file)) as connection:
        for table in TABLES:
            (last,) = connection.execute(f"SELECT max(rowid) FROM {table}").fetchone()
            if last is None:
                continue
            yield f"DELETE FROM {table} WHERE rowid = {last}"
            for _, column, kind, _, _, is_key in connection.execute(f"PRAGMA table_info({table})"):
                values = OTHER_VALUES.get(kind, OTHER_NUMBERS)
                for value in values[:1] if is_key else values:
                    yield f'UPDATE {table} SET "{column}" = {value} WHERE rowid = {last}'


def replay_passes(**options):
    try:
        return deepwitness.replay(".", **options).passed
    except InputError:
        return False


def two_input_model():
    return two_inputs.to_onnx("two.onnx"), two_inputs.arrays(3)


@pytest.fixture(params=["test", "cover", "property", "risk", "code", "context"])
def sealed(request):
    """A new suite of each kind."""
    restore("c796f15/test")
    images = "model.onnx", "images.npz"
    jobs = {
        "test": lambda: deepwitness.test(*images, 0.05, max_steps=3),
        "cover": lambda: deepwitness.cover(*images, criterion="nbc", train="images.npz"),
        "property": lambda: deepwitness.verify(images[0], property="property.vnnlib", max_steps=9),
        "risk": lambda: deepwitness.risk("safety", *images, holds="subject.py:is_small"),
        "code": lambda: deepwitness.code.test("subject.py:share", max_steps=10),
        "context": lambda: deepwitness.attack(*two_input_model(), 0.1, attack="fgsm"),
    }
    return jobs[request.param]().suite / "suite.db"


def test_damage_to_any_table_or_column_is_noticed(sealed):
    shutil.copy(sealed, "suite.db")
    assert deepwitness.report(".").report.exists()
    for statement in list(all_damage(sealed)):
        shutil.copy(sealed, "suite.db")
        edit(statement)
        assert not replay_passes(trust=True), statement
        with pytest.raises(InputError, match="damaged"):
            deepwitness.report(".")


@pytest.mark.parametrize(
    "command",
    [
        "report .",
        "export . out.npz",
        "combine . .",
        "select model.onnx . --minimise",
        "replay . --model subject.py:classifier",
        "test model.onnx images.npz --eps 0.2 --out . --resume",
        "cover model.onnx images.npz --train .",
        "harden model.onnx images.npz --eps 0.1 --method fixed --failures .",
    ],
)
def test_every_command_refuses_a_damaged_suite(cli, command):
    restore("c796f15/test")
    edit("UPDATE cases SET verdict = 'passed' WHERE verdict = 'failed'")
    before = Path("suite.db").read_bytes()
    status, _, error = cli(*command.split())
    assert status == 2
    assert "suite.db is damaged: case" in error
    assert Path("suite.db").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "statement", "cause"),
    [
        ("26f9755/test", "DELETE FROM cases WHERE id = 12", "rows are missing"),
        ("26f9755/test", "DELETE FROM cases WHERE verdict = 'failed'", "missing"),
        ("26f9755/test", "DELETE FROM witnesses", "but the stored tests cover 0"),
        ("26f9755/test", "DELETE FROM regions", "missing from regions"),
        ("26f9755/test", "DELETE FROM runs", "missing from its table runs"),
        ("26f9755/test", "UPDATE cases SET distance = 'abc'", "distance in row 1"),
        ("26f9755/test", "UPDATE cases SET region = NULL WHERE id = 12", "case 12 does not fit"),
        ("26f9755/test", "UPDATE cases SET data_row = 0 WHERE id = 2", "each row of the data"),
        ("26f9755/test", "UPDATE runs SET steps = -1", "negative"),
        ("c796f15/cover", "DELETE FROM coverage", "but the stored tests cover 0"),
        ("c796f15/risk", "DELETE FROM cases", "inputs behind its figures"),
        ("c796f15/code", "DELETE FROM cases", "missing from cases"),
        ("c796f15/audit", "UPDATE runs SET settings = '{}'", "may be damaged"),
        (
            "c796f15/attack",
            "UPDATE meta SET value = json_set(value, '$.correct', 7) WHERE key = 'data'",
            "6 of its seeds",
        ),
        (
            "c796f15/attack",
            "UPDATE meta SET value = json_set(value, '$.inputs', 9) WHERE key = 'data'",
            "holds 7 seeds",
        ),
    ],
)
def test_rows_of_a_suite_without_a_seal_are_checked_against_each_other(name, statement, cause):
    restore(name)
    edit(statement)
    with pytest.raises(InputError, match=cause):
        deepwitness.report(".")


@pytest.mark.parametrize("fixture", ["finished", "audited"])
def test_a_whole_suite_needs_no_seal(request, fixture):
    result = request.getfixturevalue(fixture)
    shutil.copy(result.suite / "suite.db", "suite.db")
    edit(UNSEAL)
    with Suite(".") as suite:
        assert (suite.integrity.sealed, len(suite.cases)) == (False, result.tests)


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM contexts WHERE id = 3",
        "UPDATE contexts SET content = x'00' WHERE id = 2",
        """UPDATE contexts SET layout = '[["ids", "<i4", [4]]]' WHERE id = 2""",
        """UPDATE outputs SET layout = '[["logits", "|O", [1]]]'""",
        "DROP TABLE outputs",
    ],
)
def test_a_damaged_context_or_output_is_noticed_without_a_seal(statement):
    shutil.copy(Path(__file__).parents[1] / "compatibility/format-3/inputs.db", "suite.db")
    edit(UNSEAL)
    edit(statement)
    with pytest.raises(InputError, match="damaged"):
        Suite(".")


def test_compacting_the_file_keeps_its_seal(finished):
    shutil.copy(finished.suite / "suite.db", "suite.db")
    with closing(sqlite3.connect("suite.db")) as connection:
        connection.executescript("PRAGMA page_size = 512; VACUUM")
    with Suite(".") as suite:
        assert suite.integrity.sealed
