"""The fast adaptive boundary attack (Croce and Hein, 2020)."""

import math

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import nearest_face, shortest
from deepwitness.attacks.parts.trial import Trial

BIAS = 0.1
"""The most weight that the projection of the seed itself gets."""
EXTRAPOLATION = 1.05
BACK = 0.9


@attack("fab", norms=("linf", "l2", "l1"), minimal=True, etsi="4.4.2.1.9", width=40)
def fab(trial: Trial, *, steps: int = 100, classes: int = 9, restarts: int = 1) -> None:
    """Projects onto the linearised boundary within the range, with a bias towards the seed."""
    for restart in range(restarts):
        start = trial.zeros()
        if restart:
            nearest = trial.finds.changes.distances[trial.finds.slots(trial.seeds)]
            reach = torch.from_numpy(nearest.clip(max=trial.radius) / 2).float()
            start = trial.normal()
            start = trial.domain.clamp(start * (reach / trial.space.size(start))[:, None])
        _run(trial.fork(), start, steps, classes)


def _run(trial: Trial, start: Tensor, steps: int, classes: int) -> None:
    own, norm = trial.state(change=start), trial.space.norm
    for _ in trial.steps(steps, cost=2):
        look = trial.probe(own.change, lambda contest: contest.boundaries(classes), gradient=True)
        face = nearest_face(trial, look.value, look.gradient, own.change, norm)
        gap, slope = (each[torch.arange(len(trial)), face] for each in (look.value, look.gradient))
        # From the point, and from the seed.
        origins = torch.stack([own.change, trial.zeros()])
        needed = trial.clear_lead - gap + (slope * (own.change - origins)).sum(2)
        room = trial.domain.lower - origins, trial.domain.upper - origins
        moves = shortest(slope.expand_as(origins), needed, *room, norm)
        lengths = trial.space.size(moves)
        bias = (lengths[0] / lengths.sum(0)).nan_to_num(math.inf).clamp(max=BIAS)
        ends = origins + EXTRAPOLATION * moves
        change = trial.domain.clamp(torch.lerp(ends[0], ends[1], bias[:, None]))
        own.change = torch.where(trial.evaluate(change).failed[:, None], BACK * change, change)
