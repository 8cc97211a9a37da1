"""Decoupled direction and norm (Rony et al., 2019). `epsilon` is the change's current norm.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain`
holds the changes that keep within the data's range.
"""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import cosine, unit


@attack("ddn", norms=("l2",), minimal=True)
def ddn(trial: Trial, *, steps: int = 200, gamma: float = 0.05) -> None:
    """Gradient steps on a sphere that shrinks by `gamma` while the point fails, and else grows."""
    largest = torch.maximum(-trial.domain.lower, trial.domain.upper).norm(dim=1)
    state = trial.state(change=trial.zeros(), epsilon=trial.full(1.0), largest=largest)
    for step in trial.steps(steps):
        _, failed, gradient = trial.evaluate(state.change, trial.loss, gradient=True)
        direction = unit(torch.where(gradient.any(1, keepdim=True), gradient, trial.normal()))
        factor = torch.where(failed, 1 - gamma, 1 + gamma)
        state.epsilon = (state.epsilon * factor).fmin(state.largest)
        moved = unit(state.change + cosine(step, steps, 1, 0.01) * direction)
        state.change = trial.domain.clamp(state.epsilon[:, None] * moved)
