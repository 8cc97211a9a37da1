"""No command replaces a file that deepwitness did not write, and each says so before its work."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.reports.files import replacing
from tests import networks

PROPERTY = """(declare-const X_0 Real)(declare-const Y_0 Real)(declare-const Y_1 Real)
(assert (>= X_0 0))(assert (<= X_0 1))(assert (>= Y_1 {}))"""
THRESHOLD = networks.dense(([[1]], [0]), ([[0], [1]], [0.55, 0]))


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("demo --out o", "report.html"),
        ("test m.onnx d.npz --eps 0.1 --out o", "report.html"),
        ("attack m.onnx d.npz --eps 0.1 --out o", "report.html"),
        ("attack m.onnx d.npz --eps 0.1 --out o --resume", "report.html"),
        ("audit m.onnx d.npz --eps 0.1 --out o", "report.json"),
        ("audit m.onnx d.npz --eps 0.1 --out o", "junit.xml"),
        ("audit m.onnx d.npz --eps 0.1 --out o --resume", "summary.md"),
        ("cover m.onnx d.npz --out o", "report.html"),
        ("radius m.onnx d.npz --out o", "report.html"),
        ("verify m.onnx --property p.vnnlib --out o", "report.html"),
        ("verify m.onnx --property p.vnnlib --result o/p.vnnlib", "p.vnnlib"),
        ("risk backdoor m.onnx d.npz --out o", "report.html"),
        ("combine a b --out o", "report.html"),
        ("export a o/data.npz", "data.npz"),
        ("export a o/data.csv", "data.csv"),
        ("code cover f.py --out o -- python f.py", "report.html"),
        ("code test f.py:f --out o", "test_f_generated.py"),
        ("code mutate f.py:f --out o", "test_f_mutants.py"),
        ("code test f.py:f --test-file o/test_mine.py", "test_mine.py"),
        ("code translate m.onnx o/mine.py", "mine.py"),
        ("deepconcolic --model m.onnx --dataset d.npz --outputs o", "7-adv-1.png"),
        ("deepconcolic --model m.onnx --dataset d.npz --outputs o", "tests.npz"),
    ],
)
def test_a_users_file_is_refused_before_the_model_is_opened(cli, command, name):
    Path("o").mkdir()
    Path("o", name).write_text("mine")
    Path("f.py").write_text("def f(x: int):\n    return x\n")
    np.savez("d.npz", x=np.zeros((2, 1)))
    before = contents()
    status, _, error = cli(*command.split())
    assert status == 2
    assert f"{name} exists and is not an earlier" in error
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("report.html", "<!doctype html>\n<title>deepwitness: my notes</title>\n"),
        ("answer.json", json.dumps({"stop_reason": "end_turn"})),
        ("notes.md", "# Notes\n\nThe bot wrote:\n<!-- deepwitness -->\n"),
        ("junit.xml", '<?xml version="1.0"?>\n<testsuites name="pytest tests"/>'),
    ],
)
def test_a_file_that_only_resembles_a_report_is_kept(finished, name, text):
    shutil.copy(finished.suite / "suite.db", "suite.db")
    Path(name).write_text(text)
    with pytest.raises(InputError, match="not an earlier report"):
        deepwitness.report(".", None if name == "report.html" else name)
    assert Path(name).read_text() == text


def test_a_result_replaces_only_an_earlier_result():
    model = networks.to_onnx(THRESHOLD, "m.onnx", shape=(1,))
    for bound, verdict in ((0.5, "sat"), (9, "unsat"), (0.5, "sat")):
        Path("p.vnnlib").write_text(PROPERTY.format(bound))
        deepwitness.verify(model, property="p.vnnlib", result="result.txt", max_steps=50)
        assert Path("result.txt").read_text().split()[0] == verdict
    Path("result.txt").write_text("sat\nsun\nmon\n")
    with pytest.raises(InputError, match="not an earlier result"):
        deepwitness.verify(model, property="p.vnnlib", result="result.txt")


def test_a_file_that_appears_during_the_work_is_kept():
    file = Path("report.html")
    with pytest.raises(InputError, match="will not replace it"), replacing(file):
        file.write_text("mine")
    assert contents() == {file: b"mine"}


def test_a_link_that_leads_nowhere_is_kept(finished):
    Path("link.html").symlink_to("unmounted/report.html")
    with pytest.raises(InputError, match="not a regular file"):
        deepwitness.report(finished.suite, "link.html")
    assert Path("link.html").is_symlink()


def test_the_input_of_an_error_gets_a_free_name():
    def holds(inputs, outputs):
        if (inputs != 0.5).any():
            raise ValueError("not the seed")
        return np.ones(len(inputs), dtype=bool)

    Path("error-input.npy").write_text("mine")
    with pytest.raises(InputError, match=r"error-input-2\.npy"):
        deepwitness.test(THRESHOLD, [[0.5]], 0.1, holds=holds, max_steps=5, out=".")
    assert Path("error-input.npy").read_text() == "mine"


def test_a_resumed_training_replaces_only_its_own_model():
    data = np.linspace(0, 1, 20, dtype=np.float32)[:, None]

    def harden():
        options = {"max_steps": 2, "attacked": 1, "out": "o", "resume": True}
        return deepwitness.harden(THRESHOLD, data, 0.01, **options)

    harden()
    file = harden().model
    file.write_text("mine")
    with pytest.raises(InputError, match="not the model that this training wrote"):
        harden()
    assert file.read_text() == "mine"
