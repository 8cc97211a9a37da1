"""Patches, against the closed form of a linear model and against naive loops over the places."""

import json
import sqlite3
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks
from tests.independent import exported

HEIGHT, WIDTH, CLASSES = 9, 8, 12
LAYOUTS = {"first": (3, HEIGHT, WIDTH), "last": (HEIGHT, WIDTH, 3), "grey": (1, HEIGHT, WIDTH)}


def linear(shape, classes=CLASSES, count=16):
    """Return a linear classifier, and pictures of which some are far from its boundaries."""
    rng = np.random.default_rng(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), classes)).requires_grad_(False)
    weight = rng.normal(size=module[1].weight.shape)
    module[1].weight[:], module[1].bias[:] = torch.tensor(weight), torch.tensor(-weight.sum(1) / 2)
    typical = np.sign(weight[np.arange(count) % classes]) * np.linspace(0, 0.3, count)[:, None]
    pictures = 0.5 + typical + rng.uniform(-0.2, 0.2, typical.shape)
    return module.eval(), (255 * pictures).round().astype(np.uint8).reshape(count, *shape)


def as_maps(values):
    return np.moveaxis(values, -1, -3) if values.shape[-1] == 3 else values


def breakable(module, pictures, height, width):
    """Return the rows for which some place and class has a best content that wins."""
    weight, bias = (part.double().numpy() for part in module[1].parameters())
    rows = []
    for row, seed in enumerate(pictures / 255):
        scores = weight @ seed.ravel() + bias
        slopes = (weight - weight[scores.argmax()]).reshape(-1, *seed.shape)
        gains = as_maps(np.maximum(slopes * (1 - seed), -slopes * seed)).sum(1)
        places = product(range(HEIGHT - height + 1), range(WIDTH - width + 1))
        sums = [gains[:, y : y + height, x : x + width].sum((1, 2)) for y, x in places]
        if (np.max(sums, 0) + scores - scores.max()).max() > 0:
            rows.append(row)
    return rows


def extents(result):
    """Return the height and width of the change in each generated test, which is on the grid."""
    arrays = exported(result)
    assert np.array_equal((arrays["x"] * 255).round() / np.float32(255), arrays["x"])
    changed = as_maps(arrays["x"] != arrays["seed_x"]).any(1)
    return np.array([np.ptp(np.nonzero(mask), axis=1) + 1 for mask in changed if mask.any()])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_exactly_the_seeds_that_can_be_broken_are_broken(layout):
    module, pictures = linear(LAYOUTS[layout])
    result = deepwitness.attack(module, pictures, patch=(2, 3), queries=140)
    expected = breakable(module, pictures, 2, 3)
    assert 2 < len(expected) < len(pictures) - 2
    assert [nearest.row for nearest in result.breaks] == expected
    assert (result.radius, result.unattacked, result.unknown, result.proved) == (3, 0, 0, 0)
    assert (extents(result) <= [2, 3]).all()
    assert deepwitness.replay(result.suite, model=module).problems == []


def test_the_curve_runs_over_smaller_patches():
    module, pictures = linear(LAYOUTS["first"], classes=2)
    result = deepwitness.attack(module, pictures, patch=(4, 4), queries=40)
    unbroken = [len(pictures) - len(breakable(module, pictures, side, side)) for side in range(5)]
    assert len(set(unbroken)) > 3
    assert result.curve == [[side, count] for side, count in enumerate(unbroken)]


def test_verify_decides_every_seed_of_a_linear_model():
    module, pictures = linear(LAYOUTS["last"])
    result = deepwitness.verify(module, pictures, patch=(3, 2), max_steps=1000)
    broken = breakable(module, pictures, 3, 2)
    assert result.verdicts == ["falsified" if row in broken else "proved" for row in range(16)]
    assert deepwitness.replay(result.suite, model=module).problems == []


@pytest.mark.parametrize(("bias", "verdict"), [(-1.1, "proved"), (-0.5, "falsified")])
def test_a_place_that_intervals_leave_open_is_decided_by_branching(bias, verdict):
    """The last pixel moves the rival's score by relu(2x - 1) + relu(1 - 2x), which is at most 1."""
    first = np.zeros((2, 9))
    first[:, -1] = 2, -2
    body = networks.dense((first, [-1, 1]), ([[0, 0], [1, 1]], [0, bias]))
    module, picture = nn.Sequential(nn.Flatten(), body), np.full((1, 1, 3, 3), 0.5, np.float32)
    result = deepwitness.verify(module, picture, patch=(1, 1), range=(0, 1), max_steps=200)
    assert result.verdicts == [verdict]
    assert deepwitness.replay(result.suite, model=module).problems == []


def test_a_target_is_reached_and_a_black_box_is_broken():
    module, pictures = linear(LAYOUTS["first"], classes=3, count=6)
    arrays = exported(deepwitness.attack(module, pictures, patch=(4, 4), target=2, queries=60))
    assert set(module(torch.tensor(arrays["x"][arrays["failed"]])).argmax(1).tolist()) == {2}

    def scores(batch):
        return module(torch.tensor(batch)).numpy()

    result = deepwitness.attack(scores, pictures, patch=(3, 3), queries=300)
    assert [nearest.row for nearest in result.breaks] == breakable(module, pictures, 3, 3)
    assert {nearest.attack for nearest in result.breaks} == {"patch-search"}
    assert max(nearest.queries for nearest in result.breaks) <= 300
    assert (extents(result) <= 3).all()


def test_tests_raise_coverage_within_one_rectangle_and_resume(small):
    result = deepwitness.test(*small, patch=(3, 2), max_steps=10, out="out")
    assert result.criteria["nc"].covered > deepwitness.cover(*small).criteria["nc"].covered
    assert (extents(result) <= [3, 2]).all()
    with pytest.raises(InputError, match="--patch"):
        deepwitness.test(*small, patch=(2, 3), max_steps=2, out="out", resume=True)
    larger = deepwitness.test(*small, patch=(6, 4), max_steps=2, out="out", resume=True)
    assert larger.radius == 6
    assert deepwitness.replay("out").problems == []


def test_a_combined_suite_claims_no_proof_for_a_patch_that_is_turned():
    module, pictures = linear(LAYOUTS["first"])
    options = {"model": module, "data": pictures[-2:]}
    wide = deepwitness.test(**options, patch=(1, 2), max_steps=1)
    tall = deepwitness.test(**options, patch=(2, 1), max_steps=200)
    assert (wide.robust_seeds, tall.robust_seeds) == ([], [0, 1])
    both = deepwitness.combine([wide.suite, tall.suite], model=module, out="both")
    assert "No input is proved robust" in Path(both.report).read_text()


def test_replay_finds_a_test_that_does_not_fit_the_patch():
    module, pictures = linear(LAYOUTS["first"], count=4)
    result = deepwitness.attack(module, pictures, patch=(2, 3), attack="patch:places=1:steps=1")
    with sqlite3.connect(Path(result.suite) / "suite.db") as database:
        (description,) = database.execute("SELECT description FROM regions").fetchone()
        turned = json.dumps(json.loads(description) | {"proportions": [3, 2]})
        database.execute("UPDATE regions SET description = ?", [turned])
    database.close()
    problems = deepwitness.replay(result.suite, model=module).problems
    assert any("lies outside its region" in problem for problem in problems)


def test_the_command_line_takes_a_patch_in_place_of_the_projects_radius(small, cli):
    Path("pyproject.toml").write_text('[tool.deepwitness]\neps = 0.1\nnorm = "l2"\nmax-steps = 3\n')
    code, output, errors = cli("attack", *small, "--patch", 2, 4, "--out", "out")
    assert code == 0, errors
    assert "one patch of 2x4 pixels" in " ".join(output.split())
    assert "against patch size" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("attack", {"eps": 0.1}, "--eps and --patch each say"),
        ("attack", {"norm": "l2"}, "--patch has none"),
        ("attack", {"patch": (0, 2)}, "each side of --patch must be a whole number from 1"),
        ("attack", {"patch": 3}, "takes a height and a width"),
        ("attack", {"patch": (2, 10)}, "10 pixels high and 9 wide"),
        ("attack", {"attack": "pgd"}, "one rectangle.*\n.*here: auto, patch, patch-search"),
        ("attack", {"attack": "patch", "patch": None}, "patch needs --patch"),
        ("attack", {"attack": "patch", "patch": None, "eps": 0.1}, "needs --patch"),
        ("attack", {"criterion": "lipschitz"}, "in the norm of --eps"),
        ("test", {"relations": "all", "max_steps": 1}, "each say which inputs"),
        ("test", {"latent": 1}, "each say which inputs"),
        ("verify", {"mode": "lipschitz"}, "has no use for --patch"),
    ],
)
def test_what_cannot_work_is_refused_before_a_file_is_written(command, options, message, small):
    with pytest.raises(InputError, match=message):
        getattr(deepwitness, command)(*small, **{"patch": (2, 2)} | options)
    assert not list(Path().iterdir())


def test_rows_of_numbers_are_refused():
    with pytest.raises(InputError, match="holds no pictures"):
        deepwitness.attack(nn.Linear(5, 2), torch.rand(4, 5), patch=(1, 1))
