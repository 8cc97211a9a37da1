"""NewtonFool (Jang, Wu and Jha, 2017).

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain`
holds the changes that keep within the data's range.
"""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import unit


@attack(
    "newtonfool", norms=("l2",), minimal=True, targeted=False, regression=False, etsi="4.4.2.1.2"
)
def newtonfool(trial: Trial, *, steps: int = 100, eta: float = 0.01) -> None:
    """Newton steps that lower the label's probability, each at most `eta` of the seed's length."""
    # The paper's goal is 1 / classes, which the probability would never pass with two classes.
    goal = 0.98 / trial.target.model.classes
    seed_norms = trial.domain.lower.norm(dim=1).maximum(trial.domain.width.norm(dim=1) / 10)
    state = trial.state(change=trial.zeros(), longest=eta * seed_norms)
    for _ in trial.steps(steps + 1):
        result = trial.evaluate(state.change, OutcomeScores.log_odds, gradient=True)
        log_odds = result.value.double()
        probability, complement = (-log_odds).sigmoid(), log_odds.sigmoid()
        gradient_norm = probability * complement * result.gradient.norm(dim=1)
        length = torch.fmin((probability - goal) / gradient_norm, state.longest).float()
        state.change = trial.domain.clamp(state.change + length[:, None] * unit(result.gradient))
        state.done = result.failed | ~result.gradient.any(1)
