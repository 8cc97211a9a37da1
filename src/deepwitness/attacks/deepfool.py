"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016)."""

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import nearest_face, shortest
from deepwitness.attacks.parts.trial import Trial

CAUTION = 0.4
"""The first steps go only a part of the way, since a linearisation from afar misleads."""


@attack("deepfool", norms=("l2", "linf"), minimal=True, targeted=False, etsi="4.4.2.1.7", width=40)
def deepfool(trial: Trial, *, steps: int = 50, classes: int = 9, overshoot: float = 0.02) -> None:
    """Steps to the nearest boundary of the linearised model, among so many other `classes`."""
    own, norm = trial.state(change=trial.zeros()), trial.space.norm
    for step in trial.steps(steps, cost=2):
        look = trial.probe(own.change, lambda contest: contest.boundaries(classes), gradient=True)
        face = nearest_face(trial, look.value, look.gradient, own.change, norm)
        gap, slope = (each[torch.arange(len(trial)), face] for each in (look.value, look.gradient))
        room = trial.domain.lower - own.change, trial.domain.upper - own.change
        share = min(CAUTION + step * CAUTION / 2, 1 + overshoot)
        move = shortest(slope, share * (trial.clear_lead - gap), *room, norm)
        own.change = trial.domain.clamp(own.change + move)
        own.done = trial.evaluate(own.change).failed | ~move.any(1)
