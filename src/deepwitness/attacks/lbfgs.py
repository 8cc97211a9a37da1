"""The first adversarial attack (Szegedy et al., 2014): L-BFGS within the valid range.

As in the textbooks, `s` holds the latest steps and `y` the changes of the gradient over them. The
`trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain` holds
the changes that keep within the data's range.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.attacks.parts.updates import (
    choose_targets,
    start_constant_search,
    unit,
    update_constant,
)

MEMORY = 5
"""This many pairs of `s` and `y` are kept."""
FIRST_LENGTH = 0.3
"""While no curvature is known, a step is at most this long."""


@attack("lbfgs", norms=("l2",), minimal=True, etsi="4.4.2.1.1", width=24)
def lbfgs(trial: Trial, *, steps: int = 25, searches: int = 10) -> None:
    """Minimises the squared distance plus a constant times the target's cross-entropy. It tries
    `searches` constants, to find the least that gives a failure."""
    choose_targets(trial)
    search = start_constant_search(trial, trial.full(1.0))
    search.start = trial.zeros()
    for _ in range(searches):
        update_constant(search, _minimise(trial.fork(), search, steps))


def _minimise(trial: Trial, search: State, steps: int) -> Tensor:
    """Run L-BFGS with a line search per row, and return whether each row's minimum fails."""
    fails = trial.full(False)
    state = trial.state(change=search.start.clone(), constant=search.constant)
    state.gradient, state.direction = trial.zeros(), trial.zeros()
    state.s, state.y = search.start.new_zeros(2, len(trial), MEMORY, search.start.shape[1])
    state.loss, state.length = trial.full(math.inf), trial.full(1.0)
    for _ in trial.steps(steps):
        change = trial.domain.clamp(state.change + state.length[:, None] * state.direction)
        result = trial.evaluate(change, OutcomeScores.log_odds, gradient=True)
        # The cross-entropy is the softplus of minus the log-odds.
        loss = change.square().sum(1) + state.constant * functional.softplus(-result.value)
        weight = state.constant * (-result.value).sigmoid()
        gradient = 2 * change - weight[:, None] * result.gradient
        s, y = change - state.change, gradient - state.gradient
        accepted = loss <= state.loss + 1e-4 * (state.gradient * s).sum(1).clamp(max=0)  # Armijo.
        curved = accepted & ((s * y).sum(1) > 1e-12)
        state.s[curved] = torch.cat([s[curved, None], state.s[curved, :-1]], dim=1)
        state.y[curved] = torch.cat([y[curved, None], state.y[curved, :-1]], dim=1)
        state.done = (accepted & (state.loss - loss < 1e-4 * loss)) | (state.length < 1e-3)
        state.change[accepted], state.gradient[accepted] = change[accepted], gradient[accepted]
        state.loss = loss.where(accepted, state.loss)
        state.length = (state.length / 3).where(~accepted, 1)
        state.direction = _direction(trial, state)
        rows = trial.rows[accepted]
        fails[rows], search.start[rows] = result.failed[accepted], change[accepted]
    return fails


def _direction(trial: Trial, state: State) -> Tensor:
    """Return the direction of the two-loop recursion, on the features that no bound holds back."""
    lower, upper = trial.domain.lower, trial.domain.upper
    free = torch.where(state.gradient < 0, state.change < upper, state.change > lower)
    s, y = state.s * free[:, None], state.y * free[:, None]
    curvatures = (s * y).sum(2, keepdim=True)
    rho = torch.where(curvatures > 1e-12, 1 / curvatures, 0)
    direction, alphas = -state.gradient * free, []
    steepest = unit(direction) * (direction.norm(dim=1, keepdim=True) / 2).clamp(max=FIRST_LENGTH)
    for i in range(MEMORY):
        alphas.append(rho[:, i] * (s[:, i] * direction).sum(1, keepdim=True))
        direction = direction - alphas[i] * y[:, i]
    direction = direction * curvatures[:, 0] / y[:, 0].square().sum(1, keepdim=True)
    for i in reversed(range(MEMORY)):
        beta = rho[:, i] * (y[:, i] * direction).sum(1, keepdim=True)
        direction = direction + (alphas[i] - beta) * s[:, i]
    return torch.where(rho[:, 0] > 0, direction, steepest).nan_to_num()
