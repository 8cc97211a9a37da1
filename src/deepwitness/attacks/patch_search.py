"""Sparse-RS for patches (Croce et al., 2022): a random search for a patch's content and place.

A *place* is the row and the column of a patch's top left pixel. The content runs from 0 to 1 over
the valid range. The `trial` runs the model on a *change*, or perturbation, to each seed of a batch.
"""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import Trial
from deepwitness.attacks.patch import patch_box
from deepwitness.attacks.square import HALVINGS
from deepwitness.core.model import Access
from deepwitness.core.patches import PATCH

FIRST_SQUARES = 12
"""The first content is made of this many squares of random sizes and colours."""
MOVE_PERIOD = 4
"""One step in this many moves the patch, and the others change its content."""
FIRST_REACH = 0.75
"""The first moves reach up to this share of the picture's side, and the last ones one pixel."""


@attack("patch-search", norms=(PATCH,), needs=Access.LABELS)
def patch_search(trial: Trial, *, steps: int = 5000, area: float = 0.4) -> None:
    """Moves a patch, or paints ever smaller squares on it, and keeps each change that is no worse.
    The first square covers the share `area` of it."""
    steps, box = int(min(steps, trial.target.most_queries + 1)), patch_box(trial)
    content = _colours(trial).expand(-1, -1, *box.patch)
    for share in trial.rng.random(FIRST_SQUARES):
        content = _painted(trial, content, share**2)
    state = trial.state(content=content, place=box.random_places(trial.rng))
    state.best = trial.full(-math.inf)
    for step in trial.steps(steps):
        content, place = state.content, state.place
        if step % MOVE_PERIOD == 1:
            place = _moved(trial, place, FIRST_REACH * (1 - step / steps))
        elif step:
            content = _painted(trial, content, area / 2 ** bisect_left(HALVINGS, step / steps))
        value = trial.evaluate(patch_box(trial).pasted(content, place)).value
        # A tie is taken, so that the search moves on where the scores are flat.
        taken = value >= state.best
        state.content = torch.where(taken[:, None, None, None], content, state.content)
        state.place = torch.where(taken[:, None], place, state.place)
        state.best = state.best.fmax(value)


def _colours(trial: Trial) -> Tensor:
    """Return a corner of the colour cube for each row, shape (N, channels, 1, 1)."""
    return (trial.signs(len(trial), patch_box(trial).layout.channels, 1, 1) + 1) / 2


def _painted(trial: Trial, content: Tensor, share: float) -> Tensor:
    """Give a square with this share of the content's area one new colour."""
    height, width = content.shape[2:]
    side = min(max(round(math.sqrt(share * height * width)), 1), height, width)
    top, left = trial.rng.integers(height - side + 1), trial.rng.integers(width - side + 1)
    painted, colours = content.clone(), _colours(trial)
    square = painted[:, :, top : top + side, left : left + side]
    is_unchanged = (square == colours).flatten(1).all(1)[:, None, None, None]
    square[:] = torch.where(is_unchanged, 1 - colours, colours)
    return painted


def _moved(trial: Trial, places: Tensor, reach: float) -> Tensor:
    """Move places at random within their pictures, by up to the share `reach` of each side."""
    box = patch_box(trial)
    most = [max(round(reach * side), 1) for side in (box.layout.height, box.layout.width)]
    first, last = box.place_limits()
    low, high = first.maximum(places - places.new_tensor(most)), places + places.new_tensor(most)
    counts = last.minimum(high) - low + 1
    return (low + (trial.uniform(len(trial), 2) * counts).long()).minimum(last)
