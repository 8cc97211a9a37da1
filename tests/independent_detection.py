"""A detector's mAP as its users compute it: plain loops and pycocotools, and none of our code."""

import io
import json
from contextlib import redirect_stdout

import numpy as np
import onnxruntime
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def iou(first, second):
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    shared = max(width, 0) * max(height, 0)
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return shared / (areas - shared)


def suppressed(boxes, overlap):
    """Return the best 100 of the (corners, class, score) that no better one of its class covers."""
    kept = []
    for box in sorted(boxes, key=lambda box: -box[2]):
        if all(other[1] != box[1] or iou(other[0], box[0]) <= overlap for other in kept):
            kept.append(box)
        if len(kept) == 100:
            break
    return kept


def coco_map(dataset, found):
    """Return `map50` and `map`. `found` has (corners in pixels, category, score) by picture id."""
    results = [
        {
            "image_id": picture,
            "category_id": category,
            "bbox": [x, y, x2 - x, y2 - y],
            "score": score,
        }
        for picture, boxes in found.items()
        for (x, y, x2, y2), category, score in boxes
    ]
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}, **dataset}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.params.imgIds = list(found)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"map50": evaluation.stats[1], "map": evaluation.stats[0]}


def map_on_files(annotations, folder, detect, count=None):
    """Return the mAP of `detect`, which takes a picture, on the first files of a folder by name."""
    dataset = json.loads(annotations.read_text())
    entries = sorted(dataset["images"], key=lambda entry: entry["file_name"])[:count]
    found = {}
    for entry in entries:
        with Image.open(folder / entry["file_name"]) as picture:
            found[entry["id"]] = detect(picture.convert("RGB"))
    return coco_map(dataset, found)


def fastest_det(model, annotations):
    """Return FastestDet as a function from a picture to its boxes, by its authors' description."""
    session = onnxruntime.InferenceSession(model)
    categories = sorted(entry["id"] for entry in json.loads(annotations.read_text())["categories"])

    def detect(picture):
        pixels = np.asarray(picture.resize((352, 352), Image.Resampling.BILINEAR), np.float32)
        feed = {session.get_inputs()[0].name: pixels[None, :, :, ::-1].transpose(0, 3, 1, 2) / 255}
        cells, boxes = session.run(None, feed)[0][0].astype(float), []
        for row, column in np.ndindex(cells.shape[1:]):
            objectness, across, down, *rest = cells[:, row, column]
            centre = np.array([column + np.tanh(across), row + np.tanh(down)]) / cells.shape[2:0:-1]
            half = 1 / (1 + np.exp(-np.array(rest[:2]))) / 2
            corners = np.concatenate([centre - half, centre + half]) * (picture.size * 2)
            score = objectness**0.6 * max(rest[2:]) ** 0.4
            if score >= 0.001:
                boxes.append((corners.tolist(), categories[np.argmax(rest[2:])], score))
        return suppressed(boxes, 0.45)

    return detect


def transformers_detector(model, processor):
    """Return a model of Transformers as such a function, with its own processor on either side."""

    def detect(picture):
        with torch.no_grad():
            outputs = model(**processor(picture, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [picture.size[::-1]])
        columns = (found[key].tolist() for key in ("boxes", "labels", "scores"))
        return list(zip(*columns, strict=True))

    return detect


def decode_fastest_det(output):
    """Turn FastestDet's output into boxes and scores, as a function for --boxes."""
    _, _, rows, columns = output.shape
    cells = output.flatten(2).transpose(1, 2)
    index = torch.arange(rows * columns, device=output.device)
    places = torch.stack([index % columns, index // columns], dim=1)
    centres = (places + cells[..., 1:3].tanh()) / output.new_tensor([columns, rows])
    halves = cells[..., 3:5].sigmoid() / 2
    scores = cells[..., :1] ** 0.6 * cells[..., 5:] ** 0.4
    return torch.cat([centres - halves, centres + halves], dim=2), scores
