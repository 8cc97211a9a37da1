"""ONNX models whose input has an integer type get whole numbers, in their own units."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import deepwitness
from deepwitness.core.errors import InputError
from deepwitness.models.loader import load_model

node = helper.make_node
PIXELS = np.uint8([100, 104, 108]).reshape(3, 1, 1).repeat(2, 1).repeat(2, 2), np.zeros(3, int)


def saved(dtype, first=()):
    """Save a model that answers 0 while the mean of its 2x2 input is above 99.5."""
    nodes = [
        *(first or [node("Identity", ["x"], ["whole"])]),
        node("Cast", ["whole"], ["float"], to=TensorProto.FLOAT),
        node("Flatten", ["float"], ["flat"]),
        node("MatMul", ["flat", "mean"], ["hidden"]),
        node("Relu", ["hidden"], ["active"]),
        node("Gemm", ["active", "w", "b"], ["y"]),
    ]
    constants = {"mean": np.full((4, 1), 0.25), "w": [[1, 0]], "b": [0, 99.5], "table": [0] * 256}
    weights = [numpy_helper.from_array(np.float32(value), key) for key, value in constants.items()]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [helper.make_tensor_value_info("x", kind, ["N", 2, 2])]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 2])]
    graph = helper.make_graph(nodes, "integers", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "model.onnx")
    return "model.onnx"


@pytest.mark.parametrize(
    ("dtype", "data_type", "options"),
    [
        (np.uint8, np.uint8, {"eps": 5, "range": (0, 255)}),
        (np.uint8, np.uint8, {"eps": "5/255"}),
        (np.int32, np.int64, {"eps": 5, "range": (0, 255)}),
        (np.int8, np.float32, {"eps": 5.7, "range": (0, 127)}),
    ],
)
def test_each_picture_gets_its_true_verdict_and_the_suite_replays(dtype, data_type, options):
    data = PIXELS[0].astype(data_type), PIXELS[1]
    result = deepwitness.verify(saved(dtype), data, **options, max_steps=30, out="suite")
    assert list(result.verdicts) == ["falsified", "falsified", "proved"]
    assert deepwitness.replay("suite").passed


def test_arithmetic_on_integers_runs_in_onnx_runtime_alone():
    path = saved(np.int32, [node("Neg", ["x"], ["minus"]), node("Neg", ["minus"], ["whole"])])
    data = PIXELS[0][:1], PIXELS[1][:1]
    assert deepwitness.attack(path, data, "8/255", max_steps=20).failures == 1
    assert deepwitness.verify(path, data, "8/255", max_steps=20).verdicts == ["falsified"]


@pytest.mark.parametrize(
    ("dtype", "inputs", "options", "words"),
    [
        (np.uint8, PIXELS[0] / 255, {}, "takes uint8, but .* fractions"),
        (np.uint8, PIXELS[0], {"std": 0.3}, "takes uint8, but .* fractions"),
        (np.int8, PIXELS[0] + 100, {}, "from -128 to 127"),
    ],
)
def test_values_that_the_type_cannot_hold_are_refused(dtype, inputs, options, words):
    with pytest.raises(InputError, match=words):
        deepwitness.attack(saved(dtype), (inputs, PIXELS[1]), 0.1, **options)


def test_ids_are_refused_by_name():
    with pytest.raises(InputError, match="integer ids"):
        deepwitness.inspect(saved(np.int64, [node("Gather", ["table", "x"], ["whole"])]))


def test_the_model_fits_the_graph_without_data():
    assert load_model(saved(np.uint8)).view == "graph"
