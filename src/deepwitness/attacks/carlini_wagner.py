"""Carlini and Wagner's three attacks (2017).

Each minimises a distance minus a `constant` c times the margin of a wrong class. Adam works on `w`,
whose tanh is the position within the valid range, so that the input cannot leave the range. The
`trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain` holds
the changes that keep within the data's range.
"""

import math

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.attacks.parts.updates import adam, start_constant_search, update_constant
from deepwitness.core.norms import L0Box

TANH_LIMIT = 0.99
"""The range ends where the tanh has this value, so that a feature at an end still has a slope."""
PATIENCE = 30
"""The attacks for L0 and L-infinity double their constant after this many steps without success."""
BOUND_DECAY = 0.9
"""The bound tau of the attack for L-infinity starts at this share of the best distance so far."""
FIXED_SHARE = 0.15
"""After each failure, the attack for L0 fixes this share of the pixels that are still free."""


@attack("carlini-wagner", norms=("l2", "linf", "l0"), minimal=True, etsi="4.4.2.1.6")
def carlini_wagner(trial: Trial, *, steps: int = 300, searches: int = 5, rate: float = 0.1) -> None:
    """Adam on the distance plus a constant times the margin, with a tanh that keeps to the range.

    Under L2 it tries `searches` constants. Otherwise it may double the constant that many times.
    """
    if not trial.can_continue():
        return
    # The first constant, and the length of a step, are those that would suit a linear model.
    result = trial.probe(trial.zeros(), gradient=True)
    gradient_norm = result.gradient.norm(dim=1).clamp(min=1e-6)
    diameter = trial.domain.width.norm(dim=1).max()
    distance = (result.value.abs() / gradient_norm).clamp(1e-4, diameter / 4)
    if trial.space.norm == "l2":
        search = start_constant_search(trial, 3 * distance / gradient_norm)
        search.rate = (distance / 4).clamp(max=rate)
        for _ in range(searches):
            update_constant(search, _l2(trial.fork(), search, steps))
    elif trial.space.norm == "linf":
        first = 0.5 / result.gradient.abs().amax(1).clamp(min=1e-6)
        _linf(trial, _new_state(trial, first), steps * searches, searches, rate)
    else:
        first = 1000 * distance / gradient_norm
        _l0(trial, _new_state(trial, first), steps * searches, searches, 3 * rate)


def _l2(trial: Trial, search: State, steps: int) -> Tensor:
    """Minimise for fixed constants until the loss stops falling, and return which rows failed."""
    state, failed = _new_state(trial, search.constant), trial.full(False)
    state.rate, state.last_loss = search.rate, trial.full(math.inf)
    for step in trial.steps(steps):
        change = _change(trial, state)
        result = trial.evaluate(change, gradient=True)
        failed[trial.rows] |= result.failed
        weight = state.constant * ~result.failed
        _adam_step(trial, state, 2 * change - weight[:, None] * result.gradient, step, state.rate)
        if step and step % max(steps // 10, 1) == 0:
            loss = change.square().sum(1) - weight * result.value
            state.done, state.last_loss = loss > 0.9999 * state.last_loss, loss
    return failed


def _linf(trial: Trial, state: State, steps: int, doublings: int, rate: float) -> None:
    """Penalise only what exceeds a bound tau, and lower that bound after each failure."""
    state.best, state.decay = trial.full(math.inf), trial.full(BOUND_DECAY)
    for step in trial.steps(steps):
        change = _change(trial, state)
        result = trial.evaluate(change, gradient=True)
        largest = change.abs().amax(1)
        solved = result.failed & (largest < state.best * state.decay.sqrt())
        state.best = largest.where(solved, state.best)
        stuck = _double_if_stuck(state, solved, doublings)
        state.decay = state.decay.sqrt().where(stuck, state.decay)
        gradient = -(state.constant * ~result.failed)[:, None] * result.gradient
        tau = state.best * state.decay
        gradient += change.sign() * (change.abs() > tau[:, None])
        step_size = (3 * state.best * (1 - state.decay)).clamp(max=rate)
        _adam_step(trial, state, gradient, step, step_size)


def _l0(trial: Trial, state: State, steps: int, doublings: int, rate: float) -> None:
    """Run the attack for L2, and after each failure fix the least important pixels."""
    state.free = trial.domain.width > 0
    for step in trial.steps(steps):
        change = _change(trial, state) * state.free
        result = trial.evaluate(change, gradient=True)
        box, ends = trial.box, trial.domain.upper.where(result.gradient > 0, trial.domain.lower)
        assert isinstance(box, L0Box)
        free = box.by_pixel(state.free.float()) > 0
        importance = box.by_pixel(result.gradient * (change + ends)).masked_fill(~free, math.inf)
        count = (FIXED_SHARE * free.sum(1, keepdim=True)).floor().clamp(min=1)
        fixed = importance.argsort(1).argsort(1) < count
        state.free = state.free & ~(box.spread(fixed, change) & result.failed[:, None])
        _double_if_stuck(state, result.failed, doublings)
        state.done |= ~state.free.any(1)
        gradient = 2 * change - (state.constant * ~result.failed)[:, None] * result.gradient
        _adam_step(trial, state, gradient, step, trial.full(rate))


def _double_if_stuck(state: State, solved: Tensor, doublings: int) -> Tensor:
    """Double the constant of the rows that have waited too long, and return which those are."""
    state.waited = (state.waited + 1) * ~solved
    stuck = state.waited >= PATIENCE
    state.constant, state.waited = state.constant * (1 + stuck), state.waited * ~stuck
    state.doubled = state.doubled + stuck
    state.done = state.doubled > doublings
    return stuck


def _new_state(trial: Trial, constant: Tensor) -> State:
    w = ((2 * trial.domain.position(trial.zeros()) - 1) * TANH_LIMIT).atanh()
    return trial.state(w=w, constant=constant, waited=0 * constant, doubled=0 * constant)


def _change(trial: Trial, state: State) -> Tensor:
    position = (state.w.tanh() / TANH_LIMIT + 1) / 2
    return trial.domain.clamp(torch.lerp(trial.domain.lower, trial.domain.upper, position))


def _adam_step(trial: Trial, state: State, gradient: Tensor, step: int, rate: Tensor) -> None:
    """Update `w`, given the gradient with respect to the change."""
    mean, rms = adam(state, gradient * trial.domain.width / 2 / state.w.cosh().square(), step)
    end = math.atanh(TANH_LIMIT)
    state.w = (state.w - rate[:, None] * mean / rms).clamp(-end, end)
