"""NewtonFool (Jang, Wu and Jha, 2017)."""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.contest import Contest
from deepwitness.attacks.parts.moves import unit
from deepwitness.attacks.parts.trial import Trial


@attack(
    "newtonfool", norms=("l2",), minimal=True, targeted=False, regression=False, etsi="4.4.2.1.2"
)
def newtonfool(trial: Trial, *, steps: int = 100, eta: float = 0.01) -> None:
    """Newton steps that lower the label's probability, each at most `eta` of the seed's length."""
    # With two classes, a probability of just a half would never be passed.
    lowest = 0.98 / trial.target.model.classes
    lengths = trial.domain.lower.norm(dim=1).maximum(trial.domain.width.norm(dim=1) / 10)
    own = trial.state(change=trial.zeros(), longest=eta * lengths)
    for _ in trial.steps(steps + 1):
        look = trial.evaluate(own.change, Contest.odds, gradient=True)
        probability, rest = (-look.value.double()).sigmoid(), look.value.double().sigmoid()
        slope = probability * rest * look.gradient.norm(dim=1)
        length = torch.fmin((probability - lowest) / slope, own.longest).float()
        own.change = trial.domain.clamp(own.change + length[:, None] * unit(look.gradient))
        own.done = look.failed | ~look.gradient.any(1)
