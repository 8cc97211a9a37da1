"""Each generator makes the CPU's tests on a device, and brings little of them back to the host."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.generators import GENERATORS
from deepwitness.suite.reader import Suite
from deepwitness.validity import FILTERS
from tests.generators.test_contract import LINEAR_PROGRAMS, specified
from tests.generators.test_tiles import RADIUS, SIZE, needle

SHAPE, BATCH = (1, 20, 20), 8
FEATURES = 400
SEARCHING = "generators.", "regions.", "validity.", "core.frontier", "core.generator", "core.region"
"""The modules whose copies are counted here."""


def network():
    """A network whose neurons and classes all change among random inputs."""
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 5, 5), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5), nn.ReLU()
    module = nn.Sequential(*layers, nn.Linear(5, 3)).requires_grad_(False).eval()
    inputs = torch.rand(64, *SHAPE)
    for place in (0, 3, 5):
        module[place].bias -= module[: place + 1](inputs).transpose(0, 1).flatten(1).mean(1)
    return module


@pytest.fixture
def on_both(copied, monkeypatch):
    """Runs a search on both devices, and returns how many values it copied to the host."""
    monkeypatch.setattr("deepwitness.models.views.graph_model.batch_size_for", lambda *_: BATCH)

    def run(model=None, seeds=None, made_by=None, **options):
        model, suites = model or network(), []
        seeds = torch.rand(2, *SHAPE) if seeds is None else seeds
        for device in ("cpu", "auto"):
            result = deepwitness.test(model, seeds, device=device, **options)
            with Suite(result.suite) as suite:
                cases = [(c.seed, c.generator, c.verdict) for c in suite.cases.values()]
                suites.append((cases, result.criteria, suite.inputs(suite.cases)))
        assert suites[0][:2] == suites[1][:2]
        np.testing.assert_allclose(suites[0][2], suites[1][2], atol=1e-5)
        assert result.tests > len(seeds)
        assert made_by is None or made_by in {generator for _, generator, _ in cases}
        return sum(count for place, count in copied.items() if place.startswith(SEARCHING))

    return run


@pytest.mark.parametrize("generator", GENERATORS.names())
def test_a_generator_copies_less_than_one_input(on_both, generator):
    options = {"generator": specified(generator), "eps": 0.3}
    if generator == "deepcheck":
        options |= {"eps": 2, "norm": "l0"}
    if generator == "deepxplore":
        options["against"] = network()
        options["against"][5].bias[0] += 0.01
    # An LP takes its start and the two sides of its box to the host. DeepCheck stores a picture.
    inputs = BATCH if generator in (*LINEAR_PROGRAMS, "deepcheck") else 1
    if generator == "same-path":  # Each seed has an LP for each of its two wrong classes.
        inputs = 2 * 2 * 3 + 1
    steps = {"auto": 3, "deepcheck": 3, "concolic-lp": 2}.get(generator, 1)
    assert on_both(**options, max_steps=steps) < inputs * FEATURES


@pytest.mark.parametrize("criterion", ["ssc", "ncc"])
def test_pivots_and_conjunctions_copy_less_than_one_batch_of_inputs(on_both, criterion):
    copies = on_both(generator="concolic", criterion=criterion, eps=0.3, max_steps=1)
    assert copies < BATCH * FEATURES


@pytest.mark.parametrize(
    "region",
    [
        {"eps": 20, "norm": "l0"},
        {"relations": "all", "generator": "deepcon:steps=1"},
        {"latent": 1, "decoder": nn.Linear(3, FEATURES), "generator": "deepcon:steps=1"},
    ],
    ids=lambda region: "-".join(region),
)
def test_a_region_copies_less_than_one_batch_of_inputs(on_both, region):
    assert on_both(**region, max_steps=1) < BATCH * FEATURES


@pytest.mark.parametrize("name", FILTERS.names())
def test_a_filter_copies_less_than_one_batch_of_inputs(on_both, name, monkeypatch):
    monkeypatch.setattr("deepwitness.validity.vae.STEPS", 2)
    options = {"validity": name, "train": torch.rand(50, *SHAPE), "generator": "random"}
    assert on_both(eps=0.3, max_steps=1, **options) < BATCH * FEATURES


def test_tours_find_the_same_further_classes(on_both, monkeypatch):
    monkeypatch.setattr("deepwitness.generators.auto.attack_each_rival", lambda search: iter(()))
    copies = on_both(eps=0.3, max_steps=8, made_by="tour")
    assert copies < BATCH * FEATURES


def test_tiles_cover_the_same_neurons(on_both):
    seed = torch.full((1, 2, SIZE, SIZE), 0.5)
    copies = on_both(needle(stride=1), seed, eps=RADIUS, max_steps=4, made_by="tiles")
    assert copies < seed.numel()


def test_a_search_goes_on_from_tests_that_were_spilled_to_disk(on_both, monkeypatch, copied):
    monkeypatch.setattr("deepwitness.core.lazy_inputs.IN_MEMORY_VALUES", 0)
    on_both(generator="random", criterion="tknp", eps=0.3, max_steps=4)
    assert copied["core.point_store:_spill"]


def test_a_scene_is_learned_and_judged_as_on_the_cpu(on_both, monkeypatch):
    monkeypatch.setattr("deepwitness.regions.unit.STEPS", 2)
    pictures = torch.rand(50, *SHAPE)
    on_both(
        None, pictures[:10], scene=pictures**4, train=pictures, validity="deeproad", max_steps=1
    )


def test_conditions_are_searched_as_on_the_cpu(on_both):
    on_both(conditions="underexposure", max_steps=3)


def test_texts_are_edited_as_on_the_cpu(on_both):
    def sentiment(texts):
        return np.array([[2, 5 * text.count("great")] for text in texts])

    on_both(sentiment, ["a great film", "a dull film"], eps=1, max_steps=3)
