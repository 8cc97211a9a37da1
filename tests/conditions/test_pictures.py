"""Conditions on pictures, against the corruption library and against closed forms."""

import io
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from deepwitness.conditions.choice import GROUPS, choose_conditions
from deepwitness.conditions.corruptions import CORRUPTIONS
from deepwitness.core.answers import object_array
from deepwitness.core.detections import Detections
from deepwitness.core.errors import InputError
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.data.read_options import Reading
from deepwitness.data.sources import load_data
from deepwitness.tasks.choice import choose_task
from tests import tiny_detector, tiny_segmenter

IMAGENET_C = GROUPS["imagenet-c"] + GROUPS["imagenet-c-extra"]


def photos(count=2, height=32, width=40, channels=3):
    noise = np.random.default_rng(0).uniform(-300, 555, (count, height, width, channels))
    return ndimage.gaussian_filter(noise, (0, 1, 1, 0)).clip(0, 255).astype(np.uint8)


def changed(inputs, name, severity, *, frames=None, seed=0, bgr=False, valid_range=None):
    data = load_data(inputs, Reading(range=valid_range))
    conditions, _ = choose_conditions([name], data, seed, bgr)
    batch = data.batch()
    return conditions.apply(batch, conditions.severities(name, severity, batch), frames).numpy()


def pixels(values):
    return (values * 255).round().astype(int)


def test_the_groups_are_those_of_the_library():
    library = pytest.importorskip("imagecorruptions")
    assert list(GROUPS["imagenet-c"]) == library.get_corruption_names("common")
    assert list(IMAGENET_C) == library.get_corruption_names("all") == list(CORRUPTIONS)


@pytest.mark.parametrize("name", IMAGENET_C)
def test_whole_severities_equal_the_library_applied_by_hand(name, monkeypatch):
    library = pytest.importorskip("imagecorruptions")
    # Compiling this loop would take seconds, and it draws from NumPy if it is not compiled.
    shuffle = library.corruptions._shuffle_pixels_njit_glass_blur
    monkeypatch.setattr(library.corruptions, shuffle.__name__, shuffle.py_func)
    picture = photos(1)
    data = load_data(picture)
    conditions, _ = choose_conditions([name], data)
    for severity in range(1, 6):
        ours = conditions.apply(data.batch(), conditions.severities(name, severity, data.batch()))
        np.random.seed(conditions.random_seed_of(name, data.batch()[0]))
        takes_seed = name in ("impulse_noise", "glass_blur")
        seed = {"seed": np.random.randint(2**31)} if takes_seed else {}
        with np.errstate(invalid="ignore"):
            by_hand = library.corrupt(picture[0], severity, name, **seed)
        if name == "spatter" and not by_hand.any():
            by_hand = picture[0]  # No drop has landed.
        assert torch.equal(ours[0], torch.tensor(by_hand) / 255)


@pytest.mark.parametrize("name", [name for name in IMAGENET_C if name != "glass_blur"])
def test_severities_between_whole_ones_lead_up_to_those(name):
    pytest.importorskip("imagecorruptions")
    picture = photos(1)
    at = {s: changed(picture, name, s) for s in (0, 1e-3, 1.999, 2)}
    assert np.array_equal(pixels(at[0]), picture)
    whole = np.abs(at[2] - at[0]).mean()
    if name == "shot_noise":  # Its draws depend on its parameter.
        assert np.abs(at[1.999] - at[0]).mean() == pytest.approx(whole, rel=0.1)
    else:
        assert np.abs(at[1.999] - at[2]).mean() <= 0.1 * whole + 1 / 255
    # A JPEG file halves the resolution of colours at any quality.
    assert np.abs(at[1e-3] - at[0]).mean() <= (0.8 if name == "jpeg_compression" else 0.3) * whole


def test_small_grey_pictures_are_corrupted_at_their_own_size():
    pytest.importorskip("imagecorruptions")
    digits = photos(2, 28, 28, 1)[..., 0]
    means = digits.mean((1, 2), keepdims=True)
    assert (
        np.abs(pixels(changed(digits, "contrast", 3)) - (means + 0.2 * (digits - means))).max() < 1
    )
    grey = np.full((1, 28, 28), 128, dtype=np.uint8)
    assert changed(grey, "gaussian_noise", 1).std() == pytest.approx(0.08, rel=0.1)
    for name in set(IMAGENET_C) - {"glass_blur"}:
        assert changed(photos(1, 3, 6), name, 5).any()
    assert changed(photos(8, 8, 8), "spatter", 1).mean((1, 2, 3)).min() > 0.3


@pytest.mark.parametrize("name", ["snow", "sensor_noise", "compression", "translation"])
def test_the_form_of_the_data_does_not_matter(name):
    if name in IMAGENET_C:
        pytest.importorskip("imagecorruptions")
    pictures = photos()
    usual = pixels(changed(pictures, name, 3))
    others = [
        pixels(changed(pictures.transpose(0, 3, 1, 2), name, 3)).transpose(0, 2, 3, 1),
        pixels(changed(pictures[..., ::-1], name, 3, bgr=True))[..., ::-1],
        pixels(changed(pictures / 255, name, 3)),
        changed(pictures, name, 3, valid_range=(0, 255)),
        pixels((changed(pictures / 127.5 - 1, name, 3, valid_range=(-1, 1)) + 1) / 2),
        pixels(changed(pictures[::-1], name, 3))[::-1],
    ]
    for other in others:
        assert np.abs(other - usual).max() <= 1
        assert (other == usual).mean() > 0.95
    square = photos(2, 16, 16, 1)
    flat = changed(square.reshape(2, -1), name, 3)
    assert np.array_equal(flat, changed(square, name, 3).reshape(2, -1))


def test_random_numbers_follow_the_seed_and_leave_numpys_own_alone():
    pytest.importorskip("imagecorruptions")
    np.random.seed(5)
    expected = np.random.normal(size=4)
    np.random.seed(5)
    first = np.random.normal()
    fog = [changed(photos(), "fog", 2, seed=seed) for seed in (0, 0, 1)]
    assert [first, *np.random.normal(size=3)] == list(expected)
    assert np.array_equal(fog[0], fog[1])
    assert not np.array_equal(fog[0], fog[2])


@pytest.mark.parametrize("name", ["defocus", "overexposure", "rotation"])
def test_only_the_picture_within_its_padding_is_changed(name):
    picture = photos(1, 20, 32)
    padded = np.pad(picture, ((0, 0), (6, 6), (0, 0), (0, 0)), constant_values=114)
    data = load_data(padded)
    conditions, _ = choose_conditions([name], data)
    alone, _ = choose_conditions([name], load_data(picture))
    severities = np.array([[4.0]])
    result = pixels(conditions.apply(data.batch(), severities, np.array([[0, 6, 32, 26]])).numpy())
    expected = pixels(alone.apply(load_data(picture).batch(), severities).numpy())
    assert np.array_equal(result[:, 6:26], expected)
    assert (np.delete(result, np.s_[6:26], axis=1) == 114).all()


def test_a_cameras_faults_have_the_strengths_that_they_state():
    grey = np.full((1, 100, 100), 128, dtype=np.uint8)
    light = (128 / 255) ** 2.2
    assert changed(grey, "overexposure", 2).mean() ** 2.2 == pytest.approx(2 * light, rel=0.01)
    assert changed(grey, "underexposure", 3).mean() ** 2.2 == pytest.approx(light / 8, rel=0.03)
    assert changed(grey, "sensor_noise", 3).std() == pytest.approx(0.04, rel=0.05)
    stuck = pixels(changed(grey, "dead_pixels", 5))
    assert set(np.unique(stuck)) == {0, 128, 255}
    assert (stuck != 128).mean() == pytest.approx(0.05, rel=0.15)
    point = np.zeros((1, 21, 21), dtype=np.float32)
    point[0, 10, 10] = 1
    disc = changed(point, "defocus", 5)
    assert disc.sum() == pytest.approx(1, rel=1e-4)
    assert disc.max() == pytest.approx(1 / (np.pi * 5**2), rel=0.02)
    Image.fromarray(photos()[0]).save(file := io.BytesIO(), "JPEG", quality=40)
    assert np.array_equal(pixels(changed(photos(), "compression", 3))[0], Image.open(file))


def centre(weights):
    return np.array(ndimage.center_of_mass(weights))


@pytest.mark.parametrize(
    ("name", "severities", "words", "place"),
    [
        ("translation", [4, 0], "10% right", (-10, 26)),
        ("translation", [0, -4], "10% up", (-16, 20)),
        ("scale", [-4], "20% smaller", (-8, 16)),
        ("rotation", [5], "30 degrees anticlockwise", (-18.66, 12.32)),
        ("shear", [-4], "slope 0.2 leaning right", (-10, 22)),
    ],
)
@pytest.mark.parametrize("padding", [0, 10])
def test_a_mask_moves_with_its_picture(name, severities, words, place, padding):
    """The spot lies 10 pixels above and 20 to the right of the centre of 48 by 60 pixels."""
    picture = np.zeros((1, 48 + padding, 60), dtype=np.float32)
    picture[0, 12:16, 48:52] = 1
    frames = np.array([[0, 0, 60, 48]]) if padding else None
    data = replace(load_data(picture), channel_axis=None)
    conditions, _ = choose_conditions([name], data)
    severities = np.array([severities], dtype=np.float32)
    assert conditions.parts(severities[0])[0]["strength"] == words
    moved = conditions.apply(data.batch(), severities, frames)[0].numpy()
    assert centre(moved) - [23.5, 29.5] == pytest.approx(place, abs=0.1)
    label = object_array([Mask.of(picture[0].astype(int))])
    mask = conditions.moved(choose_task("segmentation"), label, severities, frames)[0].classes
    assert centre(mask == 1) - [23.5, 29.5] == pytest.approx(place, abs=0.5)
    assert (mask[48:] == IGNORED).all()


@pytest.mark.parametrize(("form", "ends"), [("yolov5", (0, 1)), ("detr", (-9, 9))])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("frames", [None, np.array([[0, 4, 32, 20]] * 20)])
def test_boxes_that_move_exactly_with_their_picture_never_fail(form, ends, labelled, frames):
    """The boxes are loose and crowded, and some reach into the padding."""
    rng, task = np.random.default_rng(0), tiny_detector.fitted_task(form)
    corners = rng.uniform([0, 0.17], [0.6, 0.5], (20, 5, 2))
    boxes = np.dstack([corners, corners + rng.uniform(0.2, 0.33, corners.shape)])
    found = (boxes + rng.normal(0, 0.05, boxes.shape)).clip(*ends)
    answers = object_array(Detections.of(each, 0, 0.9) for each in found)
    labels = object_array(Detections.of(each, 0) for each in boxes) if labelled else None
    expected = task.expected(answers, labels)
    right = ~task.differs(answers, expected)
    conditions, _ = choose_conditions(["translation"], load_data(photos(1, 24, 32)))
    for severity, share in ((1e-6, 0), (-3, -0.07), (5, 0.15)):
        moved = conditions.moved(task, expected, np.tile([severity, 0], (20, 1)), frames)
        shifted = (found + share * np.array([1, 0, 1, 0])).clip(*ends)
        following = object_array(Detections.of(each, 0, 0.9) for each in shifted)
        assert not task.differs(following, moved)[right].any()
    assert task.differs(answers, moved)[right].mean() > 0.9


def test_normalised_pictures_are_refused_but_may_be_moved():
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    data = load_data((photos() / 255 - mean) / std, Reading(range=(-2.2, 2.7)))
    with pytest.raises(
        InputError, match=r"defocus must know black and white(.|\n)*--mean and --std"
    ):
        choose_conditions(["defocus"], data)
    conditions, notes = choose_conditions([], data)
    assert conditions.names == GROUPS["geometry"]
    assert "Warning: the group imagenet-c is left out" in notes[0]


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    data = load_data(tiny_segmenter.example()[1])
    with pytest.raises(InputError, match=r"pip install 'deepwitness\[corruptions\]'"):
        choose_conditions(["fog"], data)
    conditions, notes = choose_conditions([], data)
    assert conditions.names == GROUPS["camera"] + GROUPS["geometry"]
    assert "deepwitness[corruptions]" in notes[0]


def test_names_are_read_as_people_type_them():
    data = load_data(photos())
    conditions, _ = choose_conditions(["Dead-Pixels", "geometry", "dead pixels"], data)
    assert conditions.names == ("dead_pixels", *GROUPS["geometry"])
    with pytest.raises(InputError, match="rotation"):
        choose_conditions(["rotaton"], data)
    with pytest.raises(InputError, match="drift is for tables, series and audio, and the data is"):
        choose_conditions(["drift"], data)
