"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016).

The `trial` holds a batch of inputs, and runs the model on a *change* to each. Its `probe` does that
only for the values and gradients, whereas `evaluate` also records a failure.
"""

from functools import partial

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import nearest_boundary, shortest_move

FIRST_SHARE = 0.4
"""The first step goes only this share of the way, since a linearisation from afar misleads."""


@attack("deepfool", norms=("l2", "linf"), minimal=True, targeted=False, etsi="4.4.2.1.7", width=40)
def deepfool(trial: Trial, *, steps: int = 50, classes: int = 9, overshoot: float = 0.02) -> None:
    """Steps to the nearest boundary of the linearised model, among this many other `classes`."""
    boundaries = partial(OutcomeScores.boundaries, most=classes)
    state = trial.state(change=trial.zeros())
    for step in trial.steps(steps, cost=2):
        gaps, _, gradients = trial.probe(state.change, boundaries, gradient=True)
        nearest = torch.arange(len(trial)), nearest_boundary(trial, gaps, gradients, state.change)
        gap, gradient = gaps[nearest], gradients[nearest]
        share = min(FIRST_SHARE + step * FIRST_SHARE / 2, 1 + overshoot)
        needed = share * (trial.confidence - gap)
        lower, upper = trial.domain.lower - state.change, trial.domain.upper - state.change
        move = shortest_move(gradient, needed, lower, upper, trial.space.norm)
        state.change = trial.domain.clamp(state.change + move)
        state.done = trial.evaluate(state.change).failed | ~move.any(1)
