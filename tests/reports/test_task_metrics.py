"""The metrics, gates, drawings and exported labels of tasks whose answers have many parts."""

import base64
import io
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

import deepwitness
from deepwitness.reports import metric_text
from deepwitness.reports.drawings import LONGEST_SIDE, drawings
from deepwitness.suite.reader import Suite
from tests import tiny_detector, tiny_multilabel, tiny_segmenter

EPS, SHORT = 8 / 255, "damage-pgd:steps=10"
NETWORK, PICTURES, MASKS = tiny_segmenter.example(3)
IS_LABELLED = MASKS != tiny_segmenter.IGNORE


def ious(pictures):
    """The IoU of each class, for the segmenter's closed form: the brightest colour wins."""
    found, truth = pictures.argmax(1)[IS_LABELLED], MASKS[IS_LABELLED]
    return [
        ((found == each) & (truth == each)).sum() / ((found == each) | (truth == each)).sum()
        for each in range(3)
    ]


def exported(result, folder):
    deepwitness.export(result.suite, folder / "tests.npz")
    return dict(np.load(folder / "tests.npz"))


@pytest.fixture(scope="module")
def attacked(tmp_path_factory):
    options = {"classes": tiny_segmenter.NAMES, "out": tmp_path_factory.mktemp("fields")}
    gates = {"min_robust": 95, "min_accuracy": 90}
    untied = PICTURES + np.arange(3, dtype=np.float32)[:, None, None] / 1020
    return deepwitness.attack(NETWORK, (untied, MASKS), EPS, attack=SHORT, **options, **gates)


def test_metrics_under_attack_are_those_of_the_worst_stored_tests(attacked, tmp_path):
    arrays = exported(attacked, tmp_path)
    seeds, worst = arrays["x"][:3], np.flatnonzero(arrays["worst"])
    by_seed = [next(r for r in worst if (arrays["seed_x"][r] == seed).all()) for seed in seeds]
    clean, harmed = ious(seeds), ious(arrays["x"][by_seed])
    assert attacked.metrics["miou"] == pytest.approx(np.mean(clean))
    assert attacked.attacked_metrics["miou"] == pytest.approx(np.mean(harmed))
    assert np.mean(harmed) < 0.9 < np.mean(clean)
    assert [(row.label, row.clean, row.attacked) for row in attacked.class_metrics] == [
        (tiny_segmenter.NAMES[each], pytest.approx(clean[each]), pytest.approx(harmed[each]))
        for each in np.argsort(harmed)
    ]
    assert attacked.missed_gates == [
        f"mIoU under attack is {100 * np.mean(harmed):.2f} %, below --min-robust 95"
    ]
    assert ">IoU under attack<" in attacked.report.read_text()


def test_a_gate_on_the_attacked_metric_is_undecided_after_too_short_an_attack(tmp_path):
    options = {"attack": SHORT, "queries": 2, "min_robust": 1, "out": tmp_path}
    result = deepwitness.attack(NETWORK, (PICTURES, MASKS), 1 / 255, **options)
    assert (result.passed, result.fully_attacked, result.missed_gates) == (False, False, [])
    assert "unfinished" in result.undecided_gates[0]


def test_a_metric_under_an_attack_that_never_ran_is_not_known(tmp_path):
    options = {"attack": SHORT, "budget": 0, "min_robust": 1, "out": tmp_path}
    result = deepwitness.attack(NETWORK, (PICTURES, MASKS), EPS, **options)
    figures = result.to_dict()
    assert figures["attacked_metrics"] == {"miou": None, "pixel_accuracy": None}
    assert [row["attacked"] for row in figures["class_metrics"]] == [None] * 3
    assert "unfinished" in result.undecided_gates[0]
    for name in ("report.html", "junit.xml", "summary.md"):
        text = deepwitness.report(tmp_path, tmp_path / name).report.read_text("utf-8")
        assert "did not reach 3 inputs, so the mIoU under attack is not known" in text


def test_a_finished_attack_that_passes_over_wrong_inputs_still_gives_the_metric():
    network, pictures, labels = tiny_multilabel.example(6)
    result = deepwitness.attack(
        network, (pictures, labels), EPS, attack="deepfool", task="multilabel"
    )
    assert 0 < len(result.misclassified_seeds) < 6
    assert 0 < result.attacked_metrics["f1"] <= result.metrics["f1"]


def test_no_gate_is_met_by_a_metric_that_is_not_defined(tmp_path):
    detector, pictures, _ = tiny_detector.example(1)
    options = {"boxes": "yolov5", "attack": SHORT, "min_robust": 50}
    result = deepwitness.attack(detector, pictures // 8, 1 / 255, out=tmp_path, **options)
    assert result.to_dict()["metrics"]["map50"] is None
    assert not result.passed
    assert "there is no mAP50" in result.undecided_gates[0]


def test_a_failure_is_drawn_with_its_labels_and_both_answers(attacked):
    grey = Image.new("RGB", (tiny_segmenter.WIDTH, tiny_segmenter.HEIGHT), "grey")
    with Suite(attacked.suite) as suite:
        case = suite.failures[0]
        urls = drawings(suite, suite.built_in_task, case, grey, grey)
        masks = case.expected.label, case.expected.on_seed, case.observed
    assert list(urls) == ["labels", "original", "changed"]
    step = LONGEST_SIDE // tiny_segmenter.WIDTH
    for url, mask in zip(urls.values(), masks, strict=True):
        drawn = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))))
        corners = drawn[2::step, 2::step].astype(int)
        # Soil is only darkened, and the other classes get a colour. Their names hide a few pixels.
        assert ((np.ptp(corners, axis=2) > 20) == (mask.classes > 0)).mean() > 0.95


@pytest.mark.parametrize(
    ("first_class", "unlabelled", "options", "for_pictures"),
    [
        (0, 255, {}, {}),
        (1, 0, {"task": "segmentation:reduce_labels=true"}, {}),
        (1, 0, {"ignore_index": 0}, {}),
        (0, -100, {"ignore_index": -100}, {"ignore_index": 65535}),
    ],
)
def test_exported_masks_are_read_back_with_the_options_of_the_run(
    first_class, unlabelled, options, for_pictures, tmp_path
):
    masks = np.where(IS_LABELLED, MASKS.astype(int) + first_class, unlabelled)[:1]
    run = {"attack": "segpgd:steps=2:step=0.5", "out": tmp_path / "run", **options}
    result = deepwitness.attack(NETWORK, (PICTURES[:1], masks), EPS, **run)
    arrays = exported(result, tmp_path)
    assert (arrays["y"] == masks).all()
    folder = tmp_path / "failures"
    notes = deepwitness.export(result.suite, folder).notes
    assert ("Read them with --ignore-index 65535." in notes) == bool(for_pictures)
    read = deepwitness.inspect(NETWORK, folder, **{"task": "segmentation"} | options | for_pictures)
    pairs = np.concatenate([arrays[name][arrays["failed"]] for name in ("seed_x", "x")])
    found = NETWORK(torch.from_numpy(pairs)).argmax(1).numpy()
    accuracy = (found == MASKS[0])[:, IS_LABELLED[0]].mean()
    assert read.metrics["pixel_accuracy"] == pytest.approx(accuracy, abs=0.02)


def test_exported_boxes_are_the_labels_in_pixels(tmp_path):
    detector, pictures, labels = tiny_detector.example(1)
    left, top, right, bottom = labels[0].boxes[0] * (
        [tiny_detector.WIDTH, tiny_detector.HEIGHT] * 2
    )
    given = [{"boxes": [[left, top, right, bottom]], "labels": labels[0].classes}]
    options = {"boxes": "yolov5", "attack": SHORT, "out": tmp_path / "run"}
    result = deepwitness.attack(detector, (pictures, given), 32 / 255, **options)
    deepwitness.export(result.suite, tmp_path / "failures")
    coco = json.loads((tmp_path / "failures" / "labels.json").read_text())
    assert len(coco["annotations"]) == len(coco["images"]) == 2 * result.failures > 0
    read = deepwitness.inspect(detector, tmp_path / "failures", boxes="yolov5")
    assert read.inputs == len(coco["images"])
    assert read.metrics["map50"] > 0
    for entry in coco["annotations"]:
        assert entry["bbox"] == pytest.approx([left, top, right - left, bottom - top])
        assert entry["category_id"] == labels[0].classes[0]


def test_a_multi_label_run_without_labels_exports_zeros_and_ones(tmp_path):
    network, pictures, labels = tiny_multilabel.example(3, wrong=0)
    options = {"task": "multilabel", "attack": SHORT, "out": tmp_path / "run"}
    result = deepwitness.attack(network, pictures, 0.01, **options)
    assert (exported(result, tmp_path)["y"][:3] == labels).all()


def test_metrics_in_words_are_never_rounded_to_all_or_none():
    shares = [metric_text.share(value) for value in (0, 1e-9, 0.312, 1 - 1e-9, 1, math.nan)]
    assert shares == ["0.00 %", "0.01 %", "31.20 %", "99.99 %", "100.00 %", "n/a"]
    before, after = {"miou": 0.5, "pixel_accuracy": 0.9}, {"miou": 0.25, "pixel_accuracy": 0.8}
    assert metric_text.changes(before, after) == (
        "mIoU goes from 50.00 % to 25.00 %, pixel accuracy from 90.00 % to 80.00 %"
    )
