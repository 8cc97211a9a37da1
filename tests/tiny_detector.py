"""A detector of coloured squares, whose scores have a closed form.

A picture is a grid of cells on a dark ground. An object fills one cell, in which the channel of its
class is brighter. A cell's score for a class is sigmoid(GAIN * (that channel's mean - 0.5)). Its
box is the cell, moved sideways by how much brighter its right half is than its left. The dense
forms have a second, weaker box on each cell, which suppression must drop.
"""

import json
import math
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from deepwitness.core.answers import object_array
from deepwitness.core.detections import Detections
from deepwitness.tasks.choice import choose_task, with_parameters

CLASSES = ["red", "green", "blue"]
CELL, ROWS, COLUMNS = 8, 3, 4
HEIGHT, WIDTH = CELL * ROWS, CELL * COLUMNS
GAIN = 40
GROUND = 90
THRESHOLD = 0.5 + math.log(0.25 / 0.75) / GAIN
"""A cell with this mean in a channel scores 0.25."""
FORMS = "yolov5", "yolov8", "detr", "detr-sigmoid", "torchvision", "end2end", "grid"
"""All but `grid` are values of --boxes. That one needs `decode`."""


class Detector(nn.Module):
    """Takes RGB pictures in 0..1 with the channels first, and gives its boxes in this `form`."""

    def __init__(self, form="yolov5"):
        super().__init__()
        self.form = form
        self.halves = nn.Conv2d(3, 6, CELL, stride=CELL, bias=False)
        self.head = nn.Conv2d(6, 4, 1)
        halves = torch.zeros(6, 3, CELL, CELL)
        for channel in range(3):
            halves[channel, channel, :, : CELL // 2] = 2 / CELL**2
            halves[channel + 3, channel, :, CELL // 2 :] = 2 / CELL**2
        shift = torch.tensor([[-1.0, -1, -1, 1, 1, 1]]) / 3
        head = torch.cat([GAIN / 2 * torch.eye(3).repeat(1, 2), shift])
        self.halves.weight.data = halves
        self.head.weight.data = head[:, :, None, None]
        self.head.bias.data = torch.tensor([-GAIN / 2] * 3 + [0.0])
        self.eval()

    def forward(self, pictures):
        grid = self.head(self.halves(pictures).relu())
        if self.form == "grid":
            return grid
        logits, centred = _cells(grid)
        scores, size = logits.sigmoid(), grid.new_tensor([WIDTH, HEIGHT] * 2)
        if self.form == "detr":
            return {"logits": nn.functional.pad(logits, (0, 1)), "pred_boxes": centred}
        if self.form == "detr-sigmoid":
            return {"logits": logits, "pred_boxes": centred}
        if self.form in ("yolov5", "yolov8"):
            boxes = torch.cat([centred * size, centred * size + 0.25], 1)
            scores = torch.cat([scores, 0.9 * scores], 1)
            if self.form == "yolov8":
                return torch.cat([boxes, scores], 2).transpose(1, 2)
            objectness = (1 + scores.amax(2, keepdim=True)) / 2
            return torch.cat([boxes, objectness, scores / objectness], 2)
        corners, (best, labels) = _corners(centred) * size, scores.max(2)
        if self.form == "end2end":
            return torch.cat([corners, best[..., None], labels[..., None].float()], 2)
        return [
            {"boxes": corners[row][shown], "labels": labels[row][shown], "scores": best[row][shown]}
            for row, shown in enumerate(best > 0.05)
        ]


def _cells(grid):
    """Return each cell's logits, and its box as centre and size in fractions of the picture."""
    cells = grid.flatten(2).transpose(1, 2)
    index = torch.arange(ROWS * COLUMNS, device=grid.device)
    x = (index % COLUMNS + 0.5 + cells[..., 3]) / COLUMNS
    y = ((index // COLUMNS + 0.5) / ROWS).expand_as(x)
    sizes = torch.full_like(x, 1 / COLUMNS), torch.full_like(x, 1 / ROWS)
    return cells[..., :3], torch.stack([x, y, *sizes], 2)


def _corners(centred):
    centres, halves = centred[..., :2], centred[..., 2:] / 2
    return torch.cat([centres - halves, centres + halves], 2)


def decode(grid):
    """Turn the output of the `grid` form into boxes and scores, as a function for --boxes."""
    logits, centred = _cells(grid)
    return _corners(centred), logits.sigmoid()


def example(count=6, form="yolov5"):
    """Return the detector, uint8 pictures of shape (count, HEIGHT, WIDTH, 3), and their labels.

    A picture has one to three objects, whose channels are from 128 to 147. All are found.
    """
    rng = np.random.default_rng(0)
    pictures, labels = np.full((count, HEIGHT, WIDTH, 3), GROUND, dtype=np.uint8), []
    for number, picture in enumerate(pictures):
        cells = rng.choice(ROWS * COLUMNS, 1 + number % 3, replace=False)
        classes = (number + np.arange(len(cells))) % len(CLASSES)
        corners = [(cell % COLUMNS * CELL, cell // COLUMNS * CELL) for cell in cells]
        for (left, top), channel in zip(corners, classes, strict=True):
            picture[top : top + CELL, left : left + CELL, channel] = rng.integers(128, 148)
        boxes = np.array([(x, y, x + CELL, y + CELL) for x, y in corners]) / ([WIDTH, HEIGHT] * 2)
        labels.append(Detections.of(boxes, classes))
    return Detector(form), pictures, object_array(labels)


def as_inputs(pictures):
    """Return uint8 pictures as the detector takes them."""
    return torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous() / 255


def slack(pictures):
    """Return the L-infinity distance from each picture to one that loses an object at 0.25."""
    means = pictures.reshape(-1, ROWS, CELL, COLUMNS, CELL, 3).mean((2, 4)) / 255
    return np.where(means > THRESHOLD, means, 1).min((1, 2, 3)) - THRESHOLD


def fitted_task(form="yolov5", **options):
    """Return the task as the set-up check would fit it to this form of the detector."""
    task = choose_task("detection", boxes=decode if form == "grid" else form, **options)
    return with_parameters(task, {"classes": len(CLASSES), "height": HEIGHT, "width": WIDTH})


def write_files(folder, count=6, form="yolov5"):
    """Write model.onnx, classes.txt, images/, and the labels as instances.json, labels/ and voc/.

    Return the paths of the model, the pictures and the COCO file.
    """
    folder = Path(folder)
    module, pictures, labels = example(count, form)
    for name in ("images", "labels", "voc"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    export(module, folder / "model.onnx")
    (folder / "classes.txt").write_text("\n".join(CLASSES) + "\n")
    images, annotations = [], []
    for number, (picture, label) in enumerate(zip(pictures, labels, strict=True), start=1):
        name, lines, elements = f"{number:03}", [], []
        Image.fromarray(picture).save(folder / "images" / f"{name}.png")
        images.append({"id": number, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT})
        for box, index in zip(label.boxes, label.classes.tolist(), strict=True):
            x, y = (round(side) for side in box[:2] * [WIDTH, HEIGHT])
            where = {"bbox": [x, y, CELL, CELL], "area": CELL**2, "iscrowd": 0}
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": index + 1}
            annotations.append(ids | where)
            centre = (box[:2] + box[2:]) / 2
            lines.append(f"{index} {centre[0]} {centre[1]} {1 / COLUMNS} {1 / ROWS}\n")
            elements.append(
                f"<object><name>{CLASSES[index]}</name><bndbox><xmin>{x + 1}</xmin>"
                f"<ymin>{y + 1}</ymin><xmax>{x + CELL}</xmax><ymax>{y + CELL}</ymax>"
                "</bndbox></object>"
            )
        (folder / "labels" / f"{name}.txt").write_text("".join(lines))
        (folder / "voc" / f"{name}.xml").write_text(
            f"<annotation><filename>{name}.png</filename><size><width>{WIDTH}</width>"
            f"<height>{HEIGHT}</height></size>{''.join(elements)}</annotation>"
        )
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(CLASSES)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(coco))
    return folder / "model.onnx", folder / "images", folder / "instances.json"


def export(module, path, output_names=None):
    """Write a detector as an ONNX file that takes one picture at a time, as most exports do."""
    example_input = (torch.full((1, 3, HEIGHT, WIDTH), 0.6),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            example_input,
            path,
            input_names=["images"],
            output_names=output_names,
            dynamo=False,
        )
