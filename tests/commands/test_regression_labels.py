"""A regression with labels is judged against them, in every command."""

import numpy as np
import pytest

import deepwitness
from tests import networks

# The model is y = 10 x, so a radius of 0.05 moves it by 0.5, and the tolerance is 1. The first
# seed is on its label; the second is 0.8 off, and can be pushed out; the third is 3 off already.
DATA = np.array([[0.2], [0.5], [0.8]], dtype=np.float32), np.array([2.0, 5.8, 5.0])
OPTIONS = {"tolerance": 1}


def line(slope=10.0, offset=0.0):
    return networks.dense(([[1.0]], [0]), ([[slope]], [offset]))


@pytest.mark.parametrize("view", [lambda m: m, networks.off_graph, lambda m: lambda x: m(x)])
def test_a_search_sets_wrong_seeds_apart_and_measures_from_the_label(view):
    model = view(line())
    tested = deepwitness.test(model, DATA, 0.05, max_steps=8, **OPTIONS)
    assert (tested.correct, tested.failing_seeds, tested.misclassified_seeds) == (2, [1], [2])
    assert deepwitness.replay(tested.suite, model=model).passed
    attacked = deepwitness.attack(model, DATA, 0.05, **OPTIONS)
    assert (attacked.correct, attacked.robust) == (2, 1)


def test_proofs_hold_the_outputs_to_the_label():
    verified = deepwitness.verify(line(), DATA, 0.05, **OPTIONS)
    assert (verified.proved, verified.falsified) == (1, 2)  # The wrong seed counts too.
    assert deepwitness.replay(verified.suite, model=line()).passed
    audited = deepwitness.audit(line(), DATA, 0.05, max_steps=2, **OPTIONS)
    assert (audited.correct, audited.robust, audited.proved) == (2, 1, 1)


def test_without_labels_the_seed_s_own_output_serves():
    assert deepwitness.verify(line(), DATA[0], 0.05, **OPTIONS).proved == 3


def test_a_constant_model_does_not_pass_a_labelled_suite():
    suite = deepwitness.attack(line(), DATA, 0.05, **OPTIONS).suite
    assert not deepwitness.replay(suite, model=line(0.0, -99.0)).passed
