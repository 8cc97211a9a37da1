"""A model that takes blue first, which tells red pictures from blue ones."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import deepwitness
from deepwitness import InputError
from tests import networks

RED, BLUE = (160, 20, 100), (100, 20, 160)
OPTIONS = {"channels": "bgr", "classes": "blue,red"}


def network(rows):
    """The scores are the means of the channels in `rows`."""
    layer = nn.Linear(3, 2, bias=False)
    layer.weight.data = torch.eye(3)[rows]
    return nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer).eval()


@pytest.fixture
def model():
    for name, colour in {"red": RED, "blue": BLUE}.items():
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(f"photos/{name}/0.png")
    return networks.to_onnx(network([0, 2]), Path("model.onnx"), (3, 8, 8))


def test_the_mean_is_in_the_models_order(model):
    assert deepwitness.inspect(model, "photos", classes="blue,red").correct == 0
    assert deepwitness.inspect(model, "photos", **OPTIONS).correct == 2
    options = {"channels": "bgr", "mean": (0.1, 0, 0.3), "std": (0.5, 1, 0.25), "tolerance": 1}
    result = deepwitness.cover(model, "photos/red/0.png", **options)
    with np.load(deepwitness.export(result.suite, "cases.npz").file) as cases:
        expected = (RED[2] / 255 - 0.1) / 0.5, (RED[0] / 255 - 0.3) / 0.25
        np.testing.assert_allclose(cases["y"][0], expected, atol=1e-5)


def test_reports_and_exports_have_the_true_colours_and_still_fail(model):
    result = deepwitness.attack(model, "photos", "40/255", attack="pgd", out="run", **OPTIONS)
    assert (result.correct, result.robust) == (2, 0)
    assert deepwitness.replay(result.suite).passed

    deepwitness.export(result.suite, "pictures")
    for seed_file in Path("pictures").glob("*-seed.png"):
        with Image.open(seed_file) as seed, Image.open(str(seed_file)[:-8] + "test.png") as test:
            before, after = (np.mean(picture, (0, 1)) for picture in (seed, test))
        assert (before[0] > before[2]) != (after[0] > after[2])
    rows = Path("pictures/failures.csv").read_text("utf-8-sig").splitlines()[1:]
    case = next(row.split(",")[0] for row in rows if row.split(",")[2] == "red")
    with Image.open(f"pictures/{case}-seed.png") as seed:
        assert seed.getpixel((0, 0)) == RED

    # An exported array has the model's order, and is not turned again.
    file = deepwitness.export(result.suite, "cases.npz").file
    with np.load(file) as cases:
        passing = int((~cases["failed"]).sum())
    assert deepwitness.inspect(model, file, **OPTIONS).correct == passing == 2

    with pytest.raises(InputError, match="cannot be resumed"):
        deepwitness.attack(
            model, "photos", "40/255", attack="pgd", out="run", resume=True, classes="blue,red"
        )


def test_the_report_shows_an_array_in_its_true_colours(model):
    pictures = np.full((1, 8, 8, 3), RED[::-1], np.uint8)
    result = deepwitness.attack(model, (pictures, [1]), "40/255", attack="pgd", **OPTIONS)
    assert result.correct == 1
    found = re.findall(r'data:image/png;base64,([^"]+)', Path(result.report).read_text("utf-8"))
    shown = [Image.open(io.BytesIO(base64.b64decode(text))).getpixel((0, 0)) for text in found]
    assert RED in shown
    assert RED[::-1] not in shown


def test_a_second_model_gets_the_same_order(model):
    result = deepwitness.test(
        model, "photos", "1/255", against=network([0, 2]), max_steps=1, **OPTIONS
    )
    assert result.failures == 0
    assert "Sequential answers 2 of the 2 clean inputs as expected." in result.notes
