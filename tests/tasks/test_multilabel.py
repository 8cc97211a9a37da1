"""The multi-label task, against scikit-learn's metrics and the closed form of a linear model."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.optimize import linprog
from scipy.special import expit
from sklearn import ensemble, linear_model, metrics, multiclass, multioutput, pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import deepwitness
from deepwitness.core.errors import InputError
from deepwitness.suite.reader import Suite
from deepwitness.tasks.choice import choose_task
from tests import tiny_multilabel as tiny

THRESHOLDS = [0.5, 0.2, 0.9, 0.6]


def sklearn_metrics(labels, given):
    return pytest.approx(
        {
            "f1": metrics.f1_score(labels, given, average="micro"),
            "macro_f1": metrics.f1_score(labels, given, average="macro"),
            "accuracy": metrics.accuracy_score(labels, given),
        }
    )


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("is_black_box", [False, True])
def test_logits_and_probabilities_give_the_metrics_of_scikit_learn(sigmoid, is_black_box):
    network, pictures, labels = tiny.example(sigmoid=sigmoid)
    model = (lambda x: network(torch.as_tensor(x))) if is_black_box else network
    result = deepwitness.inspect(model, {"x": pictures, "y": labels}, threshold=THRESHOLDS)
    assert result.task == "multilabel"
    assert result.metrics == sklearn_metrics(labels, expit(tiny.logits(pictures)) >= THRESHOLDS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_share_of_votes_that_equals_the_threshold_gives_the_label(dtype):
    thresholds = np.arange(1, 10) / 10
    votes = np.stack([thresholds, thresholds - 0.05]).astype(dtype)
    data = {"x": np.eye(2, dtype=np.float32), "y": np.array([[1] * 9, [0] * 9])}
    result = deepwitness.inspect(lambda x: votes[x.argmax(1)], data, threshold=list(thresholds))
    assert result.metrics["accuracy"] == 1


def test_a_black_box_is_told_apart_by_inputs_far_from_the_data_or_else_asked_about():
    _, pictures, labels = tiny.example()
    data = {"x": pictures, "y": labels}

    def small_logits(inputs):
        return 0.5 + tiny.logits(inputs) / 100

    def low_values(inputs):
        return 0.3 + np.tanh(tiny.logits(inputs)) / 10

    assert 0 < small_logits(pictures).min() < 0.5 < small_logits(pictures).max() < 1
    every_label = sklearn_metrics(labels, np.ones_like(labels))
    assert deepwitness.inspect(small_logits, data).metrics == every_label
    with pytest.raises(InputError, match="multilabel:outputs=probabilities"):
        deepwitness.inspect(low_values, data)
    stated = deepwitness.inspect(low_values, data, task="multilabel:outputs=logits")
    assert stated.metrics == every_label


@pytest.mark.parametrize(
    ("threshold", "message"), [([0.5, 0.5], "lists 2 probabilities"), (1.5, "below 1")]
)
def test_thresholds_that_do_not_fit_are_refused(threshold, message):
    network, pictures, _ = tiny.example(4)
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(network, pictures, task="multilabel", threshold=threshold)


def test_an_outcome_names_the_label_that_flips_furthest():
    task, labels = choose_task("multilabel"), np.array([[1.0, 0, 0]] * 4)
    logits = np.array([[0, -1, -np.inf], [-1, 3, -1], [-2, -1, 1], [np.nan, 0, 0]])
    answers = task.answers(logits)
    assert task.outcomes(answers, labels).tolist() == [0, 2, 1, -1]
    assert task.outcome_scores(torch.tensor(logits), labels)[0].argmax(1)[:3].tolist() == [0, 2, 1]
    text = task.failure_text(tuple(answers[1]), tuple(labels[1]), ["cat", "dog", "fox"])
    assert text == "missed cat, invented dog"
    assert task.metrics(answers[3:], labels[3:])["f1"] == 0


def most_flipped(logits, labels, weight, eps):
    """The most weight of labels that one change flips, by a linear program for each set of them."""
    signs, most = 1 - 2 * labels, 0
    for size in range(1, len(labels) + 1):
        for chosen in map(list, combinations(range(len(labels)), size)):
            rows, room = -signs[chosen, None] * weight[chosen], (signs * logits)[chosen]
            if linprog(np.zeros(weight.shape[1]), rows, room, bounds=(-eps, eps)).success:
                most = max(most, (1 + labels[chosen]).sum())
    return most


def test_the_attack_flips_as_many_labels_as_any_change_can():
    network, pictures, labels = tiny.example(6, sigmoid=True)
    weight, eps = tiny.network()[-1].weight.double().numpy(), 0.03
    result = deepwitness.attack(network, {"x": pictures, "y": labels}, eps)
    found = np.zeros(len(labels))
    with Suite(result.suite) as suite:
        for case in suite.cases.values():
            row = suite.row(case)
            flips = (np.array(case.observed) >= 0.5) != labels[row]
            found[row] = max(found[row], flips @ (1 + labels[row]))
    rows = zip(tiny.logits(pictures), labels, strict=True)
    assert found.tolist() == [most_flipped(*row, weight, eps) for row in rows]
    assert result.attacked_metrics["f1"] < result.metrics["f1"] - 0.2


def test_a_saturated_sigmoid_does_not_stop_the_attack():
    network, pictures, labels = tiny.example(4, wrong=0)
    network[-1].weight *= 1e4
    network[-1].bias *= 1e4
    model = nn.Sequential(network, nn.Sigmoid()).eval()
    assert set(model(torch.tensor(pictures)).unique().tolist()) == {0, 1}
    result = deepwitness.attack(model, {"x": pictures, "y": labels}, tiny.EPS, attack="pgd")
    assert result.robust == (tiny.slack(pictures, labels).min(1) > 0).sum() < 4


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestClassifier(2, random_state=0),  # Its two trees often tie.
        multioutput.MultiOutputClassifier(linear_model.LogisticRegression()),
        pipeline.make_pipeline(
            StandardScaler(), multiclass.OneVsRestClassifier(linear_model.RidgeClassifier())
        ),
    ],
)
def test_an_estimator_on_a_table_gives_the_labels_that_it_predicts(estimator):
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(60, 3)).round(2), columns=["a", "b", "c"])
    labels = (features + rng.normal(size=(60, 3)) > 0).astype(int).add_prefix("has_")
    estimator.fit(features, labels.to_numpy())
    features.join(labels).to_csv("table.csv", index=False)
    result = deepwitness.inspect(estimator, "table.csv", label=list(labels))
    assert result.metrics == sklearn_metrics(labels, estimator.predict(features))


def test_an_estimator_of_several_targets_with_more_classes_is_refused():
    features, targets = np.eye(3), [[0, 1], [1, 2], [0, 0]]
    forest = ensemble.RandomForestClassifier(1).fit(features, targets)
    with pytest.raises(InputError, match="classes of target 1 are not 0 and 1"):
        deepwitness.inspect(forest, features)


def test_f1_is_not_defined_where_no_label_is_expected_or_given():
    measured = choose_task("multilabel").metrics(np.full((2, 3), 0.1), np.zeros((2, 3)))
    assert np.isnan([measured["f1"], measured["macro_f1"]]).all()
    assert measured["accuracy"] == 1


def test_a_softmax_is_not_read_as_multi_label_for_one_row_without_a_class():
    network = nn.Sequential(nn.Linear(3, 3), nn.Softmax(1)).eval()
    data = np.eye(4, 3, dtype=np.float32), np.eye(4, 3)
    with pytest.raises(InputError, match="ends in a softmax"):
        deepwitness.inspect(network, data)
    assert deepwitness.inspect(network, data, task="multilabel:outputs=probabilities").inputs == 4


def test_a_row_for_each_label_is_read_for_a_task_with_parameters(tmp_path):
    network, pictures, labels = tiny.example(4, wrong=0)
    rows = ["file,tags"]
    for index, (picture, given) in enumerate(zip(pictures, labels, strict=True)):
        pixels = (picture.transpose(1, 2, 0) * 255).round().astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        rows += [f"{index}.png,{name}" for name in np.compress(given, tiny.NAMES)] or [
            f"{index}.png,"
        ]
    (tmp_path / "tags.csv").write_text("\n".join(rows))
    options = {"labels": tmp_path / "tags.csv", "classes": tiny.NAMES}
    result = deepwitness.inspect(network, tmp_path, task="multilabel:outputs=logits", **options)
    assert result.metrics["f1"] == 1
