"""The fast adaptive boundary attack (Croce and Hein, 2020).

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain`
holds the changes that keep within the data's range. `evaluate` records failures, and `probe` does
not.
"""

import math

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.parts.updates import DUAL_NORMS, shortest_move

ALPHA_MAX = 0.1
"""The projection of the seed gets at most this weight beside that of the current point."""
ETA = 1.05
"""A step overshoots the boundary by this factor."""
BETA = 0.9
"""A change that fails is scaled back by this factor."""


@attack("fab", norms=("linf", "l2", "l1"), minimal=True, etsi="4.4.2.1.9", width=40)
def fab(trial: Trial, *, steps: int = 100, classes: int = 9, restarts: int = 1) -> None:
    """Projects onto the linearised boundary within the range, with a bias towards the seed."""
    for restart in range(restarts):
        start = trial.zeros()
        if restart:
            nearest = trial.best.changes.distances[trial.best.slots(trial.seeds)]
            distance = trial.tensor(nearest.clip(max=trial.radius) / 2).float()
            start = trial.normal()
            start = trial.domain.clamp(start * (distance / trial.space.size(start))[:, None])
        _run(trial.fork(), start, steps, classes)


def _run(trial: Trial, start: Tensor, steps: int, classes: int) -> None:
    state = trial.state(change=start)
    for _ in trial.steps(steps, cost=2):
        gap, gradient = _nearest_hyperplane(trial, state.change, classes)
        # Both the current point and the seed are projected onto the boundary.
        origins = torch.stack([state.change, trial.zeros()])
        needed = trial.confidence - gap + (gradient * (state.change - origins)).sum(2)
        lower, upper = trial.domain.lower - origins, trial.domain.upper - origins
        moves = shortest_move(gradient.expand_as(origins), needed, lower, upper, trial.space.norm)
        lengths = trial.space.size(moves)
        alpha = (lengths[0] / lengths.sum(0)).nan_to_num(math.inf).clamp(max=ALPHA_MAX)
        from_point, from_seed = origins + ETA * moves
        change = trial.domain.clamp(torch.lerp(from_point, from_seed, alpha[:, None]))
        state.change = torch.where(trial.evaluate(change).failed[:, None], BETA * change, change)


def _nearest_hyperplane(trial: Trial, changes: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the score gap and its gradient for the class whose linearised boundary is nearest.

    As in the paper, the distance ignores the valid range, and the side on which the point lies.
    """
    gaps, _, gradients = trial.probe(changes, lambda each: each.boundaries(classes), gradient=True)
    distances = gaps.abs() / gradients.norm(p=DUAL_NORMS[trial.space.norm], dim=2)
    nearest = torch.arange(len(trial)), distances.nan_to_num(math.inf, math.inf).argmin(1)
    return gaps[nearest], gradients[nearest]
