"""Sweeps each transformation through its amounts, which finds what a gradient steps over."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.regions.relations import Relations
from deepwitness.regions.rendered import RenderedRegion

NAME = "sweep"
FINE, COARSE = 15, 2
"""How many amounts are tried on each side of zero. A fine sweep also has each whole degree."""
SEEDS_PER_STEP = 16
"""This keeps one step of a fine sweep short enough for other methods to get their turn."""


def relations_of(setting: Setting) -> Relations | None:
    region = setting.region
    if isinstance(region, RenderedRegion) and isinstance(region.renderer, Relations):
        return region.renderer
    return None


def sweep_unbroken(search: Search) -> Iterator[Proposal]:
    """Sweep finely around each seed that has no failure yet, a few seeds at a time."""
    corpus, size = search.corpus, min(search.model.batch_size, SEEDS_PER_STEP)
    seeds = np.flatnonzero(corpus.can_fail)
    for batch in np.split(seeds, range(size, len(seeds), size)):
        if len(batch := batch[~corpus.broken()[batch]]):
            yield sweep(search, batch, FINE)


def sweep(search: Search, seeds: Array, count: int) -> Proposal:
    """Propose each seed's mildest amount that fails, or else the one that comes nearest to it."""
    relations, centres = relations_of(search), search.region.centres[seeds]
    assert relations is not None
    parents = search.corpus.seed_tests[seeds]
    best, margin = centres.clone(), np.full(len(seeds), -np.inf)
    for amounts in _single_changes(relations, count):
        rows = np.flatnonzero(~search.oracle.fails_clearly(margin, seeds).numpy())
        if not len(rows):
            break
        if search.budget.expired:
            return Proposal(NAME, best, parents)
        points = centres[rows]
        points[:, -len(amounts) :] = amounts
        new_margins = search.failure_margins(points, seeds[rows])
        better = np.flatnonzero(new_margins > margin[rows])
        best[rows[better]], margin[rows[better]] = points[better], new_margins[better]
    return Proposal(NAME, best, parents, effort.MINIMUM)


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
