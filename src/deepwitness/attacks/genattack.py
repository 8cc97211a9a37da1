"""GenAttack (Alzantot et al., 2019): a genetic algorithm.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `box` holds
the changes that the radius allows.
"""

import math

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access

PLATEAU = 100
"""After this many generations without progress, mutations become rarer and smaller."""
TEMPERATURE = 0.1
"""Parents are drawn by the softmax of their fitness over this."""


def _crossover(trial: Trial, members: Tensor, chances: Tensor) -> Tensor:
    """Return one child fewer than there are `members`, shape (N, population, features).

    Each feature comes from one of two parents, more often from the one with the better chance.
    """
    count, size, features = members.shape
    rows, draws = torch.arange(count)[:, None], trial.uniform(count, 2 * (size - 1))
    mothers, fathers = torch.searchsorted(chances.cumsum(1), draws).clamp(max=size - 1).chunk(2, 1)
    share = chances.gather(1, mothers) / (chances.gather(1, mothers) + chances.gather(1, fathers))
    from_mother = trial.uniform(count, size - 1, features) < share[:, :, None]
    return members[rows, mothers].where(from_mother, members[rows, fathers])


@attack("genattack", norms=("linf",), needs=Access.SCORES, etsi="4.4.3.6", width=32)
def genattack(
    trial: Trial,
    *,
    steps: int = 1000,
    population: int = 6,
    mutation: float = 0.05,
    reach: float = 1.0,
) -> None:
    """Breeds a `population`, and keeps its best. In the end a feature mutates with the probability
    `mutation`, by up to `reach` radii."""
    size, features = max(population, 2), trial.box.lower.shape[1]
    state = trial.state(best=trial.full(-math.inf), idle=trial.full(0.0), plateaus=trial.full(0.0))
    members = trial.radius * (2 * trial.uniform(len(trial), size, features) - 1)
    state.members = trial.box[:, None].clamp(members)
    for step in trial.steps(steps, cost=size):
        # After the first generation member 0 is the elite, whose fitness is known.
        unrated = state.members[:, 1:] if step else state.members
        fitness = trial.evaluate(unrated, trial.loss).value.nan_to_num(-1e30)
        if step:
            fitness = torch.cat([state.best[:, None], fitness], dim=1)
        best, elite = fitness.max(1, keepdim=True)
        state.idle = torch.where(best[:, 0] <= state.best, state.idle + 1, 0)
        state.best = best[:, 0]
        state.plateaus = state.plateaus + (state.idle % PLATEAU == PLATEAU - 1)
        children = _crossover(trial, state.members, ((fitness - best) / TEMPERATURE).softmax(1))
        rate = (0.1 * 0.9**state.plateaus).clamp(min=max(mutation, 1 / features))[:, None, None]
        noise = (2 * trial.uniform(*children.shape) - 1) * (trial.uniform(*children.shape) < rate)
        children = trial.box[:, None].clamp(children + reach * trial.radius * noise)
        rows = torch.arange(len(trial))[:, None]
        state.members = torch.cat([state.members[rows, elite], children], dim=1)
