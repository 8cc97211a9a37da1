"""Carlini and Wagner's three attacks (2017)."""

import math

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import adam, constants, next_constants
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.core.norms import L0Box

INSIDE = 0.99
"""The range's ends lie where the tanh has this value, so that a feature can leave them."""
PATIENCE = 30
"""Steps without success, after which the attacks for L0 and L-infinity double their constant."""
BOUND_DECAY = 0.9
FIXED_SHARE = 0.15
"""Of the pixels that are still free, after each failure."""


@attack("carlini-wagner", norms=("l2", "linf", "l0"), minimal=True, etsi="4.4.2.1.6")
def carlini_wagner(trial: Trial, *, steps: int = 300, searches: int = 5, rate: float = 0.1) -> None:
    """Adam on the distance plus a constant times the margin, with a tanh that keeps to the range.

    Under L2 it `searches` for the least constant. Else it may double the constant so many times.
    """
    if not trial.afford():
        return
    # The first constant, and the length of a step, are those that would suit a linear model.
    look = trial.probe(trial.zeros(), gradient=True)
    slope = look.gradient.norm(dim=1).clamp(min=1e-6)
    distance = (look.value.abs() / slope).clamp(1e-4, trial.domain.width.norm(dim=1).max() / 4)
    if trial.space.norm == "l2":
        outer = constants(trial, 3 * distance / slope)
        outer.rate = (distance / 4).clamp(max=rate)
        for _ in range(searches):
            next_constants(outer, _l2(trial.fork(), outer, steps))
    elif trial.space.norm == "linf":
        first = 0.5 / look.gradient.abs().amax(1).clamp(min=1e-6)
        _linf(trial, _start(trial, first), steps * searches, searches, rate)
    else:
        _l0(trial, _start(trial, 1000 * distance / slope), steps * searches, searches, 3 * rate)


def _l2(trial: Trial, outer: State, steps: int) -> Tensor:
    """Returns whether each row met a failure. A row leaves when its loss has stopped falling."""
    own, failed = _start(trial, outer.constant), trial.full(False)
    own.rate, own.checked = outer.rate, trial.full(math.inf)
    for step in trial.steps(steps):
        look = trial.evaluate(change := _change(trial, own), gradient=True)
        failed[trial.rows] |= look.failed
        weight = own.constant * ~look.failed
        _move(trial, own, 2 * change - weight[:, None] * look.gradient, step, own.rate)
        if step and step % max(steps // 10, 1) == 0:
            loss = change.square().sum(1) - weight * look.value
            own.done, own.checked = loss > 0.9999 * own.checked, loss
    return failed


def _linf(trial: Trial, own: State, steps: int, doublings: int, rate: float) -> None:
    """Only what exceeds a bound is penalised, and after each failure the bound falls."""
    own.best, own.decay = trial.full(math.inf), trial.full(BOUND_DECAY)
    for step in trial.steps(steps):
        look = trial.evaluate(change := _change(trial, own), gradient=True)
        largest = change.abs().amax(1)
        solved = look.failed & (largest < own.best * own.decay.sqrt())
        own.best = largest.where(solved, own.best)
        own.decay = own.decay.sqrt().where(_tire(own, solved, doublings), own.decay)
        pull = -(own.constant * ~look.failed)[:, None] * look.gradient
        pull += change.sign() * (change.abs() > (own.best * own.decay)[:, None])
        _move(trial, own, pull, step, (3 * own.best * (1 - own.decay)).clamp(max=rate))


def _l0(trial: Trial, own: State, steps: int, doublings: int, rate: float) -> None:
    """The attack for L2, after each of whose failures the least useful pixels are fixed."""
    own.free = trial.domain.width > 0
    for step in trial.steps(steps):
        look = trial.evaluate(change := _change(trial, own) * own.free, gradient=True)
        box, ends = trial.box, trial.domain.upper.where(look.gradient > 0, trial.domain.lower)
        assert isinstance(box, L0Box)
        free = box.by_pixel(own.free.float()) > 0
        uses = box.by_pixel(look.gradient * (change + ends)).masked_fill(~free, math.inf)
        fixed = uses.argsort(1).argsort(1) < (FIXED_SHARE * free.sum(1, True)).floor().clamp(min=1)
        own.free = own.free & ~(box.spread(fixed, change) & look.failed[:, None])
        _tire(own, look.failed, doublings)
        own.done |= ~own.free.any(1)
        pull = 2 * change - (own.constant * ~look.failed)[:, None] * look.gradient
        _move(trial, own, pull, step, trial.full(rate))


def _tire(own: State, solved: Tensor, doublings: int) -> Tensor:
    """Double the constant of the rows that have waited too long, and return which those are."""
    own.waited = (own.waited + 1) * ~solved
    tired = own.waited >= PATIENCE
    own.constant, own.waited = own.constant * (1 + tired), own.waited * ~tired
    own.doubled = own.doubled + tired
    own.done = own.doubled > doublings
    return tired


def _start(trial: Trial, constant: Tensor) -> State:
    angle = ((2 * trial.domain.position(trial.zeros()) - 1) * INSIDE).atanh()
    return trial.state(angle=angle, constant=constant, waited=0 * constant, doubled=0 * constant)


def _change(trial: Trial, own: State) -> Tensor:
    position = (own.angle.tanh() / INSIDE + 1) / 2
    return trial.domain.clamp(torch.lerp(trial.domain.lower, trial.domain.upper, position))


def _move(trial: Trial, own: State, gradient: Tensor, step: int, rate: Tensor) -> None:
    """`gradient` is by the change."""
    mean, root = adam(own, gradient * trial.domain.width / 2 / own.angle.cosh().square(), step)
    end = math.atanh(INSIDE)
    own.angle = (own.angle - rate[:, None] * mean / root).clamp(-end, end)
