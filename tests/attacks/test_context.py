"""Every attack runs each point in the context of its own seed."""

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness.attacks import surrogate, traits_of
from deepwitness.core.batch import Batch
from deepwitness.models.loader import load_model
from tests import networks
from tests.attacks import jobs

SHORTER = {"steps": 12, "searches": 1, "rounds": 1, "epochs": 1, "samples": 4, "coordinates": 8}
LONGER = {"pdpgd": "pdpgd:steps=150", "sigma-zero": "sigma-zero:steps=60"}
SEEDS, TURNS = jobs.pictures(7), torch.tensor([1, 2, 3, 0, 3, 1, 2])


class Turning(nn.Module):
    """A linear classifier, whose classes are moved round by as many places as `turns` says."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(180, 8), nn.Linear(8, 4)
        self.requires_grad_(False)
        self.first.bias += 20  # The ReLUs are always active, and give the model some neurons.
        self.last.bias -= self(SEEDS, 0 * TURNS).mean(0)

    def forward(self, picture, turns):
        scores = self.last(self.first(picture.flatten(1)).relu())
        return scores.gather(1, (torch.arange(4) - turns.view(-1, 1)) % 4)


@pytest.fixture(scope="module")
def model():
    return load_model(Turning().eval(), networks.IMAGE, samples=Batch(SEEDS, {"turns": TURNS}))


@pytest.mark.parametrize("name", [name for name in jobs.GENERAL_ATTACKS if name != "surrogate"])
def test_renaming_each_seeds_classes_by_its_context_changes_no_failure(name, model, monkeypatch):
    monkeypatch.setattr(type(model), "batch_size", 5)
    attack, norm = LONGER.get(name) or jobs.shortened(name, **SHORTER), traits_of(name).norms[0]
    (plain, expected), (turned, found) = (
        jobs.run(
            attack,
            model,
            Batch(SEEDS, {"turns": turns}),
            norm,
            most_steps=150 if name in LONGER else 40,
        )
        for turns in (0 * TURNS, TURNS)
    )
    np.testing.assert_equal(turned.expected, (plain.expected + TURNS.numpy()) % 4)
    np.testing.assert_equal(turned.queries, plain.queries)
    assert any(len(failures.seeds) for failures in expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_equal(ours.seeds, theirs.seeds)
        torch.testing.assert_close(ours.points, theirs.points, rtol=0, atol=1.1 / 255)


@pytest.mark.parametrize(
    ("attack", "settings"),
    [("surrogate:rounds=2:steps=12", {}), ("pgd:steps=3:restarts=2", {"gradient_samples": 3})],
)
def test_each_query_has_the_context_of_the_nearest_seed(attack, settings, model, monkeypatch):
    monkeypatch.setattr(surrogate, "TRAINING_STEPS", 5)
    batches, scores = [], type(model).scores
    monkeypatch.setattr(type(model), "scores", lambda *a: batches.append(a[1]) or scores(*a))
    jobs.run(attack, model, Batch(SEEDS, {"turns": TURNS}), "linf", 0.05, **settings)
    queries = Batch.join(batches)
    nearest = torch.cdist(queries.inputs.detach().flatten(1), SEEDS.flatten(1)).argmin(1)
    assert len(queries) > 3 * len(SEEDS)
    assert torch.equal(queries.context["turns"], TURNS[nearest])


def test_the_default_attack_breaks_the_seeds_that_the_closed_form_says():
    module, radius = Turning().eval(), 4 / 255
    weights = module.last.weight @ module.first.weight
    flat, scores = SEEDS.flatten(1), module(SEEDS, 0 * TURNS)
    slopes = weights - weights[scores.argmax(1), None]
    room = torch.where(slopes > 0, 1 - flat[:, None], flat[:, None]).clamp(max=radius)
    breakable = ((slopes.abs() * room).sum(2) + scores > scores.amax(1, keepdim=True)).any(1)
    data = {"picture": SEEDS.numpy(), "turns": TURNS.numpy()}
    result = deepwitness.attack(module, data, radius, max_steps=60)
    assert 0 < breakable.sum() < len(SEEDS)
    assert sorted(own.row for own in result.breaks) == breakable.nonzero()[:, 0].tolist()
    assert result.unknown == 0
