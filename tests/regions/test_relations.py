"""The transformations against SciPy's, and runs in regions of them."""

import sqlite3

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.core.images import image_layout
from deepwitness.regions.relations import Relations
from deepwitness.regions.transformations import TRANSFORMATIONS
from deepwitness.suite.reader import Suite
from tests import networks
from tests.independent import exported

PICTURE = np.pad(np.random.default_rng(0).random((8, 12)), 8).astype(np.float32)
CENTRE = (np.array(PICTURE.shape) - 1) / 2


def transformed(picture, high=1.0, **amounts):
    """Each transformation at its limit."""
    seeds, valid = torch.tensor(picture)[None], (np.array(0.0), np.array(high))
    relations = Relations(amounts, (), image_layout(picture.shape), valid)
    return relations(seeds, torch.zeros(0), relations.limits[1][None])[0].numpy()


def affine(backwards):
    return ndimage.affine_transform(PICTURE, backwards, CENTRE - backwards @ CENTRE, order=1)


@pytest.mark.parametrize(
    ("amounts", "expected"),
    [
        ({"rotation": 20}, ndimage.rotate(PICTURE, 20, reshape=False, order=1)),
        ({"translation": 0.1}, ndimage.shift(PICTURE, 2.8, order=1)),
        ({"scale": 0.25}, affine(np.eye(2) / 1.25)),
        ({"shear": 0.3}, affine(np.array([[1, 0], [-0.3, 1]]))),
        ({"blur": 0.04}, ndimage.gaussian_filter(PICTURE, 1.12, truncate=6)),
        ({"brightness": 0.2}, (PICTURE + 0.2).clip(0, 1)),
        ({"contrast": 0.5}, (1.5 * PICTURE - 0.5 * PICTURE.mean()).clip(0, 1)),
        ({"mirror": 1}, PICTURE[:, ::-1]),
        ({"mirror": 1, "translation": 0.1}, ndimage.shift(PICTURE, 2.8, order=1)[:, ::-1]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_each_is_what_its_name_says_in_any_layout_and_range(amounts, expected):
    np.testing.assert_allclose(transformed(PICTURE, **amounts), expected, atol=1e-4)
    colour = transformed(np.repeat(255 * PICTURE[..., None], 3, axis=2), 255.0, **amounts)
    np.testing.assert_allclose(colour[..., 1] / 255, expected, atol=1e-4)


def test_fog_veils_everything_and_rain_streaks_a_twelfth():
    grey = np.full((96, 96), 0.2, dtype=np.float32)
    fog, rain = transformed(grey, fog=0.5), transformed(grey, rain=0.5)
    assert 0.2 < fog.min() < fog[-1].mean() < fog[0].mean() < fog.max() <= 0.6 + 1e-6
    assert np.unique(rain) == pytest.approx([0.2, 0.6])
    assert (rain > 0.3).mean() == pytest.approx(1 / 12, rel=0.25)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_tiny_amount_changes_next_to_nothing(name):
    relations = Relations({name: 0.1}, (), image_layout(PICTURE.shape), (np.array(0), np.array(1)))
    amounts = relations.limits[1][None] * (0 if name == "mirror" else 1e-5)
    made = relations(torch.tensor(PICTURE)[None], torch.zeros(0), amounts)
    np.testing.assert_allclose(made[0], PICTURE, atol=1e-4)


def test_a_limit_bounds_the_search_and_a_failure_names_only_what_it_takes():
    mean = networks.dense(([[1 / 64] * 64], [0]), ([[0], [1]], [0.62, 0]))
    module, seed = nn.Sequential(nn.Flatten(), *mean), torch.full((1, 1, 8, 8), 0.5)
    assert (
        deepwitness.test(module, seed, relations="brightness,rotation", max_steps=6).failures == 0
    )
    result = deepwitness.test(module, seed, relations="brightness=0.3,rotation,shear", max_steps=6)
    with Suite(result.suite) as suite:
        name, amount = suite.failures[0].details["change"].split()
    assert (name, float(amount)) == ("brightness", pytest.approx(0.122, abs=0.003))


def test_the_users_relation_composes_with_built_in_ones_and_stays_on_the_grid(small):
    def invert(x):
        return 1 - x

    result = deepwitness.test(*small, relations=["mirror", invert], max_steps=6)
    arrays = exported(result)
    assert result.tests > 8
    for x, seed in zip(*(np.round(255 * arrays[key]) for key in ("x", "seed_x")), strict=True):
        allowed = [own for plain in (seed, 255 - seed) for own in (plain, plain[..., ::-1])]
        assert any(np.array_equal(x, own) for own in allowed)
    assert deepwitness.replay(result.suite, relations=invert).problems == []
    assert "outside" in deepwitness.replay(result.suite, relations=np.sqrt).problems[0]


def test_a_relation_between_outputs_on_a_table():
    def double(x):
        return 2 * x

    def doubles(x, outputs, seed_x, seed_outputs):
        return np.abs(outputs - 2 * seed_outputs)[:, 0] < 1e-3

    options = {"relations": double, "holds": doubles, "tolerance": 1, "range": (0, 10)}
    for bias, failing in ((0, []), (0.5, [0, 1])):
        module = networks.dense(([[1, 2]], [0]), ([[1]], [bias]))
        result = deepwitness.test(module, [[1.0, 2], [3, 1]], max_steps=4, **options)
        assert result.failing_seeds == failing


def test_replay_notices_parameters_that_do_not_give_the_stored_input(small):
    result = deepwitness.test(*small, relations="all", max_steps=2)
    assert deepwitness.replay(result.suite).passed
    with sqlite3.connect(result.suite / "suite.db") as database:
        database.execute(
            "UPDATE cases SET details = json_set(details, '$.parameters[2]', -0.987) "
            "WHERE id = (SELECT max(id) FROM cases)"
        )
    database.close()
    assert "outside its region" in deepwitness.replay(result.suite).problems[0]


def test_a_random_relation_is_noted_and_its_suite_replays(small):
    rng = np.random.default_rng(0)

    def noisy(x):
        return (x + rng.normal(0, 0.1, x.shape)).clip(0, 1)

    result = deepwitness.test(*small, relations=noisy, max_steps=2)
    assert any("A relation is random" in note for note in result.notes)
    assert deepwitness.replay(result.suite, relations=noisy).problems == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"relations": "rotaton"}, "rotation"),
        ({"relations": "rotation=400"}, "at most 180"),
        ({"relations": "fog=0"}, "above 0"),
        ({"relations": "fog=thick"}, "limit of fog"),
        ({"relations": "fog", "eps": 0.1}, "Pass one of them"),
        ({"relations": "fog", "norm": "l2"}, "--norm is the norm of --eps"),
        ({"relations": "fog", "criterion": "lipschitz"}, "--eps"),
        ({"relations": lambda x: x[:, 0]}, "of the shape"),
        ({"relations": lambda x: x + np.inf}, "NaN or infinity"),
        ({"relations": lambda x, y, z: x}, r"must take \(inputs\)"),
        ({}, "--eps is missing"),
    ],
)
def test_what_cannot_work_is_refused_before_a_file_is_written(small, options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        deepwitness.test(*small, **options)
    assert not list(tmp_path.iterdir())


def test_a_relation_is_not_broken_by_clipping():
    def shift(x, amounts):
        return x + amounts[:, None]

    larger = networks.dense((np.eye(2), [0, 0]), (np.eye(2), [0.01, 0]))
    result = deepwitness.test(larger, [[0.3, 0.6]], relations=shift, max_steps=4)
    assert result.failures == 0
    assert any("left the range" in note for note in result.notes)


def test_rows_are_not_rotated():
    with pytest.raises(InputError, match="transforms pictures"):
        deepwitness.test(
            networks.dense(([[1, 2]], [0]), ([[1]], [0])), ([[0, 1]], [1]), relations="all"
        )
