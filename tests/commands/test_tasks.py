"""Kinds of output: links, a single logit, and regression."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks
from tests.networks import Function, off_graph

DATA = np.random.default_rng(0).random((6, *networks.IMAGE), dtype=np.float32)
ENDINGS = {
    "softmax": lambda z: z.softmax(1),
    "log-softmax": lambda z: z.log_softmax(1),
    "log of softmax": lambda z: z.softmax(1).log(),
    "scaled": lambda z: z * 100,
    "saturated": lambda z: (z * 100).softmax(1),
}
VIEWS = {
    "graph": lambda module: module,
    "onnx": lambda module: networks.to_onnx(module, "m.onnx"),
    "tapped": off_graph,
    "black box": lambda module: lambda x: module(x),
}


@pytest.mark.parametrize("view", VIEWS)
def test_the_ending_of_a_network_does_not_change_the_result(view):
    def run(ending):
        module = Function(lambda x, body: ending(body(x)), networks.build("strided")).eval()
        result = deepwitness.test(VIEWS[view](module), DATA, 0.02, max_steps=8)
        return result.criteria, result.failing_seeds, result.distinct_failures

    plain = run(lambda z: z)
    assert plain[1]
    assert {name: run(ending) for name, ending in ENDINGS.items()} == dict.fromkeys(ENDINGS, plain)


@pytest.mark.parametrize("hide", [False, True])
@pytest.mark.parametrize(
    "ending",
    [
        lambda z: z,
        lambda z: z[:, 0],
        lambda z: z.sigmoid(),
        lambda z: z.squeeze().sigmoid(),
        lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6),
        lambda z: 1 - (-z).sigmoid(),
        lambda z: torch.cat([z, 2 * z], 1).sigmoid().mean(1),
        lambda z: torch.cat([z, -z], 1).sigmoid()[:, 0],
        lambda z: nn.functional.hardsigmoid(z),
        lambda z: torch.cat([z * 0, z], 1).softmax(1)[:, 1],
    ],
)
def test_one_logit_or_probability_is_a_binary_classifier(ending, hide):
    body = networks.dense(([[1.0], [-1.0]], [0, 1]), ([[4, -4]], [0]))
    module = Function(lambda x, body: ending(body(x)), body)
    module, data = (
        off_graph(module) if hide else module,
        ([[0.1], [0.45], [0.6], [0.9]], [0, 0, 1, 1]),
    )
    result = deepwitness.test(module, data, 0.15, max_steps=6)
    assert (result.correct, result.failing_seeds) == (4, [1, 2])
    assert result.criteria["nc"].total == 2
    assert deepwitness.inspect(module, data).task == "binary"


@pytest.mark.parametrize("view", ["graph", "tapped", "black box"])
def test_a_model_without_a_hidden_activation_is_an_error_and_not_a_percentage(view):
    module = VIEWS[view](nn.Sequential(nn.Flatten(), nn.Linear(180, 3), nn.Sigmoid()))
    with pytest.raises(InputError, match=r"no hidden activation|needs the model's activations"):
        deepwitness.cover(module, DATA, task="classification")


def slopes():
    """Two outputs: x and, from 0.5 on, 4 (x - 0.5)."""
    return networks.dense(([[1.0], [1.0]], [0, -0.5]), ([[1, 0], [0, 4]], [0, 0]))


SEEDS = [[0.2], [0.45], [0.8]]


@pytest.mark.parametrize("view", ["graph", "tapped", "black box"])
@pytest.mark.parametrize(
    ("tolerance", "failing", "kinds"), [(0.15, [1, 2], 3), (0.3, [2], 2), (0.41, [], 0)]
)
def test_a_regression_fails_exactly_where_an_output_can_move_too_far(
    view, tolerance, failing, kinds
):
    model = VIEWS[view](slopes())
    result = deepwitness.test(model, SEEDS, 0.1, tolerance=tolerance, max_steps=12)
    assert (result.failing_seeds, result.distinct_failures) == (failing, kinds)
    deepwitness.export(result.suite, "e.npz")
    with np.load("e.npz") as e, torch.no_grad():
        before, after = (slopes()(torch.tensor(e[key])).numpy() for key in ("seed_x", "x"))
        assert np.array_equal(e["failed"], np.abs(after - before).max(1) > tolerance)
        np.testing.assert_allclose(e["y"], before, atol=1e-6)
    assert deepwitness.replay(result.suite, model=model).passed


@pytest.mark.parametrize("view", ["graph", "black box"])
def test_a_large_output_does_not_hide_the_failures_of_a_small_one(view):
    module = networks.dense(([[1.0]], [0]), ([[0.0], [10.0]], [2e5, 0]))
    result = deepwitness.test(VIEWS[view](module), SEEDS, 0.1, tolerance=0.1, max_steps=6)
    assert result.failing_seeds == [0, 1, 2]
    assert any("exact only to" in note for note in result.notes)


def test_outputs_that_are_not_finite_get_a_warning():
    result = deepwitness.test(
        lambda x: x.sub(0.4).sqrt(), [[0.5]], 0.2, tolerance=9, generator="random", max_steps=1
    )
    assert any("NaN or infinite" in note for note in result.notes)


def test_a_regression_is_measured_after_its_final_sigmoid():
    module = nn.Sequential(networks.dense(([[1.0]], [0]), ([[40.0]], [-20])), nn.Sigmoid())
    result = deepwitness.test(module, [[0.1], [0.5]], 0.05, tolerance=0.3, max_steps=8)
    assert result.failing_seeds == [1]


def test_a_regression_suite_resumes_and_tests_another_model_from_its_own_outputs():
    options = {"tolerance": 0.15, "max_steps": 3, "out": "run"}
    first = deepwitness.test(slopes(), SEEDS[:2], 0.1, **options)
    again = deepwitness.test(slopes(), SEEDS, 0.1, resume=True, **options)
    assert (first.failing_seeds, again.failing_seeds) == ([1], [1, 2])
    with pytest.raises(InputError, match="another --task or --tolerance"):
        deepwitness.test(slopes(), SEEDS, 0.1, resume=True, **options | {"tolerance": 0.2})
    flatter = networks.dense(([[1.0], [1.0]], [0, -0.5]), ([[1, 0], [0, 1]], [7, 7]))
    replayed = deepwitness.replay("run", model=flatter)
    assert (replayed.passed, replayed.fixed) == (True, again.failures)


def test_a_regression_s_labels_give_its_error():
    labels = [[0.2, 0], [0.45, 0.6], [0.8, 1.2]]
    result = deepwitness.inspect(slopes(), (SEEDS, labels), tolerance=0.1)
    assert (result.task, result.output, result.correct) == ("regression", "values", 2)
    assert any("mean absolute error is 0.1." in note for note in result.notes)
    with pytest.raises(InputError, match="for a regression pass --tolerance"):
        deepwitness.inspect(slopes(), (SEEDS, labels))


@pytest.mark.parametrize(
    ("labels", "classes", "correct"),
    [
        (["cat", "cat", "dog"], None, 3),
        (["dog", "dog", "cat"], None, 0),
        (["dog", "Dog ", "cat"], "dog,cat", 3),
        ([1, 1, 2], [1, 2], 3),
        (["A", "A", "a"], None, 3),
        ([b"a", b"a", b"b"], None, 3),
        (np.eye(2)[[0, 0, 1]], None, 3),
    ],
)
def test_labels_are_read_as_names_indices_or_one_hot(labels, classes, correct):
    result = deepwitness.inspect(slopes(), (SEEDS, labels), classes=classes)
    assert result.correct == correct
    assert any("near chance" in note for note in result.notes) == (not correct)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ([1, 1, 2], None, "row 2 of the data is 2, but Sequential has 2 classes"),
        (["a", "b", "c"], None, "3 different labels"),
        (["a", "b", "c"], "a,b", "row 2 of the data is 'c', which is not among"),
        ([1, 0, 2], "1,2", "row 1 of the data is 0, which is not among"),
        (["a", "a", "b"], "a,b,c", "--classes lists 3 names"),
    ],
)
def test_labels_that_do_not_fit_are_refused_with_the_cause(labels, classes, message):
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(slopes(), (SEEDS, labels), classes=classes)
