"""All that one step of an attack needs to know of a batch of a segmenter's scores.

The maps are upsampled once, for the loss, the margins and the damage alike, and no `Mask` is made.
A pixel is *right* if it has its label on the seed. Its *margin* is the lead of the best other
class.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.masks import IGNORED
from deepwitness.tasks.masks.metrics import damage_of
from deepwitness.tasks.masks.right_pixels import RightPixels, label_of
from deepwitness.tasks.masks.score_maps import ScoreMaps


class SeedPixels:
    """The labels of a batch of seeds, which stay the same from step to step."""

    def __init__(
        self, maps: ScoreMaps, expected: Array, tolerance: float, device: torch.device
    ) -> None:
        self.maps, self._expected, self._tolerance = maps, expected, tolerance
        self.classes = np.stack([label_of(each).classes for each in expected]).astype(np.int64)
        """Each pixel's label or `IGNORED`, shape (N, H, W)."""
        self.labels = torch.as_tensor(self.classes.clip(min=0), device=device)
        """An unlabelled pixel has class 0 here."""
        self.is_labelled = torch.as_tensor(self.classes != IGNORED, device=device)
        self.shares = self.is_labelled / self.is_labelled.sum((1, 2), keepdim=True).clamp(min=1)
        """Each pixel's share in the mean over its picture's labelled pixels."""

    @cached_property
    def right(self) -> list[RightPixels]:
        return [RightPixels.of(each, self._tolerance) for each in self._expected]

    def pixel_counts(self, predicted: Array) -> Array:
        """Return each picture's right, labelled and predicted pixels, shape (3, N, classes)."""
        count, classes = len(predicted), self.maps.classes
        pixels, first_bins, truth = self._labelled
        given = first_bins + predicted.ravel()[pixels]
        parts = truth[given == truth], truth, given
        counts = [np.bincount(part, minlength=count * classes) for part in parts]
        return np.reshape(counts, (3, count, classes))

    @cached_property
    def _labelled(self) -> tuple[Array, Array, Array]:
        """Return the labelled pixels' flat indices, and the bins of their class 0 and their label.
        Each picture has a bin for each class."""
        pixels = np.flatnonzero(self.classes != IGNORED)
        first_bins = pixels // self.classes[0].size * self.maps.classes
        return pixels, first_bins, first_bins + self.classes.ravel()[pixels]


class ScoredPixels:
    """A batch's scores at the size of the masks, with the seeds' labels."""

    def __init__(self, seeds: SeedPixels, scores: Tensor) -> None:
        self.seeds, self._scores, maps = seeds, scores, seeds.maps
        self._values = maps.upsampled(maps.class_maps(scores))
        self.logits = maps.as_logits(self._values)
        """Shape (N, classes, H, W)."""

    def cross_entropy(self) -> Tensor:
        """Return the mean cross-entropy of each picture's labelled pixels."""
        arguments = self.logits, self.seeds, *self._rivals_and_own
        losses: Tensor = _CrossEntropy.apply(*arguments)  # type: ignore[no-untyped-call]
        return losses

    def margins(self) -> Tensor:
        """Return each picture's `RightPixels.margin`. Its gradient is worked out only on demand."""
        _, best_rival, own = self._rivals_and_own
        leads, margins = to_numpy(best_rival - own).reshape(len(own), -1), []
        for right, row in zip(self.seeds.right, leads, strict=True):
            if len(right.pixels):
                rank = len(right.pixels) - 1 - right.allowed
                margins.append(np.partition(row[right.pixels], rank)[rank])
            else:
                margins.append(0 * row[0].clip(-1, 1) + (1 if right.allowed < 0 else -1))
        values = torch.as_tensor(np.array(margins, np.float32), device=own.device)
        result: Tensor = _Margins.apply(self._scores, values, self.seeds)  # type: ignore[no-untyped-call]
        return result

    def are_usable(self) -> Array:
        return to_numpy(self._scores.detach().amax(1).isfinite())

    def are_wrong(self) -> Array:
        """Return which pictures lose more of their right pixels than they may."""
        rows = zip(self.seeds.right, self._predicted.reshape(len(self._scores), -1), strict=True)
        return np.array([not right.are_kept_in(classes) for right, classes in rows])

    def damage(self) -> Array:
        return damage_of(self.seeds.pixel_counts(self._predicted))

    @cached_property
    def _predicted(self) -> Array:
        return to_numpy(self._values.detach().max(1).indices)

    @cached_property
    def _rivals_and_own(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits without each pixel's label, the highest of those, and the label's."""
        logits, labels = self.logits.detach(), self.seeds.labels[:, None]
        rivals = logits.scatter(1, labels, -torch.inf)
        return rivals, rivals.amax(1, keepdim=True), logits.gather(1, labels)


class _CrossEntropy(torch.autograd.Function):
    """In this form a sure pixel's gradient is not lost by subtracting its probability from 1."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, seeds: SeedPixels, rivals: Tensor, best: Tensor, own: Tensor
    ) -> Tensor:
        # A CPU takes far longer over a power that underflows, and these count for nothing anyway.
        powers = (rivals - best).clamp_(min=-60).exp_()
        totals = powers.sum(1, keepdim=True)
        log_odds, shares = totals.log() + (best - own), seeds.shares[:, None]
        context.labels, context.terms = seeds.labels[:, None], (powers, totals, log_odds, shares)
        return (functional.softplus(log_odds) * shares).sum((1, 2, 3))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        powers, totals, log_odds, shares = context.terms
        slopes = log_odds.sigmoid() * shares * gradients[0].view(-1, 1, 1, 1)
        return (powers * (slopes / totals)).scatter_(1, context.labels, -slopes), *[None] * 4


class _Margins(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, margins: Tensor, seeds: SeedPixels) -> Tensor:
        context.scores, context.seeds = scores.detach(), seeds
        return margins.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        scores, seeds = context.scores.detach().requires_grad_(), context.seeds
        with torch.enable_grad():
            rows = zip(seeds.right, scores.unbind(), strict=True)
            margins = torch.stack([right.margin(seeds.maps, row) for right, row in rows])
            return torch.autograd.grad((margins * gradients[0]).sum(), scores)[0], None, None
