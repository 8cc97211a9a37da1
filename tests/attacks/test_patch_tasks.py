"""Patches on padded pictures, and for the tasks whose answers have many parts."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import deepwitness
from deepwitness.core.patches import PATCH
from deepwitness.core.region import Ball
from deepwitness.suite.reader import Suite
from tests import networks, tiny_detector, tiny_multilabel, tiny_segmenter
from tests.attacks.test_patch import extents


def test_a_point_is_inside_exactly_if_some_place_in_the_frame_holds_its_change():
    frames = np.array([[1, 0, 6, 5]] * 200)
    centres, seeds, rng = torch.zeros(200, 1, 5, 7), np.arange(200), np.random.default_rng(0)
    region = Ball(centres, 3, np.array(0), np.array(1), 255, norm=PATCH)
    region = Ball(**vars(region) | {"proportions": (2, 3), "frames": frames})
    points = torch.tensor(rng.random(centres.shape) < 0.05).float()
    places = list(product(range(4), range(1, 4)))
    kept = torch.stack([points[:, 0, y : y + 2, x : x + 3].sum((1, 2)) for y, x in places]).amax(0)
    inside = region.contains(points, seeds)
    assert 30 < inside.sum() < 170
    assert inside.tolist() == (kept == points.sum((1, 2, 3))).tolist()
    projected = region.project(points, seeds)
    assert region.contains(projected, seeds).all()
    assert torch.equal(projected.sum((1, 2, 3)), kept)
    drawn = region.box(seeds).uniform(rng)
    assert {tuple(point[0].nonzero().amin(0).tolist()) for point in drawn} == set(places)


def test_a_patch_keeps_off_the_padding_in_attacks_proofs_and_replay():
    """The model fails only if a pixel in its top row changes, and the wide picture has none."""
    weights = np.zeros((2, 3, 8, 8))
    weights[1, :, 0] = 4
    body = networks.dense((weights.reshape(2, -1), [1, 0]), (np.eye(2), [0, 0]))
    model = networks.to_onnx(nn.Sequential(nn.Flatten(), body), "model.onnx", (3, 8, 8))
    Path("pictures").mkdir()
    for name, size in {"a-wide": (8, 4), "b-tall": (4, 8)}.items():
        Image.new("RGB", size).save(f"pictures/{name}.png")
    options = {"patch": (2, 2), "resize": "pad"}
    attacked = deepwitness.attack(model, "pictures", queries=40, **options)
    assert [nearest.row for nearest in attacked.breaks] == [1]
    verified = deepwitness.verify(model, "pictures", max_steps=100, **options)
    assert verified.verdicts == ["proved", "falsified"]
    assert deepwitness.replay(verified.suite).problems == []
    with Suite(verified.suite) as suite:
        assert [seed.details["frame"] for seed in suite.seeds] == [[0, 2, 8, 6], [2, 0, 6, 8]]


def test_a_segmenter_loses_nearly_every_pixel_under_the_patch():
    module, pictures, masks = tiny_segmenter.example(2)
    data = (255 * pictures).round().astype(np.uint8), masks
    result = deepwitness.attack(module, data, patch=(4, 5), task="segmentation", max_steps=40)
    lost = result.metrics["pixel_accuracy"] - result.attacked_metrics["pixel_accuracy"]
    # Each pixel's class depends on that pixel alone, so two patches can take 40 at most.
    assert 36 <= round(lost * (masks != tiny_segmenter.IGNORE).sum()) <= 40
    assert (extents(result) <= [4, 5]).all()
    assert deepwitness.replay(result.suite, model=module).problems == []


@pytest.mark.parametrize("attack", ["auto", "universal-patch:steps=10:batch=4"])
def test_a_detector_loses_map_and_the_suite_replays(attack, tmp_path):
    model, pictures, labels = tiny_detector.write_files(tmp_path, 3)
    options = {"labels": labels, "boxes": "yolov5", "attack": attack, "max_steps": 20}
    result = deepwitness.attack(model, pictures, patch=(12, 12), **options)
    assert result.attacked_metrics["map50"] < result.metrics["map50"] == 1
    assert (extents(result) <= 12).all()
    assert deepwitness.replay(result.suite).problems == []


def test_a_multi_label_model_is_broken_and_proved_exactly():
    module, pictures, labels = tiny_multilabel.example(3000, wrong=0)
    weight = module[-1].weight.numpy().reshape(-1, *pictures.shape[1:])
    slopes = weight * (1 - 2 * labels)[..., None, None, None]
    gains = np.maximum(slopes * (1 - pictures[:, None]), -slopes * pictures[:, None]).sum(2)
    excess = (gains.max((2, 3)) - abs(tiny_multilabel.logits(pictures))).max(1)
    rows = np.argsort(excess)[[0, 1, 2, 3, *range(500, 3000, 320)]]
    pictures, labels, breakable = pictures[rows], labels[rows], excess[rows] > 0
    assert 0 < breakable.sum() < 12
    options = {"patch": (1, 1), "task": "multilabel", "range": (0, 1)}
    attacked = deepwitness.attack(module, (pictures, labels), queries=60, **options)
    assert [nearest.row for nearest in attacked.breaks] == np.flatnonzero(breakable).tolist()
    verified = deepwitness.verify(module, (pictures, labels), max_steps=500, **options)
    assert verified.verdicts == np.where(breakable, "falsified", "proved").tolist()
