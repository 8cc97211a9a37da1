"""Refusing a box format that does not suit a model's values, although it fits their shapes."""

import torch
from torch import Tensor

from deepwitness.core.errors import InputError
from deepwitness.tasks.boxes.formats import DETR, OTHER_FORMAT, SIGMOID_DETR, BoxFormat
from deepwitness.tasks.boxes.function import RESULT, BoxFunction

FARTHEST_FRACTION = 2
"""Boxes with a centre beyond this are in pixels."""
FEWEST_QUERIES = 50
"""With this many queries, a DETR has more of them than a picture has objects."""


def are_pixels(corners: Tensor) -> Tensor:
    """Return for each picture whether its boxes, shape (N, K, 4), are in pixels."""
    centres = (corners[..., :2] + corners[..., 2:]).detach() / 2
    return centres.amax((1, 2)) > FARTHEST_FRACTION


def check_table(table: Tensor, box_format: BoxFormat, is_declared: bool) -> None:
    """Refuse the table of a few pictures unless it holds boxes and scores.

    `is_declared` says whether the model's own metadata names the format.
    """
    doubt = _doubt_about_scores(table, box_format) or _doubt_about_boxes(table, box_format)
    if not doubt and not is_declared and box_format in (DETR, SIGMOID_DETR):
        doubt = _doubt_about_logits(table[..., 4:], box_format)
    is_function = isinstance(box_format.table, BoxFunction)
    if doubt:
        remedy = RESULT if is_function else OTHER_FORMAT
        raise InputError(f"with --boxes {box_format.name}, {doubt}.\n{remedy}")
    if is_function:
        _refuse_background(table[..., 4:], box_format.name)


def _refuse_background(scores: Tensor, name: str) -> None:
    """Refuse a softmax that still has its class for `no object`, whose boxes would be objects."""
    scores = scores[scores.any(2)]
    if len(scores) < FEWEST_QUERIES or scores.shape[1] < 2:
        return
    if (scores.sum(1) - 1).abs().max() > 0.01:
        return
    for end, column, others in ("first", 0, "1:"), ("last", -1, ":-1"):
        if (scores[:, column] > 0.5).float().mean() > 0.75:
            raise InputError(
                f"with --boxes {name}, the scores add up to 1 and most boxes have the {end} class, "
                f"which seems to be the background.\nLeave it out, as in scores[..., {others}]."
            )


def _doubt_about_scores(table: Tensor, box_format: BoxFormat) -> str | None:
    _, boxes, columns = table.shape
    if box_format.class_scores is None:
        scores, labels = table[..., 4], table[..., 5]
        if (labels != labels.round()).any():
            return "the model's labels are not whole numbers"
    else:
        scores = box_format.class_scores(table[..., 4:])
        if not scores.shape[2]:
            return "the model has no class"
        if columns > max(10 * boxes, 500):
            return f"the model would have {scores.shape[2]:,} classes and only {boxes:,} boxes"
    # A list may be padded with -1, and quantised scores are a little off.
    lowest = -1 if box_format.class_scores is None else -0.05
    if scores.min() < lowest or scores.max() > 1.05:
        return f"the scores run from {scores.min():.3g} to {scores.max():.3g}, and not from 0 to 1"
    return None


def _doubt_about_boxes(table: Tensor, box_format: BoxFormat) -> str | None:
    corners = table[..., :4]
    if not box_format.may_be_pixels and are_pixels(corners).any():
        return f"the corners reach {corners.max():.4g}, so they are no fractions of the picture"
    is_listed = box_format.class_scores is None
    corners = corners[table[..., 4] > 0 if is_listed else table.any(2)]  # The rest is padding.
    inverted = (corners[..., 2:] < corners[..., :2]).any(-1)
    if inverted.sum() > inverted.numel() / 4:
        return "many boxes have a negative width or height"
    return None


def _doubt_about_logits(logits: Tensor, box_format: BoxFormat) -> str | None:
    """Tell DETR, most of whose queries choose its last class, from the variants without that."""
    if logits.shape[1] < FEWEST_QUERIES:
        return None
    best, classes = logits.max(2)
    chooses_last = classes == logits.shape[2] - 1
    if box_format is DETR and chooses_last.float().mean() < 0.2 and best.median() < -1:
        return "the last class would be `no object`, but the logits look like those of a sigmoid"
    if (
        box_format is SIGMOID_DETR
        and (chooses_last & (torch.sigmoid(best) > 0.9)).float().mean() > 0.5
    ):
        return "most queries would find the last class, which looks like DETR's `no object`"
    return None
