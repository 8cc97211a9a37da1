"""Each way to hand over one network gives the same figures."""

import json
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import helper

import deepwitness
from deepwitness import InputError
from deepwitness.core import limits
from deepwitness.models.loader import load_model
from deepwitness.models.onnx import session
from tests import networks

FACTORY = """
from tests import networks
print("chatter")

def make():
    return networks.build("residual", seed=1)

def predict(x):
    return make()(x)
"""
DATA = np.random.default_rng(0).random((5, *networks.IMAGE), dtype=np.float32)


def write(form, module):
    example = (torch.zeros(2, *networks.IMAGE),)
    Path("net.py").write_text(FACTORY)
    with warnings.catch_warnings(action="ignore"):
        if form == "safetensors":
            safetensors.torch.save_file(module.state_dict(), "w.safetensors")
            return "net.py:make", {"weights": "w.safetensors"}
        if form == "state dict":
            torch.save({"epoch": 3, "state_dict": module.state_dict()}, "w.pt")
            return "net:make", {"weights": "w.pt"}
        if form in ("pt2", "decomposed"):
            program = torch.export.export(module, example)
            torch.export.save(program if form == "pt2" else program.run_decompositions(), "m.pt2")
            return "m.pt2", {}
        if form == "onnx":
            torch.onnx.export(module, example, "m.onnx", verbose=False)
            assert Path("m.onnx.data").exists()
            return "m.onnx", {}
        if form == "pickled":
            torch.save(module, "m.pt")
        else:
            script = (
                torch.jit.trace(module, example) if form == "traced" else torch.jit.script(module)
            )
            script.save("m.pt")
        return "m.pt", {"trust": True}


@pytest.mark.parametrize(
    "form",
    ["safetensors", "state dict", "pt2", "decomposed", "onnx", "pickled", "traced", "scripted"],
)
def test_each_form_of_a_pytorch_model_equals_the_module(form, monkeypatch):
    monkeypatch.delitem(sys.modules, "net", raising=False)
    module = networks.build("residual")
    model, options = write(form, module)
    if options.get("trust"):
        with pytest.raises(InputError, match="--trust"):
            deepwitness.inspect(model, DATA)
    assert "graph" in deepwitness.inspect(model, DATA, **options).offers
    result = deepwitness.cover(model, DATA, **options)
    assert result.criteria == deepwitness.cover(module, DATA).criteria
    assert deepwitness.replay(result.suite, trust=True).same_model


@pytest.mark.parametrize("batch", [1, 4])
def test_an_exported_transformer_with_a_fixed_batch_is_tapped(batch):
    layer = torch.nn.TransformerEncoderLayer(6, 2, 9, batch_first=True)
    module = torch.nn.Sequential(layer, torch.nn.Flatten(), torch.nn.Linear(18, 3)).eval()
    program, data = torch.export.export(module, (torch.zeros(batch, 3, 6),)), torch.rand(5, 3, 6)
    expected = deepwitness.cover(module, data).criteria
    assert deepwitness.cover(program, data).criteria == expected
    assert deepwitness.cover(program.module(), data).criteria == expected
    assert deepwitness.test(program, data, 0.5, max_steps=4).failures


def test_code_that_a_suite_names_runs_only_if_the_user_names_it_too(cli):
    model, options = write("safetensors", networks.build("residual"))
    np.save("x.npy", DATA)
    code, output, _ = cli("cover", model, "x.npy", "--weights", options["weights"], "--json")
    suite = json.loads(output)["suite"]
    code, output, errors = cli("replay", suite)
    assert (code, output) == (2, "")
    assert "chatter" not in errors
    assert "Pass --model" in errors
    assert json.loads(cli("replay", suite, "--model", model, "--json")[1])["same_model"]


def test_a_function_in_a_file_is_a_black_box():
    Path("net.py").write_text(FACTORY)
    assert deepwitness.inspect("net.py:predict", DATA).kind == "callable"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("net.py", {}, r"net\.py:factory"),
        ("net.py:mkae", {}, "Did you mean 'make'"),
        ("gone.py:make", {}, "does not exist"),
        ("broken.py:make", {}, "SyntaxError"),
        ("no.such.package:make", {}, "ModuleNotFoundError"),
        ("net.py:make", {"weights": "gone.pt"}, "does not exist"),
        ("w.safetensors", {}, "--weights"),
        ("w.safetensors", {"weights": "w.safetensors"}, "goes with a factory"),
        ("models/gone.onnx", {}, "does not exist"),
    ],
)
def test_a_wrong_reference_says_how_to_go_on(model, options, message):
    write("safetensors", networks.build("dense"))
    Path("broken.py").write_text("def make(:")
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(model, DATA, **options)


def keras_cnn(*middle):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((10, 9, 2)),
            layers.Conv2D(3, 3, strides=2, padding="same", activation="relu"),
            *middle,
            layers.Flatten(),
            layers.Dense(4, activation="softmax"),
        ]
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_keras_object_is_judged_by_keras_and_numbers_its_neurons_channels_last():
    model, data = keras_cnn(), DATA.transpose(0, 2, 3, 1)
    result = deepwitness.test(model, data[:1], 0.05, max_steps=8)
    deepwitness.export(result.suite, "e.npz", criterion="nc")
    with np.load("e.npz") as e:
        hidden = model.layers[0](e["x"]).detach().numpy()
        assert np.array_equal(e["covered"], (hidden > 0).any(0).ravel())
        assert np.array_equal(e["failed"], model.predict_on_batch(e["x"]).argmax(1) != e["y"])
        assert e["unreachable"].any()
    assert load_model(model).source.runtime == "Keras"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_a_keras_lambda_runs_only_with_trust(file):
    model = keras_cnn(keras.layers.Lambda(lambda x: x * 2, output_shape=(5, 5, 3)))
    model.save(file)
    with pytest.raises(InputError, match=r"(?s)Lambda.*--trust"):
        deepwitness.inspect(file, DATA)
    result = deepwitness.inspect(file, DATA, trust=True)
    assert (result.neurons, result.output) == (75, "softmax")


@pytest.mark.filterwarnings("ignore")
def test_a_keras_factory_takes_a_file_of_weights():
    model, data = keras_cnn(), DATA.transpose(0, 2, 3, 1)
    model.set_weights([-weight for weight in model.get_weights()])
    model.save_weights("m.weights.h5")
    loaded = deepwitness.cover(keras_cnn_factory, data, weights="m.weights.h5")
    assert loaded.criteria == deepwitness.cover(model, data).criteria
    assert loaded.criteria != deepwitness.cover(keras_cnn_factory, data).criteria


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hidden", [[], [keras.layers.LayerNormalization]], ids=["graph", "tapped"])
@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_a_model_that_rescales_its_pixels_is_not_given_scaled_ones(hidden, file):
    parts = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), *(make() for make in hidden)]
    model = keras.Sequential([keras.Input((4, 4)), *parts, keras.layers.Dense(1)])
    model.compile(loss="mse")
    model.save(file)
    pixels = np.random.default_rng(0).integers(256, size=(3, 4, 4), dtype=np.uint8)
    with pytest.raises(InputError, match=r"(?s)divided by 255.*--range 0 255"):
        deepwitness.inspect(file, pixels, tolerance=1)
    notes = deepwitness.inspect(file, pixels / 255, tolerance=1).notes
    assert ["divided by 255" in note for note in notes if "Warning" in note] == [True]
    right = deepwitness.inspect(file, pixels, range=(0, 255), tolerance=1)
    assert not any("Warning" in note for note in right.notes)


def keras_cnn_factory():
    return keras_cnn()


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_cannot_lie_outside_the_folder(small, way):
    Path("inner").mkdir()
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(onnx.load(small[0]), "m.onnx", **options)
    model = onnx.load("m.onnx", load_external_data=False)
    Path("inner/link.bin").symlink_to(Path("w.bin").resolve())
    place = {"relative": "../w.bin", "absolute": str(Path("w.bin").resolve()), "link": "link.bin"}
    model.graph.initializer[0].external_data[0].value = place[way]
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        load_model("inner/m.onnx")


def test_a_small_file_cannot_ask_for_a_huge_tensor():
    nodes = [("Expand", "x size", "wide", {}), ("ReduceSum", "wide", "y", {})]
    path = networks.write_onnx("m.onnx", nodes, [1, 4], size=np.int64([10**11, 4]))
    with pytest.raises(InputError, match="the limit is 268,435,456"):
        load_model(path)


def test_the_number_of_nodes_is_limited(small, monkeypatch):
    monkeypatch.setattr(limits, "NODES", 3)
    with pytest.raises(InputError, match="operators, and the limit is 3"):
        load_model(small[0])


def test_functions_cannot_double_a_graph_without_end():
    model = onnx.load(networks.write_onnx("m.onnx", [("f0", "x", "y", {"domain": "d"})], [1, 4]))
    for level in range(30):
        calls = [helper.make_node(f"f{level + 1}", [a], [b], domain="d") for a, b in ("xh", "hy")]
        model.functions.append(helper.make_function("d", f"f{level}", "x", "y", calls, []))
    onnx.save(model, "m.onnx")
    with pytest.raises(InputError, match="the limit is 200,000"):
        load_model("m.onnx")


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(session, "FIRST_RUN_SECONDS", 0.2)
    kinds = {"i": onnx.TensorProto.INT64, "c": onnx.TensorProto.BOOL, "v": onnx.TensorProto.FLOAT}

    def values(*names):
        return [helper.make_tensor_value_info(n, kinds[n[0]], None) for n in names]

    steps = [helper.make_node("Identity", [name], [f"{name}2"]) for name in "cv"]
    inputs = [helper.make_tensor_value_info(n, kinds[n], []) for n in "ic"] + values("v")
    body = helper.make_graph(steps, "body", inputs, values("c2", "v2"))
    nodes = [("Loop", "n go x", "y", {"body": body})]
    path = networks.write_onnx("m.onnx", nodes, [1, 4], n=np.int64(2**62), go=np.True_)
    with pytest.raises(InputError, match=r"took over 0\.2 s"):
        load_model(path)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'deepwitness\[huggingface\]'"):
        deepwitness.inspect("someone/classifier")
