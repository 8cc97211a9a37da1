"""Primal-dual proximal gradient descent (Matyasko and Chau, 2021), for L1."""

import math

import torch
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import adam
from deepwitness.attacks.parts.trial import Trial

FIRST_RATIO = 0.01
"""Of the norm's weight to the loss's."""
DUAL_RATE = 0.1
SMOOTHING = 0.9


@attack("pdpgd", norms=("l1",), minimal=True)
def pdpgd(trial: Trial, *, steps: int = 500, rate: float = 0.1) -> None:
    """Proximal steps on a loss and the L1 norm, whose weight rises while the point fails."""
    own = trial.state(change=trial.zeros(), dual=trial.full(math.log(FIRST_RATIO)))
    own.smooth = own.dual.sigmoid()
    for step in trial.steps(steps):
        look, done = trial.evaluate(own.change, gradient=True), step / steps
        # The loss is the softplus of minus the margin.
        mean, root = adam(own, -look.gradient * (-look.value).sigmoid()[:, None], step)
        size = rate * 0.01**done
        moved = own.change - size * mean / root
        pull = size * (own.smooth / (1 - own.smooth))[:, None] / root
        own.change = trial.domain.clamp(moved.sign() * functional.relu(moved.abs() - pull))
        own.dual = own.dual + DUAL_RATE * (1 - 0.9 * done) * (2 * look.failed - 1)
        own.dual = own.dual.clamp(-14, 14)
        own.smooth = torch.lerp(own.dual.sigmoid(), own.smooth, SMOOTHING)
