"""The pixels that a seed's tests must keep, and how near a test comes to losing too many.

A pixel is *right* if it has its label on the seed, and *lost* if it is right and a test gives it
another class. Its *margin* is the lead of the best other class. Pixels are numbered row by row.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import Reference
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.masks import IGNORED, Mask
from deepwitness.core.pixel_claims import PixelClaims
from deepwitness.tasks.masks.score_maps import MASK, ScoreMaps
from deepwitness.tasks.probabilities import PROBABILITIES, SIGMOID_ERROR, sigmoid_rounding


def label_of(expected: Any) -> Mask:
    """Return a `Reference`'s label, or without one its seed's answer. A mask stands as it is."""
    if isinstance(expected, Reference):
        expected = expected.label or expected.on_seed
    mask: Mask = expected
    return mask


@dataclass(frozen=True)
class RightPixels:
    """The right pixels of one seed."""

    pixels: Array
    labels: Array
    """The label of each of the `pixels`."""
    allowed: int
    """How many of them a test may lose. It is -1 if some pixels are labelled and none is right."""

    @classmethod
    def of(cls, expected: Any, tolerance: float) -> Self:
        labels = label_of(expected).classes.ravel()
        is_right = is_labelled = labels != IGNORED
        if isinstance(expected, Reference) and expected.label is not None:
            is_right = is_labelled & (expected.on_seed.classes.ravel() == labels)
        pixels = np.flatnonzero(is_right)
        # The small addend keeps a product such as 0.29 * 100 from being rounded down to 28.
        allowed = min(int(tolerance * len(pixels) + 1e-9), len(pixels) - 1)
        return cls(pixels, labels[pixels].astype(np.int64), allowed if is_labelled.any() else 0)

    def classes_in(self, answer: Mask) -> Array:
        """Return the class that an answer gives to each of the pixels."""
        return np.asarray(answer.classes.ravel()[self.pixels])

    def are_kept(self, answer: Mask) -> bool:
        return self.are_kept_in(answer.classes.ravel())

    def are_kept_in(self, classes: Array) -> bool:
        """Return whether few enough are lost, given a class for every pixel of the picture."""
        return bool(np.count_nonzero(classes[self.pixels] != self.labels) <= self.allowed)

    def margin(self, maps: ScoreMaps, row: Tensor) -> Tensor:
        """Return, for one row of scores, the margin of the first pixel too many to be lost.

        Its gradient is the mean of those of the pixels that rank near it. Which of them holds that
        rank changes at every step, so one pixel's own gradient would lead nowhere.
        """
        count, allowed = len(self.pixels), self.allowed
        if not count:
            return 0 * row[0].float().clamp(-1, 1) + (1 if allowed < 0 else -1)
        pixels = torch.as_tensor(self.pixels, device=row.device)
        labels = torch.as_tensor(self.labels, device=row.device)
        if maps.kind == MASK:
            lost = (maps.classes_of(row).flatten()[pixels] != labels).sum()
            return (lost - allowed - 0.5) / count
        class_maps = maps.class_maps(row)
        values = maps.upsampled(class_maps.detach())[0].flatten(1).index_select(1, pixels)
        margins = _margins(maps, values, labels)
        if not row.requires_grad:
            return margins.kthvalue(count - allowed).values
        reach = min(allowed // 2, count - 1 - allowed)
        ranked = margins.topk(allowed + reach + 1)
        near = ranked.indices[allowed - reach :]
        near_values = maps.at(class_maps[0], self.pixels[to_numpy(near)])
        mean = _margins(maps, near_values, labels[near]).mean()
        return ranked.values[allowed] + (mean - mean.detach())

    def claims(self, maps: ScoreMaps, link: str | None) -> PixelClaims:
        """Return the pixels' claims, on the logits before the `link` where that is the same."""
        is_lone, are_probabilities = maps.channels == 1, maps.kind == PROBABILITIES
        on_logits = is_lone and not (are_probabilities and (maps.is_resized or link is None))
        constant, error = None, 0.0
        if is_lone:
            constant = maps.boundary if on_logits else maps.threshold
        if is_lone and are_probabilities:
            error = sigmoid_rounding((maps.threshold,)).item() if on_logits else SIGMOID_ERROR
        return PixelClaims(
            pixels=self.pixels,
            labels=self.labels,
            allowed=self.allowed,
            mask_size=maps.mask_size,
            classes=maps.classes,
            class_step=1 if maps.channels_last else maps.size[0] * maps.size[1],
            position_step=maps.channels if maps.channels_last else 1,
            constant=constant,
            blend=maps.blend,
            relative_error=2 * maps.upsampling_error,
            absolute_error=error,
            needs_link=not on_logits,
        )


def _margins(maps: ScoreMaps, values: Tensor, labels: Tensor) -> Tensor:
    """Return the margins in logits, for upsampled values of the shape (classes, pixels)."""
    rivals = values.scatter(0, labels[None], -torch.inf)
    # `amax` is far faster, but would share a gradient among equal rivals.
    best_rival = rivals.max(0).values if rivals.requires_grad else rivals.amax(0)
    return maps.as_logits(best_rival) - maps.as_logits(values.gather(0, labels[None])[0])
