"""What a device has stored replays on the CPU, although the two round differently."""

import copy

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness.core.region import Ball
from deepwitness.models.devices import Device
from tests import networks

pytestmark = pytest.mark.usefixtures("other_rounding")
PLACE = Device("auto").place
JOBS = [
    ("attack", {"eps": "40/255", "attack": "pgd:steps=3"}),
    ("attack", {"eps": 2, "norm": "l2", "attack": "pgd:steps=3"}),
    ("test", {"eps": "40/255", "max_steps": 2}),
    ("test", {"relations": "rotation,brightness", "max_steps": 3}),
    ("stress", {}),
]


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_levels_of_a_pixel_are_those_that_a_file_gives(norm):
    levels, seeds = np.arange(256, dtype=np.float32)[None] / 255, np.zeros(1, dtype=int)
    ball = Ball(torch.tensor(levels), 3 / 255, np.array(0.0), np.array(1.0), 255, norm=norm)
    ball = ball.to(PLACE)
    box = ball.box(seeds)
    for points in (box.lower, box.upper, box.project(ball.centres + 1e-5)):
        assert np.isin(points.cpu().numpy(), levels).all()
    assert ball.contains(ball.centres, seeds).all()


@pytest.mark.parametrize(("command", "options"), JOBS)
def test_failures_in_pictures_of_8_bits_replay(command, options):
    module, pictures = networks.build("dense"), torch.randint(256, (4, *networks.IMAGE)).byte()
    module[-1].bias -= module(pictures / 255).mean(0)
    result = getattr(deepwitness, command)(module, pictures.numpy(), device="auto", **options)
    replayed = deepwitness.replay(result.suite, model=module)
    assert result.failures
    assert replayed.passed, replayed.problems


def test_a_module_and_data_that_are_on_the_device_already_get_the_cpus_proofs():
    module, seeds = networks.build("dense"), torch.rand(3, *networks.IMAGE)
    expected = deepwitness.verify(module, seeds, 1e-4)
    result = deepwitness.verify(copy.deepcopy(module).to(PLACE), seeds.to(PLACE), 1e-4)
    assert result.proved == expected.proved > 0
    assert deepwitness.replay(result.suite, model=module).passed
