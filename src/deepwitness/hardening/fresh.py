"""Adversarial training (Madry et al., 2018)."""

import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.registry import require_parameter
from deepwitness.hardening import METHODS, Loss, TrainingSetup, task_loss

RAMP = 0.2
"""The share of the training over which the radius grows, so that the model does not collapse."""


@METHODS.register("fresh")
def fresh(setup: TrainingSetup, *, steps: int = 7) -> Loss:
    """Trains on adversarial examples, which `steps` steps of PGD from a random start make anew for
    each batch."""
    require_parameter(1 <= steps <= 1000, "fresh:steps", "from 1 to 1,000", steps)
    # A stride of 1 crosses the whole region, which is two radii wide. So together the steps cover
    # 2.5 radii, as in the paper. A single step covers half of that.
    stride = min(1.25 / steps, 0.625)

    def loss(rows: Array, progress: float) -> Tensor:
        batch, targets = setup.examples(rows)
        box = setup.box(batch.inputs, min(progress / RAMP, 1))
        points = box.uniform(setup.rng)
        for _ in range(steps):
            scores = setup.model.scores(batch.with_inputs(points.requires_grad_()), learning=False)
            (gradient,) = torch.autograd.grad(task_loss(scores, targets) * len(rows), points)
            points = box.step(points.detach(), gradient.nan_to_num(0, 0, 0), stride)
        return task_loss(setup.model.scores(batch.with_inputs(box.project(points))), targets)

    return loss
