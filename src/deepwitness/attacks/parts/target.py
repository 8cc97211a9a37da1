"""The model under attack. Every query goes through here, and is counted against its seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.losses import OutcomeScores
from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget, round_size
from deepwitness.core.images import ImageLayout
from deepwitness.core.model import Access, Model
from deepwitness.core.region import Region
from deepwitness.core.task import LOWEST_SCORE


@dataclass
class Target:
    model: Model
    """The model, which takes the region's points."""
    region: Region
    pictures: ImageLayout | None
    expected: Array
    target_labels: Array | None
    """In a targeted attack, the label that each seed is to be driven to."""
    scale: float
    """Scores are multiplied by this, so that no attack depends on the size of the logits."""
    tie_margins: Array
    """For each seed, the lead in scaled scores below which an answer counts as a tie."""
    budget: Budget
    rng: np.random.Generator
    most_queries: float = math.inf
    most_steps: float = math.inf
    """Both limits hold for each seed."""
    gradient_samples: int = 1
    """A gradient is the mean of so many runs, for a model with random outputs."""
    leak: bool = False
    """Whether inactive ReLUs pass on a little of the gradient."""
    on_candidate: Callable[[Array, OutcomeScores], None] | None = None
    """It is called with the seeds and scores of each batch that is tried within the region."""
    limits_met: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        count = len(self.expected)  # Each of these arrays has an entry per seed.
        self.queries, self.steps = np.zeros((2, count), dtype=np.int64)
        self.had_gradient, self.had_zero_gradient = np.zeros((2, count), dtype=bool)
        """Whether some gradient was not zero, and whether some gradient was zero."""
        self.had_black_box_attack = np.zeros(count, dtype=bool)
        """Whether an attack without gradients has run."""
        self.effort = np.zeros(count)
        """The attack so far, counted in queries of an attack without gradients."""
        self.cut_short = np.zeros(count, dtype=bool)
        """Whether the seed has run out of steps or queries."""
        self.set_aside = np.zeros(count, dtype=bool)
        """Whether a point of the region gave a wrong or non-finite answer. Unless the judge
        confirms a failure, such a seed counts as unknown."""

    def out_of_time(self) -> bool:
        if expired := self.budget.expired:
            self.limits_met.add("budget")
        return expired

    def has_queries(self, seeds: Array, cost: int, reserve: float) -> Array:
        """Return which rows can spend `cost` queries and keep a `reserve`. A seed's rows add up."""
        if self.most_queries == math.inf:
            return np.ones(len(seeds), dtype=bool)
        _, slots, row_counts = np.unique(seeds, return_inverse=True, return_counts=True)
        needed = row_counts[slots] * cost * self.gradient_samples
        has_enough = self.queries[seeds] + needed <= self.most_queries - reserve
        if not has_enough.all():
            self.limits_met.add("queries")
            self.cut_short[seeds[~has_enough]] = True
        return np.asarray(has_enough)

    def query(
        self, points: Tensor, seeds: Array, targets: Tensor | None, in_region: bool
    ) -> OutcomeScores:
        """Run the points, and count a query for each one's seed. `targets` are target labels."""
        np.add.at(self.queries, seeds, 1)
        assert self.most_queries == math.inf or self.queries[seeds].max() <= self.most_queries
        # PyTorch compiles a convolution for each batch size, so batches are padded to a few sizes.
        if Access.GRAPH in self.model.access and (padding := round_size(len(seeds)) - len(seeds)):
            points = torch.cat([points, points[:padding].detach()])
        raw = self.model.scores(points, self.leak)[: len(seeds)]
        if in_region:
            self._note_wrong_answers(raw.detach().numpy(), seeds)
        scores, labels = self.model.task.outcome_scores(raw, self.expected[seeds])
        if targets is not None and (missing := int(targets.max()) + 1 - scores.shape[1]) > 0:
            scores = torch.nn.functional.pad(scores, (0, missing))
        return OutcomeScores((scores * self.scale).clamp(min=LOWEST_SCORE), labels, targets)

    def _note_wrong_answers(self, scores: Array, seeds: Array) -> None:
        task = self.model.task
        answers = task.answers(scores)
        if self.target_labels is None:
            wrong = task.differs(answers, self.expected[seeds])
        else:
            wrong = answers == self.target_labels[seeds]
        self.set_aside[seeds[wrong | ~task.usable(scores)]] = True

    def fails(self, outcomes: OutcomeScores, seeds: Array) -> Tensor:
        """Return which rows fail by twice the tie margin, so that the judge's own run agrees."""
        # NumPy is quicker than PyTorch on so few values.
        scores, rows = outcomes.scores.detach().numpy().copy(), np.arange(len(seeds))
        index = outcomes.labels.numpy() if self.target_labels is None else self.target_labels[seeds]
        chosen = scores[rows, index]
        scores[rows, index] = -np.inf
        with np.errstate(invalid="ignore", over="ignore"):
            margin = (
                scores.max(1) - chosen if self.target_labels is None else chosen - scores.max(1)
            )
        return torch.from_numpy((margin > 2 * self.tie_margins[seeds]) & np.isfinite(margin))
