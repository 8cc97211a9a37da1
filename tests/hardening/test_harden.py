import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.hardening import training
from tests import networks
from tests.models import test_hugging_face

QUICK = {"attacked": 40, "learning_rate": 0.1, "epochs": 40}


def data(count, seed=0):
    """The first feature tells the class from afar, and the others only within 0.05."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    offsets = (2 * labels[:, None] - 1) * np.array([0.35, *[0.05] * 5])
    return (0.5 + offsets + rng.uniform(-0.02, 0.02, (count, 6))).astype(np.float32), labels


def brittle():
    return networks.dense(([[0, *[-2] * 5], [0, *[2] * 5]], [5, -5]))


@pytest.mark.parametrize("method", ["fresh", "intervals", "fixed:share=0.5"])
def test_a_model_learns_to_rely_on_the_robust_feature(method):
    file = networks.to_onnx(brittle(), Path("old.onnx"), (6,))
    old, held = file.read_bytes(), data(40, 1)
    result = deepwitness.harden(
        file, data(300), 0.1, method=method, held_out=held, range=(0, 1), **QUICK
    )
    assert (result.before.correct, result.before.robust) == (40, 0)
    assert (result.after.correct, result.after.robust) == (40, 40)
    assert result.after.proved == 40 or method != "intervals"
    assert result.replaced == 150 * method.startswith("fixed")
    assert file.read_bytes() == old
    worst = held[0] - 0.1 * (2 * held[1][:, None] - 1).astype(np.float32)
    scores = onnxruntime.InferenceSession(result.model).run(None, {"x": worst})[0]
    assert (scores.argmax(1) == held[1]).all()


def test_a_module_is_left_alone_and_gets_a_state_dict():
    module = networks.off_graph(brittle())
    result = deepwitness.harden(module, data(300), 0.1, range=(0, 1), **QUICK)
    assert module.parts[0][0].weight[0, 0] == 0
    assert result.after.inputs == result.after.robust == 30
    module.load_state_dict(load_file(result.model))
    assert deepwitness.attack(module, data(20, 2), 0.1, range=(0, 1)).robust == 20


class Remembering(nn.Sequential):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def test_a_module_that_keeps_its_last_output_is_trained_and_written():
    result = deepwitness.harden(Remembering(brittle()), data(300), 0.1, range=(0, 1), **QUICK)
    # The first model's outputs are the labels, so a model that only went flat would not count.
    assert result.before.robust == 0
    assert result.after.robust >= 27


@pytest.mark.parametrize("name", networks.ALL)
def test_the_written_model_computes_what_the_graph_did(name, small):
    module = nn.Sequential(networks.build(name), nn.Softmax(1)).eval()
    file, images = networks.to_onnx(module, Path("old.onnx")), np.load(small[1])["x"]
    result = deepwitness.harden(file, images, 0, mean=0.4, std=0.3, max_steps=0)
    inputs = torch.randn(7, *networks.IMAGE)
    (written,) = onnxruntime.InferenceSession(result.model).run(None, {"x": inputs.numpy()})
    np.testing.assert_allclose(written, module(inputs), atol=1e-5)


def test_a_hugging_face_model_stays_one():
    test_hugging_face.save("resnet")
    result = deepwitness.harden("model", "photos", 0, max_steps=2)
    assert deepwitness.inspect(result.model).fingerprint != deepwitness.inspect("model").fingerprint


@pytest.mark.parametrize("method", ["fresh", "intervals"])
def test_a_regression_learns_to_stay_within_its_tolerance(method):
    model = networks.dense(([[0, *[2] * 5]], [-5]))
    options = {"tolerance": 0.4, "range": (0, 1), "method": method}
    result = deepwitness.harden(model, data(300)[0], 0.1, **options, **QUICK | {"epochs": 80})
    assert (result.before.robust, result.after.robust) == (0, 30)


def test_failures_near_held_out_inputs_are_not_trained_on():
    train, held = data(50), data(20, 1)
    suites = [
        deepwitness.attack(brittle(), own, 0.1, range=(0, 1), attack="pgd") for own in (held, train)
    ]
    options = {"method": "fixed:share=1", "held_out": held, "range": (0, 1), "max_steps": 1}
    result = deepwitness.harden(
        brittle(), train, 0.1, failures=[own.suite for own in suites], **options
    )
    assert result.replaced == 50
    assert "20 failures near held-out inputs are left out." in result.notes
    with pytest.raises(InputError, match="but near held-out inputs"):
        deepwitness.harden(brittle(), train, 0.1, failures=suites[0].suite, **options)


def test_ctrl_c_keeps_the_model(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(training.torch.optim.Adam, "step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        deepwitness.harden(brittle(), data(20), 0.1, out="new")
    assert load_file("new/weights.safetensors").keys() == brittle().state_dict().keys()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"eps": None}, "--eps is missing"),
        ({"method": "fresh:steps=0"}, "fresh:steps"),
        ({"method": "intervals", "norm": "l2"}, "--norm linf"),
        ({"failures": "run"}, "--method fixed"),
        ({"epochs": 0}, "--epochs"),
        ({"out": "."}, "no model is overwritten"),
        ({"model": lambda x: x[:, :2]}, "harden needs"),
        ({"model": networks.off_graph(brittle()), "method": "intervals"}, "intervals needs"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(options, words):
    Path("model.onnx").write_text("mine")
    given = {"model": brittle(), "data": data(20), "eps": 0.1, "out": "new"} | options
    with pytest.raises(InputError, match=words):
        deepwitness.harden(**given)
    assert [*Path().iterdir()] == [Path("model.onnx")]


def test_inputs_that_are_also_held_out_are_not_trained_on():
    train, options = data(50), {"range": (0, 1), "max_steps": 1, "attacked": 2}
    held = train[0][:20], train[1][:20]
    result = deepwitness.harden(brittle(), train, 0.1, held_out=held, **options)
    assert any(note.startswith("20 of the training inputs are also held") for note in result.notes)
    with pytest.raises(InputError, match="nothing is left to train on"):
        deepwitness.harden(brittle(), train, 0.1, held_out=train, **options)


class Mirrored(nn.Module):
    """The brittle model, whose two classes change places where `swap` is 1."""

    def __init__(self):
        super().__init__()
        self.inner = brittle()

    def forward(self, features, swap):
        scores = self.inner(features)
        return scores.where(swap.view(-1, 1) == 0, scores.flip(1))


def mirrored_data(count, seed=0):
    (features, labels), swap = data(count, seed), np.arange(count) % 2
    return {"features": features, "swap": swap, "y": labels ^ swap}


@pytest.mark.parametrize("method", ["fresh:steps=2", "fixed:share=0.5"])
def test_each_input_is_trained_in_its_own_context(method):
    options = {"method": method, "held_out": mirrored_data(40, 1), "range": (0, 1)}
    result = deepwitness.harden(Mirrored(), mirrored_data(300), 0.1, **options, **QUICK)
    assert (result.before.correct, result.before.robust) == (40, 0)
    assert (result.after.correct, result.after.robust) == (40, 40)


def test_training_on_intervals_names_the_other_input():
    with pytest.raises(InputError, match=r"also takes swap.\n.*fresh or fixed"):
        deepwitness.harden(Mirrored(), mirrored_data(30), 0.1, method="intervals", range=(0, 1))


def test_the_new_file_keeps_the_preprocessing_of_the_old_ones_configuration():
    Path("old").mkdir()
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2)).requires_grad_(False)
    file = networks.to_onnx(module, Path("old/model.onnx"), (3, 8, 8))
    settings = {"size": {"height": 8, "width": 8}, "image_mean": [0.5] * 3, "image_std": [0.1] * 3}
    settings["image_processor_type"] = "ViTImageProcessor"
    Path("old/preprocessor_config.json").write_text(json.dumps(settings))
    images = np.random.default_rng(0).integers(256, size=(30, 3, 8, 8), dtype=np.uint8)
    labels = module((torch.tensor(images) / 255 - 0.5) / 0.1).argmax(1).numpy()
    result = deepwitness.harden(file, (images, labels), 0, max_steps=0)
    assert deepwitness.attack(result.model, (images, labels), 0).correct == 30
