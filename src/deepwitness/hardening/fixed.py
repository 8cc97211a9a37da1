"""Retraining on stored failures (Zaman Farsa, Wang and Nadeem, "Deep Concolic")."""

import numpy as np
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.registry import require_parameter
from deepwitness.hardening import METHODS, Loss, TrainingSetup, task_loss


@METHODS.register("fixed")
def fixed(setup: TrainingSetup, *, share: float = 0.25) -> Loss:
    """Retrains on stored failures of the original model, which replace up to `share` of the
    training inputs."""
    require_parameter(0 <= share <= 1, "fixed:share", "from 0 to 1", share)
    count = len(setup.targets)
    failures, failure_targets = setup.failures(round(share * count))
    replacements = np.full(count, -1)  # The failure that replaces each training input, if any.
    replacements[setup.rng.permutation(count)[: len(failures)]] = np.arange(len(failures))

    def loss(rows: Array, _progress: float) -> Tensor:
        batch, targets = setup.examples(rows)
        replaced = np.flatnonzero(replacements[rows] >= 0)
        if len(replaced) > 0:
            chosen = replacements[rows[replaced]]
            stored = failures[chosen].to(targets.device)
            batch.inputs[replaced] = stored.inputs
            for name, values in batch.context.items():
                values[replaced] = stored.context[name].to(values)
            targets[replaced] = failure_targets[chosen].to(targets)
        return task_loss(setup.model.scores(batch), targets)

    return loss
