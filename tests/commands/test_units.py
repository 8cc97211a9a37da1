"""A radius in percent is a share of each feature's or channel's own range."""

import numpy as np
import pandas
import pytest
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.core.radius import Radius
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.data.tables.constraints import Constraints
from deepwitness.preparation.balls import ball_around
from tests import networks


def reach(data, eps, relative=True, **options):
    """Return the farthest that each value of any input can move."""
    ball = ball_around(load_data(data, Reading(**options)), Radius(eps, relative))[0]
    box = ball.box(np.arange(len(ball.centres)))
    return (box.upper - ball.centres).maximum(ball.centres - box.lower).numpy().max(0)


def weather(steps=6):
    """Series of (steps, 3): pressure, humidity and rain."""
    x = np.random.default_rng(0).uniform([990, 0.2, 0], [1030, 0.8, 50], (20, steps, 3))
    return x, np.ptp(x, axis=(0, 1))


@pytest.mark.parametrize("form", [np.asarray, pandas.DataFrame])
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_share_of_a_column_does_not_depend_on_its_unit(form, scale):
    x = np.random.default_rng(0).uniform([0.01, 0.1], [0.05, 0.9], (20, 2)) * scale
    assert reach(form(x), 0.05) == pytest.approx(0.05 * np.ptp(x, axis=0), rel=1e-4)


def test_a_stated_range_a_plain_radius_and_pictures_keep_the_whole_range():
    rng = np.random.default_rng(0)
    rows = rng.uniform(0.4, 0.6, (5, 3))
    assert reach(rows, 0.1, range=(0, 1)) == pytest.approx(0.1, rel=1e-4)
    assert reach(rows, 0.3, relative=False) == pytest.approx(0.3, rel=1e-4)
    for shape in ((256,), (8, 8), (16, 20), (1, 4, 4)):
        assert reach(rng.uniform(0.4, 0.6, (5, *shape)), 0.1) == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("steps", [2, 3, 40])
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("stated", [None, (0, 1100)])
def test_each_channel_of_a_series_has_its_own_range(steps, channels_first, stated):
    x, widths = weather(steps)
    found = reach(x.swapaxes(1, 2) if channels_first else x, 0.01, range=stated)
    assert (found.T if channels_first else found) == pytest.approx(
        np.tile(0.01 * widths, (steps, 1)), rel=1e-3
    )


@pytest.mark.parametrize("stated", [None, (0, 1100)])
def test_limits_and_frozen_name_channels(stated):
    x, widths = weather()
    wanted = Constraints(frozen=["0"], limits={"1": (0, 1)})
    found = reach(x, 0.1, constraints=wanted, range=stated)
    assert found == pytest.approx(np.tile([0, 0.1, 0.1 * widths[2]], (6, 1)), rel=1e-3)
    with pytest.raises(InputError, match="channel for --frozen"):
        reach(x, 0.1, constraints=Constraints(frozen=["3"]))


@pytest.mark.parametrize("command", ["attack", "verify"])
def test_a_series_is_robust_exactly_where_its_channels_cannot_reach_the_boundary(command):
    x, widths = weather()
    last = np.zeros((6, 3))
    last[-1] = 0.01, 1, 0
    network = networks.dense((np.stack([np.zeros(18), last.ravel()]), [10.6, 0]))
    margins = np.abs((x * last).sum((1, 2)) - 10.6)
    result = getattr(deepwitness, command)(flattening(network), x, "20%", frozen=0)
    robust = result.robust if command == "attack" else result.proved
    assert 0 < robust == (margins > 0.2 * widths[1]).sum() < 20
    assert deepwitness.replay(result.suite, model=flattening(network)).passed


def flattening(network):
    return nn.Sequential(nn.Flatten(), network).eval()


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("eps", [8 / 255, 0.03, 128 / 255])
def test_a_radius_for_scaled_pixels_is_refused_on_raw_ones(dtype, eps):
    pixels = np.random.default_rng(0).integers(256, size=(4, 1, 4, 4)).astype(dtype)
    with pytest.raises(InputError, match=f"Pass --eps {eps * 255:.4g} for pixels from 0 to 255"):
        reach(pixels, eps, relative=False, range=(0, 255))
    assert reach(pixels, 8, relative=False, range=(0, 255)) == pytest.approx(8)
