"""A model that is useless on the seeds never passes a replay as fixed."""

import numpy as np
import pytest

import deepwitness
from tests import networks

SEEDS = np.float32([[0.2], [0.4], [0.6], [0.8]])


def line(slope, offset):
    return networks.dense(([[1]], [0]), ([[slope]], [offset]))


def threshold_at(value):
    return networks.dense(([[1]], [0]), ([[0], [1]], [value, 0]))


def staircase():
    """Return a model that equals 10 x at each seed, and is flat within 0.05 of it."""
    starts = [-0.27, -0.33, -0.47, -0.53, -0.67, -0.73]
    return networks.dense(([[1]] * 6, starts), ([[2 / 0.06, -2 / 0.06] * 3], [2]))


def attack_line(labels):
    data = SEEDS if labels is None else (SEEDS, np.float32(labels))
    result = deepwitness.attack(line(10, 0), data, 0.05, tolerance=0.2, attack="fgsm")
    assert result.failures
    return result


@pytest.mark.parametrize("labels", [[2, 4, 6, 8], [2, 4.5, 5.5, 8.5], None])
@pytest.mark.parametrize("constant", [-9999, 2, 5])
def test_a_constant_regression_fixes_nothing(labels, constant):
    replayed = deepwitness.replay(attack_line(labels).suite, model=line(0, constant))
    assert (replayed.passed, replayed.fixed, len(replayed.problems)) == (False, 0, 1)


@pytest.mark.parametrize("labels", [[2, 4, 6, 8], None])
def test_a_regression_that_keeps_its_answers_and_is_flatter_passes(labels):
    result = attack_line(labels)
    replayed = deepwitness.replay(result.suite, model=staircase())
    assert (replayed.passed, replayed.fixed) == (True, result.failures)


def test_a_regression_is_judged_against_its_labels():
    replayed = deepwitness.replay(attack_line([2, 4, 6, 8]).suite, model=line(10, 0.5))
    assert (replayed.passed, replayed.newly_failing, replayed.fixed) == (False, 4, 0)


def test_a_constant_classifier_does_not_pass_by_meeting_a_property():
    def stays_low(inputs, outputs):
        return outputs[:, 1] - outputs[:, 0] < 0.32

    data = SEEDS, [0, 0, 1, 1]
    result = deepwitness.test(threshold_at(0.5), data, 0.1, holds=stays_low, max_steps=5)
    assert result.failures
    replayed = deepwitness.replay(result.suite, model=threshold_at(9), holds=stays_low)
    assert (replayed.passed, replayed.fixed) == (False, 0)
    assert "gets 2 of the 4 seeds right" in replayed.problems[0]


def test_a_model_that_gets_no_seed_right_does_not_pass():
    result = deepwitness.attack(threshold_at(0.5), (SEEDS, [1, 1, 0, 0]), 0.01, attack="fgsm")
    replayed = deepwitness.replay(result.suite, model=threshold_at(0.55))
    assert (replayed.passed, replayed.problems) == (
        False,
        ["the model gets none of the seeds right"],
    )


def test_a_constant_model_does_not_remove_a_risk():
    def stays_low(inputs, outputs):
        return outputs[:, 0] < 5

    result = deepwitness.risk("safety", line(10, 0), SEEDS, holds=stays_low, tolerance=0.2)
    assert result.failures
    replayed = deepwitness.replay(result.suite, model=line(0, 1), holds=stays_low)
    assert (replayed.passed, replayed.fixed) == (False, 0)
