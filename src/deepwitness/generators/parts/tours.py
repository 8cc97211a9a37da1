"""Finds a seed's other wrong classes by going on from one of its failures.

At a failure the label is already suppressed, so the next class is only a few steps away. A *tour*
climbs towards all the classes that its seed has not shown yet. Whichever comes to lead is a new
failure, and the same pass gives the gradient towards the rest. A tour ends as soon as that gradient
shows the rest to be out of reach.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.attacks.annealed_pgd import MOMENTUM
from deepwitness.attacks.parts.losses import usual_lead_factor
from deepwitness.attacks.parts.rough_scores import SHARE_OF_WORK, RoughScores
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.budget import round_size
from deepwitness.core.generator import Proposal, Search, Setting
from deepwitness.core.norms import NORMS
from deepwitness.core.region import Ball
from deepwitness.core.ties import with_ties_broken
from deepwitness.generators.parts.ascent import GRADIENT_COST, gradient_of
from deepwitness.generators.parts.rough_scores import rough_scores_for
from deepwitness.oracles.robustness import Robustness, lead

NAME = "tour"
MOST_TOURS = 64
"""At most this many tours run in one batch, or twice as many in bfloat16. One that ends hands
its row to the next seed."""
MOST_CLASSES = 9
"""A tour ends once it has shown this many wrong classes."""
PATIENCE = 8
"""A tour ends after this many steps without a new class."""
STRIDE = 0.4
"""Each step is this share of the region's width."""
STEPS_PER_PROPOSAL = 4


class _Tours(NamedTuple):
    """The tours that are under way, with one row for each."""

    seeds: Tensor
    points: Tensor
    velocity: Tensor
    shown: Tensor
    """Whether each class is the label or has been found, shape (tours, classes)."""
    idle_steps: Tensor
    """The number of steps since the last new class."""

    def rows(self, chosen: Tensor) -> "_Tours":
        return _Tours(*(field[chosen] for field in self))

    def joined(self, other: "_Tours") -> "_Tours":
        return _Tours(*map(torch.cat, zip(self, other, strict=True)))


def can_tour(setting: Setting) -> bool:
    """Return whether failures are wrong classes within a norm ball, with gradients to follow."""
    model, region = setting.model, setting.region
    if not isinstance(region, Ball) or region.norm not in NORMS:
        return False
    has_other_classes = model.task.has_classes and model.classes > 2
    return has_other_classes and type(setting.oracle) is Robustness and setting.gradients


def tour_broken_seeds(search: Search) -> Iterator[Proposal | None]:
    """Give each seed that has a failure one tour. Yield None while no seed waits for one."""
    corpus, rough = search.corpus, rough_scores_for(search)
    room = (
        min(rough.batch_size, 2 * MOST_TOURS) if rough else min(search.model.batch_size, MOST_TOURS)
    )
    has_toured = np.zeros(len(corpus.expected), dtype=bool)
    tours, scale = _starting(search, np.zeros(0, dtype=np.int64)), None
    while True:
        found: list[tuple[Array, Tensor]] = []
        for _ in range(STEPS_PER_PROPOSAL):
            waiting = np.flatnonzero((corpus.first_failures >= 0) & ~has_toured)
            has_toured[starters := waiting[: room - len(tours.seeds)]] = True
            tours = tours.joined(_starting(search, starters))
            if not len(tours.seeds) or (found and search.budget.expired):
                break
            scale = scale or _score_scale(search, starters)
            tours, failures = _step(search, tours, scale, rough)
            found.append(failures)
        if not found:
            yield None
            continue
        seeds, points = zip(*found, strict=True)
        yield Proposal(NAME, torch.cat(points), corpus.seed_tests[np.concatenate(seeds)])


def _starting(search: Search, seeds: Array) -> _Tours:
    """Return tours that stand at the first failures of these seeds."""
    corpus = search.corpus
    points = search.region.centres[seeds]
    if len(seeds):
        points = corpus.points(corpus.first_failures[seeds])
    classes = range(search.model.classes)
    known = [[(seed, wrong) in corpus.failures for wrong in classes] for seed in seeds.tolist()]
    shown = np.array(known, dtype=bool).reshape(len(seeds), len(classes))
    shown[np.arange(len(seeds)), corpus.expected[seeds].astype(np.int64)] = True
    indices, velocity = search.tensor(seeds), torch.zeros_like(points)
    tours = _Tours(indices, points, velocity, search.tensor(shown), torch.zeros_like(indices))
    return tours.rows(search.tensor(np.flatnonzero(~shown.all(1))))


def _score_scale(search: Search, seeds: Array) -> float:
    """Return the factor that makes a tour independent of the size of the model's logits."""
    scores = search.run(search.region.centres[seeds], seeds).scores
    assert scores is not None
    return usual_lead_factor(scores)


def _step(
    search: Search, tours: _Tours, scale: float, rough: RoughScores | None
) -> tuple[_Tours, tuple[Array, Tensor]]:
    """Take one step. Return the tours that go on, and the seeds and points of new failures."""
    seeds = to_numpy(tours.seeds)
    box = search.region.box(seeds)
    points = box.snap(tours.points).detach().requires_grad_()
    with torch.enable_grad():
        scores = _scores(search, points, seeds, rough)
        leaders = scores.argmax(1)
        sure_lead = lead(scores.detach(), leaders) - (rough.error if rough else 0)
        is_clear = search.oracle.fails_clearly(sure_lead, seeds)
        newly_shown = functional.one_hot(leaders, scores.shape[1]).bool() & ~tours.shown
        newly_shown &= is_clear[:, None]
        shown = tours.shown | newly_shown
        gap = _soft_maximum(scale * scores, shown) - _soft_maximum(scale * scores, ~shown)
        gradient = gradient_of(-gap, points)

    is_new = newly_shown.any(1)
    velocity = gradient.add(tours.velocity, alpha=MOMENTUM)
    idle_steps = (tours.idle_steps + 1).masked_fill(is_new, 0)
    moved = box.step(tours.points, velocity, STRIDE)
    # To first order, this is the most by which the gap can shrink within the region.
    reach = (gradient * (box.step(tours.points, gradient, 1) - tours.points)).flatten(1).sum(1)
    goes_on = (reach > gap) & (idle_steps < PATIENCE) & (shown.sum(1) <= MOST_CLASSES)

    pairs = zip(seeds.tolist(), to_numpy(leaders).tolist(), strict=True)
    is_unknown = [pair not in search.corpus.failures for pair in pairs]
    rows: Array = np.flatnonzero(to_numpy(is_new) & is_unknown)
    following = _Tours(tours.seeds, moved, velocity, shown, idle_steps).rows(goes_on)
    return following, (seeds[rows], points.detach()[rows])


def _scores(search: Search, points: Tensor, seeds: Array, rough: RoughScores | None) -> Tensor:
    """Run points in a batch of a size that runs fast, and charge for a gradient too."""
    rows = np.resize(np.arange(len(seeds)), round_size(len(seeds)))
    if len(rows) > len(seeds):
        points = torch.cat([points, points[: len(rows) - len(seeds)].detach()])
    work = GRADIENT_COST * search.model.cost().of(len(rows))
    search.budget.spend(SHARE_OF_WORK * work if rough else work)
    scores = rough(points) if rough else search.model.scores(search.batch(points, seeds[rows]))
    return with_ties_broken(search.model, scores[: len(seeds)])


def _soft_maximum(scores: Tensor, among: Tensor) -> Tensor:
    return scores.masked_fill(~among, -math.inf).logsumexp(1)
