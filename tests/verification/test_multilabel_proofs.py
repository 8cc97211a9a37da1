"""Proofs about a multi-label model agree with the closed form of a linear one."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

import deepwitness
from tests import tiny_multilabel as tiny

THRESHOLDS = [0.5, 0.2, 0.9, 0.6]


class Halves(nn.Module):
    """Gives probabilities that no one last sigmoid makes."""

    def forward(self, logits):
        return torch.cat([logits[:, :2].sigmoid(), logits[:, 2:].sigmoid()], 1)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), Halves()], ids=str)
@pytest.mark.parametrize("hidden", [False, True])
def test_verify_gives_the_verdicts_of_the_closed_form(ending, hidden):
    network, pictures, _ = tiny.example(10, hidden=hidden)
    labels = (expit(tiny.logits(pictures)) >= THRESHOLDS).astype(int)
    is_robust = tiny.slack(pictures, labels, thresholds=THRESHOLDS).min(1) > 0
    assert 0 < is_robust.sum() < 10
    model, data = network.append(ending), {"x": pictures, "y": labels}
    result = deepwitness.verify(model, data, tiny.EPS, threshold=THRESHOLDS, max_steps=200)
    assert result.verdicts == np.where(is_robust, "proved", "falsified").tolist()
    assert deepwitness.replay(result.suite, model=model).problems == []


@pytest.mark.parametrize("mode", ["safe-regions", "probability"])
def test_questions_about_one_class_are_refused(mode):
    model, pictures, labels = tiny.example(4)
    with pytest.raises(deepwitness.InputError, match="one class for each input"):
        deepwitness.verify(model, {"x": pictures, "y": labels}, mode=mode)


def test_radius_brackets_the_distance_of_the_nearest_label():
    model, pictures, labels = tiny.example(2, sigmoid=True, wrong=0)
    leads = tiny.slack(pictures, labels, eps=0)
    exact = (leads / (leads - tiny.slack(pictures, labels, eps=1))).min(1)
    result = deepwitness.radius(model, {"x": pictures, "y": labels}, eps=0.1, max_steps=200)
    for bracket, distance in zip(result.inputs, exact, strict=True):
        assert 0.98 * distance < bracket.lower < distance < bracket.upper < 1.02 * distance
