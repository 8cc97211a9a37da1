import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.suite.codec import decode_ids, decode_named, encode_ids, encode_named
from deepwitness.suite.reader import Suite


def test_a_finished_suite_is_one_file_beside_its_report(finished):
    assert sorted(file.name for file in finished.suite.iterdir()) == ["report.html", "suite.db"]


@pytest.mark.parametrize("ids", [[], [0], [7, 3, 2**40]])
def test_lists_of_ids_survive(ids):
    assert decode_ids(encode_ids(np.array(ids, dtype=int))).tolist() == ids


def test_named_arrays_keep_their_types_and_bits():
    arrays = {
        "ids": np.array([2**62 + 1, -1]),
        "mask": np.eye(2, 3, dtype=bool).T,
        "scale": np.float64(0.1),
        "gaps": np.array([np.nan, -0.0, np.inf], np.float16),
        "none": np.zeros((0, 4), np.uint8),
    }
    decoded = decode_named(*encode_named(arrays))
    for name, array in arrays.items():
        form = decoded[name].dtype, decoded[name].shape, decoded[name].tobytes()
        assert form == (array.dtype, array.shape, array.tobytes())


def test_only_outputs_of_a_moderate_size_are_stored():
    def model(x):
        return {"scores": x, "most": x.repeat(2048, 1), "more": x.repeat(2049, 1)}

    seeds = np.float32([[0.5, 0.45], [0.1, 0.9]])
    result = deepwitness.test(model, seeds, 0.1, output="scores", max_steps=2)
    with Suite(result.suite) as suite:
        outputs, inputs = suite.outputs(suite.cases), suite.inputs(suite.cases)
    assert [list(named) for named in outputs] == [["scores", "most"]] * 3
    np.testing.assert_array_equal([named["scores"] for named in outputs], inputs)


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
