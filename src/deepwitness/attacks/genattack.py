"""GenAttack (Alzantot et al., 2019): a genetic algorithm."""

import math

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access

PLATEAU = 100
"""After so many generations without progress, mutations become rarer and smaller."""
TEMPERATURE = 0.1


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
    own = trial.state(best=trial.full(-math.inf), idle=trial.full(0.0), plateaus=trial.full(0.0))
    own.members = trial.radius * (2 * trial.uniform(len(trial), size, features) - 1)
    own.members = trial.box[:, None].clamp(own.members)
    for step in trial.steps(steps, cost=size):
        rows, kept = torch.arange(len(trial))[:, None], int(step > 0)
        fitness = trial.evaluate(own.members[:, kept:], trial.loss).value.nan_to_num(-1e30)
        fitness = torch.cat([own.best[:, None], fitness], dim=1) if kept else fitness
        best, elite = fitness.max(1, keepdim=True)
        own.idle, own.best = (own.idle + 1) * (best[:, 0] <= own.best), best[:, 0]
        own.plateaus = own.plateaus + (own.idle % PLATEAU == PLATEAU - 1)
        chances = ((fitness - best) / TEMPERATURE).softmax(1)
        draws = trial.uniform(len(trial), 2 * (size - 1))
        parents = torch.searchsorted(chances.cumsum(1), draws).clamp(max=size - 1).chunk(2, dim=1)
        first, second = (chances.gather(1, side) for side in parents)
        shape = len(trial), size - 1, features
        takes_first = trial.uniform(*shape) < (first / (first + second))[:, :, None]
        children = own.members[rows, parents[0]].where(takes_first, own.members[rows, parents[1]])
        rate = (0.1 * 0.9**own.plateaus).clamp(min=max(mutation, 1 / features))[:, None, None]
        noise = (2 * trial.uniform(*shape) - 1) * (trial.uniform(*shape) < rate)
        children = trial.box[:, None].clamp(children + reach * trial.radius * noise)
        own.members = torch.cat([own.members[rows, elite], children], dim=1)
