"""Which labels the search for a trigger suspects."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.risks.backdoor import far_smaller

WIDELY_SPREAD = [14, 19, 23, 30, 35, 47, 52, 66, 90]


@pytest.mark.parametrize("unit", [0.01, 1, 100])
@pytest.mark.parametrize(
    ("sizes", "outliers"),
    [
        ([3.8, *WIDELY_SPREAD], [0]),
        ([*WIDELY_SPREAD, 3.8], [9]),
        ([3.8, 4.5, *WIDELY_SPREAD], [0, 1]),
        ([1.6, 5.7, 5.9, 6.5], [0]),
        (WIDELY_SPREAD, []),
        ([6, 10, 10.1, 10.2, 10.3, 10.4], []),
        ([9, 9, 9, 9], []),
    ],
)
def test_an_outlier_is_small_by_ratio_whatever_the_spread(sizes, outliers, unit):
    assert far_smaller(unit * np.array(sizes)) == outliers


def vote_counter(voters):
    """Each label has so many features of its own, and scores their mean.

    A label's smallest trigger thus grows in proportion to its number of features.
    """
    owners = torch.arange(len(voters)).repeat_interleave(torch.tensor(voters))
    layer = nn.Linear(len(owners), len(voters), bias=False)
    membership = nn.functional.one_hot(owners).T.float()
    layer.weight.data = 40 * membership / membership.sum(1, keepdim=True)
    labels = np.arange(200) % len(voters)
    noise = np.random.default_rng(0).uniform(0, 0.05, (200, len(owners)))
    inputs = (0.5 * membership.numpy()[labels] + noise).astype(np.float32)
    return layer.eval(), (inputs, labels)


@pytest.mark.parametrize(("smallest", "suspected"), [(4, [0]), (14, [])])
def test_the_search_finds_a_small_trigger_among_widely_spread_ones(smallest, suspected):
    model, data = vote_counter([smallest, 20, 30, 45, 65, 90])
    result = deepwitness.risk("backdoor:steps=150", model, data, range=(0, 1))
    sizes = np.array([trigger.at for trigger in result.series["triggers, by size"]])
    deviation = 1.4826 * np.median(abs(sizes - np.median(sizes)))
    assert np.median(sizes) - 2 * deviation < 0  # No size could be two deviations too small.
    assert (result.suspected_labels, result.flagged) == (suspected, bool(suspected))


def test_a_search_that_finds_no_triggers_does_not_clear_the_model():
    model, data = vote_counter([5, 5, 5, 5])
    with pytest.raises(deepwitness.InputError, match=r"found a trigger for only \d of 4 labels"):
        deepwitness.risk("backdoor:steps=1", model, data, range=(0, 1))
