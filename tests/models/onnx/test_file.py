"""ONNX files that the graph cannot import, as commands see them."""

import shutil
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.core.batch import Batch
from deepwitness.core.model import Access
from deepwitness.models.loader import load_model
from deepwitness.models.onnx.twin import registry
from tests import networks
from tests.independent import exported
from tests.networks import Function


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True)
    parts = nn.Linear(4, 8), layer, nn.Linear(8, 3)
    return Function(lambda x, a, b, c: c(b(a(4 * x - 2)).mean(1)), *parts), (5, 4)


def lstm():
    parts = nn.LSTM(4, 6, batch_first=True, bidirectional=True), nn.Linear(12, 3)
    return Function(lambda x, a, b: b(a(8 * x - 4)[0][:, -1]), *parts), (5, 4)


def upsampling():
    first = nn.Conv2d(1, 3, 3, 2), nn.SiLU(), nn.Upsample(scale_factor=2, mode="bilinear")
    second = nn.ConvTranspose2d(3, 2, 2, 2), nn.ReLU(), nn.Upsample(scale_factor=2), nn.Flatten()
    body = nn.Sequential(*first, *second, nn.Linear(512, 3))
    return Function(lambda x, body: body(8 * x - 4), body), (1, 6, 6)


def export(make, opset=17):
    """Return a module that predicts every class on some inputs, its file, and those inputs."""
    body, shape = make()
    inputs = torch.rand(24, *shape)
    usual = body.eval()(inputs).mean(0).detach()
    module = Function(lambda x, body: body(x) - usual, body).eval()
    return module, networks.to_onnx(module, "model.onnx", shape, opset=opset), inputs


@pytest.mark.parametrize(("make", "opset"), [(transformer, 14), (lstm, 17), (upsampling, 17)])
def test_an_export_has_the_neurons_of_its_original_and_falls_to_pgd_as_it_does(make, opset):
    module, path, inputs = export(make, opset)
    original, twin = (load_model(model, inputs.shape[1:]) for model in (module, path))
    assert [layer.name for layer in twin.layers] == [layer.name for layer in original.layers] != []
    traces = (model.run(inputs).pre_activations for model in (twin, original))
    torch.testing.assert_close(*traces, atol=1e-4, rtol=1e-4)

    data, broken = (inputs, module(inputs).argmax(1)), []
    for name, model in {"original": module, "export": path}.items():
        arrays = exported(deepwitness.attack(model, data, 0.02, attack="pgd:steps=10", out=name))
        broken.append({row.tobytes() for row in arrays["seed_x"][arrays["failed"]]})
    assert broken[0] == broken[1]
    assert 0 < len(broken[0]) < len(inputs)


def test_a_proof_names_the_operator_that_it_cannot_bound():
    _, path, inputs = export(lstm)
    result = deepwitness.verify(path, inputs[:1], 1e-6)
    assert (result.verdict, "LSTM" in result.reason) == ("unknown", True)
    with pytest.raises(InputError, match="LSTM"):
        deepwitness.radius(path, inputs)


def test_a_worker_needs_neither_the_file_nor_its_external_weights():
    module, path, inputs = export(upsampling)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    sent = cloudpickle.dumps(load_model(path))
    Path(path).unlink()
    Path("w").unlink()
    model = cloudpickle.loads(sent)
    torch.testing.assert_close(model.scores(inputs), module(inputs))
    np.testing.assert_allclose(model.original_outputs(inputs), module(inputs).detach(), atol=1e-5)


def test_float16_has_the_gradient_of_float32():
    body = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3))
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
        torch.onnx.export(body.half(), (torch.zeros(1, 4).half(),), "half.onnx", **options)
    inputs = torch.rand(5, 4, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(run(inputs)[:, 0].sum(), inputs)
        for run in (load_model("half.onnx").scores, body.float())
    )
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_a_twin_that_disagrees_is_not_used_and_the_notes_say_so(monkeypatch, last):
    """Behind the softmax, the first class has a probability of 1 either way."""
    monkeypatch.setitem(registry.OPERATORS, "Cos", registry.Rule(lambda x: 5 * x.sin()))
    nodes = [("Relu", "x", "a", {}), ("Cos", "a", "b", {}), ("Add", "b lead", "c", {})]
    nodes.append((last, "c", "y", {}))
    path = networks.write_onnx("m.onnx", nodes, ["n", 2], lead=np.float32([25, 0]))
    result = deepwitness.inspect(path)
    assert result.offers == ["labels", "scores", "activations"]
    assert "differs from ONNX Runtime" in " ".join(result.notes)
    assert any(note.startswith("Warning: attacks get no gradients") for note in result.notes)


def gradient_of(run, inputs):
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(run(inputs)[:, 0].sum(), inputs)[0]


def with_branch(limit, operator):
    """Return a file that gives `operator(x)` if an input's sum is over the limit, and else `x`."""

    def body(name):
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(name, ["x"], [name])], name, [], [result])

    bodies = {"then_branch": body(operator), "else_branch": body("Identity")}
    nodes = [("ReduceSum", "x", "sum", {}), ("Greater", "sum limit", "is_over", {})]
    nodes.append(("If", "is_over", "y", bodies))
    return networks.write_onnx("m.onnx", nodes, [1, 2], limit=np.float32(limit))


def test_a_twin_that_is_wrong_in_a_rare_branch_is_found_out_when_it_takes_it(monkeypatch):
    monkeypatch.setitem(registry.OPERATORS, "Neg", registry.Rule(lambda x: 2 * x))
    model = load_model(with_branch(1.5, "Neg"), (2,), samples=torch.full((2, 2), 0.1))
    model.scores(torch.full((40, 2), 0.2))
    assert not any(note.startswith("Warning") or "Python" in note for note in model.notes)
    torch.testing.assert_close(model.scores(torch.ones(1, 2)), -torch.ones(1, 2))
    assert any("differed from ONNX Runtime by up to 3 " in note for note in model.notes)


def test_an_attack_through_a_twin_that_is_wrong_away_from_the_seeds_says_so(monkeypatch):
    wrong = registry.Rule(lambda x: x.sin().where(x < 0.6, x / 10))
    monkeypatch.setitem(registry.OPERATORS, "Sin", wrong)
    nodes = [("Sin", "x", "a", {}), ("Mul", "a first", "b", {}), ("Add", "b second", "y", {})]
    weights = {"first": np.float32([1, 0]), "second": np.float32([0, 0.7])}
    path = networks.write_onnx("m.onnx", nodes, ["n", 2], **weights)
    data = np.full((4, 2), 0.5, np.float32), np.ones(4, np.int64)
    result = deepwitness.attack(path, data, 0.4, attack="bim:steps=20", range=(0, 1), out="suite")
    assert any("differed from ONNX Runtime" in note for note in result.notes)
    assert exported(result)["failed"].sum() == 4  # The sine of 0.9 is over 0.7.


@pytest.mark.parametrize("operator", ["Round", "Cast", "Unique"])
def test_an_operator_that_stops_a_part_of_the_gradient_is_named(operator):
    settings = {"to": onnx.TensorProto.UINT8} if operator == "Cast" else {}
    nodes = [(operator, "x", "a", settings), ("Cast", "a", "b", {"to": onnx.TensorProto.FLOAT})]
    nodes += [("ReduceMax", "b", "c", {"keepdims": 0}), ("Add", "x c", "y", {})]
    result = deepwitness.inspect(networks.write_onnx("m.onnx", nodes, [1, 2]))
    assert "gradients" in result.offers
    assert any(f"no gradient passes the {operator} node a" in note for note in result.notes)


def test_the_deviation_of_a_constant_channel_has_the_gradient_of_the_original():
    module = Function(lambda x: (x * torch.tensor([[0.0], [1.0]])).std(2).sum(1, keepdim=True))
    model, inputs = load_model(networks.to_onnx(module, "m.onnx", (2, 3))), torch.rand(2, 2, 3)
    ours = gradient_of(lambda x: model.scores(x)[:, 1:] - model.scores(x)[:, :1], inputs)
    torch.testing.assert_close(ours, gradient_of(module, inputs))


def test_a_fully_optimised_file_has_the_neurons_and_the_gradient_of_its_original():
    """On most processors, ONNX Runtime saves its convolutions with channels in padded blocks."""

    def forward(x, stem, gate, body):
        x = stem(x)
        return body(x + x * gate(x) + gate(x))

    stem = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2))
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1))
    narrow = nn.Conv2d(32, 20, 1), nn.SiLU(), nn.Conv2d(20, 20, 1, groups=20), nn.Tanh()
    head = nn.Upsample(scale_factor=2), nn.Conv2d(20, 2, 3), nn.Flatten(), nn.Linear(8, 3)
    module = Function(forward, stem, gate, nn.Sequential(*narrow, *head)).eval()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 3
    onnxruntime.InferenceSession(networks.to_onnx(module, "m.onnx", (3, 6, 6)), options)
    model, inputs = load_model("optimised.onnx"), torch.rand(2, 3, 6, 6)
    assert [layer.size for layer in model.layers] == [32 * 16, 20 * 4, 20 * 4]
    ours = gradient_of(lambda x: model.scores(x, leak=False), inputs)
    torch.testing.assert_close(ours, gradient_of(module, inputs))


def test_a_softplus_with_a_threshold_is_one_activation():
    nodes = [("Softplus", "x", "a", {}), ("Greater", "x limit", "is_large", {})]
    nodes += [("Where", "is_large x a", "b", {}), ("Sin", "b", "y", {})]
    model = load_model(networks.write_onnx("m.onnx", nodes, ["n", 2], limit=np.float32(20)))
    assert [layer.name for layer in model.layers] == ["softplus1"]
    assert not any(note.startswith("Warning") for note in model.notes)


def test_a_custom_operator_is_named_with_the_remedy():
    stored = onnx.load(networks.write_onnx("m.onnx", [("Warp", "x", "y", {})], ["n", 2]))
    stored.graph.node[0].domain = "acme"
    stored.opset_import.append(helper.make_opsetid("acme", 1))
    onnx.save(stored, "m.onnx")
    with pytest.raises(InputError, match=r"(?s)acme:Warp.*standard operators.*file\.py:function"):
        deepwitness.inspect("m.onnx")


def test_a_local_function_has_its_default_attributes_in_a_worker_too():
    stored = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18, "own": 1]>
        graph (float[n, 2] x) => (float[n, 2] y) { y = own.Leaky(x) }
        <domain: "own", opset_import: ["": 18]>
        Leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"""
    )
    onnx.save(stored, "m.onnx")
    model, inputs = cloudpickle.loads(cloudpickle.dumps(load_model("m.onnx"))), -torch.ones(1, 2)
    torch.testing.assert_close(model.scores(inputs), inputs / 2)
    np.testing.assert_allclose(model.original_outputs(inputs), inputs / 2)


def test_an_operand_that_becomes_a_number_is_said_to_stop_the_gradient():
    nodes = [("ReduceMax", "x", "fill", {"keepdims": 0}), ("Pad", "x widths fill", "y", {})]
    path = networks.write_onnx("m.onnx", nodes, [1, 2], widths=np.int64([0, 0, 0, 1]))
    assert any("no gradient passes the Pad" in note for note in deepwitness.inspect(path).notes)


def test_a_wholly_masked_row_leaves_the_gradient_finite():
    nodes = [("Add", "x mask", "a", {}), ("Softmax", "a", "b", {}), ("IsNaN", "b", "c", {})]
    nodes += [("Where", "c zero b", "d", {}), ("Add", "d x", "e", {}), ("Flatten", "e", "y", {})]
    constants = {"mask": np.float32([[-np.inf], [0]]), "zero": np.float32(0)}
    model = load_model(networks.write_onnx("m.onnx", nodes, ["n", 2, 2], **constants))
    gradient = gradient_of(model.scores, torch.rand(1, 2, 2))
    assert gradient.flatten().tolist() == [1, 0, 0, 0]


def test_nodes_may_stand_in_any_order():
    nodes = [("Sin", "b", "y", {}), ("Relu", "a", "b", {}), ("Cos", "x", "a", {})]
    model, inputs = load_model(networks.write_onnx("m.onnx", nodes, ["n", 2])), 4 * torch.rand(3, 2)
    assert Access.GRADIENTS in model.access
    torch.testing.assert_close(model.scores(inputs), inputs.cos().relu().sin())


@pytest.mark.parametrize(("last", "link"), [("Softmax", "softmax"), ("LogSoftmax", "log_softmax")])
def test_a_last_softmax_is_undone(last, link):
    nodes = [("Cos", "x", "a", {}), (last, "a", "y", {})]
    model, inputs = load_model(networks.write_onnx("m.onnx", nodes, ["n", 3])), torch.rand(2, 3)
    assert model.link == link
    torch.testing.assert_close(model.scores(inputs), inputs.cos())


def test_an_operator_that_cannot_run_is_named_with_the_remedy():
    pool = ("MaxRoiPool", "x box", "a", {"pooled_shape": [1, 2]})
    nodes, box = [pool, ("Flatten", "a", "y", {})], np.float32([[0, 0, 0, 3, 3]])
    notes = " ".join(
        deepwitness.inspect(networks.write_onnx("m.onnx", nodes, [1, 1, 4, 4], box=box)).notes
    )
    assert "cannot run in PyTorch: MaxRoiPool" in notes
    assert "give its PyTorch or Keras form" in notes


def test_a_suite_with_the_neurons_of_onnx_runtimes_own_taps_replays_and_resumes():
    """The suite is from a release without the twin, in which the model's GELU was an `erf`."""
    shutil.copytree(Path(__file__).with_name("tapped_suite"), ".", dirs_exist_ok=True)
    assert deepwitness.replay("suite", model="model.onnx").passed
    resumed = deepwitness.test("model.onnx", "x.npy", 0.1, max_steps=4, out="suite", resume=True)
    assert not any("differs" in note for note in resumed.notes)
    assert deepwitness.replay("suite", model="model.onnx").passed
    assert [layer.name for layer in load_model("model.onnx").layers] == ["gelu1"]


def test_an_input_of_undeclared_shape_takes_that_of_the_data():
    path = networks.write_onnx("m.onnx", [("Mul", "x gain", "y", {})], ["n", 3])
    stored = onnx.load(path)
    stored.graph.input.append(
        onnx.helper.make_tensor_value_info("gain", onnx.TensorProto.FLOAT, None)
    )
    onnx.save(stored, path)
    batch = Batch(torch.rand(4, 3), {"gain": torch.rand(4, 3)})
    model = load_model(path, (3,), samples=batch)
    torch.testing.assert_close(model.scores(batch), batch.inputs * batch.context["gain"])


class Stateful(nn.Module):
    """Its state has the batch as its second axis, and its temperature has no axis at all."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, batch_first=True)

    def forward(self, x, state, temperature):
        steps, last = self.gru(x, state)
        return last[0] / temperature, steps


def test_inputs_without_a_batch_axis_stay_with_their_seed_and_outputs_keep_their_names():
    module, x, state = Stateful().eval(), torch.rand(3, 5, 3), torch.rand(3, 4)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(module, (x, state[None], torch.tensor(2.0)), "m.onnx"),
            input_names=["x", "state", "temperature"],
            output_names=["logits", "steps"],
            dynamic_axes={"x": {0: "n"}, "state": {1: "n"}},
            dynamo=False,
        )
    batch = Batch(x, {"state": state, "temperature": torch.tensor([1.0, 2.0, 4.0])})
    model = load_model("m.onnx", (5, 3), samples=batch)
    logits, steps = module(x, state[None], batch.context["temperature"][:, None])
    assert Access.GRADIENTS in model.access
    torch.testing.assert_close(model.scores(batch), logits)
    np.testing.assert_allclose(model.predict(batch).outputs["steps"], steps.detach(), atol=1e-5)
    with pytest.raises(InputError, match="Name the one to vary with --input"):
        deepwitness.inspect("m.onnx")
