"""Proves by interval arithmetic that every allowed input keeps its seed's answer.

A *lead* is by how much the expected outcome's score exceeds another's. A *link* is the softmax or
sigmoid that ends a model.
"""

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.task import LinearTask
from deepwitness.graph.ops.base import Interval
from deepwitness.graph.ops.linear import Dense
from deepwitness.graph.ops.rounding import FLOAT64, LARGEST, ROUNDING
from deepwitness.models.views.graph_model import GraphModel


def link_margin(model: GraphModel) -> float:
    """Return the lead that a score needs, since a softmax or sigmoid can round one away."""
    return ROUNDING if model.link else 0.0


def prove_by_intervals(model: GraphModel, box: Box, expected: Array) -> Array:
    """Return which of a batch of boxes are proved to give only the `expected` answer."""
    graph, task = model.graph.on(box.device), model.task
    last = graph.nodes[graph.output]
    ends_too_early = model.link and not task.has_classes  # The graph stops before the link.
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
    elif model.link == "sigmoid":
        leads = -task.violation_bounds(lower.sigmoid(), upper.sigmoid(), expected) - ROUNDING
    elif task.has_classes and isinstance(last.op, Dense) and len(last.shape) == 1:
        leads = _leads(last.op, bounds[last.operands[0]], answers).scatter(1, answers[:, None], 1)
    else:
        leads = -task.violation_bounds(lower, upper, expected)
    always_ahead = ((leads > link_margin(model)) & leads.isfinite()).all(1)
    return to_numpy(always_ahead & representable)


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
