"""Interval bound propagation as a method of training.

This is DiffAI's box domain (Mirman, Gehr and Vechev, 2018), with the schedule and the treatment of
the last layer of Gowal et al. (2018).
"""

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.errors import InputError
from deepwitness.core.registry import require_parameter
from deepwitness.graph.ops.linear import Dense
from deepwitness.hardening import METHODS, Loss, TrainingSetup, task_loss
from deepwitness.hardening.trainable import TrainableGraph

NAME = "intervals"
RAMP = 0.5
"""The share of the training over which the radius, and the weight of its worst case, grow."""
MOST_LAST_WEIGHTS = 2**16
"""The tighter bound on the last layer copies its weights for each input, so it must be small."""


@METHODS.register(NAME)
def intervals(setup: TrainingSetup, *, weight: float = 0.7) -> Loss:
    """Trains on the worst scores that interval bounds allow, which makes robustness easier to
    prove. Their loss has the share `weight`, and the clean loss the rest."""
    require_parameter(0 < weight <= 1, "intervals:weight", "above 0, and at most 1", weight)
    if setup.region.norm != "linf":
        raise InputError("intervals bound a box.\nPass --norm linf, or --method fresh.")
    model = setup.model
    assert isinstance(model, TrainableGraph)

    def loss(rows: Array, progress: float) -> Tensor:
        batch, targets = setup.examples(rows)
        ramp = min(progress / RAMP, 1)
        worst = _worst_scores(model, setup.box(batch.inputs, ramp), targets.to(model.device.place))
        clean_loss = task_loss(model.scores(batch), targets)
        return torch.lerp(clean_loss, task_loss(worst.to(targets.device), targets), weight * ramp)

    return loss


def _worst_scores(model: TrainableGraph, box: Box, targets: Tensor) -> Tensor:
    """Return the scores with the highest loss that interval bounds allow within the boxes."""
    graph, last = model.graph, model.graph.nodes[model.graph.output]
    input_bounds = model.preprocess(box.lower), model.preprocess(box.upper)
    bounds = graph.intervals(input_bounds, [graph.output, *last.operands])
    lower, upper = map(model.graph_model.scores_from_graph_output, bounds[graph.output])
    if targets.is_floating_point():  # In a regression, take the bound farther from the target.
        return lower.where(lower + upper < 2 * targets.view_as(lower), upper)
    op, (low, high) = last.op, bounds[last.operands[0]]
    gives_class_scores = low.dim() == 2 and model.graph_model.outputs > 1
    if isinstance(op, Dense) and gives_class_scores and op.weight.numel() <= MOST_LAST_WEIGHTS:
        # Bounding each difference of two scores as one sum is tighter, and is what a proof does.
        gaps = (op.weight - op.weight[targets, None]).abs()
        return op((low + high) / 2) + (gaps @ (high - low)[..., None])[..., 0] / 2
    # The true class gets its lowest score, and every other class its highest.
    return lower.where(functional.one_hot(targets, lower.shape[1]) > 0, upper)
