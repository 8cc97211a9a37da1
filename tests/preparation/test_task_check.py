"""Outputs are read as class scores only if they can be, and the task is asked for in doubt."""

import keras
import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks, tiny_segmenter
from tests.networks import Function, off_graph

RNG = np.random.default_rng(0)
X = RNG.random((24, 6), dtype=np.float32)
WEIGHT = RNG.normal(size=(4, 6))
BIAS = -WEIGHT.sum(1) / 2
Y = (X @ WEIGHT.T + BIAS).argmax(1)

VIEWS = {
    "graph": lambda module: module,
    "tapped": off_graph,
    "onnx": lambda module: networks.to_onnx(module, "m.onnx", (6,)),
    "black box": lambda module: lambda x: module(x),
}


def ending_in(ending):
    """A network of four logits, each of which wins for some rows of `X`, and then `ending`."""
    body = networks.dense((np.eye(6), np.zeros(6)), (WEIGHT, BIAS))
    return Function(lambda x, body: ending(body(x)), body).eval()


@pytest.mark.parametrize("view", ["graph", "tapped", "black box"])
@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z,
        lambda z: z * 1000,
        lambda z: z + 1000,
        lambda z: z / 100 + 0.5,
        lambda z: z + torch.tensor([0, 0, 0, -1e9]),
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: (z.softmax(1) * 256).floor() / 256,
        lambda z: z[:, :, None, None],
        lambda z: z[:, 0],
        lambda z: z[:, :1].sigmoid(),
        lambda z: z.argmax(1),
        lambda z: z.topk(1).indices,
    ],
)
def test_an_unlabelled_classifier_needs_no_task(view, ending):
    assert deepwitness.inspect(VIEWS[view](ending_in(ending)), X).task in ("binary", "multi-class")


def test_unlabelled_inputs_of_one_class_need_no_task():
    module = ending_in(lambda z: z + torch.tensor([4.0, 0, 0, 0]))
    assert (module(torch.from_numpy(X)).argmax(1) == 0).all()
    assert deepwitness.inspect(module, X).task == "multi-class"


def test_inputs_that_are_sorted_by_class_show_both_signs_of_a_logit():
    inputs = np.linspace(0, 1, 400, dtype=np.float32)[:, None]
    module = networks.dense(([[1.0]], [0]), ([[10.0]], [-8]))
    assert deepwitness.inspect(module, inputs).task == "binary"


@pytest.mark.parametrize("view", ["graph", "tapped", "black box"])
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda z: z.sigmoid(), "multi-label"),
        (lambda z: nn.functional.hardsigmoid(z), "multi-label"),
        (lambda z: (z > 0).int(), "multi-label"),
        (lambda z: nn.functional.normalize(z), "embeddings"),
        (lambda z: z[:, 0] * 5e4 + 3e5, "could be a quantity"),
        (lambda z: z[:, 0] * 5e4, "could be a quantity"),
        (lambda z: z[:, 0] + 20, "could be a quantity"),
        (lambda z: (z[:, 0] * 5e4 + 3e5).long(), "could be a quantity"),
        (lambda z: z[:, :2] + torch.tensor([40.0, 22.0]), "quantities"),
        (lambda z: z[:, :2] + torch.tensor([3e5, 0.0]), "quantities"),
        (lambda z: z[:, :2] / 5 + torch.tensor([2.0, 5.0]), "quantities"),
        (lambda z: z[:, :3] / 5 + torch.tensor([-1.0, 0.0, 9.0]), "quantities"),
    ],
)
def test_without_labels_other_outputs_raise_the_question_of_the_task(view, ending, cause):
    with pytest.raises(InputError, match=rf"(?s){cause}.*--task classification.*--tolerance"):
        deepwitness.attack(VIEWS[view](ending_in(ending)), X, 0.1)


def test_layers_and_coverage_need_no_task():
    module = ending_in(torch.sigmoid)
    assert deepwitness.inspect(module, X).task == "unknown"
    covered = deepwitness.cover(module, X)
    assert covered.criteria["nc"].total == 6
    assert any("task is not clear" in note for note in covered.notes)


def test_labels_or_the_option_settle_the_task():
    module = ending_in(torch.sigmoid)
    assert deepwitness.inspect(module, (X, Y)).correct == len(X)
    assert deepwitness.inspect(module, (X, np.eye(4)[Y])).correct == len(X)
    assert deepwitness.inspect(module, X, task="classification").task == "multi-class"
    assert deepwitness.inspect(module, X, task="regression", tolerance=1).task == "regression"
    assert deepwitness.inspect(module, X, tolerance=1).task == "regression"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "segmentation", "boxes": "detr"}, "--boxes is for detection"),
        ({"boxes": "detr", "ignore_index": 0}, "--ignore-index is for segmentation"),
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"task": "regression"}, "Pass --tolerance"),
        ({"task": "classification", "tolerance": 1}, "--tolerance is for regression"),
    ],
)
def test_a_mistake_in_the_task_is_refused_before_the_model_is_read(options, message):
    with pytest.raises(InputError, match=message):
        deepwitness.attack("missing.onnx", X, 0.1, **options)


@pytest.mark.parametrize("view", VIEWS)
def test_a_map_of_scores_is_refused_unless_it_is_a_regression(view):
    model = VIEWS[view](ending_in(lambda z: torch.cat([z, -z], 1).reshape(-1, 2, 2, 2).softmax(1)))
    for data in (X, (X, np.zeros((len(X), 2, 2)))):
        with pytest.raises(InputError, match="segmentation"):
            deepwitness.inspect(model, data, task="classification")
    assert deepwitness.inspect(model, X, tolerance=0.1).classes == 8


@pytest.mark.parametrize("view", ["graph", "onnx", "black box"])
@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z.softmax(1).topk(3),
        lambda z: z.topk(3).values.softmax(1),
        lambda z: z.log_softmax(1).topk(4).values.exp(),
    ],
)
def test_top_k_values_are_refused_with_labels_too(view, ending):
    with pytest.raises(InputError, match="top-k"):
        deepwitness.inspect(VIEWS[view](ending_in(ending)), (X, Y % 3))


def test_a_top_score_is_not_the_probability_of_class_one():
    module = ending_in(lambda z: z.softmax(1).max(1))
    with pytest.raises(InputError, match=r"(?s)top-k.*--output"):
        deepwitness.inspect(module, X)
    assert deepwitness.inspect(module, (X, Y), output=1).correct == len(X)


def test_scores_that_only_pass_through_top_k_are_still_scores():
    def keep_two(z):
        values, indices = z.topk(2)
        return torch.full_like(z, -9).scatter(1, indices, values)

    assert deepwitness.inspect(ending_in(keep_two), (X, Y)).correct == len(X)


def test_rows_of_zeros_and_ones_are_several_labels_unless_they_are_one_hot():
    module, labels = ending_in(lambda z: z), (X @ WEIGHT.T + BIAS > 0).astype(int)
    inspected = deepwitness.inspect(module, (X, labels))
    assert (inspected.task, inspected.correct) == ("multilabel", len(X))
    assert deepwitness.inspect(module, (X, np.eye(4)[Y])).task == "multi-class"
    assert deepwitness.inspect(module, (X, labels), tolerance=1).task == "regression"
    with pytest.raises(InputError, match=r"(?s)one-hot.*--task multilabel"):
        deepwitness.inspect(module, (X, labels), task="classification")


def test_labels_that_join_others_raise_the_question_of_the_task():
    labels = np.array(["a", "b", "c", "a;b"])[Y]
    with pytest.raises(InputError, match=r"(?s)'a;b' seems to join.*--task multilabel"):
        deepwitness.inspect(ending_in(lambda z: z), (X, labels))


def test_a_map_of_scores_has_no_task_until_something_settles_it():
    model, pictures, masks = tiny_segmenter.example(4, stride=1)
    assert deepwitness.inspect(model, pictures).task == "unknown"
    assert deepwitness.inspect(tiny_segmenter.to_onnx(model, pictures, "m.onnx")).task == "unknown"
    with pytest.raises(InputError, match=r"(?s)not clear.*--task segmentation.*--boxes"):
        deepwitness.attack(model, pictures, 0.1)
    assert deepwitness.inspect(model, (pictures, masks)).task == "segmentation"
    assert deepwitness.inspect(model, pictures, ignore_index=0).task == "segmentation"


def test_whole_maps_with_a_tolerance_are_a_regression():
    pictures = RNG.random((3, 1, 4, 5), dtype=np.float32)
    maps = (pictures[:, 0] * 9).round().astype(np.int64)
    inspected = deepwitness.inspect(lambda x: x * 9, (pictures, maps), tolerance=0.51)
    assert (inspected.task, inspected.correct) == ("regression", 3)


def test_a_hugging_face_problem_type_is_heeded():
    module = ending_in(lambda z: z)
    module.config = type("Config", (), {"problem_type": "multi_label_classification"})
    assert deepwitness.inspect(module, X).task == "multilabel"
    assert deepwitness.inspect(module, (X, Y)).task == "multi-class"
    module.config.problem_type = "regression"
    with pytest.raises(InputError, match="trained on a regression loss"):
        deepwitness.attack(module, X, 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_a_keras_loss_is_heeded(file):
    def inspected(outputs, activation, loss, data=X):
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(outputs, activation)])
        model.compile(loss=loss, metrics=["mae"])
        model.save(file)
        return deepwitness.inspect(file, data)

    assert inspected(3, None, keras.losses.BinaryCrossentropy(from_logits=True)).task == "unknown"
    with pytest.raises(InputError, match="trained on a regression loss"):
        inspected(1, None, "mse", (X, Y % 2))
    assert inspected(1, None, "binary_crossentropy", X[:1]).task == "binary"
    assert inspected(3, "softmax", "mse").task == "multi-class"
    assert inspected(3, "sigmoid", "sparse_categorical_crossentropy").task == "multi-class"
