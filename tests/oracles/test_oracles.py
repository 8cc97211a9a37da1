"""Each oracle on a model so small that its failures can be read off."""

from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom, norm
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.oracles import ORACLES
from deepwitness.suite.reader import Suite
from tests import networks
from tests.independent import exported

SEED = [[0.5, 0.5]]


def step_at(threshold):
    """Class 1 wins where the first feature is above the threshold."""
    return networks.dense(([[1, 0]], [0]), ([[0], [10]], [10 * threshold, 0]))


def file_of(threshold):
    return networks.to_onnx(step_at(threshold), f"step{threshold}.onnx", shape=(2,))


def failures(result):
    arrays = exported(result)
    return arrays["x"][arrays["failed"]]


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = networks.dense(([[1, 0]], [0]), ([[0], [-1]], [1, 0.6]))

    def forward(self, x):
        return self.inner(x).sqrt()


def below(inputs, outputs):
    return 0.6 - inputs[:, 0]


def settings(name):
    """For each oracle: a model and options that make inputs fail just beyond 0.6."""
    shift = {"relations": lambda x, amounts: x + 0.3 * amounts[:, None]}
    return {
        "robustness": (step_at(0.6), {}),
        "metamorphic": (step_at(0.6), shift),
        "differential": (step_at(0.6), {"against": step_at(0.9)}),
        "ensemble": (step_at(0.6), {"against": [step_at(0.9), step_at(0.95)]}),
        "nan": (Root(), {}),
        "statistical": (step_at(0.68), {}),
        "property": (step_at(0.9), {"holds": below}),
    }[name]


@pytest.mark.parametrize("name", ORACLES.names())
@pytest.mark.parametrize("generator", ["auto", "evolution", "tensorfuzz"])
def test_each_finds_its_failure_and_the_suite_replays_resumes_and_combines(name, generator):
    model, aids = settings(name)
    options = {"oracle": name, "generator": generator, "max_steps": 6, **aids}
    near, far = ({} if "relations" in aids else {"eps": eps} for eps in (0.05, 0.3))
    if near:
        assert deepwitness.test(model, SEED, **near, **options, out="run").failures == 0
    result = deepwitness.test(model, SEED, **far, **options, out="run", resume=True)
    assert result.distinct_failures == 1
    assert (failures(result)[:, 0] > 0.6).all()
    other = deepwitness.test(model, [[0.4, 0.1]], **far, **options)
    both = deepwitness.combine([result.suite, other.suite], out="both")
    assert both.distinct_failures == 2
    for run in (result, both):
        again = deepwitness.replay(run.suite, model=model, **aids)
        assert (again.problems, again.failures) == ([], run.failures)


@pytest.mark.parametrize("name", sorted(set(ORACLES.names()) - {"robustness", "metamorphic"}))
def test_a_suite_keeps_to_one_oracle(name):
    model, aids = settings(name)
    own = deepwitness.test(model, SEED, 0.3, oracle=name, max_steps=2, **aids)
    plain = deepwitness.test(model, SEED, 0.3, max_steps=2)
    with pytest.raises(InputError, match="oracle"):
        deepwitness.test(model, SEED, 0.3, out=own.suite, resume=True)
    with pytest.raises(InputError, match="oracle"):
        deepwitness.combine([own.suite, plain.suite], out="both")


def test_models_that_change_their_label_together_do_not_disagree():
    assert (
        deepwitness.test(step_at(0.6), SEED, 0.3, against=step_at(0.6), max_steps=6).failures == 0
    )
    (found,) = failures(deepwitness.test(step_at(0.6), SEED, 0.3, against=step_at(0.61)))
    assert 0.6 < found[0] < 0.61


def test_a_seed_on_which_the_models_disagree_is_a_failure_whatever_its_label():
    result = deepwitness.test(step_at(0.6), ([[0.7, 0]], [0]), 0.01, against=step_at(0.9))
    assert (result.failing_seeds, result.misclassified_seeds) == ([0], [])


def test_a_black_box_can_be_the_other_model():
    result = deepwitness.test(step_at(0.6), SEED, 0.3, against=lambda x: (x[:, 0] > 0.7) * 1)
    assert ((failures(result)[:, 0] > 0.6) & (failures(result)[:, 0] <= 0.7)).tolist() == [True]


def test_a_regression_disagrees_by_more_than_the_tolerance():
    model, twin = (networks.dense(([[1, 0]], [0]), ([[k]], [0])) for k in (1, 1.1))
    options = {"against": twin, "tolerance": 0.07}
    assert deepwitness.test(model, SEED, 0.19, max_steps=6, **options).failures == 0
    assert 0.7 < failures(deepwitness.test(model, SEED, 0.3, **options))[0, 0] < 0.72


def test_an_ensemble_needs_a_majority_against_the_model():
    def run(*others):
        options = {"oracle": "ensemble", "against": [step_at(t) for t in others]}
        return deepwitness.test(step_at(0.6), SEED, 0.3, max_steps=6, **options).failures

    assert [run(0.6, 0.9), run(0.6, 0.9, 0.9), run(0.6, 0.9, 0.9, 0.9)] == [0, 0, 1]


def test_replay_finds_the_other_model_and_notices_a_change():
    model, other = file_of(0.6), file_of(0.7)
    result = deepwitness.test(model, SEED, 0.3, against=other)
    assert (result.failures, deepwitness.replay(result.suite).passed) == (1, True)
    Path(other).write_bytes(Path(model).read_bytes())
    with pytest.raises(InputError, match="--against has changed"):
        deepwitness.replay(result.suite)
    mended = deepwitness.replay(result.suite, against=other)
    assert (mended.same_model, mended.fixed, mended.passed) == (False, 1, True)


def test_other_oracles_warn_of_nan_and_do_not_count_it():
    result = deepwitness.test(Root(), [[0.5, 0.9]], 0.2, generator="fuzz", max_steps=3)
    assert result.failures == 0
    assert any("--oracle nan" in note for note in result.notes)


def test_infinity_fails_as_nan_does():
    module = networks.Function(lambda x, inner: (12 * inner(x)).exp(), step_at(0))
    assert failures(deepwitness.test(module, SEED, 0.4, oracle="nan")).max() > 88.7 / 120


def test_a_statistical_failure_has_a_true_rate_below_the_bound_and_its_p_value():
    result = deepwitness.test(step_at(0.7), SEED, 0.3, oracle="statistical:rate=0.8:noise=0.1")
    assert norm.cdf((0.7 - failures(result)[:, 0]) / 0.1).max() < 0.8
    with Suite(result.suite) as suite:
        (found,) = (case.details for case in suite.failures)
    assert found["p_value"] == pytest.approx(binom.cdf(found["kept"], 200, 0.8))
    assert found["p_value"] <= found["level"] <= 0.01 / 2
    assert "at most 0.01" in result.report.read_text()


def test_the_statistical_oracle_errs_no_more_often_than_it_states():
    # Each seed keeps its label with exactly the rate that is asked for, so any failure is false.
    edge, alarms = 0.6 - 0.05 * norm.ppf(0.9), 0
    for run in range(40):
        seeds = np.column_stack([np.full(20, edge), np.random.default_rng(run).random(20)])
        options = {"oracle": "statistical:error=0.3", "max_steps": 0}
        alarms += deepwitness.test(step_at(0.6), seeds, 0, **options).failures > 0
    assert 0 < alarms <= 0.3 * 40


def test_a_random_model_needs_no_noise():
    rng = np.random.default_rng(0)

    def shaky(x):
        return np.column_stack([np.full(len(x), 0.7), x[:, 0] + rng.normal(0, 0.05, len(x))])

    assert deepwitness.test(shaky, SEED, 0.1, oracle="statistical", max_steps=4).failures == 0
    result = deepwitness.test(shaky, SEED, 0.3, oracle="statistical", max_steps=4)
    assert failures(result)[:, 0].min() > 0.7 - 0.05 * norm.ppf(0.9)
    assert deepwitness.replay(result.suite, model=shaky).problems == []


def test_a_property_may_compare_with_the_seed():
    def monotone(inputs, outputs, seed_inputs, seed_outputs):
        return (inputs[:, 0] <= seed_inputs[:, 0]) | (outputs[:, 1] >= seed_outputs[:, 1])

    tent = networks.dense(([[1, 0], [1, 0]], [0, -0.6]), ([[0, 0], [1, -2]], [0, 0]))
    assert deepwitness.test(tent, SEED, 0.19, holds=monotone, max_steps=6).failures == 0
    assert failures(deepwitness.test(tent, SEED, 0.3, holds=monotone))[0, 0] > 0.7


def test_replay_runs_the_code_that_a_suite_names_only_if_trusted(cli):
    Path("rules.py").write_text("def low(x, outputs):\n    return x[:, 0] < 0.6\n")
    result = deepwitness.test(file_of(0.9), SEED, 0.3, holds="rules.py:low", max_steps=4)
    code, _, error = cli("replay", result.suite)
    assert (result.failures, code, "--holds" in error) == (1, 2, True)
    assert cli("replay", result.suite, "--trust")[0] == 0
    assert cli("replay", result.suite, "--holds", "rules.py:low")[0] == 0


def test_the_other_model_is_read_at_the_same_output():
    heads = networks.Function(lambda x, a, b: (a(x), b(x)), step_at(0.3), step_at(0.6))
    assert deepwitness.test(heads, SEED, 0.3, output=1, against=heads, max_steps=6).failures == 0


@pytest.mark.parametrize("tolerance", [None, 5])
def test_nan_from_the_other_model_is_a_disagreement(tolerance):
    plain, options = Root().inner, {"against": Root(), "tolerance": tolerance, "max_steps": 8}
    result = deepwitness.test(plain, SEED, 0.3, generator="fuzz", **options)
    assert failures(result)[:, 0].min() > 0.6
    assert deepwitness.replay(result.suite, model=plain, against=Root()).problems == []


def test_how_a_regression_moves_does_not_split_the_failures_of_a_property():
    model, options = networks.dense(([[1, 0]], [0]), ([[1]], [0])), {"tolerance": 0.01}
    options |= {"holds": lambda x, outputs: x[:, 1] < 0.7, "generator": "fuzz", "max_steps": 3}
    assert deepwitness.test(model, SEED, 0.3, criterion="tknp", **options).distinct_failures == 1


def test_a_tiny_negative_number_breaks_a_property():
    def holds(x, outputs):
        return np.where(x[:, 0] > 0.7, -1e-9, 5000)

    result = deepwitness.test(step_at(0.9), SEED, 0.3, holds=holds)
    assert (result.failures, "holds does not hold (" in result.report.read_text()) == (1, True)


def test_properties_of_one_name_are_not_combined():
    first = deepwitness.test(step_at(0.9), SEED, 0.1, holds=lambda x, y: x[:, 0] < 2, max_steps=1)
    other = deepwitness.test(step_at(0.9), SEED, 0.1, holds=lambda x, y: x[:, 1] < 0, max_steps=1)
    with pytest.raises(InputError, match="another function for --holds"):
        deepwitness.combine([first.suite, other.suite])


def test_noise_keeps_to_a_tables_constraints():
    def model(x):
        return np.column_stack([np.full(len(x), 1e-3), x[:, 0] % 1 + np.abs(x[:, 1] - 0.25)])

    options = {"oracle": "statistical", "integer": 0, "frozen": 1, "range": (0, 40)}
    assert deepwitness.test(model, [[20, 0.25, 3]], 2, max_steps=2, **options).failures == 0


FAULTY = """
def holds(x, outputs):
    assert (x[:, 0] < 0.7).all(), "too large"
    return x[:, 0] < 0.9

def shift(x, amounts):
    if ((amounts > 0.3) & (amounts < 0.6)).any():
        raise KeyError("lost")
    return x + amounts[:, None] / 4
"""


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--eps 0.3 --holds mine.py:holds", "holds raised AssertionError (too large)"),
        ("--relations mine.py:shift", "shift raised KeyError"),
    ],
)
def test_an_exception_in_the_users_code_names_its_input_and_keeps_the_suite(cli, options, words):
    Path("mine.py").write_text(FAULTY)
    np.savez("seeds.npz", x=np.float32(SEED))
    code, _, error = cli("test", file_of(0.6), "seeds.npz", *options.split(), "--out", "run")
    assert (code, words in error, "on the input [" in error) == (2, True, True)
    assert np.load("run/error-input.npy")[0] >= (0.7 if "holds" in options else 0.5)
    with Suite("run") as suite:
        assert (len(suite.seeds), suite.runs[-1].stop_reason) == (1, "error")
    assert Path("run/report.html").exists()
    assert deepwitness.replay("run", trust=True).problems == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"oracle": "differential"}, "Pass that as --against"),
        ({"oracle": "ensemble", "against": step_at(0.7)}, "at least two other models"),
        ({"oracle": "nan", "against": step_at(0.7)}, "no use for --against"),
        ({"against": networks.dense(([[1, 0]], [0]), ([[0], [1], [2]], [0] * 3))}, "3 classes"),
        ({"oracle": "property"}, "needs a function"),
        ({"oracle": "metamorphic"}, "--relations"),
        ({"oracle": "statistical:noise=0"}, "not random"),
        ({"oracle": "statistical:draws=3"}, "statistical:draws"),
        ({"oracle": "statistical:rate=1"}, "statistical:rate"),
        ({"holds": lambda x: True}, r"must take \(inputs, outputs\)"),
        ({"holds": lambda x, y: y}, "a truth value or a number for each"),
        ({"holds": lambda x, y: None}, "a truth value or a number for each"),
        ({"holds": lambda x, y: np.nan * x[:, 0]}, "returned NaN"),
        ({"holds": "absent.py:rule"}, "absent.py"),
    ],
)
def test_what_cannot_work_is_refused_before_a_file_is_written(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        deepwitness.test(step_at(0.6), SEED, 0.3, **options)
    assert not list(tmp_path.iterdir())
