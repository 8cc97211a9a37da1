"""COCO's mean average precision (mAP), and a measure of one picture that follows it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.core.box_task import SAME_OBJECT, overlaps
from deepwitness.core.detections import Detections
from deepwitness.core.errors import extra
from deepwitness.tasks.boxes.failures import matching_overlaps
from deepwitness.tasks.boxes.suppression import MOST_BOXES, Scored

OTHER_CLASSES = 0.1
"""A wrong box of another class does this share of the harm of one of an object's own class."""
IOU_SOFTNESS = 0.05
"""In the loss, a box slides off its object over about this much IoU."""
SHARPNESS = 4
"""In the loss, an object's score is the norm of this order of its boxes' scores."""


def coco_library() -> Any:
    with extra("detection", "the mAP of a detector"):
        import faster_coco_eval
    return faster_coco_eval


def average_precisions(
    found: Sequence[Detections], objects: Sequence[Detections]
) -> dict[int, Array]:
    """Return each labelled class's average precision at the IoUs 0.5, 0.55, ..., 0.95."""
    classes = sorted({int(index) for label in objects for index in label.classes[~label.ignored]})
    if not classes:
        return {}
    evaluation = coco_library().COCOeval_faster(
        _as_coco(objects, classes), _as_coco(found, classes), "bbox", print_function=lambda *_: None
    )
    settings = evaluation.params
    # The boxes are fractions, so COCO's ranges of small and large objects mean nothing.
    settings.areaRng, settings.areaRngLbl, settings.maxDets = [[0, 1e10]], ["all"], [MOST_BOXES]
    evaluation.evaluate()
    evaluation.accumulate()
    precisions = np.asarray(evaluation.eval["precision"])[:, :, :, 0, 0]
    return dict(zip(classes, precisions.mean(1).T, strict=True))


def _as_coco(pictures: Sequence[Detections], classes: list[int]) -> Any:
    annotations: list[dict[str, Any]] = []
    wanted = set(classes)
    for picture, boxes in enumerate(pictures, start=1):
        rows = zip(*(values.tolist() for values in vars(boxes).values()), strict=True)
        for (left, top, right, bottom), index, score, ignored in rows:
            if index in wanted:
                width, height = max(right - left, 0.0), max(bottom - top, 0.0)
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": picture,
                        "category_id": index,
                        "bbox": [left, top, width, height],
                        "area": width * height,
                        "iscrowd": int(ignored),
                        "score": score,
                    }
                )
    dataset = coco_library().COCO()
    dataset.dataset = {
        "images": [{"id": picture} for picture in range(1, len(pictures) + 1)],
        "categories": [{"id": index} for index in classes],
        "annotations": annotations,
    }
    dataset.createIndex()
    return dataset


def damage_of(found: Detections, objects: Detections) -> float:
    """Return a number from 0 to 1 that rises as this picture's boxes lower the mAP50.

    mAP ranks the boxes of all pictures together. So a found object is worth more the higher its box
    scores, however low that is, and the fewer wrong boxes score above it. The result is 1 only if
    no object is found. A picture without objects is damaged by its wrong boxes alone.
    """
    shares = matching_overlaps(Scored.of(found), objects).numpy()
    if objects.ignored.all():
        harm = float((found.scores[~(shares >= SAME_OBJECT).any(1)] ** 2).sum())
        return harm / (1 + harm)
    is_right = _first_matches(shares[:, ~objects.ignored], found.scores)
    is_wrong = ~is_right & ~(shares[:, objects.ignored] >= SAME_OBJECT).any(1)
    scores, classes = found.scores[is_right, None], found.classes[is_right, None]
    weights = (found.scores >= scores) * np.where(found.classes == classes, 1, OTHER_CLASSES)
    precisions = weights @ is_right / (weights @ (is_right | is_wrong))
    worth = precisions * np.sqrt(scores[:, 0].clip(max=1))
    return max(float(1 - worth @ _shares_of_map(classes[:, 0], objects)), 0.0)


def _first_matches(shares: Array, scores: Array) -> Array:
    """Return which boxes are the best-scoring on an object that no better box has taken."""
    is_right, shares = np.zeros(len(scores), dtype=bool), shares.copy()
    rows = np.flatnonzero((shares >= SAME_OBJECT).any(1))
    for row in rows[np.argsort(-scores[rows], kind="stable")].tolist():
        if shares[row, best := shares[row].argmax()] >= SAME_OBJECT:
            is_right[row], shares[:, best] = True, 0
    return is_right


def damage_loss_of(boxes: Tensor, scores: Tensor, objects: Detections) -> Tensor:
    """Return a smooth stand-in for `damage_of`, on one picture's boxes before suppression.

    It rises as the boxes on each object lose score or slide off it.
    """
    objects = objects.only(~objects.ignored & (objects.classes < scores.shape[1]))
    if not objects.count:
        return scores.amax(1).square().sum().log1p()
    corners = torch.as_tensor(objects.boxes, dtype=boxes.dtype, device=boxes.device)
    own_scores = scores[:, torch.as_tensor(objects.classes, device=boxes.device)]
    on_object = functional.logsigmoid((overlaps(boxes, corners) - SAME_OBJECT) / IOU_SOFTNESS)
    matches = (own_scores.clamp(min=0) + 1e-9).log() + on_object
    best_scores = ((SHARPNESS * matches).logsumexp(0) / SHARPNESS).exp()
    return -best_scores @ best_scores.new_tensor(_shares_of_map(objects.classes, objects))


def _shares_of_map(classes: Array, objects: Detections) -> Array:
    """Return the weight of an object of each of these classes, if all classes count alike."""
    labelled = objects.classes[~objects.ignored]
    return np.asarray(1 / (classes[:, None] == labelled).sum(1) / len(set(labelled.tolist())))
