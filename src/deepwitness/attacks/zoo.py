"""Zeroth-order optimisation (Chen et al., 2017): Carlini and Wagner's L2, without gradients.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `domain`
holds the changes that keep within the data's range. `evaluate` records failures, and `probe` does
not.
"""

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.attacks.parts.updates import start_constant_search, update_constant
from deepwitness.core.model import Access

H = 1e-3
"""The step of a difference quotient. A tenth of it, as in the paper, would drown in float32."""
FEWEST_STEPS = 30
"""Under a limit on queries, a step takes fewer coordinates, so that this many steps fit."""


@attack("zoo", norms=("l2",), needs=Access.SCORES, minimal=True, etsi="4.4.3.1", width=128)
def zoo(
    trial: Trial, *, steps: int = 100, searches: int = 3, coordinates: int = 64, rate: float = 0.1
) -> None:
    """Adam on this many `coordinates` at a time, with symmetric difference quotients as slopes."""
    affordable = max(min(trial.target.most_queries, 2**31) // (2 * FEWEST_STEPS), 1)
    features = trial.box.lower.shape[1]
    count = int(min(coordinates, affordable, features))
    if not trial.can_continue(2 * count):
        return
    # The first constant, and the length of a step, are those that would suit a linear model.
    _, margins, slopes = _quotients(trial, trial.zeros(), count)
    gradient_norm = (features * slopes.square().mean(1)).sqrt().clamp(min=1e-6)
    diameter = trial.domain.width.norm(dim=1).max()
    distance = (margins.mean(1).abs() / gradient_norm).clamp(1e-4, diameter / 4)
    search = start_constant_search(trial, 6 * distance / gradient_norm)
    updates = max(steps * count / features, 1)
    search.rate = (12 * distance / features**0.5 / updates).clamp(max=rate)
    for _ in range(searches):
        update_constant(search, _descend(trial.fork(), search, steps, count))


def _quotients(trial: Trial, changes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `count` random coordinates per row, and the margin and its derivative at each.

    Half of a coordinate's chance goes by how far it has moved.
    """
    weights = changes.abs() / changes.abs().mean(1, True).clamp(min=1e-12) + 1
    keys = trial.uniform().log() / (weights * (trial.domain.width > 0))
    chosen = keys.nan_to_num(-torch.inf).topk(count).indices
    nudges = H * functional.one_hot(chosen, changes.shape[1])
    sides = trial.domain[:, None].clamp(changes[:, None] + torch.cat([nudges, -nudges], 1))
    up, down = trial.probe(sides).value.nan_to_num(0, 0, 0).chunk(2, dim=1)
    spans = (sides[:, :count] - sides[:, count:]).sum(2)
    return chosen, (up + down) / 2, ((up - down) / spans).nan_to_num(0, 0, 0)


def _descend(trial: Trial, search: State, steps: int, count: int) -> Tensor:
    """Run Adam, with a count of updates per coordinate, and return which rows met a failure."""
    state = trial.state(change=trial.zeros(), constant=search.constant, rate=search.rate)
    state.mean, state.square, state.updates = (trial.zeros() for _ in range(3))
    failed = trial.full(False)
    for step in trial.steps(steps, cost=2 * count + 1):
        chosen, margins, slopes = _quotients(trial, state.change, count)
        current, updates = state.change.gather(1, chosen), state.updates.gather(1, chosen) + 1
        unsolved = margins < trial.confidence[:, None]
        gradient = 2 * current - state.constant[:, None] * slopes * unsolved
        mean = torch.lerp(state.mean.gather(1, chosen), gradient, 0.1)
        square = torch.lerp(state.square.gather(1, chosen), gradient.square(), 0.001)
        state.updates.scatter_(1, chosen, updates)
        state.mean.scatter_(1, chosen, mean)
        state.square.scatter_(1, chosen, square)
        move = mean / (1 - 0.9**updates) / ((square / (1 - 0.999**updates)).sqrt() + 1e-8)
        moved = current - state.rate[:, None] * (1 - step / steps) * move
        state.change = trial.domain.clamp(state.change.scatter(1, chosen, moved))
        failed[trial.rows] |= trial.evaluate(state.change).failed
    return failed
