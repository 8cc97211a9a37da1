"""Sweeps each transformation through its amounts, which finds what a gradient steps over.

An *amount* is a share of a transformation's limit, such as of the largest angle. A *switch* is a
transformation that is only on or off.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.trial import Trial
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.generators.parts.attempts import run_trial
from deepwitness.generators.parts.loops import in_batches
from deepwitness.regions.relations import Relations
from deepwitness.regions.rendered import RenderedRegion

NAME = "sweep"
FINE, COARSE = 15, 2
"""How many amounts are tried on each side of zero. A fine sweep also has each whole degree."""
SEEDS_PER_STEP = 16
"""This keeps one step of a fine sweep short enough for other methods to get their turn."""


def relations_of(setting: Setting) -> Relations | None:
    """Return the transformations of `--relations`, or None in any other kind of region."""
    region = setting.region
    if isinstance(region, RenderedRegion) and isinstance(region.renderer, Relations):
        return region.renderer
    return None


def sweep_unbroken(search: Search) -> Iterator[Proposal]:
    """Sweep finely around each seed that has no failure yet, a few seeds at a time."""
    corpus, size = search.corpus, min(search.model.batch_size, SEEDS_PER_STEP)
    for batch in in_batches(np.flatnonzero(corpus.can_fail), size):
        if len(batch := batch[~corpus.broken()[batch]]):
            yield sweep(search, batch, FINE)


def sweep(search: Search, seeds: Array, count: int) -> Proposal:
    """Propose each seed's mildest amount that fails, or else the one that comes nearest to it."""
    relations = relations_of(search)
    assert relations is not None
    amounts = search.tensor(_single_changes(relations, count))

    def try_each(trial: Trial) -> None:
        for step in trial.steps(len(amounts)):
            changes = trial.zeros()
            changes[:, -amounts.shape[1] :] = amounts[step]
            trial.evaluate(changes)

    proposal = run_trial(search, NAME, try_each, seeds)
    # A seed counts as attacked only after a whole sweep, however few amounts that has.
    return replace(proposal, effort=effort.MINIMUM * np.equal(proposal.effort, len(amounts)))


def _single_changes(relations: Relations, count: int) -> Tensor:
    """Return amounts, shape (points, amounts), of which one is not zero; the mildest first."""
    lower, points = relations.limits[0], []
    for name, span in relations.spans.items():
        shares = {step / count for step in range(1, count + 1)}
        if name == "rotation" and count == FINE:
            limit = relations.built_in[name]
            shares |= {degrees / limit for degrees in range(1, math.floor(limit) + 1)}
        for axis in range(span.start, span.stop):
            values = [1.0] if axis in relations.switches else sorted(shares)
            if lower[axis] < 0:
                values += [-value for value in values]
            points.append(torch.tensor(values)[:, None] * torch.eye(len(lower))[axis])
    amounts = torch.cat(points)
    return amounts[amounts.abs().sum(1).argsort(stable=True)]
