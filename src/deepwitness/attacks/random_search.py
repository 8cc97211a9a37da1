"""Hill climbing in any norm. Under L0 it is Sparse-RS (Croce et al., 2022).

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `box` holds
the changes that the radius allows.
"""

import math

import torch

from deepwitness.attacks import attack
from deepwitness.attacks.parts.masks import blocks
from deepwitness.attacks.parts.trial import Trial
from deepwitness.core.model import Access
from deepwitness.core.norms import NORMS, L0Box

INTERIOR = 0.2
"""This share of the steps draws values between the bounds, since a tree's leaf may lie there."""
ONE_SIDED = 0.6
"""In a picture, this share of the steps takes a whole block to the same bound, since deep layers
average independent noise away."""


@attack("random-search", norms=NORMS, needs=Access.LABELS)
def random_search(trial: Trial, *, steps: int = 2000) -> None:
    """Gives ever fewer features new random values, and keeps each change that is no worse."""
    steps = int(min(steps, trial.target.most_queries + 1))
    state = trial.state(change=trial.zeros(), best=trial.full(-math.inf))
    for step in trial.steps(steps):
        box, rng = trial.box, trial.rng
        share = 0.02 ** ((step / steps) ** 0.5)  # It falls from all of the features to 2 %.
        fresh = _random_changes(trial)
        if box.sparse:
            # Some of the changed pixels return, and as many others change.
            least = 1 / (state.change != 0).sum(1, keepdim=True).clamp(min=1)
            leaving, coming = (_random_mask(trial, least.clamp(min=share)) for _ in range(2))
            remaining = state.change * ~leaving
            candidate = box.clamp(torch.where(coming & (remaining == 0), fresh, remaining))
        elif (layout := trial.target.pictures) and rng.random() < ONE_SIDED:
            area = 0.01 ** (step / steps)
            block = trial.tensor(blocks((len(trial), layout.height, layout.width), area, rng))
            side = box.corners(trial.signs(len(trial), 1).expand_as(fresh) > 0, rng)
            candidate = box.clamp(torch.where(layout.spread(block).flatten(1), side, state.change))
        else:
            chosen = _random_mask(trial, max(share, 1.5 / fresh.shape[1]))
            candidate = box.clamp(torch.where(chosen, fresh, state.change))
        value = trial.evaluate(candidate).value
        state.change = torch.where((value >= state.best)[:, None], candidate, state.change)
        state.best = state.best.fmax(value)


def _random_changes(trial: Trial) -> torch.Tensor:
    """Return random changes. Only the region's own box knows how to draw a table's categories."""
    space, rng = trial.space, trial.rng
    box = space.allowed if space.features.one_hot else trial.box
    drawn = box.uniform(rng) if rng.random() < INTERIOR else box.random_corners(rng)
    return space.changes(drawn) if space.features.one_hot else drawn


def _random_mask(trial: Trial, shares: torch.Tensor | float) -> torch.Tensor:
    """Return a mask of about these shares of the features, or under L0 of the whole pixels."""
    if isinstance(box := trial.box, L0Box):
        return box.spread(trial.uniform(len(trial), int(box.pixels.max()) + 1) < shares, box.lower)
    mask = trial.uniform() < shares
    for group in map(list, trial.space.features.one_hot):  # A category changes as a whole.
        mask[:, group] = mask[:, group].any(1, keepdim=True)
    return mask
