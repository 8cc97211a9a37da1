"""The square attack (Andriushchenko et al., 2020): a random search that changes one window.

The `trial` runs the model on a *change*, or perturbation, to each seed of a batch. Its `box` holds
the changes that the radius allows, and its `domain` those within the data's range.
"""

import math
from bisect import bisect_left
from itertools import product

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks import attack
from deepwitness.attacks.parts.trial import State, Trial
from deepwitness.attacks.parts.updates import copy_rows, unit
from deepwitness.core.model import Access

HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""After these shares of the steps, the window's area is halved."""


@attack("square", norms=("linf", "l2"), needs=Access.SCORES, etsi="4.4.3.3")
def square(trial: Trial, *, steps: int = 5000, area: float = 0.8, tries: int = 1) -> None:
    """Keeps each random change of a square that helps. The first covers the share `area`.

    In a table, a random set of features stands for the square. With several `tries`, each step runs
    that many squares in one batch, which is faster where the inputs are few.
    """
    cost = tries + (tries > 1)
    steps, windows = int(min(steps, trial.target.most_queries / cost + 1)), _Windows(trial)
    linf = trial.space.norm == "linf"
    state = trial.state(change=windows.stripes() if linf else windows.tiles())
    state.best = trial.full(-math.inf)
    propose = _propose_linf if linf else _propose_l2
    for step in trial.steps(steps, cost):
        share = min(area, 1) / 2 ** bisect_left(HALVINGS, step / steps)
        if step and tries > 1:
            candidates = propose(trial, windows, state.change, share, tries)
            candidate, value = _best_of(trial, state, candidates)
        else:
            candidate = (
                propose(trial, windows, state.change, share, 1)[:, 0] if step else state.change
            )
            value = trial.evaluate(candidate).value
        # A tie is taken, so that the search moves on where the scores are flat.
        copy_rows(value >= state.best, (state.change, candidate), (state.best, value))


def _best_of(trial: Trial, state: State, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Evaluate several changes for each row, and return the best with its loss.

    One more candidate combines all those that helped in the step before, so that none is lost.
    """
    stacked = torch.cat([vars(state).get("combined", state.change)[:, None], candidates], 1)
    values = trial.evaluate(stacked).value.nan_to_num(-math.inf)
    helps = (values >= state.best[:, None]).to(stacked)
    moves = (helps[:, None] @ (stacked - state.change[:, None]))[:, 0]
    state.combined = trial.box.clamp(state.change + moves)
    value, best = values.max(1)
    return stacked[torch.arange(len(trial)), best], value


class _Windows:
    """Draws windows and patterns. A window holds flat indices, shape (channels, values)."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._layout = trial, trial.target.pictures
        indices = torch.arange(trial.box.lower.shape[1], device=trial.device)
        self._indices = self._layout.to_maps(indices)[0] if self._layout else indices[None, None]

    def draw(self, share: float, least: int = 1) -> Tensor:
        """Return a random window with this share of the area, and a side of at least `least`."""
        _, height, width = self._indices.shape
        rng = self._trial.rng
        if self._layout is None:
            return self._trial.tensor(rng.permutation(width)[None, : max(round(share * width), 1)])
        side = max(round((share * height * width) ** 0.5), least)
        if least > 1:
            side |= 1  # A bump needs an odd side.
        side = min(side, height, width)
        top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
        return self._indices[:, top : top + side, left : left + side].flatten(1)

    def bump(self, values: int) -> Tensor:
        """Return the paper's eta: two peaks of opposite signs, side by side or stacked."""
        if self._layout is None:
            return unit(self._trial.normal(values))
        side = math.isqrt(values)
        halves = (1, side // 2), (-1, side - side // 2)
        whole = torch.cat([sign * _peak(rows, side) for sign, rows in halves if rows])
        whole = whole.to(self._trial.device)
        return unit((whole.T if self._trial.rng.random() < 0.5 else whole).ravel())

    def stripes(self) -> Tensor:
        """Return the start under L-infinity: vertical stripes of random signs."""
        trial, (channels, height, width) = self._trial, self._indices.shape
        signs = trial.signs(len(trial), channels, 1, width).expand(-1, -1, height, -1)
        changes = trial.zeros().index_copy_(1, self._indices.ravel(), signs.flatten(1))
        return trial.box.clamp(trial.radius * changes)

    def tiles(self) -> Tensor:
        """Return the start under L2: a tiling of bumps, or noise for a table."""
        trial, (channels, height, width) = self._trial, self._indices.shape
        changes, side = trial.normal(), max(min(height, width) // 5, 1)
        if self._layout:
            changes.zero_()
            tops, lefts = range(0, height - side + 1, side), range(0, width - side + 1, side)
            for top, left in product(tops, lefts):
                window = self._indices[:, top : top + side, left : left + side].flatten(1)
                changes[:, window] = self.bump(side**2) * trial.signs(len(trial), channels, 1)
        return trial.domain.clamp(trial.radius * unit(changes))


def _peak(height: int, width: int) -> Tensor:
    """Return concentric rectangles that rise towards the centre, with an L2 norm of 1."""
    rows, columns = ((torch.arange(size) - size // 2).abs() for size in (height, width))
    rings = torch.maximum(rows[:, None], columns)
    steps = 1 / torch.arange(1, int(rings.max()) + 2).square()
    return unit(steps.flip(0).cumsum(0).flip(0)[rings].ravel()).view(height, width)


def _propose_linf(
    trial: Trial, windows: _Windows, changes: Tensor, share: float, tries: int
) -> Tensor:
    """Set each channel of a window to one bound, or if that changes nothing to the other.

    Each of the `tries` has a window of its own. The result has the shape (N, tries, features).
    """
    drawn, sides = [], []
    for _ in range(tries):
        drawn.append(windows.draw(share))
        channels, size = drawn[-1].shape
        draws = 1 if trial.target.pictures else size
        sides.append(trial.rng.integers(2, size=(len(trial), 1, channels * draws), dtype=bool))
    indices = torch.cat(drawn).ravel()
    up = trial.tensor(np.concatenate(sides, 1).repeat(size // draws, axis=2))
    lower, upper, current = (
        values.index_select(1, indices).view(up.shape)
        for values in (trial.box.lower, trial.box.upper, changes)
    )
    unchanged = (torch.where(up, upper, lower) == current).all(2, keepdim=True)
    new = torch.where(up ^ unchanged, upper, lower)
    copies = changes[:, None].expand(-1, tries, -1)
    return copies.scatter(2, indices.view(tries, -1).expand(up.shape), new)


def _propose_l2(
    trial: Trial, windows: _Windows, changes: Tensor, share: float, tries: int
) -> Tensor:
    return torch.stack([_moved_norm(trial, windows, changes, share) for _ in range(tries)], 1)


def _moved_norm(trial: Trial, windows: _Windows, changes: Tensor, share: float) -> Tensor:
    """Move a second window's squared norm, and what the range has cut off, into the first."""
    window, other = windows.draw(share, least=3), windows.draw(share, least=3)
    rest = changes.index_fill(1, other.ravel(), 0).index_fill(1, window.ravel(), 0)
    both = torch.unique(torch.cat([window, other], 1), dim=1)
    freed = changes[:, both].square().sum(2, keepdim=True)
    unused = (trial.radius**2 - changes.square().sum(1)).clamp(min=0) / len(window)
    bumps = windows.bump(window.shape[1]) * trial.signs(len(trial), len(window), 1)
    new = unit(bumps + unit(changes[:, window])) * (freed + unused[:, None, None]).sqrt()
    changes = rest.index_copy(1, window.ravel(), new.flatten(1))
    return trial.domain.clamp(trial.radius * unit(changes))
