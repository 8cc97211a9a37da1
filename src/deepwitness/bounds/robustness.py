"""Proves by interval arithmetic that every allowed input keeps its seed's answer.

A *lead* is by how much the expected outcome's score exceeds another's. A *link* is the softmax or
sigmoid that ends a model.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.bounds.pixels import PixelIntervals, graph_for
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.pixel_task import PixelTask
from deepwitness.core.task import LinearTask, Task
from deepwitness.core.task_link import UnlinkingTask, task_link
from deepwitness.graph.ops.base import Interval
from deepwitness.graph.ops.linear import Dense
from deepwitness.graph.ops.rounding import FLOAT64, LARGEST, ROUNDING
from deepwitness.models.views.graph_model import GraphModel


def link_margin(model: GraphModel) -> float:
    """Return the lead that a score needs, since a softmax or sigmoid can round one away."""
    return ROUNDING if model.link else 0.0


def link_after_graph(model: GraphModel) -> str | None:
    """Return the link that the model applies to the outputs of its graph."""
    return None if model.keeps_link else model.link


def takes_graph_logits(model: GraphModel) -> bool:
    """Return whether a task without classes gets the logits that the graph ends in."""
    return task_link(model.task) is not None and task_link(model.task) == link_after_graph(model)


def task_on_graph(model: GraphModel) -> Task:
    """Return the task that states its violations in what the model's graph can show."""
    task = model.task
    if task_link(task) and not takes_graph_logits(model) and isinstance(task, UnlinkingTask):
        return task.on_outputs()
    return task


def prove_by_intervals(model: GraphModel, box: Box, expected: Array) -> Array:
    """Return which of a batch of boxes are proved to give only the `expected` answer."""
    graph, task = model.graph.on(box.device), task_on_graph(model)
    if isinstance(task, PixelTask) and not model.low_precision and model.graph_to_outputs:
        return np.array([_keeps_pixels(model, task, box[[i]], e) for i, e in enumerate(expected)])
    last = graph.nodes[graph.output]
    on_logits = takes_graph_logits(model)
    ends_too_early = model.link and not task.has_classes and not on_logits
    unsupported = model.low_precision or model.keeps_link or ends_too_early
    if unsupported or not isinstance(task, LinearTask):
        return np.zeros(len(expected), dtype=bool)
    sides = box.lower.double(), box.upper.double()
    bounds = graph.intervals(sides, graph.ancestors([graph.output]))
    # A proof holds only where no value on the way can overflow float32.
    sizes = [torch.maximum(-low, high).flatten(1).amax(1) for low, high in bounds.values()]
    representable = torch.stack(sizes).amax(0) < LARGEST
    lower, upper = (side.flatten(1) for side in bounds[graph.output])
    answers = torch.as_tensor(expected, device=box.device)
    if task.has_classes and model.outputs == 1:
        leads = torch.where(answers[:, None] == 1, lower, -upper)
    elif model.link == "sigmoid" and not on_logits:
        leads = -task.violation_bounds(lower.sigmoid(), upper.sigmoid(), expected) - ROUNDING
    elif task.has_classes and isinstance(last.op, Dense) and len(last.shape) == 1:
        leads = _leads(last.op, bounds[last.operands[0]], answers).scatter(1, answers[:, None], 1)
    else:
        leads = -task.violation_bounds(lower, upper, expected)
    always_ahead = ((leads > link_margin(model)) & leads.isfinite()).all(1)
    return to_numpy(always_ahead & representable)


def _keeps_pixels(model: GraphModel, task: PixelTask, box: Box, expected: Any) -> bool:
    if not task.has_logits:
        return False
    claims = task.pixel_claims(expected, link_after_graph(model))
    excesses = PixelIntervals.of(graph_for(model, claims), box, claims).worst_excesses()
    return bool(np.count_nonzero(~(excesses < 0)) <= claims.allowed)


def _leads(last: Dense, operand: Interval, labels: Tensor) -> Tensor:
    """Return a lower bound on the label's lead over each class, in the shape (boxes, classes).

    Each difference of two scores is bounded as one sum, which is far tighter than bounding both.
    """
    weight, bias = last.weight.double(), last.bias.double()
    leads = weight.new_zeros(len(labels), len(weight))
    for label in set(labels.tolist()):
        rows = labels == label
        gaps = Dense(weight[label] - weight, bias[label] - bias, roundoff=FLOAT64)
        leads[rows] = gaps.interval((operand[0][rows], operand[1][rows]))[0]
    # The original rounds each score on its own, so the margin is that of their terms.
    errors = last.rounding_error(operand)
    return leads - errors - errors.gather(1, labels[:, None])
