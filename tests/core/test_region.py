import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepwitness.core.region import Ball, _round_up

UNIT = np.array(0.0), np.array(1.0)
FIRST = np.array([0])


@given(st.floats(0, 2), st.integers(0, 99), st.sampled_from([None, 255]))
def test_projections_and_samples_lie_in_the_ball_the_range_and_the_grid(radius, seed, levels):
    rng = np.random.default_rng(seed)
    centres = torch.tensor(rng.choice([0, 1, 77, 128, 254, 255], (5, 7))) / 255
    ball, seeds = Ball(centres, radius, *UNIT, levels), np.arange(5)
    anywhere = torch.tensor(rng.normal(0.5, 1, (5, 7))).float()
    for points in (ball.project(anywhere, seeds), ball.sample(seeds, rng), centres):
        assert ball.contains(points, seeds).all()
        assert (points.double() - centres).abs().max() <= radius + (1e-6 if levels else 0)
        assert 0 <= points.min() <= points.max() <= 1
        if levels:
            pixels = (points.numpy() * 255).round().astype(np.uint8)
            assert np.array_equal(pixels.astype(np.float32) / 255, points)


@pytest.mark.parametrize(("radius", "steps"), [(0.3, 76), (8 / 255, 8), (0.0313725, 8), (0.031, 7)])
def test_the_radius_shrinks_to_the_grid(radius, steps):
    box = Ball(torch.zeros(1, 1), radius, *UNIT, 255).box(FIRST)
    assert (box.lower.item(), box.upper.item()) == (0, np.float32(steps) / 255)


def test_a_continuous_box_holds_every_float_within_the_radius():
    centres = torch.rand(1, 500)
    box = Ball(centres, 0.1, np.array(-9.0), np.array(9.0)).box(FIRST)
    for side, outward in ((box.lower, -9.0), (box.upper, 9.0)):
        assert ((side.nextafter(torch.tensor(outward)).double() - centres).abs() > 0.1).all()


@pytest.mark.parametrize("value", [0.61, -0.01, 0.5001, np.nan])
def test_points_beyond_the_radius_or_off_the_grid_are_outside(value):
    ball = Ball(torch.tensor([[128 / 255]]), 0.1, *UNIT, 255)
    assert not ball.contains(torch.tensor([[value]]), FIRST).any()


@pytest.mark.parametrize(("levels", "low", "high"), [(255, 0, 1), (1, 0, 255), (255, -0.503, 1.9)])
@pytest.mark.parametrize("steps", [0, 1, 2.5, 38, 1e9, np.inf])
def test_the_sides_on_a_grid_are_those_of_whole_numbers(levels, low, high, steps):
    first, last = np.ceil(low * levels), np.floor(high * levels)
    grid = torch.arange(first, last + 1, dtype=torch.float64)[None]
    ball = Ball(grid.float() / levels, steps / levels, np.array(low), np.array(high), levels)
    box, reach = ball.box(FIRST), np.floor(steps)
    assert torch.equal(box.lower, (grid - reach).clamp(min=first).float() / levels)
    assert torch.equal(box.upper, (grid + reach).clamp(max=last).float() / levels)


def test_a_side_is_rounded_up_to_the_next_float32_of_either_sign():
    sizes = np.array([0, 1e-50, 1e-40, 0.1, 0.3, 0.5, 1 - 1e-12, 1 + 1e-12, 1e39, np.inf])
    values = np.concatenate([sizes, -sizes])
    rounded = _round_up(torch.from_numpy(values)).numpy()
    with np.errstate(over="ignore"):
        below = np.nextafter(rounded, np.float32(-np.inf))
    assert rounded.dtype == np.float32
    assert (rounded >= values).all()
    assert (below < values)[:-1].all()
