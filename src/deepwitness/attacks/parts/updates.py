"""The update rules that several attacks share.

A *trial* runs the model on a *change*, or perturbation, to each seed of a batch. Changes have shape
(N, features). The trial's `box` holds those that the radius allows, and its `domain` those within
the data's range.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from deepwitness.attacks.parts.losses import Loss, OutcomeScores
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.core.box import per_row

NEWTON_STEPS = 12
"""`shortest_move` takes at most this many iterations."""
DUAL_NORMS = {"linf": 1, "l2": 2, "l1": math.inf, "l0": math.inf}
"""L0 has no dual norm, and borrows that of L1."""


def unit(vectors: Tensor) -> Tensor:
    """Scale the last axis to an L2 norm of 1. Zero stays zero, and tiny values do not underflow."""
    scaled = vectors / vectors.abs().amax(-1, keepdim=True).clamp(min=1e-37)
    result: Tensor = scaled / scaled.norm(dim=-1, keepdim=True).clamp(min=1e-12)
    return result


def ascend(trial: Trial, changes: Tensor, gradient: Tensor, share: float | Tensor) -> Tensor:
    """Take the norm's steepest step, by a `share` of the radius, and project into the region."""
    if trial.space.norm in ("l1", "l0"):
        return trial.box.step(changes, gradient, float(torch.as_tensor(share).mean()) / 2)
    direction = gradient.sign() if trial.space.norm == "linf" else unit(gradient)
    return trial.box.clamp(direction.mul_(share * trial.radius).add_(changes))


def copy_rows(chosen: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """Copy the `chosen` rows of each pair's second tensor into its first."""
    if not chosen.is_cpu:  # A list of the rows would make the host wait for the device.
        for kept, new in pairs:
            kept.copy_(new.where(per_row(chosen, new), kept))
    elif len(rows := chosen.numpy().nonzero()[0]):
        for kept, new in pairs:
            kept.numpy()[rows] = new.numpy()[rows]


def random_start(trial: Trial) -> Tensor:
    """Return a random change within the radius."""
    if trial.space.norm == "linf":
        return trial.box.clamp(trial.radius * (2 * trial.uniform() - 1))
    if trial.space.norm == "l2":
        return trial.box.clamp(trial.radius * trial.uniform(len(trial), 1) * unit(trial.normal()))
    return trial.box.random_corners(trial.rng)


def projected_ascent(
    trial: Trial, steps: int, share: float, loss_at: Callable[[int], Loss]
) -> None:
    """Run PGD from a random start, on a loss that may depend on the number of steps taken."""
    state = trial.state(change=random_start(trial))
    for step in trial.steps(steps):
        gradient = trial.evaluate(state.change, loss_at(step), gradient=True).gradient
        state.change = ascend(trial, state.change, gradient, share)
    if trial.can_continue():
        trial.evaluate(state.change)


def cosine(step: int, steps: int, first: float, last: float) -> float:
    """Return the value of a cosine schedule that goes from `first` to `last`."""
    return last + (first - last) * (1 + math.cos(math.pi * step / steps)) / 2


def adam(state: State, gradient: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """Return the numerator and the denominator of Adam's step (Kingma and Ba, 2015).

    They are the gradient's running mean and root mean square. The moments are kept in `state`.
    """
    if not step:
        state.mean, state.square = torch.zeros_like(gradient), torch.zeros_like(gradient)
    state.mean.lerp_(gradient, 0.1)
    state.square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    rms = (state.square / (1 - 0.999 ** (step + 1))).sqrt_().add_(1e-8)
    return state.mean / (1 - 0.9 ** (step + 1)), rms


def shortest_move(
    gradients: Tensor, needed: Tensor, lower: Tensor, upper: Tensor, norm: str
) -> Tensor:
    """Return the shortest move within `lower` and `upper` that adds `needed` to a linear function.

    Where there is none, return the move that comes nearest. The features lie along the last axis.
    """
    signs = gradients.sign() * needed.sign()[..., None]
    room, gains = torch.where(signs > 0, upper, -lower), gradients.abs()
    needed = needed.abs()[..., None]
    if norm == "l1":
        gains, order = gains.sort(descending=True)
        offered = gains * room.gather(-1, order)
        taken = ((needed - offered.cumsum(-1) + offered) / offered).nan_to_num(0).clamp(0, 1)
        return signs * room * taken.scatter(-1, order, taken)
    # Each feature moves at its own speed until it meets a bound. The gain is concave in the time,
    # so Newton's method comes from below and ends on the solution.
    speeds = signs.abs() if norm == "linf" else gains
    rates, time = gains * speeds, torch.zeros_like(needed)
    for _ in range(NEWTON_STEPS):
        moves = torch.minimum(time * speeds, room)
        missing = needed - (gains * moves).sum(-1, keepdim=True)
        rate = (room - moves).sign_().mul_(rates).sum(-1, keepdim=True)  # Of those not at a bound.
        if ((missing <= 1e-4 * needed) | (rate == 0)).all():
            break
        time = time + (missing / rate).nan_to_num(0, 0, 0)
    return signs * torch.minimum(time * speeds, room)


def nearest_boundary(trial: Trial, gaps: Tensor, gradients: Tensor, changes: Tensor) -> Tensor:
    """Return the index of each row's nearest linearised decision boundary.

    Each boundary is the zero of a function with a value in `gaps`, shape (N, boundaries), and a
    gradient. A feature that is at the end of its range in the helpful direction does not count.
    """
    can_move = torch.where(
        gradients * -gaps.sign()[..., None] > 0,
        (changes < trial.domain.upper)[:, None],
        (changes > trial.domain.lower)[:, None],
    )
    distances: Tensor = -gaps / (gradients * can_move).norm(p=DUAL_NORMS[trial.space.norm], dim=2)
    return distances.nan_to_num(math.inf, math.inf).argmin(1)


def choose_targets(trial: Trial, classes: int = 9) -> None:
    """Give a trial without target labels each row's nearest class, judged to first order."""
    if trial.target_labels is not None or not trial.can_continue():
        return
    rivals = []

    def gaps(outcomes: OutcomeScores) -> Tensor:
        rivals.append(outcomes.rivals(classes))
        return outcomes.gaps(rivals[-1])

    result = trial.probe(trial.zeros(), gaps, gradient=True)
    nearest = nearest_boundary(trial, result.value, result.gradient, trial.zeros())
    first_samples = torch.cat(rivals[:: trial.target.gradient_samples])
    trial.target_labels = first_samples.gather(1, nearest[:, None])[:, 0]


def start_constant_search(trial: Trial, first: Tensor) -> State:
    """Start Carlini and Wagner's search for the least weight c of the loss that gives a failure."""
    return trial.state(constant=first, low=trial.full(0.0), high=trial.full(math.inf))


def update_constant(search: State, failed: Tensor) -> None:
    """Lower c where it gave a failure and raise it elsewhere: tenfold, and then by bisection."""
    search.low = search.low.where(failed, search.constant)
    search.high = search.constant.where(failed, search.high)
    between = torch.where(search.low > 0, (search.low * search.high).sqrt(), search.high / 10)
    search.constant = torch.where(search.high.isfinite(), between, 10 * search.constant)
