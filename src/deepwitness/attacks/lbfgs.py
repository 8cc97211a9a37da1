"""The first adversarial attack (Szegedy et al., 2014): L-BFGS within the range."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.contest import Contest
from deepwitness.attacks.parts.moves import choose_aims, constants, next_constants, unit
from deepwitness.attacks.parts.trial import State, Trial

MEMORY = 5
FIRST_LENGTH = 0.3


@attack("lbfgs", norms=("l2",), minimal=True, etsi="4.4.2.1.1", width=24)
def lbfgs(trial: Trial, *, steps: int = 25, searches: int = 10) -> None:
    """Minimises the squared distance plus a constant times the target's cross-entropy, and
    `searches` for the least constant that gives a failure."""
    choose_aims(trial)
    outer = constants(trial, trial.full(1.0))
    outer.start = trial.zeros()
    for _ in range(searches):
        next_constants(outer, _minimise(trial.fork(), outer, steps))


def _minimise(trial: Trial, outer: State, steps: int) -> Tensor:
    """Each row has its own line search. Returns whether each one's minimum fails."""
    pairs, fails = torch.zeros(len(trial), MEMORY, outer.start.shape[1]), trial.full(False)
    own = trial.state(change=outer.start.clone(), slope=trial.zeros(), direction=trial.zeros())
    own.moves, own.turns, own.constant = pairs, pairs.clone(), outer.constant
    own.value, own.length = trial.full(math.inf), trial.full(1.0)
    for _ in trial.steps(steps):
        tried = trial.domain.clamp(own.change + own.length[:, None] * own.direction)
        look = trial.evaluate(tried, Contest.odds, gradient=True)
        value = tried.square().sum(1) + own.constant * functional.softplus(-look.value)
        slope = 2 * tried - (own.constant * (-look.value).sigmoid())[:, None] * look.gradient
        move, turn = tried - own.change, slope - own.slope
        accepted = value <= own.value + 1e-4 * (own.slope * move).sum(1).clamp(max=0)
        curved = accepted & ((move * turn).sum(1) > 1e-12)
        own.moves[curved] = torch.cat([move[curved, None], own.moves[curved, :-1]], dim=1)
        own.turns[curved] = torch.cat([turn[curved, None], own.turns[curved, :-1]], dim=1)
        own.done = (accepted & (own.value - value < 1e-4 * value)) | (own.length < 1e-3)
        own.change[accepted], own.slope[accepted] = tried[accepted], slope[accepted]
        own.value, own.length = (
            value.where(accepted, own.value),
            (own.length / 3).where(~accepted, 1),
        )
        own.direction = _direction(trial, own)
        rows = trial.rows[accepted]
        fails[rows], outer.start[rows] = look.failed[accepted], tried[accepted]
    return fails


def _direction(trial: Trial, own: State) -> Tensor:
    """The two-loop recursion, on the features that no side holds back."""
    domain = trial.domain
    free = torch.where(own.slope < 0, own.change < domain.upper, own.change > domain.lower)
    moves, turns = own.moves * free[:, None], own.turns * free[:, None]
    curvatures = (moves * turns).sum(2, keepdim=True)
    weights = torch.where(curvatures > 1e-12, 1 / curvatures, 0)
    direction, shares = -own.slope * free, []
    plain = unit(direction) * (direction.norm(dim=1, keepdim=True) / 2).clamp(max=FIRST_LENGTH)
    for place in range(MEMORY):
        shares.append(weights[:, place] * (moves[:, place] * direction).sum(1, keepdim=True))
        direction = direction - shares[-1] * turns[:, place]
    direction = direction * curvatures[:, 0] / turns[:, 0].square().sum(1, keepdim=True)
    for place in reversed(range(MEMORY)):
        back = weights[:, place] * (turns[:, place] * direction).sum(1, keepdim=True)
        direction = direction + (shares[place] - back) * moves[:, place]
    return torch.where(weights[:, 0] > 0, direction, plain).nan_to_num()
