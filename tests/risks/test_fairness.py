import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy.stats import binomtest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import deepwitness
from deepwitness import InputError
from deepwitness.core.rates import apart, rate_of
from tests import networks


def people(rows=2000, seed=0):
    """Features: skill, sex=f, sex=m."""
    rng = np.random.default_rng(seed)
    skill, sex = rng.integers(100, size=rows), rng.choice(["f", "m"], rows)
    lines = (f"{a},{b},{int(a > 50)}" for a, b in zip(skill, sex, strict=True))
    Path("people.csv").write_text("\n".join(["skill,sex,hired", *lines]))
    return skill, sex


def hiring(bonus, name="hiring.onnx"):
    network = networks.dense(([[0.0, 0, 0], [1, 0, bonus]], [50.5, 0]))
    return networks.to_onnx(network, name, (3,))


@pytest.mark.parametrize("column", ["sex", "SEX", "1"])
def test_the_gap_and_the_pairs_equal_a_count_by_hand(cli, column):
    skill, sex = people()
    options = "--label", "hired", "--sensitive", column, "--fail-flagged", "--json"
    status, out, _ = cli("risk", "fairness", hiring(20), "people.csv", *options)
    result, hired = json.loads(out), skill + 20 * (sex == "m") > 50
    assert result["gap"] == pytest.approx(hired[sex == "m"].mean() - hired[sex == "f"].mean())
    assert result["series"]["individuals"][0]["value"] == ((skill > 30) & (skill <= 50)).mean()
    assert (status, result["flagged"], result["control"]["value"] < 0.03) == (1, True, True)


@pytest.mark.parametrize("seed", range(3))
def test_an_even_model_is_not_flagged(seed):
    people(seed=seed)
    result = deepwitness.risk("fairness", hiring(0), "people.csv", sensitive="sex", label="hired")
    assert (result.flagged, result.pairs, result.failures) == (False, 0, 0)


def test_the_search_finds_pairs_that_no_row_shows():
    skill = np.random.default_rng(0).choice([10.5, 90.5], 200)
    inputs = np.c_[skill, np.arange(200) % 2, 1 - np.arange(200) % 2].astype(np.float32)
    result = deepwitness.risk("fairness", hiring(1), inputs, sensitive=2)
    assert result.series["individuals"][0].value == 0 < result.pairs


def test_pairs_replay_and_are_fixed_by_an_even_model():
    people()
    options = {"sensitive": "sex", "label": "hired", "out": "run", "fail_over": 10}
    result = deepwitness.risk("fairness", hiring(20), "people.csv", **options)
    assert (result.passed, result.failures) == (False, 100)
    assert deepwitness.replay("run").passed
    assert deepwitness.replay("run", model=hiring(0, "even.onnx")).fixed == 100
    assert not deepwitness.replay("run", model=hiring(25, "worse.onnx")).passed
    deepwitness.export("run", "pairs.csv")
    assert {own.split(",")[6] for own in Path("pairs.csv").read_text().splitlines()[1:]} == {"sex"}
    for file in ("r.html", "r.md", "r.xml"):
        assert "gap in label" in deepwitness.report("run", file).report.read_text("utf-8")
    assert json.loads(deepwitness.report("run", "r.json").report.read_text())["gap"] == result.gap


def test_a_pipeline_replays_and_is_trained_on_its_own_columns():
    people(400)
    frame = pandas.read_csv("people.csv")
    encoder = make_column_transformer((OneHotEncoder(), ["sex"]), remainder="passthrough")
    model = make_pipeline(encoder, DecisionTreeClassifier()).fit(
        frame[["skill", "sex"]], frame.hired
    )
    options = {"label": "hired", "train": "people.csv"}
    for kind, more in (
        ("fairness", {"sensitive": "sex"}),
        ("poisoning", {"trainer": clone(model).fit}),
    ):
        result = deepwitness.risk(kind, model, "people.csv", **options, **more)
        again = deepwitness.replay(result.suite, model=model)
        assert (again.same_model, again.passed, result.flagged) == (True, True, kind == "poisoning")


def test_a_projects_defaults_apply_but_for_its_radius(cli):
    people()
    Path("pyproject.toml").write_text('[tool.deepwitness]\nlabel = "hired"\neps = 0.1\n')
    assert cli("risk", "fairness", hiring(0), "people.csv", "--sensitive", "sex")[0] == 0


@pytest.mark.parametrize(
    ("kind", "rows", "options", "message"),
    [
        ("fairness", 200, {"sensitive": "sec"}, "sex"),
        ("fairness", 200, {"sensitive": 7}, "7"),
        ("fairness", 40, {"sensitive": "sex"}, "too small to judge"),
        ("fairness", 200, {}, "needs --sensitive"),
        ("fairness", 200, {"sensitive": "sex", "trigger": "corner"}, "no use for --trigger"),
        ("fairness:allowed=2", 200, {"sensitive": "sex"}, "from 0 to 1"),
        ("fairnes", 200, {}, "fairness"),
        ("safety", 200, {}, "needs a property"),
        ("membership", 200, {"train": "people.csv"}, "overlap"),
        ("backdoor", 200, {}, "none can be an outlier"),
        ("backdoor", 200, {"trigger": "missing.npz"}, "cannot be read"),
        ("poisoning", 200, {"train": "people.csv", "trainer": lambda x, y: None}, "nothing"),
        ("poisoning", 200, {"train": "people.csv", "trainer": lambda x, y: 1 / 0}, "ZeroDivision"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(kind, rows, options, message):
    people(rows)
    with pytest.raises(InputError, match=message):
        deepwitness.risk(kind, hiring(0), "people.csv", label="hired", out="run", **options)
    assert not Path("run").exists()


def test_intervals_equal_scipys_and_newcombes():
    first, second = rate_of("", np.arange(70) < 56), rate_of("", np.arange(80) < 48)
    expected = binomtest(56, 70).proportion_ci(method="wilson")
    assert (first.low, first.high) == pytest.approx(tuple(expected), abs=1e-4)
    assert apart(first, second) == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize("first", [None, 70])
def test_every_value_of_a_number_is_tried(first):
    rng = np.random.default_rng(0)
    rows = np.c_[np.arange(200) % 100, rng.uniform(-1, 1, 200)]

    def lending(batch):
        return ((batch[:, 1] > 0) & (batch[:, 0] != 83)).astype(int)

    result = deepwitness.risk("fairness", lending, rows, sensitive=0, first=first)
    assert result.series["individuals"][0].value == (rows[:first, 1] > 0).mean()


def test_dummies_without_a_first_column_have_that_group_too():
    race = np.array(["a", "b", "c"] * 40)
    rows = pandas.get_dummies(pandas.DataFrame({"race": race}), drop_first=True)
    result = deepwitness.risk("fairness", lambda x: x.sum(1).astype(int), rows, sensitive="race_b")
    assert (result.gap, result.series["individuals"][0].value) == (1, 1)
    assert [rate.value for rate in result.series["groups"]] == [1, 1, 0]


@pytest.mark.parametrize("column", ["sex", 1])
def test_the_gap_is_measured_on_a_column_that_the_model_does_not_take(column):
    skill, sex = people(400)
    model = networks.dense(([[0.0], [1.0]], [50.5, 0]))
    options = {"label": "hired", "ignore": "sex", "sensitive": column, "first": 300}
    result = deepwitness.risk("fairness", model, "people.csv", **options)
    hired, male = skill[:300] > 50, sex[:300] == "m"
    assert result.gap == pytest.approx(abs(hired[male].mean() - hired[~male].mean()))
    assert (result.pairs, "individuals" in result.series) == (0, False)
    assert deepwitness.replay(result.suite, model=model).passed
