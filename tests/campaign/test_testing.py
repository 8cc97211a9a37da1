"""How a run shares its budget, and what it says when that was not enough."""

import torch

import deepwitness
from deepwitness.bounds.intervals import IntervalProof
from deepwitness.generators.ladder import Ladder
from tests import networks

# Class 1 wins above 0.6, and the second neuron is dead.
MODEL = networks.dense(([[1], [1]], [0, -5]), ([[0, 0], [1, 0]], [0.6, 0]))
SEEDS = torch.linspace(0.51, 0.59, 3000)[:, None]


def test_proofs_over_many_seeds_do_not_hold_up_the_search(monkeypatch):
    events = []
    for owner, name in ((IntervalProof, "advance"), (Ladder, "propose")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, m=method: events.append(m.__name__) or m(*a))
    result = deepwitness.test(MODEL, SEEDS, 0.1, max_steps=2)
    assert events.index("propose") < 3
    assert events[-1] == "advance"
    assert result.criteria["nc"].unreachable == 1


def test_a_limit_that_cuts_the_failure_search_short_is_the_stop_reason_and_a_warning():
    short = deepwitness.test(MODEL, SEEDS[:2000], 0.1, max_steps=1, layers="relu1")
    assert (short.criteria["nc"].open, short.stop_reason) == (0, "max-steps")
    unreached = 2000 - len(short.failing_seeds)
    assert f"failures near {unreached:,} of 2,000 correct seeds" in short.notes[-1]

    whole = deepwitness.test(MODEL, SEEDS[:200], 0.1)
    assert (whole.stop_reason, len(whole.failing_seeds)) == ("complete", 200)
    assert not any("Warning" in note for note in whole.notes)
