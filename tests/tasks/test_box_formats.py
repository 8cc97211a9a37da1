"""Each way of giving boxes leads to the labels of the tiny detector, or is refused."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import deepwitness
from deepwitness import InputError
from deepwitness.core.model import Access
from deepwitness.models.loader import load_model
from deepwitness.tasks.choice import choose_task, with_parameters
from tests import tiny_detector as tiny

_, PICTURES, LABELS = tiny.example(3)
INPUTS = tiny.as_inputs(PICTURES)
SIZE = torch.tensor([tiny.WIDTH, tiny.HEIGHT] * 2)


class Repacked(nn.Module):
    def __init__(self, form, pack):
        super().__init__()
        self.detector, self.pack = tiny.Detector(form), pack

    def forward(self, pictures):
        return self.pack(self.detector(pictures))


def loaded(model, boxes):
    task = with_parameters(
        choose_task("detection", boxes=boxes),
        {"classes": 3, "height": tiny.HEIGHT, "width": tiny.WIDTH},
    )
    return load_model(model, INPUTS.shape[1:], samples=INPUTS, task=task)


def check(model, has_gradients=True):
    """Check the boxes, and that the margin of a miss has the slope of the weakest object's cell."""
    answers = model.original_answers(INPUTS)
    for answer, label in zip(answers, LABELS, strict=True):
        found = answer.only(answer.scores > 0.25)
        ours, theirs = np.argsort(found.classes), np.argsort(label.classes)
        assert found.classes[ours].tolist() == label.classes[theirs].tolist()
        np.testing.assert_allclose(found.boxes[ours], label.boxes[theirs], atol=1e-5)
    assert (Access.GRADIENTS in model.access) == has_gradients
    if has_gradients:
        assert [layer.name for layer in model.layers] == ["relu1"]
        inputs = INPUTS[:1].clone().requires_grad_()
        margins, _ = model.task.outcome_scores(
            model.scores(inputs), model.task.expected(answers[:1], LABELS[:1])
        )
        margins[0, 1].backward()
        score = answers[0].scores[0]
        assert inputs.grad[0, 0].sum() == pytest.approx(-tiny.GAIN * score * (1 - score), rel=1e-3)


@pytest.mark.parametrize("form", tiny.FORMS)
def test_each_format_is_read_from_a_module_a_file_and_a_function(form):
    module, boxes = tiny.Detector(form), tiny.decode if form == "grid" else form
    check(loaded(module, boxes))
    check(loaded(lambda pictures: module(pictures), boxes), has_gradients=False)
    tiny.export(module, "model.onnx")
    check(loaded("model.onnx", boxes))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_exported_programs_and_scripts_have_gradients():
    module = Repacked("detr", lambda outputs: tuple(outputs.values()))
    torch.export.save(torch.export.export(module, (INPUTS,)), "model.pt2")
    check(loaded("model.pt2", "detr"))
    check(loaded(torch.jit.trace(module, INPUTS), "detr"))


def _in_fractions(table):
    return torch.cat([table[:, :4] / SIZE[:, None], table[:, 4:]], 1)


def _split(table):
    return table[..., :4], table[..., 4], table[..., 5]


@pytest.mark.parametrize(
    ("form", "pack", "boxes"),
    [
        ("yolov8", _in_fractions, "YOLO11"),
        ("yolov5", lambda table: (table, [table[..., None, None]]), "yolo-v5"),
        ("detr", lambda named: (named["pred_boxes"], named["logits"][..., :3]), "rt-detr"),
        ("end2end", _split, "xyxy"),
        ("end2end", lambda t: (t[..., 5].long(), t[..., :4] / SIZE, t[..., 4]), "torchvision"),
        ("end2end", lambda t: {"classes": t[..., 5], "dets": t[..., :5]}, "torchvision"),
        ("end2end", lambda t: [rows[rows[:, 4] > 0.25] for rows in t], "yolov10"),
        ("torchvision", lambda found: found, None),
        ("grid", lambda grid: grid, lambda outputs: tiny.decode(outputs[0])),
        ("grid", lambda grid: (grid, grid.sum(1)), tiny.decode),
        ("grid", lambda grid: grid.split(3, 1), lambda a, b: tiny.decode(torch.cat([a, b], 1))),
        ("grid", lambda grid: grid.split(3, 1), lambda *both: tiny.decode(torch.cat(both, 1))),
        ("grid", lambda grid: grid.split(3, 1), lambda both: tiny.decode(torch.cat(both, 1))),
        ("grid", lambda grid: grid, lambda output: tiny.decode(output[0][None].mul_(1))),
    ],
)
def test_the_usual_variants_of_a_format_are_read(form, pack, boxes):
    check(loaded(Repacked(form, pack), boxes))


def test_a_file_of_one_picture_without_a_batch_axis_may_find_no_box():
    class Unbatched(tiny.Detector):
        def forward(self, picture):
            return super().forward(picture[None])[0]

    names = ["boxes", "labels", "scores"]
    with pytest.warns(Warning):  # noqa: PT030  The older exporter has several of them.
        torch.onnx.export(
            Unbatched("torchvision"),
            (INPUTS[0],),
            "model.onnx",
            output_names=names,
            dynamic_axes={name: {0: "found"} for name in names},
            dynamo=False,
        )
    model = loaded("model.onnx", None)
    check(model)
    blank = torch.zeros_like(INPUTS)
    assert [answer.count for answer in model.original_answers(blank)] == [0, 0, 0]
    assert not model.scores(blank).any()


def test_the_output_with_the_boxes_can_be_named():
    module = Repacked("yolov8", lambda table: {"raw": table * 0 - 1, "boxes": table})
    _, pictures, labels = tiny.write_files(".", 3)
    result = deepwitness.inspect(module, pictures, labels=labels, boxes="yolov8", output="boxes")
    assert result.metrics["map50"] == pytest.approx(1)


def test_a_power_of_zero_in_a_function_does_not_wipe_the_gradient():
    def decode(grid):
        boxes, scores = tiny.decode(grid)
        return boxes, (scores * (scores > 0.01)) ** 0.5

    model, inputs = loaded(tiny.Detector("grid"), decode), INPUTS.clone().requires_grad_()
    model.scores(inputs).sum().backward()
    assert inputs.grad.isfinite().all()
    assert inputs.grad.any()


def _many_queries(last):
    """Return DETR's outputs for 60 queries, in which only the last logit may be high."""
    logits = torch.tensor([-4.0, -5, -6, last]).expand(1, 60, 4)
    return lambda grid: (grid[:, :1, 0, :1] * 0 + logits, torch.full((len(grid), 60, 4), 0.2))


@pytest.mark.parametrize(
    ("form", "pack", "options", "message"),
    [
        (
            "yolov5",
            None,
            {"task": "detection"},
            "do not say how they hold its boxes.\nPass --boxes",
        ),
        ("detr", None, {"task": "detection"}, "do not say how"),
        ("yolov5", None, {"boxes": "ssd"}, "no known format"),
        ("yolov5", None, {"boxes": "yolov8"}, "not from 0 to 1"),
        ("yolov8", None, {"boxes": "yolov5"}, "not from 0 to 1"),
        ("end2end", None, {"boxes": "yolov5"}, "not from 0 to 1"),
        ("grid", None, {"boxes": "detr"}, r"reads logits.*gives output \(4x3x4\)"),
        ("yolov8", None, {"boxes": "torchvision"}, "reads boxes, scores and labels"),
        ("yolov5", None, {"boxes": "yolov5", "classes": "a,b"}, "2 .*names.* 3 classes"),
        ("yolov5", None, {"boxes": "yolov5", "nms": 45}, "--nms must be from 0 to 1"),
        ("grid", _many_queries(-7), {"boxes": "detr"}, "those of a sigmoid"),
        ("grid", _many_queries(7), {"boxes": "detr-sigmoid"}, "DETR's `no object`"),
        ("grid", None, {"boxes": lambda grid: grid.missing}, "'Tensor' object has no attribute"),
        ("grid", None, {"boxes": lambda grids: grids[1]}, "IndexError"),
        (
            "detr",
            None,
            {"boxes": lambda scores, boxes: (boxes, scores[..., 0])},
            "returns the shapes",
        ),
        ("end2end", _split, {"boxes": lambda b, s, _: (b, s[..., None])}, "no fractions"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(form, pack, options, message):
    with pytest.raises(InputError, match=message):
        deepwitness.inspect(Repacked(form, pack or (lambda outputs: outputs)), PICTURES, **options)


@pytest.mark.parametrize(
    ("form", "metadata"),
    [("yolov5", {"stride": "32"}), ("yolov8", {"task": "detect"}), ("end2end", {"task": "detect"})],
)
def test_the_metadata_of_a_yolo_export_settles_its_format_and_classes(form, metadata):
    model, pictures, labels = tiny.write_files(".", 3, form)
    file = onnx.shape_inference.infer_shapes(onnx.load(model))
    shape = tiny.Detector(form)(INPUTS[:1]).shape
    file.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info(file.graph.output[0].name, 1, shape)
    )
    onnx.helper.set_model_props(file, metadata | {"names": str(dict(enumerate(tiny.CLASSES)))})
    onnx.save(file, model)
    result = deepwitness.inspect(model, pictures, labels=labels)
    assert (result.task, result.metrics) == ("detection", pytest.approx({"map50": 1, "map": 1}))
