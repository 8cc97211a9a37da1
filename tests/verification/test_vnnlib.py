"""VNN-LIB 2.0, gzipped models, and the scripts for VNN-COMP."""

import gzip
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import deepwitness
from deepwitness import InputError
from tests import networks
from tests.verification.test_properties import MODEL

SCRIPTS = Path(__file__).parents[2] / "scripts" / "vnncomp"
ONE = "(declare-input X float32 [1, 2])\n(declare-output Y float32 [1,2])"
BOX = "(assert (<= -1.0 X[0,0] 1.0)) (assert (>= X[0, 1] 0.0)) (assert (<= X [0,1] 0.1))\n"


def verify(assertions, declarations=ONE, model=None, **options):
    head = f"(vnnlib-version <2.0>)\n(declare-network net\n{declarations}\n)\n"
    Path("p.vnnlib").write_text(head + assertions)
    model = model or networks.to_onnx(MODEL, "m.onnx", (2,))
    return deepwitness.verify(model, property="p.vnnlib", result="r.txt", max_steps=200, **options)


def assignment():
    """Reads the result file into the header of each tensor, and its values."""
    first, *lines = Path("r.txt").read_text().splitlines()
    tensors = {}
    for line in lines:
        if line[0].isalpha():
            values = tensors[line] = []
        else:
            values.append(float(line))
    assert first == "sat"
    return tensors


@pytest.mark.parametrize(
    ("formula", "verdict"),
    [
        ("(>= Y[0,0] 1.101)", "proved"),
        ("(>= Y[0,0] 1.099)", "falsified"),
        ("(and (== X[0,0] -0.5) (< (- Y[0,0] X[0,1]) 0.49))", "proved"),
        ("(!= Y[0,1] 0.95)", "falsified"),
        ("(and (!= X[0,0] 0.0) (<= X[0,0] 0.0) (> Y[0,0] 1.0))", "falsified"),
        ("(and (!= X[0,0] 0.0) (>= X[0,0] 0.0) (> Y[0,0] 1.0))", "falsified"),
        ("(and (not (!= X[0,0] 0.5)) (> Y[0,0] 0.7))", "proved"),
    ],
)
def test_verdicts_of_a_model_with_a_closed_form(formula, verdict):
    assert verify(f"{BOX}(assert {formula})").verdict == verdict


def test_a_number_has_the_type_of_the_variables():
    # In float32, 0.1 is a little larger than it is as a real number.
    above = BOX + "(assert (>= X[0,1] 0.100000001))"
    assert verify(above).counterexample[1] == np.float32(0.1)
    with pytest.raises(InputError, match=r"X\[0,1\] is to be at least 0.100000001"):
        verify(above, ONE.replace("float32", "real"))


def save_two_to_two(opset):
    """Saves `total = relu(sum(a * weights) + b)` and `twice = 2 a`, where `a` is 2 by 3."""
    weights = [
        numpy_helper.from_array(np.float32([[1, 2, 3, 4, 5, 6]]).T, "w"),
        numpy_helper.from_array(np.float32(2), "two"),
    ]
    nodes = [
        helper.make_node("Flatten", ["a"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["sum"]),
        helper.make_node("Add", ["sum", "b"], ["both"]),
        helper.make_node("Relu", ["both"], ["total"]),
        helper.make_node("Mul", ["a", "two"], ["twice"]),
    ]
    shapes = {"a": ["n", 2, 3], "b": ["n", 1], "total": ["n", 1], "twice": ["n", 2, 3]}
    values = [
        helper.make_tensor_value_info(k, onnx.TensorProto.FLOAT, v) for k, v in shapes.items()
    ]
    graph = helper.make_graph(nodes, "g", values[:2], values[2:], weights)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "two.onnx")
    return "two.onnx"


IN_ORDER = """(declare-input A float32 [1,2,3]) (declare-input B float32 [1,1])
(declare-output T float32 [1,1]) (declare-output W float32 [1,2,3])"""
BY_NAME = """(declare-input B float32 [1,1] "b") (declare-input A float32 [1,2,3] "a")
(declare-output W float32 [1,2,3] "twice") (declare-output T float32 [1,1] "total")"""
# Only A[0,1,0], whose weight is 4, and B vary.
TWO_BOXES = "(assert (<= 0 B[0,0] 0.5))" + "".join(
    f"(assert (<= 0 A[0,{i},{j}] {int((i, j) == (1, 0))}))" for i in range(2) for j in range(3)
)


@pytest.mark.parametrize(("declarations", "opset"), [(IN_ORDER, 9), (BY_NAME, 17)])
def test_several_inputs_and_outputs(declarations, opset):
    model = save_two_to_two(opset)
    unsafe = TWO_BOXES + "(assert (<= W[0,1,0] 1)) (assert (>= T[0,0] {}))"
    for level, verdict in ((2.51, "proved"), (2.49, "falsified")):
        result = verify(unsafe.format(level), declarations, model)
        assert result.verdict == verdict
        assert deepwitness.replay(result.suite).problems == []
    tensors = assignment()
    assert [header[0] for header in tensors] == [*("ABTW" if opset == 9 else "BAWT")]
    a, b = np.float32(tensors["A float32 [1,2,3]"]), np.float32(tensors["B float32 [1,1]"])
    feed = {"a": a.reshape(1, 2, 3), "b": b[None]}
    total, twice = onnxruntime.InferenceSession(model).run(None, feed)
    assert 2.49 <= total.item() == tensors["T float32 [1,1]"][0]
    assert twice.ravel().tolist() == tensors["W float32 [1,2,3]"]


def test_one_of_several_outputs_by_name():
    only_total = BY_NAME.replace('(declare-output W float32 [1,2,3] "twice")', "")
    unsafe, model = TWO_BOXES + "(assert (>= T[0,0] {}))", save_two_to_two(13)
    verdicts = [verify(unsafe.format(level), only_total, model).verdict for level in (4.49, 4.51)]
    assert verdicts == ["falsified", "proved"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("A float32 [1,2,3]", "A float32 [1,3,3]", r"input a of two.onnx is float32 \[\?, 2, 3\]"),
        ("W float32 [1,2,3]", "W float32 [1,3,2]", r"declares W as float32 \[1, 3, 2\]"),
        ("float32", "float64", "declares B as float64"),
        ("float32", "int32", "line 3: deepwitness cannot verify tensors of int32"),
        ("T float32", "T real", "line 4: T and B have different element types"),
        ('"total"', '"sum"', "no output named 'sum'"),
        (' "b"', "", "each needs its own"),
        ("T float32 [1,1]", "T float32 1 1", "line 4: expected a name, a type and a shape"),
        ("output T", "output A", "A is declared twice"),
        ("output T", "hidden T", "line 4: deepwitness cannot verify a property of hidden nodes"),
        ('"total")', '"total"))(declare-network g (equal-to net)', "a second network"),
        ("A float32 [1,2,3]", "A float32 [1,2,2]", r"line 6: A\[0,0,2\] is no element of A"),
        ("A float32 [1,2,3]", "A float32 [2,3]", "no element of A, whose shape is"),
        ("A float32", "C float32", "line 6: A has not been declared"),
    ],
)
def test_what_is_refused(old, new, words):
    with pytest.raises(InputError, match=words):
        verify(TWO_BOXES, BY_NAME.replace(old, new), save_two_to_two(13))


def test_a_gzipped_model_is_the_model_that_it_unpacks_to():
    packed = gzip.compress(Path(networks.to_onnx(MODEL, "m.onnx", (2,))).read_bytes())
    Path("m.onnx.gz").write_bytes(packed)
    result = verify(BOX + "(assert (>= Y[0,0] 1.0))", model="m.onnx.gz")
    assert result.verdict == "falsified"
    assert deepwitness.replay(result.suite).passed
    assert deepwitness.replay(result.suite, model="m.onnx").same_model
    Path("m.onnx.gz").write_bytes(packed[:-20])
    with pytest.raises(InputError, match="truncated or damaged"):
        deepwitness.inspect("m.onnx.gz")


def run_script(name, *arguments, python=sys.executable):
    environment = os.environ | {"DEEPWITNESS_PYTHON": str(python)}
    return subprocess.run([SCRIPTS / name, *arguments], env=environment, check=False).returncode


def stand_in(code):
    """Writes a program that takes the place of Python, since each start of that takes seconds."""
    Path("python").write_text(f"#!/bin/bash\n{code}\n")
    Path("python").chmod(0o755)
    return Path("python").absolute()


@pytest.mark.skipif(not shutil.which("timeout"), reason="the scripts are for Linux")
def test_the_scripts_of_the_competition():
    verify(BOX + "(assert (>= Y[0,0] 1.0))")
    expected, instance = assignment(), ["v1", "test", "m.onnx", "p.vnnlib"]
    Path("r.txt").write_text("no_result_in_file\n")
    assert run_script("prepare_instance.sh", *instance, python=stand_in('echo "$2" > code')) == 0
    exec(Path("code").read_text())
    assert run_script("run_instance.sh", *instance, "r.txt", "600.0") == 0
    assert assignment() == expected

    for code, word in (("exit 2", "error"), ("exec sleep 60", "timeout")):
        started = time.monotonic()
        assert run_script("run_instance.sh", *instance, "r.txt", "1", python=stand_in(code)) == 0
        assert Path("r.txt").read_text() == f"{word}\n"
        assert time.monotonic() - started < 30
    for name in ("install_tool.sh", "prepare_instance.sh", "run_instance.sh"):
        assert run_script(name, "v2") == 1
