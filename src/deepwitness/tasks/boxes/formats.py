"""The ways in which detectors give their boxes.

Each format turns the outputs into a *table* of shape (N, boxes, columns). Its first four columns
are x1, y1, x2 and y2, in the model's own unit, and the others hold what it says about the classes.
Making the table looks only at shapes, so that the model does not seem to branch on its values.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import shape_text
from deepwitness.core.errors import InputError

Outputs: TypeAlias = Mapping[str, Tensor]

MOST_LISTED = 300
"""A list of finished boxes is cut or padded to this length. The best ones are kept."""
OTHER_FORMAT = (
    "Pass --boxes yolov5, yolov8, detr, detr-sigmoid or torchvision, whichever the model has, or a "
    "function as --boxes FILE.py:NAME. docs/reference/detection.md describes them."
)


@dataclass(frozen=True, kw_only=True)
class BoxFormat:
    name: str
    table: Callable[[Outputs], Tensor]
    class_scores: Callable[[Tensor], Tensor] | None
    """Gives a score per class for the columns after the corners. It is None for a list of finished
    boxes, where those columns are one score and one label."""
    other_columns: int = 0
    """How many of those columns stand for no class, such as that of objectness."""
    nms: float | None = None
    """The IoU at which its usual pipeline suppresses overlapping boxes, if it does."""
    confidence: float = 0.25
    """The score from which its usual pipeline shows a box."""
    letterboxed: bool = False
    """Whether its usual pipeline pads a picture to the model's size."""
    clipped: bool = False
    """Whether its usual pipeline clips the boxes to the picture."""
    may_be_pixels: bool = True
    may_be_sorted: bool = False
    """Whether the model may pick or order its boxes by their scores."""


def described(outputs: Outputs) -> str:
    """Return the outputs' names, each with the shape that it has for one input."""
    shapes = [f"{name} ({shape_text(tuple(values.shape[1:]))})" for name, values in outputs.items()]
    return ", ".join(shapes[:6]) + (", ..." if len(shapes) > 6 else "")


def _mismatch(name: str, needs: str, outputs: Outputs) -> InputError:
    return InputError(
        f"--boxes {name} reads {needs}, but for each picture the model gives "
        f"{described(outputs)}.\n{OTHER_FORMAT}"
    )


def _with_corners(centred: Tensor, rest: Tensor) -> Tensor:
    """Return a table for boxes that are given as centre x, centre y, width and height."""
    centres, halves = centred[..., :2], centred[..., 2:4] / 2
    return torch.cat([centres - halves, centres + halves, rest], dim=-1)


def _matrices(outputs: Outputs) -> list[Tensor]:
    return [values for values in outputs.values() if values.dim() == 3]


def _yolov5(outputs: Outputs) -> Tensor:
    # In PyTorch, the model also returns the feature maps that its first output is made of.
    if not (found := _matrices(outputs)) or found[0].shape[2] < 6:
        raise _mismatch("yolov5", "an output of shape (N, boxes, 5 + classes)", outputs)
    return _with_corners(found[0], found[0][..., 4:])


def _yolov8(outputs: Outputs) -> Tensor:
    if not (found := _matrices(outputs)) or found[0].shape[1] < 5:
        raise _mismatch("yolov8", "an output of shape (N, 4 + classes, boxes)", outputs)
    rows = found[0].transpose(1, 2)
    return _with_corners(rows, rows[..., 4:])


def _detr(outputs: Outputs) -> Tensor:
    pair = [values for name in ("logit", "box") if (values := _named(outputs, name)) is not None]
    if len(pair) < 2:
        # If there are four logits too, DETR's own order decides.
        pair = sorted(_matrices(outputs)[:2], key=lambda values: values.shape[2] == 4)
    if len(pair) < 2 or pair[0].dim() != 3 or pair[1].shape != (*pair[0].shape[:2], 4):
        needs = "logits of shape (N, queries, classes) and boxes of shape (N, queries, 4)"
        raise _mismatch("detr", needs, outputs)
    logits, boxes = pair
    return _with_corners(boxes, logits)


def _named(outputs: Outputs, word: str) -> Tensor | None:
    return next((outputs[name] for name in outputs if word in name.lower()), None)


def _listed(outputs: Outputs) -> Tensor:
    """Read finished boxes, each with one score and one label."""
    # A lone box looks like a batch of one, and so has been given no batch axis.
    lone = [values[None] for values in outputs.values() if values.dim() == 2]
    for boxes in [*_matrices(outputs), *lone]:
        columns = _columns_beside(boxes, outputs)
        if boxes.shape[2] >= 4 and boxes.shape[2] + len(columns) == 6:
            return _of_fixed_length(torch.cat([boxes, *columns], dim=2))
    needs = "boxes, scores and labels, as three outputs or as one of shape (N, boxes, 6)"
    raise _mismatch("torchvision", needs, outputs)


def _columns_beside(boxes: Tensor, outputs: Outputs) -> list[Tensor]:
    """Return the outputs with one value per box, as (N, boxes, 1), and the labels last."""

    def holds_labels(name: str) -> tuple[bool, bool, bool]:
        is_score, is_label = (re.search(word, name, re.I) for word in ("score|conf", "label|class"))
        return not is_score, bool(is_label), not outputs[name].is_floating_point()

    pictures, count, width = boxes.shape
    names = [
        name
        for name, values in outputs.items()
        # Without any box, a mask or a box has as few values as a score.
        if values.numel() == pictures * count and set(values.shape[2:]) <= {1} and "num" not in name
    ]
    ordered = sorted(names, key=holds_labels) if width < 6 else []
    return [outputs[name].reshape(pictures, count, 1).float() for name in ordered]


def _of_fixed_length(table: Tensor) -> Tensor:
    if table.shape[1] <= MOST_LISTED:
        return functional.pad(table, (0, 0, 0, MOST_LISTED - table.shape[1]))
    best = table[..., 4].topk(MOST_LISTED).indices
    return table.gather(1, best[..., None].expand(-1, -1, 6))


def has_list_names(outputs: Outputs) -> bool:
    """Return whether the outputs' names settle that they are a list of finished boxes."""
    return {"boxes", "scores", "labels"} <= {name.rpartition(".")[2] for name in outputs}


YOLOV5 = BoxFormat(
    name="yolov5",
    table=_yolov5,
    class_scores=lambda columns: columns[..., :1] * columns[..., 1:],
    other_columns=1,
    nms=0.45,
    letterboxed=True,
    clipped=True,
)
YOLOV8 = BoxFormat(
    name="yolov8",
    table=_yolov8,
    class_scores=torch.positive,
    nms=0.7,
    letterboxed=True,
    clipped=True,
)
DETR = BoxFormat(
    name="detr",
    table=_detr,
    class_scores=lambda logits: logits.softmax(-1)[..., :-1],
    other_columns=1,
    confidence=0.5,
    may_be_pixels=False,
)
SIGMOID_DETR = BoxFormat(
    name="detr-sigmoid",
    table=_detr,
    class_scores=torch.sigmoid,
    may_be_pixels=False,
    may_be_sorted=True,
)
LISTED = BoxFormat(name="torchvision", table=_listed, class_scores=None, may_be_sorted=True)
LISTED_YOLO = replace(LISTED, name="yolov10", letterboxed=True, clipped=True)

_NAMES = {
    YOLOV5: "yolov5 yolo5 v5 yolov3 yolov6 yolov7",
    YOLOV8: "yolov8 yolo8 v8 yolov5u yolov9 yolo11 yolov11 yolo12 yolov12 ultralytics",
    DETR: "detr yolos",
    SIGMOID_DETR: "detrsigmoid rtdetr deformabledetr conditionaldetr",
    LISTED: "torchvision xyxy boxes boxesscoreslabels end2end endtoend",
    LISTED_YOLO: "yolov10 yolo10 yolo26",
}
"""What `--boxes` may call each format, in lower case and without punctuation."""
BUILT_IN = tuple(_NAMES)


def format_named(text: str) -> BoxFormat:
    key = re.sub(r"[\W_]", "", text.lower())
    for box_format, names in _NAMES.items():
        if key in names.split():
            return box_format
    if text.endswith(".py"):
        raise InputError(f"--boxes {text} names a file, but no function.\nWrite {text}:NAME.")
    raise InputError(f"--boxes {text} is no known format.\n{OTHER_FORMAT}")
