"""A failure is stored near to its seed, and counted once for each seed and label."""

import numpy as np
import pytest
import torch

import deepwitness
from tests import networks
from tests.independent import exported

SEED = torch.full((1, 40), 0.5)


def first_failure(module, eps, **options):
    arrays = exported(deepwitness.test(module, SEED, eps, max_steps=4, **options))
    return arrays["x"][arrays["failed"]][0] - 0.5


@pytest.mark.parametrize(("norm", "order", "least"), [("linf", np.inf, 0.05), ("l2", 2, 0.1**0.5)])
def test_it_lies_near_the_boundary_of_a_linear_model(norm, order, least):
    module = networks.dense(([[1] * 40], [0]), ([[0], [1]], [22, 0]))
    assert least < np.linalg.norm(first_failure(module, 8 * least, norm=norm), order) < 1.15 * least


def test_pixels_that_play_no_part_are_put_back():
    module = networks.dense(([[1] + [0] * 39], [0]), ([[0], [1]], [0.8, 0]))
    change = first_failure(module, 30, norm="l0", generator="random", criterion="tknp")
    assert 0.3 < change[0] < 0.32
    assert np.count_nonzero(change) <= 3


def test_distinct_failures_are_the_pairs_of_a_seed_and_a_label():
    module, seeds = networks.build("pooled"), torch.rand(5, *networks.IMAGE)
    result = deepwitness.test(module, seeds, 0.4, generator="fuzz", max_steps=6)
    arrays = exported(result)
    x, origins = (arrays[key][arrays["failed"]] for key in ("x", "seed_x"))
    labels = module(torch.tensor(x)).argmax(1).tolist()
    kinds = {(origin.tobytes(), label) for origin, label in zip(origins, labels, strict=True)}
    assert 5 < result.distinct_failures == len(kinds) < result.failures
