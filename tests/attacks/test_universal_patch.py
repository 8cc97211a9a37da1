"""The universal patch: its views, the report of its success, and its PNG file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.attacks.parts.stickers import Viewing
from deepwitness.core.patches import PATCH
from deepwitness.core.region import Ball
from tests import networks
from tests.attacks.test_patch import extents

ATTACK = "universal-patch:steps=20:batch=4:views=3"


class Tinted(nn.Module):
    """Says 1 once the first channel exceeds the other two by 20, summed over the picture."""

    def forward(self, pictures):
        tint = (2 * pictures[:, 0] - pictures[:, 1] - pictures[:, 2]).sum((1, 2))
        return torch.stack([torch.zeros_like(tint), tint - 20], 1)


def greys(count):
    return np.linspace(60, 200, count).astype(np.uint8).repeat(3 * 12 * 14).reshape(-1, 3, 12, 14)


def test_a_view_is_the_whole_patch_turned_and_shrunk_within_its_rectangle():
    region = Ball(torch.zeros(40, 1, 50, 60), 40, np.array(0), np.array(1), norm=PATCH)
    box = Ball(**vars(region) | {"proportions": (3, 4)}).box(np.arange(40))
    viewing = Viewing((30, 40), degrees=45, scale=0.7, light=0)
    views = viewing.draw(box, np.random.default_rng(0))
    pasted = views.pasted(torch.ones(1, 30, 40), box)
    assert (box.size(pasted) <= 40).all()
    angles, scales = [], []
    for picture in pasted[:, 0].numpy():
        offsets = np.indices(picture.shape).reshape(2, -1).T - ndimage.center_of_mass(picture)
        variances, axes = np.linalg.eigh(np.cov(offsets.T, aweights=picture.ravel()))
        sides = np.sqrt(12 * variances)  # So a uniform rectangle's sides follow from its spread.
        assert sides[0] / sides[1] == pytest.approx(3 / 4, abs=0.01)
        assert picture.sum() == pytest.approx(sides.prod(), rel=0.02)
        angles.append(np.degrees(np.arctan(axes[0, 1] / axes[1, 1])))
        scales.append(sides[1] / 40)
    # At this angle, 0.7 * (30 * cos + 40 * sin) is 30.
    assert viewing.largest_angle == pytest.approx(22.1, abs=0.1)
    assert 15 < max(angles) < 22.5
    assert -22.5 < min(angles) < -15
    assert 0.69 < min(scales) < 0.75
    assert 0.85 < max(scales) <= 1
    assert len(set(map(tuple, views.places.tolist()))) > 30


def test_success_is_counted_on_unseen_correct_pictures_beside_a_random_patch():
    pictures, labels = greys(10), np.array([0, 1, *[0] * 8])
    result = deepwitness.attack(Tinted(), (pictures, labels), patch=(6, 7), attack=ATTACK)
    # Every second picture is unseen, and one of those has a wrong label.
    assert vars(result.universal[0]) == {
        "attack": "universal-patch",
        "unseen": 4,
        "broken": 4,
        "broken_by_noise": 0,
        "views": 12,
        "failing_views": 12,
        "failing_views_of_noise": 0,
    }
    assert len(result.breaks) == 9
    assert (extents(result) <= [6, 7]).all()
    assert deepwitness.replay(result.suite, model=Tinted()).problems == []


def test_training_data_leaves_every_seed_unseen_even_after_another_attack():
    options = {"patch": (6, 7), "attack": f"patch,{ATTACK}", "train": greys(3), "target": 1}
    (counts,) = deepwitness.attack(Tinted(), greys(4), **options).universal
    assert (counts.unseen, counts.broken, counts.views) == (4, 4, 12)


@pytest.mark.parametrize(("channels", "colour"), [("rgb", (255, 0, 0)), ("bgr", (0, 0, 255))])
def test_the_png_file_has_true_colours(channels, colour, cli):
    model = networks.to_onnx(Tinted(), "model.onnx", (3, 12, 14))
    Path("pictures").mkdir()
    for number, picture in enumerate(greys(2)):
        Image.fromarray(picture.transpose(1, 2, 0)).save(f"pictures/{number}.png")
    options = "--patch", 6, 7, "--attack", ATTACK, "--channels", channels, "--out", "out"
    code, output, errors = cli("attack", model, "pictures", *options)
    assert code == 0, errors
    assert "in 3 of 3 fresh views" in " ".join(output.split())
    assert "The universal patch" in Path("out/report.html").read_text()
    deepwitness.export("out", "folder")
    deepwitness.export("out", "alone.png")
    with Image.open("out/patch.png") as patch:
        assert patch.size == (7, 6)
        assert np.mean(patch, (0, 1)) == pytest.approx(colour, abs=50)
    for file in ("folder/patch.png", "alone.png"):
        assert Path(file).read_bytes() == Path("out/patch.png").read_bytes()


def test_a_users_picture_is_not_replaced_and_bad_settings_are_refused(finished):
    options = {"patch": (6, 7), "attack": ATTACK}
    Image.new("L", (2, 2)).save("patch.png")
    with pytest.raises(InputError, match=r"patch\.png exists and is not an earlier picture"):
        deepwitness.attack(Tinted(), greys(2), out=".", **options)
    with pytest.raises(InputError, match="holds no universal patch"):
        deepwitness.export(finished.suite, "other.png")
    with pytest.raises(InputError, match="scale must be above 0 and at most 1"):
        deepwitness.attack(Tinted(), greys(2), patch=(6, 7), attack=f"{ATTACK}:scale=2")
    with pytest.raises(InputError, match="Name one class for --target"):
        deepwitness.attack(Tinted(), (greys(2), [0, 1]), target="random", **options)
