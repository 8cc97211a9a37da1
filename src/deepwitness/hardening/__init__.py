"""The methods by which `harden` trains a model to be robust, each of which builds a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.core.batch import Batch
from deepwitness.core.box import Box
from deepwitness.core.region import Ball
from deepwitness.core.registry import Registry
from deepwitness.hardening.trainable import TrainableModel

Loss = Callable[[Array, float], Tensor]
"""Returns the loss on some rows of the training data, given the training's progress from 0 to 1."""

METHODS = Registry[Loss]("method of hardening", __name__)


@dataclass(frozen=True)
class TrainingSetup:
    """The model and the data from which a method builds its loss."""

    model: TrainableModel
    inputs: Callable[[Array], Batch]
    """Returns the training inputs in these rows, with the model's other inputs if it has any."""
    targets: Tensor
    """Each training input's class index, or its outputs in a regression."""
    region: Ball
    """Gives the norm, the radius and the valid range. Its centres do not matter."""
    rng: np.random.Generator
    failures: Callable[[int], tuple[Batch, Tensor]]
    """Returns up to this many failing inputs of the original model, and their targets."""

    def examples(self, rows: Array) -> tuple[Batch, Tensor]:
        """Return these rows' inputs and targets, on the device where the losses are computed."""
        home = self.model.device.home
        return self.inputs(rows).to(home), self.targets[rows].to(home)

    def box(self, centres: Tensor, share: float) -> Box:
        """Return the regions around these inputs, with this share of the radius."""
        region = replace(self.region, centres=centres, radius=share * self.region.radius)
        return region.box(np.arange(len(centres)))


def task_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy, or in a regression the mean squared error."""
    if targets.is_floating_point():
        return functional.mse_loss(scores, targets.view_as(scores))
    return functional.cross_entropy(scores, targets)
