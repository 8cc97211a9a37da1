"""ONNX Runtime multiplies by dequantised weights in 8 bits, which no bound allows for."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import deepwitness


def write_model(operator, quantised):
    """The large bias hides the runtime's rounding from the comparison of the graph with it."""
    weights = np.random.default_rng(0).integers(-127, 127, (64, 2)).astype(np.int8)
    constants = {"scale": np.float32(0.01), "bias": np.float32([1000, 1100])}
    nodes = []
    if quantised:
        constants["whole"] = weights
        nodes.append(helper.make_node("DequantizeLinear", ["whole", "scale"], ["weights"]))
    else:
        constants["weights"] = weights * constants["scale"]
    nodes += [
        helper.make_node(operator, ["x", "weights"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 64])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 2])],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")


@pytest.mark.parametrize("operator", ["MatMul", "Gemm"])
@pytest.mark.parametrize(("quantised", "proved"), [(False, 3), (True, 0)])
def test_only_the_float_model_is_proved(operator, quantised, proved):
    write_model(operator, quantised)
    data = np.random.default_rng(1).random((3, 64), dtype=np.float32), np.ones(3, dtype=int)
    result = deepwitness.audit(
        "model.onnx", data, 0.001, range=(0, 1), max_steps=5, conditions="none"
    )
    assert result.proved == proved
