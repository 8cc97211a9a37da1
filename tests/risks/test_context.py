"""Risks of a model of several inputs: each row keeps its context, or the risk is refused."""

import numpy as np
import pytest

import deepwitness
from deepwitness import InputError
from tests import two_inputs

MODEL = two_inputs.Linear().eval()


def labels(data, features):
    return MODEL.scores(data["ids"], features).argmax(1)


def test_fairness_changes_the_column_and_keeps_the_context():
    data = two_inputs.arrays(200)
    data["features"][:, 0] = data["features"][:, 0].round()
    other = data["features"].copy()
    other[:, 0] = 1 - other[:, 0]
    flips = labels(data, other) != labels(data, data["features"])
    result = deepwitness.risk("fairness:searches=20", MODEL, data, sensitive=0)
    assert result.series["individuals"][0].value == flips.mean() > 0
    assert result.pairs > flips.sum()
    replayed = deepwitness.replay(result.suite, model=MODEL)
    assert (replayed.problems, replayed.failures > flips.sum()) == ([], True)


def test_a_trigger_is_measured_in_each_rows_context():
    data, mask = two_inputs.arrays(200), (MODEL.weight[2] > 0).float().numpy()
    hits = labels(data, np.maximum(data["features"], mask))[data["y"] != 2] == 2
    result = deepwitness.risk("backdoor", MODEL, data, trigger=(mask, mask), target=2, range=(0, 1))
    assert result.rate.value == hits.mean() > 0
    assert deepwitness.replay(result.suite, model=MODEL).problems == []


def test_a_property_sees_the_outputs_in_each_rows_context():
    def never_the_first(inputs, outputs, seed_inputs, seed_outputs):
        return seed_outputs.argmax(1) > 0

    data = two_inputs.arrays(100)
    result = deepwitness.risk("safety", MODEL, data, holds=never_the_first)
    assert result.rate.value == (data["y"] == 0).mean() > 0
    assert deepwitness.replay(result.suite, model=MODEL, holds=never_the_first).problems == []


@pytest.mark.parametrize("kind", ["extraction", "reconstruction"])
def test_a_risk_that_trains_its_own_models_names_the_other_input(kind):
    with pytest.raises(InputError, match=f"risk {kind}` needs a model of one input.*takes ids"):
        deepwitness.risk(kind, MODEL, two_inputs.arrays(100))
