import pickle
import sys

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import deepwitness
from deepwitness import InputError
from deepwitness.core.model import Access
from deepwitness.models.loader import load_model
from deepwitness.models.tflite import translation
from deepwitness.suite.reader import Suite
from tests.tflite_files import RELU, Model, run_in_litert, small_cnn

PIXELS = np.random.default_rng(0).integers(256, size=(48, 8, 8, 3), dtype=np.uint8)
SIGNED = (PIXELS - 128.0).astype(np.int8)
UNIT = torch.from_numpy(PIXELS / np.float32(255))


def loaded(path, inputs=UNIT):
    return load_model(path, tuple(inputs.shape[1:]), samples=inputs)


@pytest.mark.parametrize("form", ["int8", "uint8"])
@pytest.mark.parametrize("pixels", [(0, 1), (0, 255), (-1, 1), (-128, 127)])
@pytest.mark.parametrize("options", [{}, {"range": (0, 255)}])
def test_pixels_reach_an_integer_model_as_its_own_integers(tmp_path, form, pixels, options):
    path = small_cnn(tmp_path / "model.tflite", form, pixels)
    labels = run_in_litert(path, SIGNED if form == "int8" else PIXELS).argmax(1)
    assert len(set(labels)) > 2
    assert deepwitness.inspect(path, (PIXELS, labels), **options).correct == len(labels)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (SIGNED, {}),
        ((SIGNED + 64.0) * (4 / 255), {}),
        (PIXELS, {"mean": 64 / 255, "std": 0.25}),
    ],
    ids=["its integers", "real numbers", "normalised pixels"],
)
def test_an_input_of_an_unusual_range_takes_data_in_three_ways(tmp_path, data, options):
    path = small_cnn(tmp_path / "model.tflite", "int8", (-1, 3))
    labels = run_in_litert(path, SIGNED).argmax(1)
    assert deepwitness.inspect(path, (data, labels), **options).correct == len(labels)


@pytest.mark.parametrize(
    ("pixels", "data", "options", "message"),
    [
        ((-1, 3), PIXELS, {}, r"does not show how(.|\n)*--mean 0.2509804 --std 0.25"),
        ((0, 255), UNIT, {}, "from 0 to 255, .* round to 2 levels"),
        ((0, 1), UNIT * 255, {}, "from 0 to 1, .* lie outside"),
        ((0, 255), PIXELS, {"range": (0, 255), "mean": 128}, "-128 to 127, of which"),
    ],
)
def test_data_on_another_scale_is_refused(tmp_path, pixels, data, options, message):
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(small_cnn(tmp_path / "model.tflite", "int8", pixels), data, **options)


def test_a_float_input_that_is_quantised_at_once_shows_its_scale_too(tmp_path):
    model = Model("int8")
    x = model.op("QUANTIZE", model.input(1, 8, 8, 3, dtype="float32"), grid=(1, -128))
    weights = model.random(4, 192)
    logits = model.dense(x, (weights - weights.mean(1, keepdims=True)) / 500)
    path = model.save(tmp_path / "model.tflite", model.op("DEQUANTIZE", logits, dtype="float32"))
    labels = run_in_litert(path, PIXELS).argmax(1)
    assert deepwitness.inspect(path, (PIXELS, labels)).correct == len(labels)


@pytest.mark.parametrize("white", [1, 255])
def test_the_labels_show_whether_a_float_model_takes_raw_pixels(tmp_path, white):
    path = small_cnn(tmp_path / "model.tflite", "float32", (0, white))
    labels = run_in_litert(path, PIXELS / 255 * white).argmax(1)
    assert deepwitness.inspect(path, (PIXELS, labels)).correct == len(labels)


def test_a_quantised_reference_shows_that_a_float_model_has_the_wrong_scale(tmp_path):
    tested, reference = (small_cnn(tmp_path / f, f, (0, 255)) for f in ("float32", "int8"))
    with pytest.raises(InputError, match=r"agrees with .* on only(.|\n)*--std 0.003921569"):
        deepwitness.test(tested, PIXELS, eps="1/255", against=reference)


def test_an_integer_input_without_a_scale_gets_whole_numbers(tmp_path):
    model = Model()
    x = model.op("CAST", model.input(1, 8, 8, 3, dtype="uint8"))
    path = model.save(tmp_path / "model.tflite", model.dense(x, model.random(4, 192) / 255))
    result = deepwitness.inspect(path, (PIXELS, run_in_litert(path, PIXELS).argmax(1)))
    assert result.correct == len(PIXELS)
    assert "graph" in result.offers


@pytest.mark.parametrize("form", ["float32", "float16", "dynamic", "int8", "uint8"])
def test_every_form_has_the_same_neurons_and_about_the_same_gradients(tmp_path, form):
    def gradient(model):
        inputs = UNIT.clone().requires_grad_()
        scores = model.scores(inputs)
        return torch.autograd.grad((scores[:, 0] - scores[:, 1]).sum(), inputs)[0].flatten(1)

    model = loaded(small_cnn(tmp_path / "model.tflite", form))
    assert [(layer.name, layer.size) for layer in model.layers] == [("relu1", 216), ("clip2", 36)]
    assert (Access.GRAPH in model.access) == form.startswith("float")
    reference = gradient(loaded(small_cnn(tmp_path / "float.tflite")))
    assert torch.cosine_similarity(gradient(model), reference).mean() > 0.9


@pytest.mark.parametrize("form", ["int8", "dynamic"])
def test_the_twin_has_the_values_of_the_integer_model(tmp_path, form):
    """Deep layers let a simulation drift by several steps, unless it follows LiteRT."""
    model = Model(form)
    x = model.input(1, 8, 8, 3, grid=(1 / 255, -128))
    for channels in (3, 8, 8, 8):
        x = model.conv(x, 8, 3, 3, channels, activation=RELU)
    path = model.save(tmp_path / "model.tflite", model.dense(x, model.random(4, 512) / 2))
    outputs = run_in_litert(path, SIGNED if form == "int8" else UNIT)
    expected = (outputs + 3.0) / 16 if form == "int8" else outputs
    np.testing.assert_array_equal(loaded(path).scores(UNIT), expected)


def linear_model(path, form):
    model = Model(form)
    return model.save(path, model.dense(model.input(1, 2), [[1, 0.5], [-1, 0.25]], [0, 0]))


def test_a_float_model_is_proved_where_the_closed_form_says_so(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)
    lead = x @ [2, 0.25]
    path = linear_model(tmp_path / "model.tflite", "float32")
    result = deepwitness.verify(path, (x, (lead < 0) * 1), eps=0.3, range=(-2, 2))
    assert result.verdicts == np.where(abs(lead) > 0.3 * 2.25, "proved", "falsified").tolist()


@pytest.mark.parametrize("form", ["int8", "dynamic"])
def test_nothing_is_proved_about_an_integer_model(tmp_path, form):
    path, data = linear_model(tmp_path / "model.tflite", form), (np.ones((2, 2)), [0, 0])
    result = deepwitness.audit(path, data, eps=0.1, range=(-2, 2), max_steps=2)
    assert (result.correct, result.robust, result.proved) == (2, 2, 0)
    with pytest.raises(InputError, match="graph"):
        deepwitness.verify(path, data, eps=0.1, range=(-2, 2))


def failing_inputs(result):
    with Suite(result.suite) as suite:
        observed = np.array([case.observed for case in suite.failures])
        expected = np.array([case.expected for case in suite.failures])
        return suite.inputs(case.id for case in suite.failures), observed, expected


def test_the_failures_of_an_integer_model_replay(tmp_path):
    path = small_cnn(tmp_path / "model.tflite", "int8", (0, 255))
    result = deepwitness.test(path, PIXELS[:6], eps="8/255", max_steps=3)
    inputs, observed, expected = failing_inputs(result)
    assert len(inputs) >= 4
    answers = run_in_litert(path, np.rint(inputs * 255) - 128).argmax(1)
    assert (answers == observed).all()
    assert (answers != expected).all()
    assert deepwitness.replay(result.suite).problems == []


def test_the_published_integer_resnet_has_the_accuracy_and_the_failures_of_litert(published):
    path = published / "tflite" / "pretrainedResnet_quant.tflite"
    data = published / "cifar10" / "test_first1000.npz"
    with np.load(data) as arrays:
        correct = (run_in_litert(path, arrays["x"] - 128.0).argmax(1) == arrays["y"]).sum()
    assert deepwitness.inspect(path, data).correct == correct > 850
    inputs, observed, expected = failing_inputs(
        deepwitness.attack(path, data, eps="2/255", first=4, attack="pgd")
    )
    assert len(inputs) >= 3
    answers = run_in_litert(path, np.rint(inputs * 255) - 128).argmax(1)
    assert (answers == observed).all()
    assert (answers != expected).all()


def two_inputs(path, form="float32"):
    """Write a model of `ids` and `features`, whose outputs are hidden, label and scores."""
    model = Model(form)
    ids, features = model.input(1, 1, name="ids", dtype="int32"), model.input(1, 3, name="features")
    embedded = model.op("GATHER", model.random(5, 3), ids, options=schema.GatherOptionsT())
    both = model.op("ADD", model.op("RESHAPE", embedded, [1, 3]), features)
    hidden = model.dense(both, model.random(6, 3), activation=RELU, name="hidden")
    scores = model.dense(hidden, model.random(3, 6) / 2, name="scores_")
    options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
    label = model.op("ARG_MAX", scores, np.int32(1), options=options, dtype="int32", name="label")
    return model.save(path, hidden, label, scores), model


@pytest.mark.parametrize("form", ["float32", "int8"])
def test_a_model_of_several_inputs_and_outputs_is_attacked_in_its_context(tmp_path, form):
    path, model = two_inputs(tmp_path / "model.tflite", form)
    ids, features = np.arange(20)[:, None] % 5, np.rint(model.random(20, 3) * 16) / 16
    only_label = model.save(tmp_path / "label.tflite", model.graph.outputs[1])
    stored = features * 16 - 3 if form == "int8" else features
    labels = run_in_litert(only_label, ids, stored)[:, 0]
    data = {"ids": ids, "features": features, "y": labels}
    result = deepwitness.attack(path, data, eps=0.5, attack="pgd")
    assert any("scores_ is taken" in note for note in result.notes)
    assert 0 < result.robust < result.correct == 20
    assert deepwitness.replay(result.suite).problems == []
    with pytest.raises(InputError, match="ids, which it looks up with GATHER"):
        deepwitness.inspect(path, data, input="ids")
    if form == "float32":
        assert deepwitness.verify(path, data, eps=0.001).proved >= 19


def test_a_quantised_context_may_hold_its_integers_or_real_numbers(tmp_path):
    model = Model("int8")
    total = model.op(
        "ADD", model.input(1, 3, name="a"), model.input(1, 3, name="b", grid=(0.05, 9))
    )
    path = model.save(tmp_path / "model.tflite", total)
    a, b = model.rng.integers(-40, 40, (2, 30, 3), dtype=np.int8)
    data = {"a": a, "y": run_in_litert(path, a, b).argmax(1)}
    for context in (b, (b - 9.0) * 0.05):
        assert deepwitness.inspect(path, data | {"b": context}, input="a").correct == 30


def test_inputs_and_outputs_have_the_names_of_the_signature(tmp_path):
    path, model = two_inputs(tmp_path / "model.tflite")
    inputs = [schema.TensorMapT("size", 1), schema.TensorMapT("kind", 0)]
    outputs = [schema.TensorMapT(f"out{n}", index) for n, index in enumerate(model.graph.outputs)]
    model.model.signatureDefs = [schema.SignatureDefT(inputs, outputs, "serving_default", 0)]
    path.write_bytes(model.packed())
    data = {"kind": np.zeros((4, 1), int), "size": model.random(4, 3)}
    assert deepwitness.inspect(path, data, output="out0", tolerance=1).classes == 6


@pytest.mark.parametrize("batch", [1, 4])
def test_a_fixed_batch_and_a_free_size_are_filled_in(tmp_path, batch):
    def write(path, batch, side):
        model = Model()
        x = model.input(batch, side, side, 3)
        model.graph.tensors[x].shapeSignature = [batch, -1, -1, 3]
        maps = model.conv(x, 4, 3, 3, 3, activation=RELU)
        return model.save(path, model.op("MEAN", maps, [1, 2], options=schema.ReducerOptionsT()))

    model = loaded(write(tmp_path / "free.tflite", batch, 1))
    expected = run_in_litert(write(tmp_path / "fixed.tflite", 1, 8), UNIT[:7])
    assert model.layers[0].size == 8 * 8 * 4
    np.testing.assert_allclose(model.original_outputs(UNIT[:7]), expected, atol=1e-5)
    np.testing.assert_allclose(model.scores(UNIT[:7]), expected, atol=1e-5)


def test_an_operator_without_a_rule_is_named_and_the_model_is_a_black_box(tmp_path):
    model = Model("int8")
    x = model.op("DEQUANTIZE", model.input(1, 4), dtype="float32")
    x = model.op("CUMSUM", x, np.int32(1), options=schema.CumsumOptionsT(), dtype="float32")
    path = model.save(tmp_path / "model.tflite", model.softmax(model.op("QUANTIZE", x)))
    result = deepwitness.inspect(path, model.random(8, 4))
    assert (result.offers, result.output) == (["labels", "scores"], "softmax")
    assert "operators that only LiteRT can run: CUMSUM" in " ".join(result.notes)
    assert deepwitness.attack(path, model.random(4, 4) / 8, eps=1, range=(-2, 2)).failures == 4


@pytest.mark.parametrize("form", ["float32", "int8"])
def test_a_wrong_translation_is_never_used(tmp_path, monkeypatch, form):
    monkeypatch.setitem(translation.RULES, "RELU6", translation.RULES["ABS"])
    result = deepwitness.inspect(small_cnn(tmp_path / "model.tflite", form), PIXELS)
    assert result.offers == ["labels", "scores"]
    assert "at its CONV_2D operator" in " ".join(result.notes)


@pytest.mark.parametrize("form", ["float32", "int8"])
def test_a_pickled_model_runs_without_its_file(tmp_path, form):
    model = loaded(path := small_cnn(tmp_path / "model.tflite", form))
    copy = pickle.dumps(model)
    path.unlink()
    copy = pickle.loads(copy)
    np.testing.assert_array_equal(copy.original_outputs(UNIT), model.original_outputs(UNIT))
    assert torch.equal(copy.run(UNIT).pre_activations[1], model.run(UNIT).pre_activations[1])


def test_a_custom_operator_is_named(tmp_path):
    model = Model()
    model.graph.outputs = [model.op("CUSTOM", model.input(1, 4))]
    model.model.operatorCodes[0].customCode = "FlexErf"
    (path := tmp_path / "model.tflite").write_bytes(model.packed())
    with pytest.raises(InputError, match="custom operator FlexErf, which LiteRT does not have"):
        deepwitness.inspect(path)


def test_a_damaged_file_is_refused(tmp_path):
    path, model = two_inputs(tmp_path / "model.tflite")
    content = path.read_bytes()
    damaged = {"is empty": [b""], "is not a TFLite model": [b"plain text"]}
    damaged["truncated or damaged"] = [content[:size] for size in range(8, len(content) - 8, 37)]
    model.graph.operators[0].inputs[0] = 999
    damaged["a tensor that it does not have"] = [model.packed()]
    model.graph.tensors[2].shape = [50, 3]
    damaged["too few values"] = [model.packed()]
    model.graph.tensors[0].shape = [2**20, 2**20]
    damaged["the limit is"] = [model.packed()]
    for message, versions in damaged.items():
        for version in versions:
            path.write_bytes(version)
            with pytest.raises(InputError, match=f"model.tflite.*{message}"):
                deepwitness.inspect(path)


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    path = small_cnn(tmp_path / "model.bin")
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(InputError, match=r"pip install 'deepwitness\[tflite\]'"):
        deepwitness.inspect(path)


def test_an_integer_silu_has_the_neurons_of_a_float_one(tmp_path):
    model = Model("int8")
    x = model.conv(model.input(1, 8, 8, 3, grid=(1 / 255, -128)), 4, 3, 3, 3)
    x = model.op("MUL", x, model.op("LOGISTIC", x))
    path = model.save(tmp_path / "model.tflite", model.dense(x, model.random(4, 256) / 8))
    assert [(layer.name, layer.size) for layer in loaded(path).layers] == [("silu1", 256)]
    expected = (run_in_litert(path, SIGNED) + 3.0) / 16
    np.testing.assert_array_equal(loaded(path).scores(UNIT), expected)
