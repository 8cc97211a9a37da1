"""The categories of boxes and masks are matched to the model's outputs rightly, or refused."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import deepwitness
from deepwitness import InputError
from deepwitness.data.annotations.numbering import UnclearNumberingError, find_numbering
from deepwitness.data.annotations.picture_labels import Categories
from deepwitness.data.annotations.public_classes import COCO, COCO_BY_ID, COCO_IDS
from deepwitness.data.class_names import read_class_names
from deepwitness.models.source_choice import open_source
from tests import tiny_detector, tiny_segmenter

# A person, a stop sign, a couch and a toothbrush, under the numbers that COCO and YOLO give them.
IDS, POSITIONS = [1, 13, 63, 90], [0, 11, 57, 79]
FROM_COCO = Categories("ids", dict(zip(COCO_IDS, COCO, strict=True))), IDS
FROM_YOLO = Categories("positions", dict(enumerate(COCO))), POSITIONS
FROM_VOC = Categories("arbitrary", {2: "Person", 3: "stop_sign", 0: "sofa", 1: "toothbrush"})
DARKNET = [{"couch": "sofa", "tv": "tvmonitor"}.get(name, name) for name in COCO]


def outputs(categories, used, classes, known=(), ignore_index=None):
    """Return the outputs of the used categories, by default where the model has to choose."""
    try:
        numbering = find_numbering(categories, used, classes, known, ignore_index)
    except UnclearNumberingError as unclear:
        if not unclear.has_default:
            raise
        numbering = unclear.numberings[0]
    return [numbering.outputs[category] for category in used]


@pytest.mark.parametrize("labels", [FROM_COCO, FROM_YOLO, (FROM_VOC, [2, 3, 0, 1])])
@pytest.mark.parametrize(
    ("classes", "known", "expected"),
    [
        (80, [], POSITIONS),
        (80, [f"LABEL_{index}" for index in range(80)], POSITIONS),
        (80, DARKNET, POSITIONS),
        (80, COCO[::-1], [79, 68, 22, 0]),
        (91, [], IDS),
        (91, COCO_BY_ID, IDS),
    ],
)
def test_cocos_classes_reach_every_kind_of_coco_model(labels, classes, known, expected):
    assert outputs(*labels, classes, known) == expected


def test_numbers_without_names_are_yolos_positions_or_the_models_outputs():
    assert outputs(Categories("positions"), POSITIONS, 91, COCO_BY_ID) == IDS
    assert outputs(Categories("positions"), [0, 1], 3, ["__background__", "a", "b"]) == [1, 2]
    assert outputs(Categories("outputs"), [1, 13], 91, COCO_BY_ID) == [1, 13]
    assert outputs(Categories("outputs"), [1, 3], 3, ignore_index=0) == [0, 2]
    assert outputs(Categories("outputs"), [1, 2], 3, ignore_index=0) == [1, 2]


@pytest.mark.parametrize(
    ("labels", "classes", "known", "message"),
    [
        (FROM_COCO, 79, [], "has 80 classes .*, but the model has 79"),
        (FROM_YOLO, 20, [], "has 80 classes .*, but the model has 20"),
        (FROM_COCO, 81, [], "not clear which"),
        (FROM_COCO, None, [], "not clear which"),
        (FROM_COCO, 2, ["person", "couch"], "not among the model's.*'stop sign', 'toothbrush'"),
        ((FROM_YOLO[0], [80]), 80, [], "class 80, which is not among the 80"),
        ((Categories("arbitrary", {0: "bolt", 1: "nut"}), [0]), 2, [], "no particular order"),
    ],
)
def test_classes_that_do_not_match_are_refused(labels, classes, known, message):
    with pytest.raises(InputError, match=message):
        outputs(*labels, classes, known)


def test_the_built_in_classes_are_those_of_cocos_own_file(published):
    content = json.loads((published / "coco/json/annotations/instances_val2017.json").read_text())
    assert {entry["id"]: entry["name"] for entry in content["categories"]} == FROM_COCO[0].names
    darknet = read_class_names(published / "detectors/coco.names")
    assert outputs(FROM_COCO[0], COCO_IDS, 80, darknet) == list(range(80))
    assert read_class_names(published / "coco/yolo/config.yaml") == COCO


def test_names_in_a_yaml_file_stay_text():
    Path("data.yaml").write_text("nc: 4\nnames: [no, 007, null, 'a, b']  # signs\n")
    assert read_class_names(Path("data.yaml")) == ["no", "007", "null", "a, b"]


@pytest.mark.parametrize("background", ["first", "last", "nowhere"])
def test_the_models_answers_show_where_its_background_is(background):
    _, images, labels = tiny_detector.write_files("set")
    module = tiny_detector.example(6, "yolov5")[0]

    def model(pictures):
        rows = module(pictures)
        parts = [rows[..., :5], rows[..., 5:] * (background != "nowhere")]
        parts.insert(1 if background == "first" else 2, torch.zeros_like(rows[..., :1]))
        return torch.cat(parts, 2).detach()

    options = {"labels": labels, "boxes": "yolov5"}
    if background == "nowhere":
        with pytest.raises(InputError, match=r"(?s)not clear which.*--classes"):
            deepwitness.inspect(model, images, **options)
    else:
        assert deepwitness.inspect(model, images, **options).metrics["map50"] == 1


def test_labels_beside_the_pictures_are_used_only_if_they_fit():
    model, images, _ = tiny_detector.write_files("set")
    assert deepwitness.inspect(model, images, boxes="yolov5").metrics["map50"] == 1
    Path("set/labels/001.txt").write_text("9 .5 .5 .1 .1")
    inspected = deepwitness.inspect(model, images, boxes="yolov5")
    assert inspected.correct is None
    assert any("are not used" in note and "class 9" in note for note in inspected.notes)


def test_a_metric_near_zero_gives_the_usual_warning():
    model, images, labels = tiny_detector.write_files("set")
    notes = deepwitness.inspect(
        model, images, labels=labels, boxes="yolov5", channels="bgr", mean=1
    ).notes
    assert any(note.startswith("Warning") and "--channels and --resize" in note for note in notes)


def test_a_file_of_classes_names_yolo_labels_for_a_model_with_names_of_its_own():
    model, images, _ = tiny_detector.write_files("set")
    source = open_source(model)
    source.class_names = tuple(tiny_detector.CLASSES)
    for file in Path("set/labels").iterdir():
        file.write_text(re.sub(r"(?m)^\d", lambda found: str(int(found[0]) + 1), file.read_text()))
    classes = ["unused", *tiny_detector.CLASSES]
    inspected = deepwitness.inspect(
        source, images, labels="set/labels", boxes="yolov5", classes=classes
    )
    assert inspected.metrics["map50"] == 1


def test_masks_show_that_a_segmenter_takes_raw_pixels():
    _, pictures, masks = tiny_segmenter.example(6, stride=1)
    layer = torch.nn.Conv2d(3, 3, 1).requires_grad_(False)
    layer.weight[:], layer.bias[:] = torch.eye(3)[..., None, None], torch.tensor([0, 0, 2.0])
    tiny_segmenter.to_onnx(layer, pictures, "raw.onnx")
    inspected = deepwitness.inspect("raw.onnx", ((pictures * 255).round().astype(np.uint8), masks))
    assert inspected.metrics["pixel_accuracy"] > 0.9
    assert any("0 to 255" in note for note in inspected.notes)
