"""The losses that NumPy works out, against their definitions in plain PyTorch."""

import pytest
import torch

from deepwitness.attacks.parts import host_losses
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.core.task import LOWEST_SCORE


def by_definition(name, row, label, target):
    if name == "target_lead" and target is not None:
        return row[target] - row[label]
    chosen = label if target is None else target
    others = torch.cat([row[:chosen], row[chosen + 1 :]])
    rival = others.logsumexp(0) if name == "log_odds" else others[others.argmax()]
    return rival - row[chosen] if target is None else row[chosen] - rival


@pytest.mark.parametrize("most_scores", [0, 1000], ids=["PyTorch", "NumPy"])
@pytest.mark.parametrize("targets", [None, [1, 0, 3, 3, 2]])
@pytest.mark.parametrize("name", ["margin", "log_odds", "target_lead"])
def test_a_loss_and_its_gradient_are_as_defined(name, targets, most_scores, monkeypatch):
    monkeypatch.setattr(host_losses, "MOST_SCORES", most_scores)
    rows = [[3, 1, -2, 0.5], [2, 5, 2, 2], [900, -900, 0, 1], [1, LOWEST_SCORE, 4, 0], [0, 1, 2, 3]]
    scores, labels = torch.tensor(rows, requires_grad=True), [0, 1, 0, 2, 2]
    aims, weights = targets and torch.tensor(targets), torch.arange(1.0, 6.0)
    cases = zip(scores, labels, targets or [None] * 5, strict=True)
    expected = torch.stack([by_definition(name, *case) for case in cases])
    for given in (scores.detach(), scores):
        found = getattr(OutcomeScores(given, torch.tensor(labels), aims), name)()
        torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each @ weights, scores)[0] for each in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["margin", "log_odds"])
def test_scores_that_are_not_finite_give_no_finite_loss(name):
    nan, inf = torch.nan, torch.inf
    scores = torch.tensor([[1, 0, nan], [nan, 0, 1], [1, inf, 0], [inf, inf, 0]])
    outcomes = OutcomeScores(scores.requires_grad_(), torch.zeros(4, dtype=torch.int64))
    assert not getattr(outcomes, name)().isfinite().any()
