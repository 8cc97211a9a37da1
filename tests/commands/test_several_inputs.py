"""Every command on a model of two inputs, of which the integer one stays with its seed."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import deepwitness
from deepwitness import InputError
from deepwitness.pytest_plugin.witness import Witness
from deepwitness.suite.reader import Suite
from tests.two_inputs import EPS, Linear, arrays, robust_rows, to_onnx

DATA, HIDDEN = arrays(), Linear(hidden=True)
ROBUST = robust_rows(DATA)


@pytest.fixture(params=["pytorch", "onnx"])
def model(request):
    return Linear() if request.param == "pytorch" else to_onnx("model.onnx")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    out = tmp_path_factory.mktemp("searched")
    return deepwitness.test(HIDDEN, DATA, EPS, max_steps=6, out=out)


def broken_rows(folder):
    with Suite(folder) as suite:
        return sorted({suite.row(case) for case in suite.failures})


def stored_seeds(folder):
    with Suite(folder) as suite:
        batch = suite.batch([seed.id for seed in suite.seeds])
        return [suite.row(seed) for seed in suite.seeds], batch


def rows_of(data, rows):
    return {name: values[rows] for name, values in data.items()}


def test_the_robust_seeds_are_those_of_the_closed_form(model):
    np.savez("data.npz", **DATA)
    result = deepwitness.attack(model, "data.npz", EPS)
    assert 5 < result.robust == ROBUST.sum() < 35
    assert broken_rows(result.suite) == np.flatnonzero(~ROBUST).tolist()
    replayed = deepwitness.replay(result.suite, model=model)
    assert (replayed.passed, replayed.still_failing) == (True, result.failures)


def test_a_search_and_an_audit_break_the_same_seeds(searched):
    audited = deepwitness.audit(HIDDEN, DATA, EPS, max_steps=25)
    for result in (searched, audited):
        assert broken_rows(result.suite) == np.flatnonzero(~ROBUST).tolist()
        assert deepwitness.replay(result.suite, model=HIDDEN).passed


def test_an_export_holds_each_input_and_output_and_loads_as_data(searched):
    deepwitness.export(searched.suite, "tests.npz")
    exported = np.load("tests.npz")
    scores = HIDDEN.scores(exported["ids"], exported["features"])
    assert exported["ids"].dtype == np.int64
    np.testing.assert_array_equal(exported["x"], exported["features"])
    np.testing.assert_allclose(exported["output_output"], scores, atol=1e-5)
    np.testing.assert_array_equal(scores.argmax(1) != exported["y"], exported["failed"])
    inspected = deepwitness.inspect(HIDDEN, "tests.npz")
    assert inspected.inputs - inspected.correct == searched.failures > 0


def test_a_suite_stores_each_context_once(searched):
    with closing(sqlite3.connect(searched.suite / "suite.db")) as connection:
        rows = connection.execute("SELECT content FROM contexts ORDER BY id").fetchall()
    assert [content for (content,) in rows] == [ids.tobytes() for ids in DATA["ids"]]


def test_a_run_resumes_only_in_the_same_context(searched):
    shutil.copytree(searched.suite, "run")
    options = {"max_steps": 2, "out": "run", "resume": True}
    with pytest.raises(InputError, match="another set of seeds"):
        deepwitness.test(HIDDEN, DATA | {"ids": DATA["ids"][:, ::-1]}, EPS, **options)
    assert deepwitness.test(HIDDEN, DATA, EPS, **options).failures >= searched.failures
    assert deepwitness.replay("run", model=HIDDEN).passed


def test_cover_measures_and_resumes_in_the_context():
    result = deepwitness.cover(HIDDEN, DATA, criterion="nc,nbc", train=arrays(seed=1), out="run")
    assert result.correct == len(DATA["y"])
    rows, batch = stored_seeds("run")
    np.testing.assert_array_equal(batch.context["ids"], DATA["ids"][rows])
    assert deepwitness.replay("run", model=HIDDEN).passed
    swapped = DATA | {"ids": DATA["ids"][:, ::-1]}
    with pytest.raises(InputError, match="another data"):
        deepwitness.cover(HIDDEN, swapped, criterion="nc,nbc", out="run", resume=True)


def test_seeds_that_differ_only_in_their_context_are_combined_as_two():
    other = DATA | {"ids": (DATA["ids"] + 1) % 5}
    suites = [deepwitness.attack(HIDDEN, data, EPS, first=6).suite for data in (DATA, other, DATA)]
    combined = deepwitness.combine(suites)
    expected = np.concatenate([DATA["ids"][:6], other["ids"][:6]])
    np.testing.assert_array_equal(stored_seeds(combined.suite)[1].context["ids"], expected)
    assert deepwitness.replay(combined.suite, model=HIDDEN).passed


def test_select_ranks_in_the_context_and_writes_it(searched):
    result = deepwitness.select(HIDDEN, DATA, top=5, out="top.npz")
    second, first = np.sort(HIDDEN.scores(DATA["ids"], DATA["features"]))[:, -2:].T
    assert result.rows == np.argsort(first - second)[:5].tolist()
    np.testing.assert_array_equal(np.load("top.npz")["ids"], DATA["ids"][result.rows])
    smaller = deepwitness.select(HIDDEN, searched.suite, minimise=True).out
    assert deepwitness.replay(smaller, model=HIDDEN).still_failing == searched.failures


def test_a_suite_stands_for_training_data_in_other_contexts():
    options = {"criterion": "nbc", "train": arrays(seed=1)}
    suite = deepwitness.cover(HIDDEN, arrays(seed=2), **options).suite
    direct = deepwitness.cover(HIDDEN, DATA, **options)
    assert deepwitness.cover(HIDDEN, DATA, criterion="nbc", train=suite).criteria == direct.criteria


def test_a_second_model_gets_the_same_context(searched):
    export = to_onnx("model.onnx")
    assert deepwitness.replay(searched.suite, model=export).still_failing == searched.failures
    assert deepwitness.test(Linear(), DATA, EPS, against=export, max_steps=2).failures == 0


def test_a_second_model_that_needs_more_inputs_than_the_first_is_refused():
    first = torch.nn.Linear(DATA["features"].shape[1], 3)
    with pytest.raises(InputError, match="takes the inputs ids, features, but a test holds only"):
        deepwitness.test(first, DATA["features"], EPS, against=Linear(), max_steps=1)


def test_a_second_model_of_one_output_need_not_have_the_name_in_output():
    class Heads(Linear):
        def forward(self, ids, features):
            return {"other": features[:, :3], "classes": super().forward(ids, features)}

    export, options = to_onnx("model.onnx"), {"output": "classes", "max_steps": 2}
    result = deepwitness.test(Heads(), DATA, EPS, out="run", **options)
    assert deepwitness.replay("run", model=export).still_failing == result.failures > 0
    assert deepwitness.test(Heads(), DATA, EPS, against=Linear(), **options).failures == 0
    with pytest.raises(InputError, match=r"no output of model\.onnx named 'classes'"):
        deepwitness.inspect(export, DATA, output="classes")


def test_the_fixture_replays_stored_failures_only_in_their_context(tmp_path):
    witness = Witness(tmp_path / "store", tmp_path / "scratch", pytest.fail)
    swapped = DATA | {"ids": DATA["ids"][:, ::-1]}
    for data, headline in ((DATA, "robust"), (DATA, "Stored failures"), (swapped, "robust")):
        with pytest.raises(pytest.fail.Exception, match=f"^[^\n]*{headline}"):
            witness.assert_robust(Linear(), data, EPS, attack="fgsm")


@pytest.mark.parametrize("form", ["mappings", "pairs", "tensors", "x", "sorted"])
def test_every_form_of_data_keeps_each_context_with_its_input(form):
    data = rows_of(DATA, np.argsort(DATA["y"], kind="stable")) if form == "sorted" else DATA
    items = [rows_of(data, row) for row in range(len(data["y"]))]
    source = {
        "mappings": DataLoader(items, 7),
        "pairs": DataLoader([({"ids": i["ids"], "x": i["features"]}, i["y"]) for i in items], 7),
        "tensors": {name: torch.tensor(values) for name, values in data.items()},
        "x": ({"x": data["features"], "ids": data["ids"].astype(">i8")}, data["y"]),
        "sorted": data,
    }[form]
    result = deepwitness.attack(Linear(), source, EPS, first=10, attack="fgsm")
    batch = stored_seeds(result.suite)[1]
    rows = [data["features"].tolist().index(row) for row in batch.inputs.tolist()]
    assert (rows != list(range(10))) == (form == "sorted")
    np.testing.assert_array_equal(batch.context["ids"], data["ids"][rows])
    assert result.correct == 10


class Sum(nn.Module):
    def forward(self, x, y):
        return x + y.float()


def test_input_names_the_varied_one_and_an_input_is_never_the_labels():
    data = {"x": np.float32([[0.5, 0.0], [0.0, 0.0]]), "y": np.float32([[0.5, 0.6], [0.5, 0.6]])}
    with pytest.raises(InputError, match="--input"):
        deepwitness.attack(Sum(), data, 0.1)
    result = deepwitness.attack(Sum(), data, 0.1, input="y")
    assert broken_rows(result.suite) == [1]
    deepwitness.export(result.suite, "tests.npz")
    exported = np.load("tests.npz")
    assert exported["case_y"].tolist() == [0, 1, 1]
    assert (exported["x"] + exported["y"]).argmax(1).tolist() == [0, 1, 0]
    assert deepwitness.inspect(Sum(), "tests.npz", input="y").correct == 2


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA["features"], {}, "has no .*ids"),
        ({"features": DATA["features"]}, {}, "has no .*ids"),
        (DATA | {"ids": DATA["ids"][:3]}, {}, r"ids in the data has shape \(3, 2\)"),
        (DATA | {"ids": DATA["ids"].astype(str)}, {}, "ids in the data holds values of type"),
        (DATA, {"input": "feature"}, "features"),
        (DATA, {"train": DATA["features"]}, "--train has no further inputs"),
    ],
)
def test_data_that_lacks_the_context_is_refused(data, options, message):
    with pytest.raises(InputError, match=message):
        deepwitness.attack(Linear(), data, EPS, **options)


class Masked(nn.Module):
    def forward(self, x, mask=None, labels=None):
        assert labels is None
        return x if mask is None else x * mask


def test_an_input_with_a_default_is_given_only_under_its_own_name():
    data = {"x": np.float32([[0.9, 0.1]]), "y": [1], "labels": [1]}
    masked, misnamed = (
        deepwitness.inspect(Masked(), data | {name: np.array([[False, True]])})
        for name in ("mask", "visible")
    )
    assert (masked.context, masked.correct, misnamed.context, misnamed.correct) == (
        ["mask"],
        1,
        [],
        0,
    )
    assert any("does not get the data's visible" in note for note in misnamed.notes)


def test_a_linear_model_is_searched_and_each_note_is_printed_once(cli):
    np.savez("data.npz", **DATA)
    arguments = "--input", "features", "--eps", EPS, "--max-steps", 3, "--out", "run"
    output = cli("test", to_onnx("model.onnx"), "data.npz", *arguments)[1]
    assert broken_rows("run") == np.flatnonzero(~ROBUST).tolist()
    assert output.count("measures no coverage") == output.count("keeps its seed's ids") == 1
    assert "Only features was changed in each, and not ids." in output


def test_what_cannot_keep_a_context_names_it():
    with pytest.raises(InputError, match=r"--mode lipschitz needs a model of one input.*ids"):
        deepwitness.verify(Linear(), DATA, mode="lipschitz")
    with pytest.raises(InputError, match=r"criterion lipschitz needs a model of one input.*ids"):
        deepwitness.test(Linear(), DATA, EPS, criterion="lipschitz")
