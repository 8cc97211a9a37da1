"""Detectors from their files to a suite that replays."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.core import given_functions
from deepwitness.suite.reader import Suite
from tests import independent_detection as independent
from tests import tiny_detector as tiny
from tests.test_manual import ROOT, run_line

DECODE = """
from pathlib import Path
from tests.tiny_detector import decode

Path("ran").touch()
"""


def test_exactly_the_pictures_within_reach_of_a_miss_fail():
    model, pictures, labels = tiny.write_files(".")
    result = deepwitness.attack(
        model, pictures, "16/255", labels=labels, boxes="yolov5", max_steps=10
    )
    within_reach = np.flatnonzero(tiny.slack(tiny.example()[1]) < 16 / 255).tolist()
    assert 0 < len(within_reach) < 6
    with Suite(result.suite) as suite:
        assert sorted({suite.row(case) for case in suite.failures}) == within_reach
    assert result.metrics == pytest.approx({"map50": 1, "map": 1})
    assert deepwitness.replay(result.suite).passed


def test_a_function_in_a_file_runs_again_only_with_consent(monkeypatch):
    model, pictures, _ = tiny.write_files(".", 2, "grid")
    Path("mine.py").write_text(DECODE)
    suite = deepwitness.cover(model, pictures, boxes="mine.py:decode").suite
    Path("ran").unlink()
    Path("mine.py").write_text(DECODE + "\n")  # An unchanged file runs only once in a process.
    monkeypatch.setattr(given_functions, "_functions", {})
    deepwitness.report(suite, "report.html")
    deepwitness.export(suite, "tests.npz")
    with pytest.raises(InputError, match=r"mine.py:decode.*runs its code.\nPass --trust"):
        deepwitness.replay(suite)
    assert not Path("ran").exists()
    assert deepwitness.replay(suite, trust=True).passed


def test_a_python_function_is_given_again_for_a_replay(monkeypatch):
    model, pictures, _ = tiny.write_files(".", 2, "grid")
    suite = deepwitness.cover(model, pictures, boxes=tiny.decode).suite
    monkeypatch.setattr(given_functions, "_functions", {})
    with pytest.raises(InputError, match=r"replay\(suite, boxes=function\)"):
        deepwitness.replay(suite, trust=True)
    assert deepwitness.replay(suite, boxes=tiny.decode).passed


def test_the_map_of_fastest_det_equals_that_of_an_independent_pipeline(published):
    model, folder = published / "detectors/FastestDet.onnx", published / "coco/json/val2017"
    labels = published / "coco/json/annotations/instances_val2017.json"
    if not (model.exists() and labels.exists()):
        pytest.skip("needs FastestDet and the COCO pictures")
    Path("first").mkdir()
    for file in sorted(folder.iterdir())[:10]:
        shutil.copy(file, "first")
    options = {"boxes": independent.decode_fastest_det, "channels": "bgr", "resize": "stretch"}
    result = deepwitness.inspect(model, "first", labels=labels, **options)
    wanted = independent.map_on_files(labels, folder, independent.fastest_det(model, labels), 10)
    assert wanted["map50"] > 0.2
    assert result.metrics == pytest.approx(wanted, abs=0.01)


def test_the_commands_of_the_how_to_page_run(cli):
    from tests.models.test_hugging_face_detectors import save

    tiny.write_files(".", 2, "yolov8")
    tiny.export(tiny.Detector("detr-sigmoid"), "custom.onnx")
    save("detr", "facebook/detr-resnet-50", tiny.CLASSES)
    Path("pyproject.toml").write_text("[tool.deepwitness]\nmax-steps = 1\n")
    text = (ROOT / "docs/how-to/detection.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?:Put this in `(\S+)`[^`]*)?```\w*\n(.*?)```", text, re.DOTALL)
    assert len(blocks) > 3
    for file, code in blocks:
        if file:
            Path(file).write_text(code)
        else:
            for line in code.splitlines():
                # All conditions together would take several times as long as the rest.
                run_line(line.replace(" audit ", " audit --conditions contrast "), cli)
    assert "mAP50" in Path("runs/yolo/report.html").read_text(encoding="utf-8")


def _as_dictionaries(labels):
    size = [tiny.WIDTH, tiny.HEIGHT] * 2
    return [{"boxes": label.boxes * size, "labels": label.classes} for label in labels]


def test_exported_and_selected_pictures_keep_their_boxes():
    model, pictures, labels = tiny.write_files(".", 3)
    content = json.loads(labels.read_text())
    content["annotations"][1]["bbox"] = [0, 0, 2, 2]  # One of the two green objects is not found.
    labels.write_text(json.dumps(content))
    settings = {"labels": labels, "boxes": "yolov5"}
    expected = deepwitness.inspect(model, pictures, **settings).metrics
    assert 0.5 < expected["map50"] < 1
    deepwitness.select(model, pictures, out="chosen.npz", **settings)
    assert deepwitness.inspect(model, "chosen.npz", boxes="yolov5").metrics == expected

    np.savez("damaged.npz", **{**np.load("chosen.npz"), "box_row": np.arange(6)})
    with pytest.raises(InputError, match="do not describe boxes in its 3 pictures"):
        deepwitness.inspect(model, "damaged.npz", boxes="yolov5")


def test_pictures_with_more_doubtful_boxes_are_selected_first():
    # Each cell of the ground has a box that scores 0.0028.
    pictures = np.full((3, tiny.HEIGHT, tiny.WIDTH, 3), tiny.GROUND, dtype=np.uint8)
    pictures[0, :8, :8, 0] = 255
    pictures[1, :8, :8, 0] = 121  # It scores 0.26, which is nearest to the threshold.
    pictures[2, :8, :24, 0] = 128  # Three boxes score 0.52.
    result = deepwitness.select(tiny.Detector("yolov8"), pictures, boxes="yolov8")
    assert result.rows == [2, 1, 0]
    doubts = np.array([3 * 0.4804 + 9 * 0.0028, 0.2651 + 11 * 0.0028, 11 * 0.0028])
    assert result.scores == pytest.approx(1 / (1 + doubts), abs=1e-3)


@pytest.mark.parametrize("first_label", [0, 1])
def test_names_follow_listed_labels_that_start_at_1(first_label):
    module, pictures, labels = tiny.example(3, "end2end")
    module.register_forward_hook(lambda _, __, rows: rows + first_label * torch.eye(6)[5])
    settings = {"boxes": "torchvision", "classes": tiny.CLASSES}
    result = deepwitness.inspect(module, pictures, labels=_as_dictionaries(labels), **settings)
    assert result.metrics == pytest.approx({"map50": 1, "map": 1})
    if first_label:
        with pytest.raises(InputError, match=r"3 class names, but .* gives the label 3"):
            deepwitness.inspect(module, pictures, **settings)


def test_a_function_may_drop_boxes_but_not_keep_the_background():
    def confident(grid):
        boxes, scores = tiny.decode(grid)
        kept = scores.amax((0, 2)) > 0.25
        return boxes[:, kept], scores[:, kept]

    def with_background(grid):
        boxes, scores = tiny.decode(grid)
        return boxes, torch.nn.functional.pad(scores.logit(), (1, 0)).softmax(2)

    module, pictures, labels = tiny.example(6, "grid")
    result = deepwitness.inspect(module, pictures, labels=_as_dictionaries(labels), boxes=confident)
    assert result.metrics == pytest.approx({"map50": 1, "map": 1})
    with pytest.raises(InputError, match=r"background.\nLeave it out, as in scores\[..., 1:\]"):
        deepwitness.inspect(module, pictures, boxes=with_background)


def test_a_second_detector_may_have_another_format():
    module, pictures, labels = tiny.example(3, "yolov8")
    first = deepwitness.cover(module, pictures, labels=_as_dictionaries(labels), boxes="yolov8")
    retrained = tiny.Detector("yolov5")
    retrained.head.bias.data[:3] += 0.01
    result = deepwitness.replay(first.suite, model=retrained)
    assert result.passed
    assert not result.same_model
