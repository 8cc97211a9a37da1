"""Each attack on a real MNIST network, at a radius that is usual for it."""

import numpy as np
import onnxruntime
import pytest

import deepwitness
from deepwitness.attacks import traits_of
from deepwitness.data.sources import load_data
from tests.attacks.jobs import GENERAL_ATTACKS

USUAL = {"linf": 0.3, "l2": 4, "l1": 30, "l0": 60}
UNIVERSAL = ("universal", "generative-universal", "fast-feature-fool")
SHORTER = {"carlini-wagner": ":searches=3", "zoo": ":searches=1", "boundary": ":steps=2000"}
SHORTER["rays"] = ":steps=2000"
CASES = [
    (name, norm)
    for name in GENERAL_ATTACKS
    for norm in traits_of(name).norms
    if norm in USUAL and name not in (*UNIVERSAL, "surrogate") and not traits_of(name).renderer
]


@pytest.fixture
def job(published):
    return (
        published / "onnx_zoo" / "mnist-8.onnx",
        published / "mnist" / "t10k-images-idx3-ubyte.gz",
    )


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_it_breaks_most_digits(job, name, norm):
    text = name + SHORTER.get(name, "")
    assert deepwitness.attack(*job, USUAL[norm], norm=norm, attack=text, first=6).robust <= 2


def test_a_substitute_breaks_more_digits_than_as_many_random_tries(job):
    result = deepwitness.attack(
        *job, 0.3, attack="surrogate:rounds=1:steps=15", first=300, queries=16
    )
    session, rng = onnxruntime.InferenceSession(job[0]), np.random.default_rng(0)

    def label(digit):
        return session.run(None, {session.get_inputs()[0].name: digit[None, None]})[0].argmax()

    by_chance = 0
    for digit in load_data(job[1]).batch(0, 300).numpy().reshape(-1, 28, 28):
        tries = (digit + rng.choice(np.float32([-0.3, 0.3]), (16, 28, 28))).clip(0, 1)
        by_chance += set(map(label, tries)) != {label(digit)}
    assert len(result.breaks) > 1.25 * by_chance > 0


@pytest.mark.parametrize(
    "text",
    ["spatial-flow", *(f"rotate-translate:method={m}" for m in ("grid", "worst-of-k", "gradient"))],
)
def test_a_spatial_attack_breaks_digits_in_its_own_region(job, text):
    result = deepwitness.attack(*job, attack=text, first=12)
    assert result.robust <= 6
    assert deepwitness.replay(result.suite).problems == []


@pytest.mark.parametrize("name", UNIVERSAL)
def test_one_change_breaks_far_more_unseen_digits_than_noise(job, name):
    np.save("train.npy", load_data(job[1]).rows(np.arange(9000, 9200)))
    result = deepwitness.attack(*job, 0.3, attack=name, first=200, train="train.npy")
    (own,) = result.universal
    assert (own.unseen, own.broken) == (result.correct, len(result.breaks))
    assert own.broken > 3 * own.broken_by_noise


def test_fab_ends_as_near_as_its_other_implementations_where_scores_saturate(job, published):
    model = published / "vnncomp2021" / "mnistfc" / "mnist-net_256x2.onnx"
    result = deepwitness.attack(model, load_data(job[1]).batch(0, 31), 1, attack="fab")
    distances = sorted(entry.distance for entry in result.breaks)
    # adversarial-library and torchattacks both have a median of 0.033 on these digits.
    assert distances[15] < 0.037
