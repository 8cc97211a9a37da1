"""A random draw never becomes a constant of the graph, even behind a saturated softmax."""

import random

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

from deepwitness.models.loader import load_model
from deepwitness.models.views.graph_model import GraphModel
from tests import networks

SAMPLES = torch.ones(3, 1)
node = helper.make_node


def branch(name):
    result = helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2])
    return helper.make_graph([node("RandomNormal", [], [name], shape=[1, 2])], name, [], [result])


ONNX_NOISE = {
    "RandomNormal": [node("RandomNormal", [], ["noise"], shape=[1, 2], seed=0.0)],
    "RandomUniform": [node("RandomUniform", [], ["noise"], shape=[1, 2])],
    "RandomNormalLike": [node("RandomNormalLike", ["half"], ["noise"])],
    "RandomUniformLike": [node("RandomUniformLike", ["clean"], ["noise"])],
    "Bernoulli": [node("Bernoulli", ["half"], ["noise"])],
    "Multinomial": [
        node("Multinomial", ["half"], ["drawn"], sample_size=2),
        node("Cast", ["drawn"], ["noise"], to=TensorProto.FLOAT),
    ],
    "Dropout": [node("Dropout", ["half", "ratio", "true"], ["noise"])],
    "If": [node("If", ["true"], ["noise"], then_branch=branch("a"), else_branch=branch("b"))],
}


def noisy_onnx(noise, gain):
    constants = {"w": np.float32([[gain, -gain]]), "half": np.float32([[0.5, 0.5]])}
    constants |= {"ratio": np.float32(0.5), "true": np.True_}
    nodes = [node("MatMul", ["x", "w"], ["clean"]), *noise]
    nodes += [node("Add", ["clean", "noise"], ["logits"]), node("Softmax", ["logits"], ["y"])]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])]
        for name, size in (("x", 1), ("y", 2))
    ]
    weights = [numpy_helper.from_array(np.array(value), key) for key, value in constants.items()]
    graph = helper.make_graph(nodes, "noisy", *ends, weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "noisy.onnx")
    return "noisy.onnx"


@pytest.mark.parametrize("operator", ONNX_NOISE)
def test_a_random_onnx_operator_is_named_and_not_folded(operator):
    model = load_model(noisy_onnx(ONNX_NOISE[operator], gain=1e5), (1,), samples=SAMPLES)
    assert not isinstance(model, GraphModel)
    assert operator in model.notes[0]


def test_noise_shows_in_probabilities_that_are_almost_saturated():
    model = load_model(noisy_onnx(ONNX_NOISE["RandomNormal"], gain=20), (1,), samples=SAMPLES)
    assert model.noise > 0.1


GENERATOR = torch.Generator().manual_seed(0)
TORCH_NOISE = {
    "rand": lambda x: x + torch.rand(2),
    "randn_like": lambda x: x + torch.randn_like(x),
    "in place": lambda x: x + torch.empty(2).normal_(),
    "own generator": lambda x: x + torch.randn(2, generator=GENERATOR),
    "distribution": lambda x: x + torch.distributions.Normal(0.0, 1.0).sample((2,)),
    "dropout of a constant": lambda x: x + functional.dropout(torch.ones(2), 0.01),
    "rrelu": lambda x: functional.rrelu(x, 0.2, 0.2001, training=True),
    "numpy": lambda x: x + np.random.rand(),
    "python": lambda x: -x if random.random() < 1e-9 else x,
}


def saturated(step):
    return networks.Function(lambda x: step(x @ torch.tensor([[1e5, -1e5]])).softmax(1))


@pytest.mark.parametrize("noise", TORCH_NOISE)
def test_a_random_draw_in_a_pytorch_module_is_not_folded(noise):
    model = load_model(saturated(TORCH_NOISE[noise]), (1,), samples=SAMPLES)
    assert not isinstance(model, GraphModel)
    assert "random" in model.notes[0]


def test_a_saved_program_s_random_draw_is_not_folded():
    torch.export.save(torch.export.export(saturated(TORCH_NOISE["rand"]), (SAMPLES,)), "m.pt2")
    assert not isinstance(load_model("m.pt2", (1,), samples=SAMPLES), GraphModel)


@pytest.mark.parametrize("gain", [15.0, 500.0], ids=["tiny probability", "underflow"])
@pytest.mark.parametrize(
    "link", [torch.sigmoid, lambda x: x.softmax(1)], ids=["sigmoid", "softmax"]
)
@pytest.mark.parametrize("shift", [0.0, 3.0])
def test_a_misread_constant_shows_before_a_saturated_last_function(gain, link, shift):
    def forward(x):
        # The import runs the module on one input, and so gets no shift.
        bias = torch.tensor([0, shift if len(x) > 1 else 0])
        return link(x @ torch.tensor([[gain, -gain]]) + bias)

    model = load_model(networks.Function(forward), (1,), samples=SAMPLES)
    assert isinstance(model, GraphModel) == (shift == 0)
