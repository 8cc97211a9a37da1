"""Auto-PGD (Croce and Hein, 2020), which chooses its own step size."""

import math
from typing import Literal

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.contest import Contest, Loss
from deepwitness.attacks.parts.moves import ascend, scatter
from deepwitness.attacks.parts.trial import Trial

NEW_SHARE = 0.75
"""Of a move. The rest repeats the last one."""
RISING_SHARE = 0.75


@attack("apgd", norms=("linf", "l2"), etsi="4.4.2.1.4")
def apgd(
    trial: Trial,
    *,
    steps: int = 100,
    loss: Literal["ce", "dlr", "margin"] = "ce",
    restarts: int = 1,
) -> None:
    """Auto-PGD, on the cross-entropy, the difference of logits ratio, or the plain margin."""
    chosen = {"ce": trial.loss, "dlr": Contest.ratio, "margin": Contest.duel}[loss]
    if loss != "ce" and trial.target.aims is not None:
        chosen = Contest.margin  # To overtake the label is not enough.
    for _ in range(restarts):
        _run(trial.fork(), chosen, steps)


def checkpoints(steps: int) -> list[int]:
    places, gap = [0.0], 0.22
    while places[-1] < 1:
        places.append(places[-1] + gap)
        gap = max(gap - 0.03, 0.06)
    return sorted({math.ceil(place * steps - 1e-9) for place in places})


def _run(trial: Trial, loss: Loss, steps: int) -> None:
    start, marks = scatter(trial), checkpoints(steps)
    own = trial.state(change=start, before=start, best=start, slope=trial.zeros())
    own.highest = own.last = own.at_mark = trial.full(-math.inf)
    own.size, own.rises, own.halved = trial.full(2.0), trial.full(0.0), trial.full(True)
    for step in trial.steps(steps + 1):
        look = trial.evaluate(own.change, loss, gradient=step < steps)
        if step == steps:
            break
        better, gradient = look.value > own.highest, look.gradient
        own.best = torch.where(better[:, None], own.change, own.best)
        own.slope = torch.where(better[:, None], gradient, own.slope)
        own.highest, own.rises = own.highest.fmax(look.value), own.rises + (look.value > own.last)
        own.last = look.value
        if step and step in marks:
            span = step - marks[marks.index(step) - 1]
            stalled = ~own.halved & (own.highest <= own.at_mark)
            own.halved = (own.rises <= RISING_SHARE * span) | stalled
            own.size = torch.where(own.halved, own.size / 2, own.size)
            own.change = torch.where(own.halved[:, None], own.best, own.change)
            gradient = torch.where(own.halved[:, None], own.slope, gradient)
        if step in marks:
            own.at_mark, own.rises = own.highest, trial.full(0.0)
        share, onward = (
            NEW_SHARE if step else 1,
            ascend(trial, own.change, gradient, own.size[:, None]),
        )
        move = share * (onward - own.change) + (1 - share) * (own.change - own.before)
        own.before, own.change = own.change, trial.box.clamp(own.change + move)
