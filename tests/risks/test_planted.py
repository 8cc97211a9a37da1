"""Each risk on a small planted case and a control. benchmarks/risks.py has those on real data."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import deepwitness
from deepwitness.risks.parts import training
from tests import networks

LOOKS = np.random.default_rng(0).choice([0.2, 0.6], (6, 1, 9, 9))


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(training, "STEPS", 60)


def pictures(count, seed):
    labels = (rng := np.random.default_rng(seed)).integers(len(LOOKS), size=count)
    noisy = LOOKS[labels] + rng.normal(0, 0.1, (count, 1, 9, 9))
    return noisy.clip(0, 0.8).astype(np.float32), labels


@cache
def network(backdoor=None, shuffled=False):
    inputs, labels = map(torch.tensor, pictures(1000, 1))
    if backdoor is not None:
        inputs[:150, :, -1, -1], labels[:150] = 1, backdoor
    labels = (labels + 1) % len(LOOKS) if shuffled else labels
    torch.manual_seed(0)
    made = nn.Sequential(nn.Flatten(), nn.Linear(81, 32), nn.ReLU(), nn.Linear(32, len(LOOKS)))
    optimiser = torch.optim.Adam(made.parameters(), 0.01)
    for _ in range(250):
        optimiser.zero_grad()
        nn.functional.cross_entropy(made(inputs), labels).backward()
        optimiser.step()
    return made.eval()


def blobs(count, seed, apart=1.0):
    labels = (rng := np.random.default_rng(seed)).integers(2, size=count)
    return (rng.normal(size=(count, 5)) + apart * labels[:, None]).astype(np.float32), labels


def test_every_form_of_a_trigger_gives_the_rate_that_a_loop_gives():
    (inputs, labels), mask = pictures(300, 2), np.zeros((9, 9), dtype=np.float32)
    mask[-1, -1] = 1
    np.savez("t.npz", mask=mask, pattern=np.ones((9, 9)))
    Image.fromarray(np.uint8(255 * np.dstack([mask] * 4))).save("t.png")
    answers = network(4)(torch.tensor(np.maximum(inputs, mask))).argmax(1).numpy()
    for trigger in ("corner", "t.npz", "t.png", (mask, mask), lambda x: np.maximum(x, mask)):
        result = deepwitness.risk("backdoor", network(4), (inputs, labels), trigger=trigger)
        assert result.rate.value == (answers[labels != 4] == 4).mean() > 0.9
        assert result.suspected_labels == [4]
    assert deepwitness.replay(result.suite, model=network(4)).passed
    assert not deepwitness.risk("backdoor", network(), (inputs, labels), trigger="corner").flagged


@pytest.mark.parametrize(("planted", "seed"), [(1, 0), (4, 1), (None, 0), (None, 1)])
def test_the_search_suspects_the_planted_label_and_no_other(planted, seed):
    result = deepwitness.risk("backdoor", network(planted), pictures(300, 2), random_seed=seed)
    assert result.suspected_labels == [planted] * (planted is not None)
    assert deepwitness.replay(result.suite, model=network(planted)).passed


def test_poisoning_is_nil_at_none_and_grows():
    def trainer(inputs, labels):
        return KNeighborsClassifier(1).fit(inputs, labels)

    train = blobs(1000, 0, apart=9)
    options = {"train": train, "trainer": trainer}
    result = deepwitness.risk("poisoning", trainer(*train), blobs(1000, 1, apart=9), **options)
    (series,) = result.series.values()
    assert (series[0].value, result.control.value, result.flagged) == (0, 0, True)
    # The nearest neighbour is wrong exactly where that one is poisoned.
    assert [own.value for own in series] == pytest.approx([0, 0.01, 0.05, 0.2, 0.4], abs=0.05)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("remembers", [True, False])
def test_membership_flags_a_model_that_remembers(remembers, seed):
    train = blobs(1500, seed, apart=0.3)
    model = KNeighborsClassifier(9, weights="distance") if remembers else LogisticRegression()
    data = blobs(1500, 9, apart=0.3)
    result = deepwitness.risk("membership", model.fit(*train), data, train=train, random_seed=seed)
    assert result.flagged == remembers
    assert result.control.low <= 0.02


def test_reconstruction_is_judged_by_the_datas_own_labels():
    result = deepwitness.risk("reconstruction", network(), pictures(400, 2))
    assert (result.rate.value, result.flagged) == (1, True)
    assert result.report.read_text("utf-8").count("<img") >= len(LOOKS)
    assert not deepwitness.risk("reconstruction", network(shuffled=True), pictures(400, 2)).flagged


@pytest.mark.parametrize("share", [0.2, 0.6])
def test_a_planted_ratio_is_inferred_unless_training_hides_it(share):
    inputs, labels = blobs(4000, 0)
    sizes = round(1000 * (1 - share)), round(1000 * share)
    rows = np.r_[*(np.flatnonzero(labels == own)[: sizes[own]] for own in (0, 1))]
    model = GaussianNB().fit(inputs[rows], labels[rows])

    def assess(priors):
        options = {"trainer": lambda x, y: GaussianNB(priors=priors).fit(x, y), "target": 1}
        return deepwitness.risk("property:shadows=40", model, (inputs, labels), **options)

    assert assess(None).inferred == share
    assert not assess([0.5, 0.5]).flagged


def test_extraction_copies_a_network_and_not_a_hash():
    data = pictures(600, 2)
    result = deepwitness.risk("extraction", network(), data)
    assert (result.queries, [own.at for own in result.series["random"]]) == (100, [100, 200, 300])
    result = deepwitness.risk(
        "extraction", lambda x: (x * 999).astype(int).sum((1, 2, 3)) % 6, data
    )
    assert (result.flagged, result.queries) == (False, None)


def test_a_violation_rate_is_the_share_of_the_box():
    model = networks.to_onnx(networks.dense(([[2.0]], [0])), "double.onnx", (1,))
    Path("p.vnnlib").write_text(
        "(declare-const X_0 Real)(declare-const Y_0 Real)(assert (<= 0 X_0 1))(assert (>= Y_0 1.5))"
    )
    result = deepwitness.risk("safety", model, property="p.vnnlib", out="run")
    assert result.rate.low < 0.25 < result.rate.high < 0.27
    assert deepwitness.replay("run").passed

    data, options = np.float32([[0.1], [0.7], [0.9]]), {"holds": lambda x, y: y[:, 0] < 1.5}
    assert deepwitness.risk("safety", model, data, **options).rate.value == 1 / 3
    near = deepwitness.risk("safety", model, data, eps=0.1, **options)
    assert near.rate.value == pytest.approx((0 + 0.25 + 1) / 3, abs=0.02)
    assert deepwitness.replay(near.suite, **options).passed
