import numpy as np
import pytest

import deepwitness
from deepwitness import InputError
from deepwitness.core.tolerances import MARGIN
from tests import networks

HEAD = ([[0, 0], [0, 0]], [1, 0])


def generated(model, data, **options):
    result = deepwitness.test(model, data, 1, generator="concolic-lp", **options)
    with np.load(deepwitness.export(result.suite, "e.npz").file) as arrays:
        return result, arrays["x"][len(data) :]


def test_each_test_is_the_nearest_input_and_the_closest_neuron_comes_first():
    model = networks.dense(([[2, -1, 0], [0, 0, 4]], [-1.1, -2.2]), HEAD)
    result, tests = generated(model, [[0.5, 0.5, 0.5]])
    # A linear function rises by its weights' L1 norm for each unit of L-infinity distance.
    first, second = (0.2 + MARGIN) / 4, (0.6 + MARGIN) / 3
    np.testing.assert_allclose(tests[0], [0.5, 0.5, 0.5 + first], atol=1e-6)
    np.testing.assert_allclose(tests[1, :2], [0.5 + second, 0.5 - second], atol=1e-6)
    assert (result.stop_reason, result.steps) == ("complete", 2)


def test_the_search_starts_from_the_test_with_the_largest_pre_activation():
    model = networks.dense(([[1, 0], [0, 0]], [-0.9, 1]), HEAD)
    _, tests = generated(model, [[0.1, 0.3], [0.7, 0.6], [0.4, 0.8]])
    np.testing.assert_allclose(tests, [[0.9 + MARGIN, 0.6]], atol=1e-6)


def test_layers_are_ranked_by_their_own_magnitude():
    # The second layer misses by 10 of a mean 505, and the first by 0.1 of a mean 0.3.
    model = networks.dense(([[1, 0], [0, 1]], [0, -0.6]), ([[100, 0], [0, 0]], [-60, 1000]), HEAD)
    _, tests = generated(model, [[0.5, 0.5]], max_steps=1)
    np.testing.assert_allclose(tests, [[0.6, 0.5]], atol=1e-4)


@pytest.mark.parametrize("threshold", [100.2, 100.7])
def test_on_a_grid_the_test_is_the_first_grid_point_that_meets_the_goal(threshold):
    model = networks.dense(([[1], [0]], [-threshold / 255, 1]), HEAD)
    _, tests = generated(model, np.array([[50]], dtype=np.uint8))
    assert tests.tolist() == [[np.float32(101) / 255]]


def test_an_infeasible_path_leaves_the_requirement_open():
    model = networks.dense(([[1], [1]], [0, 0]), ([[1, -1], [0, 0]], [-0.1, 1]), HEAD)
    result, tests = generated(model, [[0.5]])
    coverage = result.criteria["nc"]
    assert (coverage.open, coverage.unreachable, result.stop_reason) == (1, 0, "exhausted")
    assert not len(tests)


def test_it_is_refused_behind_a_smooth_activation():
    with pytest.raises(InputError, match="--layers tanh1"):
        generated(networks.build("smooth"), np.zeros((1, *networks.IMAGE)))


def test_an_lp_that_is_put_off_is_solved_later(monkeypatch):
    monkeypatch.setattr("deepwitness.generators.concolic_lp.FIRST_SECONDS", 1e-9)
    result, _ = generated(networks.dense(([[1], [0]], [-0.9, 1]), HEAD), [[0.5]])
    assert result.stop_reason == "complete"
    assert result.steps > 1
