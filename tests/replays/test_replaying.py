import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.suite.codec import encode_array, encode_ids
from deepwitness.suite.reader import Suite
from tests import networks


def test_the_record_of_a_run_holds(finished):
    result = deepwitness.replay(finished.suite)
    assert (result.passed, result.same_model, result.problems) == (True, True, [])
    assert (result.tests, result.failures) == (finished.tests, finished.failures)


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("UPDATE cases SET verdict = 'passed' WHERE verdict = 'failed'", "labels contradict"),
        ("UPDATE cases SET verdict = 'passed', observed = expected", "not the recorded"),
        (
            "UPDATE cases SET encoding = 'npy+zlib', input = :blank WHERE id = 10",
            "outside its region",
        ),
        ("UPDATE cases SET distance = 0.01 WHERE id = 10", "recorded distance"),
        ("UPDATE witnesses SET requirements = :open WHERE witness = 1", "said to cover"),
        ("UPDATE proofs SET requirements = :open", "said to be unreachable"),
    ],
)
def test_each_kind_of_false_claim_is_caught(finished, statement, problem):
    with Suite(finished.suite) as suite:
        (nc,) = suite.criteria
        still_open = np.flatnonzero(~(suite.covered(nc) | suite.unreachable(nc)).mask())
    blobs = {"open": encode_ids(still_open), "blank": encode_array(np.zeros(networks.IMAGE, "f"))}
    shutil.copytree(finished.suite, "copy")
    with closing(sqlite3.connect("copy/suite.db")) as connection, connection:
        connection.execute(statement, blobs)
    result = deepwitness.replay("copy")
    assert not result.passed
    assert any(problem in found for found in result.problems)


def threshold_at(value):
    return networks.dense(([[1]], [0]), ([[0], [1]], [value, 0]))


@pytest.mark.parametrize(
    ("value", "counts"), [(0.8, (0, 1, 0)), (0.52, (1, 0, 0)), (0.4, (2, 0, 1))]
)
def test_another_model_passes_when_no_case_fails(value, counts):
    suite = deepwitness.test(threshold_at(0.55), [[0.5]], 0.1).suite
    result = deepwitness.replay(suite, model=threshold_at(value))
    assert (result.failures, result.fixed, result.newly_failing) == counts
    assert (result.same_model, result.passed) == (False, not result.failures)


def test_a_module_is_asked_for():
    suite = deepwitness.test(threshold_at(0.55), [[0.5]], 0.1).suite
    with pytest.raises(InputError, match="model=module"):
        deepwitness.replay(suite)
    assert deepwitness.replay(suite, model=threshold_at(0.55)).passed


def test_a_model_that_moved_or_changed_is_asked_for(small):
    shutil.copy(small[0], "m.onnx")
    suite = deepwitness.test("m.onnx", small[1], 0.1, max_steps=2, mean=0.1).suite
    Path("m.onnx").rename("moved.onnx")
    with pytest.raises(InputError, match="no longer at"):
        deepwitness.replay(suite)
    assert deepwitness.replay(suite, model="moved.onnx").passed
    networks.to_onnx(networks.build("pooled", seed=1), "m.onnx")
    with pytest.raises(InputError, match="has changed"):
        deepwitness.replay(suite)
    shutil.copy("moved.onnx", suite / "m.onnx")
    assert deepwitness.replay(suite).passed


def test_another_network_with_the_same_weights_is_another_model():
    module, data = networks.build("dense"), torch.rand(2, *networks.IMAGE)
    suite = deepwitness.test(module, data, 0.1, max_steps=2).suite
    module[2] = torch.nn.LeakyReLU()
    assert not deepwitness.replay(suite, model=module).same_model


def test_a_dead_channel_cannot_pass_as_covered(small):
    result = deepwitness.cover(*small, neurons="channel", out="run")
    with closing(sqlite3.connect("run/suite.db")) as connection, connection:
        connection.execute(
            "INSERT INTO witnesses VALUES (0, 1, NULL, ?)", [encode_ids(np.array([0]))]
        )
    assert "misses 1 of" in deepwitness.replay(result.suite).problems[0]


@pytest.mark.parametrize("neurons", ["position", "channel"])
def test_a_borderline_neuron_may_differ(neurons):
    module = networks.dense(([[1], [1]], [0, -0.500001]), ([[0, 0], [1, 0]], [1, 0]))
    deepwitness.cover(module, [[0.5]], neurons=neurons, out="run")
    with closing(sqlite3.connect("run/suite.db")) as connection, connection:
        connection.execute(
            "INSERT INTO witnesses VALUES (0, 1, NULL, ?)", [encode_ids(np.arange(2))]
        )
    assert deepwitness.replay("run", model=module).passed
