"""Properties of models that lie outside the ordinary graph, and properties of many boxes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.bounds import affine_forms
from deepwitness.graph.ops import elementary
from deepwitness.models.onnx import proof_operators
from deepwitness.suite.reader import Suite
from deepwitness.verification import box_sweep
from deepwitness.verification.questions import stated
from tests import networks
from tests.networks import Function


def verify(model, inputs, outputs, text, **options):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    Path("p.vnnlib").write_text("".join(f"(declare-const {name} Real)" for name in names) + text)
    result = deepwitness.verify(model, property="p.vnnlib", **options)
    assert deepwitness.replay(result.suite, model=model).passed
    return result


def box(inputs, low, high):
    return "".join(f"(assert (<= {low} X_{i} {high}))" for i in range(inputs))


def as_onnx(function, inputs):
    module = Function(function).eval()
    return networks.to_onnx(module, Path("model.onnx"), (inputs,))


@pytest.mark.parametrize(("level", "verdict"), [(0.499, "falsified"), (0.501, "proved")])
def test_a_product_of_a_sine_and_a_cosine_is_decided(level, verdict):
    model = as_onnx(lambda x: x.sin() * x.cos(), 1)
    result = verify(model, 1, 1, box(1, -2, 5) + f"(assert (>= Y_0 {level}))", max_steps=100)
    assert result.verdict == verdict


@pytest.mark.parametrize(("level", "verdict"), [(0.7, "falsified"), (0.8, "unknown")])
def test_an_operator_without_bounds_is_searched_and_named(level, verdict):
    model = as_onnx(lambda x: x.mean(1, keepdim=True).atan(), 30)
    result = verify(model, 30, 1, box(30, -1, 1) + f"(assert (>= Y_0 {level}))", max_steps=3)
    assert result.verdict == verdict
    assert result.reason == (None if verdict == "falsified" else "there are no bounds for Atan")


def test_a_misread_operator_is_noticed_although_some_weights_are_float16(monkeypatch):
    monkeypatch.setitem(proof_operators._FUNCTIONS, "Sin", elementary.COSINE)
    text = """<ir_version: 8, opset_import: ["" : 17]> net (float[N, 1] x) => (float[N, 1] y) {
        weight = Cast <to = 1> (half)
        scaled = Mul (x, weight)
        y = Sin (scaled)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float16([2]), "half"))
    onnx.save(model, "model.onnx")
    # The sine gets down to -0.2, and the cosine would stay near 1.
    result = verify("model.onnx", 1, 1, box(1, -0.1, 0.1) + "(assert (<= Y_0 -0.1))", max_steps=3)
    assert result.verdict == "falsified"


def test_a_surrogate_gradient_passes_a_sign():
    """A random point has all 40 signs right with a probability of 2 ** -40."""
    signs = torch.tensor([1.0, -1.0] * 20)
    model = as_onnx(lambda x: (x.sign() * signs).sum(1, keepdim=True).atan(), 40)
    text = box(40, -1, 2) + f"(assert (>= Y_0 {np.arctan(39)}))"
    assert verify(model, 40, 1, text, max_steps=1).verdict == "falsified"


def test_a_black_box_is_tried_at_every_whole_number():
    def needle(x):
        return (np.asarray(x) == [7, 19]).all(1, keepdims=True) * 0.25 - 3.0

    result = verify(needle, 2, 1, box(2, 0, 20) + "(assert (>= Y_0 -2.9))", max_steps=7)
    assert result.counterexample == [7, 19]


# Y_0 = |X_0|, on 20 boxes that each reach 0.05 further.
MANY = " ".join(
    f"(and (<= {-k / 20 - 0.01} X_0 {k / 20}) (or (>= Y_0 {k / 20 + 0.0101}) (<= Y_0 -0.001)))"
    for k in range(20)
)


@pytest.mark.parametrize(
    ("extra", "verdict"),
    [("", "proved"), ("(and (<= -1 X_0 3) (<= Y_0 1.3) (>= Y_0 1.299))", "falsified")],
)
def test_many_boxes_are_decided_without_an_attempt_for_each(extra, verdict, monkeypatch):
    monkeypatch.setattr(stated, "Attempt", None)
    model = networks.dense(([[1], [-1]], [0, 0]), ([[1, 1]], [0]))
    assert verify(model, 1, 1, f"(assert (or {MANY} {extra}))").verdict == verdict


def test_many_boxes_allow_for_weights_that_cancel(monkeypatch):
    """The exact output is the input, and float32 makes it 0 below 0.5, which no middle shows."""

    def too_tight(*arguments):
        bounds = affine_forms.bound_rows(*arguments)
        return replace(bounds, upper=bounds.upper - 100)

    model = nn.Sequential(networks.dense(([[1]], [2.0**23])), networks.dense(([[1]], [-(2.0**23)])))
    boxes = " ".join(f"(<= {0.49 - k / 1000} X_0 0.9)" for k in range(16))
    text = f"(assert (or {boxes})) (assert (<= Y_0 0.1))"
    assert verify(model, 1, 1, text, max_steps=40).verdict == "falsified"
    monkeypatch.setattr(box_sweep, "bound_rows", too_tight)
    assert verify(model, 1, 1, text, max_steps=40).verdict == "proved"


SEEDS = np.float32([[0.9, 0.1], [0.52, 0.48]]), np.array([0, 0])
"""The larger input is the class. Only the second seed lies within 0.1 of the boundary."""


def test_seeds_are_proved_on_the_graph_for_proofs_and_the_view_stays():
    model = Function(lambda x: x.relu().sin()).eval()
    result = deepwitness.verify(model, SEEDS, 0.1, range=(0, 1))
    assert result.verdicts == ["proved", "falsified"]
    assert deepwitness.replay(result.suite, model=model).passed
    with Suite(result.suite) as suite:
        assert (suite.model["view"], suite.model["layers"]) == ("tapped", ["relu1"])


def test_seeds_are_attacked_where_an_operator_has_no_bounds():
    result = deepwitness.verify(Function(torch.atan).eval(), SEEDS, 0.1, range=(0, 1))
    assert result.verdicts == ["unknown", "falsified"]
    assert result.reason == "for 1, there are no bounds for atan"
