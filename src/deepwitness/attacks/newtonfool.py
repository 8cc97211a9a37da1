"""NewtonFool (Jang, Wu and Jha, 2017).

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain`
holds the changes that keep within the data's range.
"""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial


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
        gradient = result.gradient.double()  # A tiny one's squares would underflow in float32.
        slope = torch.linalg.vector_norm(gradient, dim=1)
        # With the odds against the label, the probability p is 1 / (1 + odds), and its gradient's
        # length is p * (1 - p) * slope. This is Newton's step, (p - goal) over that length.
        odds = result.value.double().exp_()
        newton = (1 - goal - goal * odds) * (1 + 1 / odds) / slope
        factors = (torch.fmin(newton, state.longest) / slope).nan_to_num_(0, 0, 0)
        state.change = trial.domain.clamp(state.change + gradient.mul_(factors[:, None]).float())
        state.done = result.failed | (slope == 0)
