"""The default generator and its baselines on ONNX files, and how well the default searches."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import pandas
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import deepwitness
from deepwitness.attacks.parts.trial import Trial
from deepwitness.engine.judge import Judge
from deepwitness.generators.parts.bin_packing import pack
from deepwitness.graph.fields import receptive_field
from deepwitness.models.loader import load_model
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.suite.reader import Suite
from tests import networks
from tests.independent import check_export


@pytest.mark.parametrize("generator", ["auto", "concolic-lp", "random"])
@pytest.mark.parametrize("name", ["dense", "padded pool", "residual"])
@pytest.mark.parametrize("eight_bit", [False, True])
def test_proposals_stay_inside_and_a_seeded_run_repeats(generator, name, eight_bit, monkeypatch):
    model = networks.to_onnx(networks.build(name), "m.onnx")
    data = np.random.default_rng(0).integers(256, size=(2, *networks.IMAGE), dtype=np.uint8)
    data[1] = 0
    judge = Judge.judge

    def checking(self, proposal):
        seeds = self._search.corpus.seed_of[proposal.parents]
        assert self._search.region.contains(proposal.points, seeds).all()
        return judge(self, proposal)

    monkeypatch.setattr(Judge, "judge", checking)
    runs = []
    for _ in range(2):
        options = {"generator": generator, "max_steps": 16, "random_seed": 3}
        result = deepwitness.test(model, data if eight_bit else data / 255, 0.2, **options)
        deepwitness.export(result.suite, "e.npz", criterion="nc")
        runs.append(check_export(model, "e.npz", result, 0.2))
    (arrays, neurons), (again, _) = runs
    np.testing.assert_equal(arrays, again)
    assert result.tests > 2
    if eight_bit:
        assert np.array_equal((arrays["x"] * 255).round() / np.float32(255), arrays["x"])
    # Each generated test fails, or covers something that no test before it does.
    active = np.logical_or.accumulate(neurons > 0).sum(1)
    assert ((np.diff(active) > 0) | arrays["failed"][1:])[1:].all()
    assert deepwitness.replay(result.suite).problems == []


def test_another_random_seed_gives_other_tests(small):
    results = [deepwitness.test(*small, 0.1, max_steps=5, random_seed=n) for n in (1, 2)]
    files = [deepwitness.export(result.suite, f"{result.suite}.npz").file for result in results]
    assert files[0].read_bytes() != files[1].read_bytes()


def needle_network(size):
    """A second-layer neuron fires only if nearly all of its 36 pixels are at the right end."""
    first, second = nn.Conv2d(1, 2, 1), nn.Conv2d(2, 3, 6)
    signs = torch.randint(2, (3, 1, 6, 6)).float()
    first.load_state_dict(
        {"weight": torch.tensor([1.0, -1]).reshape(2, 1, 1, 1), "bias": torch.tensor([-0.5, 0.5])}
    )
    second.load_state_dict(
        {"weight": torch.cat([signs, 1 - signs], dim=1), "bias": torch.full((3,), -36 * 0.2 * 0.97)}
    )
    return nn.Sequential(
        first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(3 * (size - 5) ** 2, 2)
    ).eval()


@pytest.mark.parametrize("methods", [{"tiles"}, {"windows", "packed-paths"}])
def test_the_ladder_covers_what_sampling_cannot(methods, monkeypatch):
    if "tiles" not in methods:
        monkeypatch.setattr("deepwitness.generators.auto.can_tile", lambda setting: False)
    model, seed = needle_network(20), torch.full((1, 1, 20, 20), 0.5)
    sampled = deepwitness.test(model, seed, 0.2, generator="random", max_steps=30)
    assert sampled.criteria["nc"].layers["relu2"].covered == 0
    result = deepwitness.test(model, seed, 0.2, max_steps=60, until="coverage=100")
    assert (result.criteria["nc"].open, result.stop_reason) == (0, "until")
    with Suite(result.suite) as suite:
        assert methods <= {case.generator for case in suite.cases.values()}


def test_the_failure_search_finds_a_corner_that_sampling_misses():
    # Class 1 wins only if the 60 features together rise by 95 % of what the radius allows.
    model = networks.dense(([[1] * 60], [0]), ([[0], [1]], [30 + 60 * 0.1 * 0.95, 0]))
    result = deepwitness.test(model, torch.full((1, 60), 0.5), 0.1)
    assert (result.failures, result.failing_seeds, result.stop_reason) == (1, [0], "complete")


def test_packed_windows_do_not_overlap_and_share_inputs():
    model = load_model(networks.build("padded"), networks.IMAGE)
    field, rng = receptive_field(model.graph, model.sites[0].node), np.random.default_rng(0)
    _, positions = field.locate(rng.integers(model.layers[0].size, size=200))
    groups = rng.integers(2, size=200)
    placed, (features, inside) = pack(field, positions, groups), field.features(positions)
    assert placed.max() < 50
    for index in np.unique(placed):
        used = features[placed == index][inside[placed == index]]
        assert len(used) == len(used.unique())
        assert len(set(groups[placed == index])) == 1


def test_a_transformer_is_covered_further_than_by_sampling():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    layer.linear1.bias.data -= 0.8
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(48, 2)).eval()
    seed, options = torch.rand(1, 6, 8), {"max_steps": 8, "task": "classification"}
    searched, sampled = (
        deepwitness.test(model, seed, 0.2, generator=name, **options).criteria["nc"].covered
        for name in ("auto", "random")
    )
    assert searched > sampled


def test_an_attack_goes_on_until_the_original_fails_too(monkeypatch):
    # The search sees class 1 win at a mean of 0.51. The original needs 0.595 in every feature.
    model = networks.dense(([[1] * 12], [0]), ([[0], [1]], [12 * 0.51, 0]))
    predict = LoadedModel.predict

    def stricter(self, batch):
        answers = (batch.inputs.amin(1) > 0.595).long().numpy()
        return replace(predict(self, batch), answers=answers)

    monkeypatch.setattr(LoadedModel, "predict", stricter)
    monkeypatch.setattr("deepwitness.attacks.annealed_pgd.FIRST_STEP", 0.15)
    result = deepwitness.test(model, torch.full((1, 12), 0.5), 0.1, max_steps=2)
    assert result.failing_seeds == [0]


def test_a_seed_is_unknown_if_ctrl_c_keeps_its_failure_from_the_judge(monkeypatch):
    model = networks.dense(([[1] * 4], [0]), ([[0], [1]], [2.04, 0]))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trial, "_record_failures", interrupt)
    with suppress(KeyboardInterrupt):
        deepwitness.test(model, torch.full((1, 4), 0.5), 0.1, out="out")
    with Suite("out") as suite:
        assert (suite.failures, suite.findings["set_aside"]) == ([], [0])


def test_the_search_without_gradients_reaches_the_last_of_several_categories():
    # One of the 216 combinations has the other label, and nothing leads towards it.
    rows = pandas.DataFrame(product("abcdef", repeat=3), columns=["u", "v", "w"])
    labels = (rows == "f").all(axis=1).astype(int).to_numpy()
    model = make_pipeline(OneHotEncoder(), DecisionTreeClassifier()).fit(rows, labels)
    result = deepwitness.test(model, (rows[:20], labels[:20]), 1, train=rows, max_steps=1)
    assert len(result.failing_seeds) >= 6  # 200 fair draws break 12 of 20 on average.
