"""Images and loaders, through the commands."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import deepwitness
from deepwitness import InputError
from tests import networks


def classifier(channels):
    """Says 1 for a bright picture."""
    module = nn.Sequential(
        *(nn.Conv2d(channels, 2, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    )
    module[0].weight.data = torch.tensor([-1.0, 1]).reshape(2, 1, 1, 1).repeat(1, channels, 3, 3)
    module[0].bias.data = torch.tensor([9.0 * channels, 0])
    return module.eval()


@pytest.fixture
def folder():
    forms = [("L", (8, 6)), ("RGBA", (20, 9)), ("P", (8, 6)), ("RGB", (5, 5))]
    for name, value in (("a_dark", 100), ("b_bright", 160)):
        Path("pictures", name).mkdir(parents=True)
        for index, (mode, size) in enumerate(forms):
            Image.new("L", size, value).convert(mode).save(f"pictures/{name}/{index}.png")
    return "pictures"


@pytest.mark.parametrize("channels", [1, 3])
def test_mixed_pictures_take_the_size_and_channels_that_the_model_declares(folder, channels):
    model = networks.to_onnx(classifier(channels), "m.onnx", (channels, 6, 8))
    result = deepwitness.test(model, folder, "40/255", max_steps=4)
    assert (result.correct, result.failing_seeds) == (8, list(range(8)))
    assert "a_dark/0.png" in result.report.read_text()


@pytest.mark.parametrize("channels", [1, 3])
def test_a_module_that_declares_nothing_needs_a_size_for_mixed_pictures(folder, channels):
    with pytest.raises(InputError, match="--size HEIGHT WIDTH"):
        deepwitness.inspect(classifier(channels), folder)
    result = deepwitness.inspect(classifier(channels), folder, size=(7, 5))
    assert (result.correct, result.input_shape) == (8, [channels, 7, 5])


def test_a_data_set_and_its_loader_equal_their_arrays():
    module, x = networks.build("pooled"), torch.rand(21, *networks.IMAGE)
    data = TensorDataset(x, y := torch.randint(4, (21,)))
    forms = (x, y), data, DataLoader(data, batch_size=4), DataLoader(data, 5, shuffle=True)
    results = [deepwitness.cover(module, form) for form in forms]
    assert {(r.correct, r.criteria["nc"].covered) for r in results} == {
        (int((module(x).argmax(1) == y).sum()), results[0].criteria["nc"].covered)
    }


def test_cover_does_not_hold_its_data():
    np.lib.format.open_memmap("big.npy", "w+", np.float32, (40_000, 2000)).flush()
    module = nn.Sequential(nn.Linear(2000, 4), nn.ReLU(), nn.Linear(4, 2))
    tracemalloc.start()
    try:
        assert deepwitness.cover(module, "big.npy").inputs == 40_000
        assert tracemalloc.get_traced_memory()[1] < Path("big.npy").stat().st_size / 4
    finally:
        tracemalloc.stop()
