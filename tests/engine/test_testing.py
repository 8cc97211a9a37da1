"""How a run shares its budget, and what it says when that was not enough."""

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness.bounds.intervals import IntervalProof
from deepwitness.engine.stages.interval_proofs import IntervalProofs
from deepwitness.generators.auto import Bandit
from tests import networks

# Class 1 wins above 0.6, and the second neuron is dead.
MODEL = networks.dense(([[1], [1]], [0, -5]), ([[0, 0], [1, 0]], [0.6, 0]))
SEEDS = torch.linspace(0.51, 0.59, 3000)[:, None]


def test_proofs_over_many_seeds_do_not_hold_up_the_search(monkeypatch):
    events = []
    for owner, name in ((IntervalProof, "advance"), (Bandit, "propose")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, m=method: events.append(m.__name__) or m(*a))
    result = deepwitness.test(MODEL, SEEDS, 0.1, max_steps=2)
    assert events.index("propose") < 3
    assert events[-1] == "advance"
    assert result.criteria["nc"].unreachable == 1


def test_a_limit_that_cuts_the_failure_search_short_is_the_stop_reason_and_a_warning():
    short = deepwitness.test(MODEL, SEEDS[:2000], 0.1, max_steps=0, layers="relu1")
    assert (short.criteria["nc"].open, short.stop_reason) == (0, "max-steps")
    assert "failures near 2,000 of 2,000 seeds" in short.notes[-1]

    whole = deepwitness.test(MODEL, SEEDS[:200], 0.1)
    assert (whole.stop_reason, len(whole.failing_seeds)) == ("complete", 200)
    assert not any("Warning" in note for note in whole.notes)


def states(result):
    with np.load(deepwitness.export(result.suite, "e.npz", criterion="nc").file) as arrays:
        return arrays["covered"], arrays["unreachable"]


@pytest.mark.parametrize("name", networks.ALL)
@pytest.mark.parametrize("eight_bit", [False, True])
def test_a_search_that_knows_no_proofs_covers_nothing_that_is_proved(name, eight_bit, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(2, 10, 9, 2), dtype=np.uint8)
    job = networks.build(name), pixels if eight_bit else pixels / 255, 0.01
    options = {"mean": [0.4, 0.6], "std": [0.5, 0.7]}
    seeds_cover, proved = states(deepwitness.test(*job, max_steps=0, **options))
    monkeypatch.setattr(IntervalProofs, "keep_up", lambda *_, **__: None)
    covered, _ = states(deepwitness.test(*job, max_steps=20, **options))
    assert proved.any()
    assert not (covered & proved).any()
    assert name == "dense" or covered.sum() > seeds_cover.sum()


def test_a_proof_that_a_stored_test_contradicts_is_a_warning_and_does_not_count(monkeypatch):
    def prove_everything(self):
        self._done = self._seeds
        return 0.0

    monkeypatch.setattr(IntervalProof, "advance", prove_everything)
    # The failure beyond 0.6 also activates the second neuron.
    model = networks.dense(([[1], [1]], [0, -0.55]), ([[0, 0], [1, 0]], [0.6, 0]))
    result = deepwitness.test(model, [[0.5]], 0.2, generator="fuzz", max_steps=2)
    coverage = result.criteria["nc"]
    assert (coverage.covered, coverage.unreachable, coverage.open) == (2, 0, 0)
    assert "contradict the proof for 1 requirement of nc" in result.notes[-1]
    assert "contradict the proof" in result.report.read_text(encoding="utf-8")
