"""The model as attacks see it. Every query goes through here, and is counted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.contest import Contest
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget, round_size
from deepwitness.core.images import ImageLayout
from deepwitness.core.model import Access, Model
from deepwitness.core.region import Region
from deepwitness.core.task import LOWEST_SCORE


@dataclass
class Target:
    model: Model
    """It takes the region's points."""
    region: Region
    pictures: ImageLayout | None
    expected: Array
    aims: Array | None
    """For each seed, the only wrong label that counts."""
    scale: float
    tie_margins: Array
    """For each seed, in scaled scores."""
    budget: Budget
    rng: np.random.Generator
    most_queries: float = math.inf
    most_steps: float = math.inf
    """Both are for each seed."""
    draws: int = 1
    """A gradient is the mean of so many runs."""
    leak: bool = False
    watch: Callable[[Array, Contest], None] | None = None
    """It is shown each point that is tried within the region."""
    limits_met: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.queries, self.steps = np.zeros((2, len(self.expected)), dtype=np.int64)
        self.sloped, self.flat, self.searched = np.zeros((3, len(self.expected)), dtype=bool)
        """For each seed: whether some gradient was not zero, whether some was, and whether an
        attack without gradients has tried it."""
        self.effort = np.zeros(len(self.expected))
        self.cut_short, self.set_aside = np.zeros((2, len(self.expected)), dtype=bool)
        """For each seed: whether it has run out of steps or queries, and whether an allowed input
        near it failed too narrowly to count or had outputs that were not finite."""

    def out_of_time(self) -> bool:
        if expired := self.budget.expired:
            self.limits_met.add("budget")
        return expired

    def can_pay(self, seeds: Array, cost: int, spare: float) -> Array:
        """For each row, whether its seed has the queries for a step. A seed's rows pay together."""
        if self.most_queries == math.inf:
            return np.ones(len(seeds), dtype=bool)
        _, owners, rows = np.unique(seeds, return_inverse=True, return_counts=True)
        solvent = (
            self.queries[seeds] + rows[owners] * cost * self.draws <= self.most_queries - spare
        )
        if not solvent.all():
            self.limits_met.add("queries")
            self.cut_short[seeds[~solvent]] = True
        return np.asarray(solvent)

    def contest(self, points: Tensor, seeds: Array, aims: Tensor | None, allowed: bool) -> Contest:
        """Run the points. `allowed` says whether they lie in the region, and so are candidates."""
        np.add.at(self.queries, seeds, 1)
        assert self.most_queries == math.inf or self.queries[seeds].max() <= self.most_queries
        if Access.GRAPH in self.model.access and (more := round_size(len(seeds)) - len(seeds)):
            points = torch.cat([points, points[:more].detach()])
        raw = self.model.scores(points, self.leak)[: len(seeds)]
        if allowed:
            self._note_candidates(raw.detach().numpy(), seeds)
        scores, labels = self.model.task.outcome_scores(raw, self.expected[seeds])
        if aims is not None and (missing := int(aims.max()) + 1 - scores.shape[1]) > 0:
            scores = torch.nn.functional.pad(scores, (0, missing))
        return Contest((scores * self.scale).clamp(min=LOWEST_SCORE), labels, aims)

    def _note_candidates(self, scores: Array, seeds: Array) -> None:
        """A seed with a wrong or unusable answer is set aside, unless a failure of it is stored."""
        task = self.model.task
        answers = task.answers(scores)
        if self.aims is None:
            wrong = task.differs(answers, self.expected[seeds])
        else:
            wrong = answers == self.aims[seeds]
        self.set_aside[seeds[wrong | ~task.usable(scores)]] = True

    def fails(self, contest: Contest, seeds: Array) -> Tensor:
        """By twice the tie margin, so that the judge's own run agrees."""
        aims = None if self.aims is None else self.aims[seeds]
        scores, rows = contest.scores.detach().numpy().copy(), np.arange(len(seeds))
        chosen = contest.labels.numpy() if aims is None else aims
        own, scores[rows, chosen] = scores[rows, chosen], -np.inf
        with np.errstate(invalid="ignore", over="ignore"):  # NumPy is quicker on so few values.
            margin = (scores.max(1) - own) * (1 if aims is None else -1)
        return torch.from_numpy((margin > 2 * self.tie_margins[seeds]) & np.isfinite(margin))
