"""Auto-PGD (Croce and Hein, 2020), which chooses its own step size.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `box` holds
the changes that the radius allows.
"""

import math
from typing import Literal

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.losses import Loss, OutcomeScores
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import ascend, random_start

ALPHA = 0.75
"""A move is this share of the gradient step. The rest repeats the last move, as momentum."""
RHO = 0.75
"""The step size is halved unless more than this share of the recent steps raised the loss."""


@attack("apgd", norms=("linf", "l2"), etsi="4.4.2.1.4")
def apgd(
    trial: Trial,
    *,
    steps: int = 100,
    loss: Literal["ce", "dlr", "margin"] = "ce",
    restarts: int = 1,
) -> None:
    """Auto-PGD, on the cross-entropy, the difference of logits ratio, or the plain margin."""
    losses = {"ce": trial.loss, "dlr": OutcomeScores.dlr, "margin": OutcomeScores.target_lead}
    objective = losses[loss]
    if loss != "ce" and trial.target.target_labels is not None:
        objective = OutcomeScores.margin  # To overtake the label is not enough.
    for _ in range(restarts):
        _run(trial.fork(), objective, steps)


def checkpoints(steps: int) -> list[int]:
    """Return the steps at which the step size may be halved: the paper's w_j."""
    shares, gap = [0.0], 0.22  # This schedule's numbers are the paper's.
    while shares[-1] < 1:
        shares.append(shares[-1] + gap)
        gap = max(gap - 0.03, 0.06)
    return sorted({math.ceil(share * steps - 1e-9) for share in shares})


def _run(trial: Trial, loss: Loss, steps: int) -> None:
    start, checks = random_start(trial), checkpoints(steps)
    state = trial.state(change=start, previous=start, best=start, best_gradient=trial.zeros())
    state.best_loss = state.last_loss = state.loss_at_check = trial.full(-math.inf)
    state.step_size = trial.full(2.0)  # The paper's eta, in radii.
    state.rises, state.halved = trial.full(0.0), trial.full(True)
    for step in trial.steps(steps + 1):
        value, _, gradient = trial.evaluate(state.change, loss, gradient=step < steps)
        if step == steps:
            break
        better = (value > state.best_loss)[:, None]
        state.best = torch.where(better, state.change, state.best)
        state.best_gradient = torch.where(better, gradient, state.best_gradient)
        state.best_loss = state.best_loss.fmax(value)
        state.rises = state.rises + (value > state.last_loss)
        state.last_loss = value
        if step and step in checks:
            # A row that oscillates or has stalled halves its step, and returns to its best point.
            span = step - checks[checks.index(step) - 1]
            stalled = ~state.halved & (state.best_loss <= state.loss_at_check)
            state.halved = (state.rises <= RHO * span) | stalled
            state.step_size = torch.where(state.halved, state.step_size / 2, state.step_size)
            state.change = torch.where(state.halved[:, None], state.best, state.change)
            gradient = torch.where(state.halved[:, None], state.best_gradient, gradient)
        if step in checks:
            state.loss_at_check, state.rises = state.best_loss, trial.full(0.0)
        alpha = ALPHA if step else 1
        stepped = ascend(trial, state.change, gradient, state.step_size[:, None])
        move = alpha * (stepped - state.change) + (1 - alpha) * (state.change - state.previous)
        state.previous, state.change = state.change, trial.box.clamp(state.change + move)
