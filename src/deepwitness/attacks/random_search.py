"""Hill climbing in any norm. Under L0 it is Sparse-RS (Croce et al., 2022)."""

import math

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access
from deepwitness.core.norms import NORMS, L0Box

INTERIOR = 0.2
"""The share of changes that go anywhere in the interval: a tree's leaf need not hold a corner."""


@attack("random-search", norms=NORMS, needs=Access.LABELS)
def random_search(trial: Trial, *, steps: int = 2000) -> None:
    """Gives ever fewer features new random values, and keeps each change that does no harm."""
    steps = int(min(steps, trial.target.most_queries + 1))
    own = trial.state(change=trial.zeros(), best=trial.full(-math.inf))
    for step in trial.steps(steps):
        box, rng, share = trial.box, trial.rng, 0.02 ** ((step / steps) ** 0.5)
        fresh = box.uniform(rng) if rng.random() < INTERIOR else box.random_corners(rng)
        if box.sparse:
            # Some of the changed pixels return, and as many others change.
            least = 1 / (own.change != 0).sum(1, keepdim=True).clamp(min=1)
            leaving, coming = (_some(trial, least.clamp(min=share)) for _ in range(2))
            kept = own.change * ~leaving
            tried = box.clamp(torch.where(coming & (kept == 0), fresh, kept))
        else:
            chosen = _some(trial, torch.tensor(max(share, 1.5 / fresh.shape[1])))
            tried = box.clamp(torch.where(chosen, fresh, own.change))
        value = trial.evaluate(tried).value
        own.change = torch.where((value >= own.best)[:, None], tried, own.change)
        own.best = own.best.fmax(value)


def _some(trial: Trial, shares: torch.Tensor) -> torch.Tensor:
    if isinstance(box := trial.box, L0Box):
        return box.spread(trial.uniform(len(trial), int(box.pixels.max()) + 1) < shares, box.lower)
    return trial.uniform() < shares
