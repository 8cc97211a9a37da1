import pickle
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC

import deepwitness
from deepwitness import InputError

WEIGHTS = np.random.default_rng(0).choice([-1.0, 1.0], size=12)
X = np.random.default_rng(1).uniform(0.2, 0.8, size=(40, 12)).astype(np.float32)
NAMES = np.array(["no", "yes"])


def logit(x):
    return (np.asarray(x, dtype=np.float64) - 0.5) @ WEIGHTS


def probability(x):
    return 1 / (1 + np.exp(-logit(x)))


FORMS = {
    "logit": (logit, "logits"),
    "logits": (lambda x: np.outer(logit(x), [-0.5, 0.5]), "logits"),
    "probability": (probability, "sigmoid"),
    "softmax": (lambda x: [[1 - p, p] for p in probability(x)], "softmax"),
    "log": (lambda x: np.log([1 - probability(x), probability(x)]).T, "log_softmax"),
    "tensor": (lambda x: x.sub(0.5).double() @ torch.tensor(WEIGHTS), "logits"),
    "dict": (lambda x: {"extra": x, "logits": logit(x)[:, None]}, "logits"),
    "labels": (lambda x: (logit(x) > 0).astype(int), "labels"),
    "names": (lambda x: NAMES[(logit(x) > 0) * 1].tolist(), "labels"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_function_fails_exactly_where_a_linear_model_can(form):
    function, output = FORMS[form]
    labels = NAMES[(logit(X) > 0) * 1]
    seen = deepwitness.inspect(function, (X, labels))
    assert (seen.correct, seen.output, seen.neurons) == (40, output, 0)

    result = deepwitness.test(function, (X, labels), 0.04, max_steps=7)
    breakable = set(np.flatnonzero(np.abs(logit(X)) < 0.04 * 12))
    assert (result.criteria, result.stop_reason) == ({}, "max-steps")
    assert set(result.failing_seeds) <= breakable
    assert len(result.failing_seeds) >= len(breakable) * (0.7 if output == "labels" else 1) > 10
    replayed = deepwitness.replay(result.suite, model=function)
    assert (replayed.passed, replayed.same_model) == (True, True)


def test_another_function_of_the_same_name_is_another_model():
    result = deepwitness.test(lambda x: logit(x), X, 0.04, max_steps=3)
    assert not deepwitness.replay(result.suite, model=lambda x: logit(x) + 0.1).same_model


def test_coverage_of_a_black_box_is_refused_and_so_is_a_gate_on_it():
    with pytest.raises(InputError, match="offers only labels, scores"):
        deepwitness.cover(logit, X)
    with pytest.raises(InputError, match="coverage needs"):
        deepwitness.test(logit, X, 0.1, fail_under=50)
    assert deepwitness.test(logit, X, 0.1, generator="random", max_steps=2).failures


def test_an_output_that_only_looked_like_a_probability_is_not_misread():
    with pytest.raises(InputError, match="looked like a probability"):
        deepwitness.test(lambda x: x[:, 0] * 3 - 1, [[0.4], [0.6]], 0.3, max_steps=3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: None, "does not return scores"),
        (lambda x: [], "does not return scores"),
        (lambda x: x[:, 99], "cannot run on a batch"),
        (lambda x: x * np.nan, "NaN"),
        (lambda x: -np.ones(len(x), int), "not class indices"),
    ],
)
def test_an_unusable_function_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(function, X)


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        RidgeClassifier(),
        SVC(kernel="linear", decision_function_shape="ovo"),
        RandomForestClassifier(3, random_state=0),
        FixedThresholdClassifier(LogisticRegression(), threshold=0.6),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.parametrize("classes", [[1, 2], ["b", "a"]])
def test_an_estimator_is_judged_by_its_own_predict(estimator, classes):
    labels = np.array(classes)[(logit(X) > 0) * 1]
    estimator.fit(X, labels)
    result = deepwitness.test(estimator, (X, labels), 0.1, max_steps=1)
    assert result.correct == (estimator.predict(X) == labels).sum()
    deepwitness.export(result.suite, "e.npz")
    with np.load("e.npz") as e:
        wrong = estimator.predict(e["x"].astype(float)) != estimator.classes_[e["y"]]
        assert np.array_equal(e["failed"], wrong & ~e["seed_misclassified"])
    assert result.failures


def people():
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {"job": rng.choice([" a", " b", " c"], 60), "age": rng.integers(20, 60, 60)}
    )
    frame["rich"] = np.where((frame.job == " b") | (frame.age > 50), "yes", "no")
    frame.to_csv("people.csv", index=False)
    return frame.drop(columns="rich"), frame.rich


def test_a_pipeline_gets_the_text_columns_that_it_was_fitted_on():
    x, y = people()
    encode = ColumnTransformer(
        [("jobs", OneHotEncoder(handle_unknown="ignore"), ["job"])], remainder="passthrough"
    )
    pipeline = make_pipeline(encode, RandomForestClassifier(3, random_state=0)).fit(x, y)
    result = deepwitness.test(pipeline, "people.csv", 1, label="rich", max_steps=1)
    assert result.correct == (pipeline.predict(x) == y).sum() > 55
    assert result.failures
    assert deepwitness.replay(result.suite, model=pipeline).passed
    failures = pandas.read_csv(deepwitness.export(result.suite, "failures.csv").file)
    assert set(failures.job) <= set(x.job)
    assert (pipeline.predict(failures[x.columns]) == failures.observed).all()


def test_an_estimator_of_dummy_columns_gets_them_in_its_own_order():
    x, y = people()
    forest = RandomForestClassifier(3, random_state=0).fit(dummies := pandas.get_dummies(x), y)
    correct = deepwitness.inspect(forest, "people.csv", label="rich").correct
    assert correct == (forest.predict(dummies) == y).sum() > 55


def test_an_estimator_gets_decimals_as_they_were_and_columns_by_their_names():
    rng = np.random.default_rng(0)
    x = pandas.DataFrame({"dose": rng.choice([0.1, 0.2, 0.3], 50), "noise": rng.random(50)})
    encode = ColumnTransformer([("dose", OneHotEncoder(handle_unknown="ignore"), ["dose"])])
    pipeline = make_pipeline(encode, LogisticRegression()).fit(x, y := x.dose == 0.2)
    assert deepwitness.inspect(pipeline, (x[["noise", "dose"]], y)).correct == 50


@pytest.mark.parametrize("codes", [[10, 20, 30], ["01", "02", "3"], ["A", "a", "b"]])
def test_the_columns_that_a_pipeline_encodes_are_categories(codes):
    rng = np.random.default_rng(0)
    x = pandas.DataFrame({"code": rng.choice(codes, 40), "size": rng.random(40)})
    encode = ColumnTransformer([("code", OneHotEncoder(), ["code"])], remainder="passthrough")
    pipeline = make_pipeline(encode, LogisticRegression()).fit(x, y := x.code == codes[1])
    result = deepwitness.test(pipeline, (x, y), 1, max_steps=2)
    assert (result.correct, len(result.failing_seeds)) == (40, 40)


def test_a_refitted_estimator_is_another_model_and_a_copy_is_not():
    labels = logit(X) > 0
    forest = RandomForestClassifier(1, bootstrap=False, random_state=0).fit(X, labels)
    suite = deepwitness.test(forest, (X, labels), 0.1, max_steps=1).suite
    assert deepwitness.replay(suite, model=pickle.loads(pickle.dumps(forest))).same_model
    with np.load(deepwitness.export(suite, "e.npz").file) as e:
        replayed = deepwitness.replay(suite, model=forest.fit(e["x"], e["y"] > 0))
    assert (replayed.same_model, replayed.passed) == (False, True)


def test_names_that_the_search_meets_first_replay_and_resume():
    def namer(x):
        return np.select([x[:, 0] > 0.58, x[:, 1] > 0.58, x[:, 0] < 0.42], ["z", "c", "b"], "m")

    for resume in (False, True):
        result = deepwitness.test(namer, [[0.5, 0.5]], 0.1, max_steps=2, out="run", resume=resume)
        assert result.distinct_failures == 3
        assert deepwitness.replay("run", model=namer).same_model


@pytest.mark.parametrize(
    ("answers", "labels", "classes"),
    [([-1.0, 0.0, 1.0], [-1, 0, 1], [-1, 0, 1]), ([0, 1, 2], ["0", "2", "1"], "0,2,1")],
)
def test_classes_give_meaning_to_the_numbers_that_a_model_answers(answers, labels, classes):
    def function(x):
        return np.array(answers)[(x[:, 0] * 3).astype(int)]

    assert (
        deepwitness.inspect(function, ([[0.1], [0.5], [0.9]], labels), classes=classes).correct == 3
    )


def test_text_labels_are_not_numbered_when_the_model_shows_more_classes():
    with pytest.raises(InputError, match="2 different labels"):
        deepwitness.inspect(lambda x: (x[:, 0] * 3).astype(int), ([[0.1], [0.9]], ["a", "c"]))


def test_a_regressor_needs_a_tolerance():
    regressor = LinearRegression().fit(X, logit(X))
    with pytest.raises(InputError, match="Pass --tolerance"):
        deepwitness.inspect(regressor, X)
    assert deepwitness.inspect(regressor, (X, logit(X)), tolerance=1e-3).correct == 40


def test_a_pickled_estimator_needs_trust_also_in_a_replay():
    Path("m.pkl").write_bytes(pickle.dumps(LogisticRegression().fit(X, logit(X) > 0)))
    with pytest.raises(InputError, match="is a pickle, so loading it could run code"):
        deepwitness.inspect("m.pkl", X)
    result = deepwitness.test("m.pkl", (X, logit(X) > 0), 0.1, max_steps=1, trust=True)
    with pytest.raises(InputError, match="--trust"):
        deepwitness.replay(result.suite)
    assert deepwitness.replay(result.suite, trust=True).passed
