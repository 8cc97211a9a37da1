"""Detectors from their files to a suite that replays."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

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
        model, pictures, "16/255", labels=labels, boxes="yolov5", max_steps=20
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
    Path("pyproject.toml").write_text("[tool.deepwitness]\nmax-steps = 2\n")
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
