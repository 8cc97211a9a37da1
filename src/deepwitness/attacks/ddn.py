"""Decoupled direction and norm (Rony et al., 2019)."""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import cosine, unit
from deepwitness.attacks.parts.trial import Trial


@attack("ddn", norms=("l2",), minimal=True)
def ddn(trial: Trial, *, steps: int = 200, gamma: float = 0.05) -> None:
    """Gradient steps on a sphere, which shrinks by `gamma` while the point fails, and else
    grows."""
    longest = torch.maximum(-trial.domain.lower, trial.domain.upper).norm(dim=1)
    own = trial.state(change=trial.zeros(), length=trial.full(1.0), longest=longest)
    for step in trial.steps(steps):
        look = trial.evaluate(own.change, trial.loss, gradient=True)
        direction = unit(torch.where(look.gradient.any(1, True), look.gradient, trial.normal()))
        own.length = (own.length * torch.where(look.failed, 1 - gamma, 1 + gamma)).fmin(own.longest)
        moved = unit(own.change + cosine(step, steps, 1, 0.01) * direction)
        own.change = trial.domain.clamp(own.length[:, None] * moved)
