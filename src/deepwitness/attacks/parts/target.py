"""The model under attack. Every query goes through here, and is counted against its seed.

A *point* is an input, or the parameters that one is made from. An *outcome* is a class, or in a
regression one output moving too far up or down. A *margin* is the lead of the best wrong outcome.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.damage import MostDamaging
from deepwitness.attacks.parts.losses import OutcomeScores, RawScores
from deepwitness.attacks.parts.rough_scores import MixedPrecision
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.budget import Budget, round_size
from deepwitness.core.images import ImageLayout
from deepwitness.core.model import Access, Model
from deepwitness.core.region import Region
from deepwitness.core.task import GradedTask, floored
from deepwitness.core.ties import with_ties_broken
from deepwitness.graph.ops.linear import Convolution
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.tasks.masks.scored_pixels import ScoredPixels, SeedPixels
from deepwitness.tasks.segmentation import Segmentation


@dataclass
class Target:
    """The model with its seeds' labels, the limits on an attack, and what each seed has used."""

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
    batch: Callable[[Tensor, Array], Batch] = lambda points, seeds: Batch(points)
    """It joins points with the context of their seeds, which is the model's other inputs."""
    most_queries: float = math.inf
    most_steps: float = math.inf
    """Both limits hold for each seed."""
    gradient_samples: int = 1
    """A gradient is the mean of this many runs, for a model with random outputs."""
    leak: bool = False
    """Whether inactive ReLUs pass on a little of the gradient."""
    mixed_precision: MixedPrecision | None = None
    """If there is one, it runs the model."""
    on_candidate: Callable[[Array, OutcomeScores], None] | None = None
    """It is called with the seeds and scores of each batch that is tried within the region."""
    asks_original: bool = False
    """Whether a point fails only if it also does so in the user's own runtime."""
    limits_met: set[str] = field(default_factory=set)
    """The names of the options whose limits have cut the attack short."""
    seeks_damage: bool = False
    """Whether attacks go on after a seed's first failure, along a `GradedTask`'s damage loss."""
    most_damaging: MostDamaging | None = None
    """If there is one, it is offered every point that is tried within the region."""

    def __post_init__(self) -> None:
        nodes = self.model.graph.nodes if isinstance(self.model, GraphModel) else ()
        self._pads_batches = any(isinstance(node.op, Convolution) for node in nodes)
        """PyTorch compiles a convolution for each batch size, so batches come in a few sizes."""
        self._graded_task = self.model.task if isinstance(self.model.task, GradedTask) else None
        self._seed_pixels: dict[bytes, SeedPixels] = {}
        """For a segmenter, the labels of the last batch, by its seeds."""
        count = len(self.expected)  # Each of these arrays has an entry per seed.
        self.queries, self.steps = np.zeros((2, count), dtype=np.int64)
        self.had_gradient, self.had_zero_gradient = np.zeros((2, count), dtype=bool)
        """Whether some gradient was not zero, and whether some gradient was zero."""
        self.had_black_box_attack = np.zeros(count, dtype=bool)
        """Whether an attack without gradients has run."""
        self.effort = np.zeros(count)
        """How hard each seed has been attacked, in queries of an attack without gradients."""
        self.cut_short = np.zeros(count, dtype=bool)
        """Whether the seed has run out of steps or queries."""
        self.set_aside = np.zeros(count, dtype=bool)
        """Whether a point of the region gave a wrong or non-finite answer. Unless the judge
        confirms a failure, such a seed counts as unknown."""
        self.refuted_margins = np.zeros(count)
        """The largest margin of a failure that did not stand in the user's own runtime."""

    @property
    def batch_size(self) -> int:
        return self.model.batch_size

    def out_of_time(self) -> bool:
        if expired := self.budget.expired:
            self.limits_met.add("budget")
        return expired

    def has_steps(self, seeds: Array) -> Array:
        """Return which rows may take another step."""
        return self._within_limit("max-steps", seeds, self.steps[seeds] < self.most_steps)

    def has_queries(self, seeds: Array, cost: int, reserve: float = 0) -> Array:
        """Return which rows can spend `cost` queries and keep a `reserve`. A seed's rows add up."""
        if self.most_queries == math.inf:
            return np.ones(len(seeds), dtype=bool)
        needed = np.bincount(seeds)[seeds] * (cost * self.gradient_samples)
        has_enough = self.queries[seeds] + needed <= self.most_queries - reserve
        return self._within_limit("queries", seeds, has_enough)

    def _within_limit(self, limit: str, seeds: Array, is_within: Array) -> Array:
        """Note the seeds that a limit has cut short, and return `is_within`."""
        if not is_within.all():
            self.limits_met.add(limit)
            self.cut_short[seeds[~is_within]] = True
        return is_within

    def query(
        self,
        points: Tensor,
        seeds: Array,
        targets: Tensor | None,
        in_region: bool,
        for_damage: bool = False,
    ) -> tuple[OutcomeScores, Array]:
        """Run the points, and return their scores and which of them fail.

        Each counts as a query for its seed. `targets` are the labels that the losses aim at. A
        failure leads by twice the tie margin, so that the judge's own run agrees. `for_damage` says
        that the loss is likely to be one of damage.
        """
        np.add.at(self.queries, seeds, 1)
        assert self.most_queries == math.inf or self.queries[seeds].max() <= self.most_queries
        raw = with_ties_broken(self.model, self._model_scores(points, seeds))
        expected, pixels = self.expected[seeds], self._pixels(raw, seeds) if for_damage else None
        if pixels is None:
            scores, labels = self.model.task.outcome_scores(raw, expected)
        else:
            scores, labels = Segmentation.as_outcomes(pixels.margins())
        if targets is not None and (missing := int(targets.max()) + 1 - scores.shape[1]) > 0:
            scores = torch.nn.functional.pad(scores, (0, missing))
        scores, task = floored(scores * self.scale), self._graded_task
        parts = None if task is None else RawScores(task, raw, expected, seeds, pixels)
        outcomes = OutcomeScores(scores, labels, targets, parts)

        # An untargeted attack may aim at a label too, but any wrong answer is then a failure.
        required = None if self.target_labels is None else targets
        margins = to_numpy(OutcomeScores(scores.detach(), labels, required).margin())
        failed = (margins > 2 * self.tie_margins[seeds]) & np.isfinite(margins)
        if self.asks_original and len(rows := np.flatnonzero(failed)):
            failed[rows] = self._original_agrees(points[rows], seeds[rows], outcomes.scores[rows])
            refuted = rows[~failed[rows]]
            np.maximum.at(self.refuted_margins, seeds[refuted], margins[refuted])
        if in_region and parts is not None and self.most_damaging is not None:
            self._note_damage(parts, points, failed)
        elif in_region:
            self._note_wrong_answers(raw, margins, seeds)
        return outcomes, failed

    def start_asking_original(self) -> bool:
        """Check each failure in the user's own runtime from now on, and return whether that is new.

        Attacks run a PyTorch copy of the model, whose scores may be off by a quantisation step. A
        black box has no such copy.
        """
        if self.asks_original or not self.model.access & (Access.GRADIENTS | Access.ACTIVATIONS):
            return False
        self.asks_original = True
        return True

    def _model_scores(self, points: Tensor, seeds: Array) -> Tensor:
        padding = round_size(len(seeds)) - len(seeds) if self._pads_batches else 0
        if padding:
            points = torch.cat([points, points[:padding].detach()])
            seeds = np.concatenate([seeds, seeds[:padding]])
        if self.mixed_precision is None:
            scores = self.model.scores(self.batch(points, seeds), self.leak)
        else:
            scores = self.mixed_precision.scores(points, self.expected[seeds])
        return scores[:-padding] if padding else scores

    def _pixels(self, scores: Tensor, seeds: Array) -> ScoredPixels | None:
        """Return a segmenter's scores at the size of the masks, or None for any other model."""
        task, key = self.model.task, seeds.tobytes()
        if type(task) is not Segmentation or not task.has_logits:
            return None
        if key not in self._seed_pixels:
            self._seed_pixels = {key: task.seed_pixels(self.expected[seeds], scores.device)}
        return ScoredPixels(self._seed_pixels[key], scores)

    def _original_agrees(self, points: Tensor, seeds: Array, scores: Tensor) -> Array:
        """Return where the user's own runtime gives the outcome that has the highest score."""
        answers = self.model.original_answers(self.batch(points.detach(), seeds))
        if self._graded_task is not None:  # Its answer may be wrong in several ways at once.
            return self._graded_task.differs(answers, self.expected[seeds])
        outcomes = self.model.task.outcomes(answers, self.expected[seeds])
        return np.asarray(outcomes == to_numpy(scores.argmax(1)))

    def _note_damage(self, raw: RawScores, points: Tensor, failed: Array) -> None:
        """Offer the points to `most_damaging`, but for those that fail too narrowly to store."""
        assert self.most_damaging is not None
        task, pixels = raw.task, raw.pixels
        if pixels is None:
            scores = to_numpy(raw.scores)
            answers, usable = task.answers(scores), task.usable(scores)
            wrong = failed if failed.all() else task.differs(answers, raw.expected)
        else:
            usable, wrong = pixels.are_usable(), failed if failed.all() else pixels.are_wrong()
        self.set_aside[raw.seeds[wrong | ~usable]] = True
        is_clear = failed | ~wrong | ~self.most_damaging.can_fail[raw.seeds]
        if len(rows := np.flatnonzero(usable & is_clear)):
            damage = (
                pixels.damage()[rows] if pixels else task.damage(answers[rows], raw.expected[rows])
            )
            self.most_damaging.offer(raw.seeds[rows], points.detach()[rows], damage)

    def _note_wrong_answers(self, raw: Tensor, margins: Array, seeds: Array) -> None:
        task, is_unclear = self.model.task, np.ones(len(seeds), dtype=bool)
        if task.has_classes and -np.inf < margins.min() and margins.max() < 0:
            return  # This is by far the commonest case.
        if task.has_classes:  # The margin shows it, so the scores can stay on the device.
            self.set_aside[seeds[margins > 0]] = True
            is_unclear = (margins == 0) | ~np.isfinite(margins)
        if not len(rows := np.flatnonzero(is_unclear)):
            return
        scores, seeds = to_numpy(raw[rows]), seeds[rows]
        answers = task.answers(scores)
        if self.target_labels is None:
            wrong = task.differs(answers, self.expected[seeds])
        else:
            wrong = answers == self.target_labels[seeds]
        self.set_aside[seeds[wrong | ~task.usable(scores)]] = True
