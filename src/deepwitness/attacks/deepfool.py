"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016)."""

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import linearise, shortest_move

FIRST_SHARE = 0.4
"""The first step goes only this share of the way, since a linearisation from afar misleads."""


@attack("deepfool", norms=("l2", "linf"), minimal=True, targeted=False, etsi="4.4.2.1.7", width=40)
def deepfool(trial: Trial, *, steps: int = 50, classes: int = 9, overshoot: float = 0.02) -> None:
    """Steps to the nearest boundary of the linearised model, among so many other `classes`."""
    state = trial.state(change=trial.zeros())
    for step in trial.steps(steps, cost=2):
        gap, gradient = linearise(trial, state.change, classes)
        share = min(FIRST_SHARE + step * FIRST_SHARE / 2, 1 + overshoot)
        needed = share * (trial.confidence - gap)
        lower, upper = trial.domain.lower - state.change, trial.domain.upper - state.change
        move = shortest_move(gradient, needed, lower, upper, trial.space.norm)
        state.change = trial.domain.clamp(state.change + move)
        state.done = trial.evaluate(state.change).failed | ~move.any(1)
