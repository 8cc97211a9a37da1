"""Zeroth-order optimisation (Chen et al., 2017): Carlini and Wagner's L2, without gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.moves import constants, next_constants
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.core.model import Access

REACH = 1e-3
"""Of a difference quotient. A tenth of it, as in the paper, would drown in float32."""
FEWEST_STEPS = 30
"""Under a limit on queries, a step takes so few coordinates that this many fit."""


@attack("zoo", norms=("l2",), needs=Access.SCORES, minimal=True, etsi="4.4.3.1", width=128)
def zoo(
    trial: Trial, *, steps: int = 100, searches: int = 3, coordinates: int = 64, rate: float = 0.1
) -> None:
    """Adam on so many `coordinates` at a time, whose slopes are symmetric difference quotients."""
    affordable = max(min(trial.target.most_queries, 2**31) // (2 * FEWEST_STEPS), 1)
    count = int(min(coordinates, affordable, features := trial.box.lower.shape[1]))
    if not trial.afford(2 * count):
        return
    # The first constant, and the length of a step, are those that would suit a linear model.
    _, margins, slopes = _quotients(trial, trial.zeros(), count)
    slope = (features * slopes.square().mean(1)).sqrt().clamp(min=1e-6)
    distance = (margins.mean(1).abs() / slope).clamp(1e-4, trial.domain.width.norm(dim=1).max() / 4)
    outer = constants(trial, 6 * distance / slope)
    turns = max(steps * count / features, 1)
    outer.rate = (12 * distance / features**0.5 / turns).clamp(max=rate)
    for _ in range(searches):
        next_constants(outer, _descend(trial.fork(), outer, steps, count))


def _quotients(trial: Trial, changes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Some coordinates, with the margin and its slope at each.

    Half of a coordinate's chance goes by how far it has moved.
    """
    weights = changes.abs() / changes.abs().mean(1, True).clamp(min=1e-12) + 1
    keys = trial.uniform().log() / (weights * (trial.domain.width > 0))
    chosen = keys.nan_to_num(-torch.inf).topk(count).indices
    nudges = REACH * functional.one_hot(chosen, changes.shape[1])
    sides = trial.domain[:, None].clamp(changes[:, None] + torch.cat([nudges, -nudges], 1))
    up, down = trial.probe(sides).value.nan_to_num(0, 0, 0).chunk(2, dim=1)
    spans = (sides[:, :count] - sides[:, count:]).sum(2)
    return chosen, (up + down) / 2, ((up - down) / spans).nan_to_num(0, 0, 0)


def _descend(trial: Trial, outer: State, steps: int, count: int) -> Tensor:
    """Returns whether each row met a failure."""
    own = trial.state(change=trial.zeros(), constant=outer.constant, rate=outer.rate)
    own.mean, own.square, own.turns = (trial.zeros() for _ in range(3))
    failed = trial.full(False)
    for step in trial.steps(steps, cost=2 * count + 1):
        chosen, margins, slopes = _quotients(trial, own.change, count)
        now, turns = own.change.gather(1, chosen), own.turns.gather(1, chosen) + 1
        still_short = margins < trial.clear_lead[:, None]
        slope = 2 * now - own.constant[:, None] * slopes * still_short
        mean = torch.lerp(own.mean.gather(1, chosen), slope, 0.1)
        square = torch.lerp(own.square.gather(1, chosen), slope.square(), 0.001)
        for kept, new in ((own.turns, turns), (own.mean, mean), (own.square, square)):
            kept.scatter_(1, chosen, new)
        move = mean / (1 - 0.9**turns) / ((square / (1 - 0.999**turns)).sqrt() + 1e-8)
        moved = now - own.rate[:, None] * (1 - step / steps) * move
        own.change = trial.domain.clamp(own.change.scatter(1, chosen, moved))
        failed[trial.rows] |= trial.evaluate(own.change).failed
    return failed
