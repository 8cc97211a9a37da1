"""Semantic segmentation: each pixel gets the class whose upsampled score is the highest.

An answer is a `Mask`, and what is expected is a `Reference`. A pixel is *right* if it has its label
on the seed, and *lost* if it is right and a test gives it another class. `core.task` and
`core.pixel_task` document the methods.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from deepwitness.core.answers import NO_LABEL, Answer, Reference, are_finite, object_array
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.class_names import class_phrase
from deepwitness.core.errors import InputError
from deepwitness.core.masks import MOST_CLASSES, Mask
from deepwitness.core.pixel_claims import PixelClaims
from deepwitness.core.registry import require_parameter
from deepwitness.core.task_fitting import Fit, LabelSource, ModelFacts
from deepwitness.core.tolerances import MARGIN, lower_median, rounding_error
from deepwitness.tasks import TASKS
from deepwitness.tasks.masks.fitting import MaskOptions, fit_masks
from deepwitness.tasks.masks.metrics import class_ious, damage_of, pixel_counts, total_counts
from deepwitness.tasks.masks.pictures import drawn_mask, moved_mask
from deepwitness.tasks.masks.right_pixels import RightPixels, label_of
from deepwitness.tasks.masks.score_maps import MASK, ScoreMaps
from deepwitness.tasks.masks.scored_pixels import ScoredPixels, SeedPixels
from deepwitness.tasks.probabilities import PROBABILITIES, read_thresholds, sigmoid_rounding

ROUNDED_SHARE = 1e-3
"""Up to this share of a mask's pixels may lie so near to a tie that another runtime tips them."""
USUAL = 4
"""This many pictures have enough pixels to show what is usual for a model."""


@TASKS.register("segmentation")
def segmentation(
    *,
    tolerance: float = 0.05,
    ignore_index: int = 255,
    threshold: Any = None,
    reduce_labels: bool | None = None,
    outputs: Literal["auto", "logits", "probabilities", "mask"] = "auto",
    channels: Literal["auto", "first", "last"] = "auto",
    classes: int | None = None,
    layout: Any = None,
    declared: Any = None,
) -> "Segmentation":
    """Each pixel has a class. A test may lose the share `tolerance` of its seed's right pixels.

    `classes` and `layout` are found from the model and the labels. `declared` holds what the
    model's metadata says about the other parameters.
    """
    from_model = declared if isinstance(declared, dict) else {}
    if reduce_labels is None:
        reduce_labels = from_model.get("reduce_labels", False)
    require_parameter(0 <= tolerance < 1, "--tolerance", "a share from 0 to below 1", tolerance)
    options = MaskOptions(
        tolerance=tolerance,
        ignore_index=ignore_index,
        thresholds=None if threshold is None else read_thresholds(threshold),
        reduce_labels=reduce_labels,
        outputs=from_model.get("outputs") if outputs == "auto" else outputs,
        channels=from_model.get("channels") if channels == "auto" else channels,
    )
    return Segmentation(options, options.maps(layout) if isinstance(layout, dict) else None)


@dataclass(frozen=True)
class Segmentation:
    """The outcome is 1 if more pixels are lost than the tolerance allows, and otherwise 0."""

    options: MaskOptions
    fitted_maps: ScoreMaps | None

    has_classes = False

    @property
    def maps(self) -> ScoreMaps:
        if self.fitted_maps is None:
            raise InputError(
                "a segmenter's output can be read only with data.\nGive some pictures."
            )
        return self.fitted_maps

    @property
    def undoes_link(self) -> str | None:
        maps = self.fitted_maps
        return "sigmoid" if maps and maps.channels == 1 and maps.kind == PROBABILITIES else None

    @property
    def has_logits(self) -> bool:
        return self.maps.kind != MASK

    def fit(self, model: ModelFacts, labels: LabelSource | None) -> Fit:
        return fit_masks(self.options, model, labels)

    def answers(self, scores: Array) -> Array:
        # One picture at a time, since upsampled logits of many classes are large.
        return object_array(
            Mask.of(self.maps.classes_of(torch.from_numpy(row)).numpy()) if usable else NO_LABEL
            for row, usable in zip(scores, self.usable(scores), strict=True)
        )

    def usable(self, scores: Array) -> Array:
        """A masked class may score minus infinity."""
        highest = scores.max(1)
        if self.maps.kind == MASK:
            return np.asarray((scores.min(1) >= 0) & (highest < MOST_CLASSES))
        return np.asarray(np.isfinite(highest))

    def expected(self, answers: Array, labels: Array | None) -> Array:
        label_masks = [None] * len(answers) if labels is None else labels
        return object_array(map(Reference, label_masks, answers))

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(self.outcomes(answers, expected) != 0)

    def outcome_count(self, outputs: int) -> int:
        return 2

    def outcomes(self, answers: Array, expected: Array) -> Array:
        outcomes = np.full(len(answers), NO_LABEL)
        for row in np.flatnonzero(are_finite(answers)).tolist():
            outcomes[row] = not self._right_pixels(expected[row]).are_kept(answers[row])
        return outcomes

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        rows = zip(map(self._right_pixels, expected), scores.unbind(), strict=True)
        return self.as_outcomes(torch.stack([right.margin(self.maps, row) for right, row in rows]))

    @staticmethod
    def as_outcomes(margins: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `outcome_scores` of pictures with these margins."""
        passing = margins.new_zeros(len(margins), dtype=torch.int64)
        return functional.pad(margins[:, None], (1, 0)), passing

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        """The terms of two logits that nearly tie are taken to be as large as the usual lead."""
        if self.maps.kind == MASK:
            return np.zeros(len(scores))
        best, leads = self.maps.usual_sizes(scores)
        usual = leads if usual_scores is None else self.maps.usual_sizes(usual_scores[:USUAL])[1]
        rounding = rounding_error(best)
        if self.maps.kind == PROBABILITIES:
            rounding = rounding + sigmoid_rounding((self.maps.threshold,))
        return np.asarray(rounding + MARGIN / 2 * np.maximum(leads, lower_median(usual)))

    def repeats(self, answer: Array, stored: Array) -> bool:
        ours, theirs = (np.asarray(each).item() for each in (answer, stored))
        if not (isinstance(ours, Mask) and isinstance(theirs, Mask)):
            return bool(ours == theirs)
        if (ours.height, ours.width) != (theirs.height, theirs.width):
            return False
        changed = int(np.count_nonzero(ours.classes != theirs.classes))
        return changed <= math.ceil(ROUNDED_SHARE * ours.height * ours.width)

    def describe_difference(self, reference: str) -> str:
        if not self.options.tolerance:
            return "it loses any pixel that is right on its seed"
        share = f"{100 * self.options.tolerance:g}%"
        return f"it loses more than {share} of the pixels that are right on its seed"

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        right, labelled, _ = total_counts(answers, map(label_of, labels))[0]
        if right.sum() <= labelled.max() < 0.95 * labelled.sum():
            return [f"Warning: giving each pixel the most common class would do as well. {remedy}"]
        return []

    def precision_notes(self, answers: Array) -> list[str]:
        return []

    def why_useless(
        self, answers: Array, original: Array, expected: Array, has_labels: bool
    ) -> str | None:
        if not are_finite(answers).all():
            return "the model gives NaN or infinite outputs for some of the seeds"
        now, before = (
            total_counts(each, map(label_of, expected))[0] for each in (answers, original)
        )
        if now[0].sum() <= now[1].max() and now[0].sum() < before[0].sum():
            return "giving each pixel the most common class would do as well as the model"
        if np.count_nonzero(now[2]) == 1 < np.count_nonzero(before[2]):
            return "the model gives every pixel the same class"
        return None

    def metrics(self, answers: Array, expected: Array) -> dict[str, float]:
        """Return the mean IoU of the classes that are labelled or predicted, and pixel accuracy.

        Both come from one confusion matrix over the labelled pixels of all the pictures. If
        there are none, neither is defined.
        """
        counts, _ = total_counts(answers, map(label_of, expected))
        if not counts[1].any():
            return {"miou": np.nan, "pixel_accuracy": np.nan}
        return {
            "miou": float(np.nanmean(class_ious(counts))),
            "pixel_accuracy": float(counts[0].sum() / counts[1].sum()),
        }

    def class_metrics(self, answers: Array, expected: Array) -> dict[int, tuple[float, int]]:
        counts, pictures = total_counts(answers, map(label_of, expected))
        ious = class_ious(counts)
        return {
            index: (float(ious[index]), int(pictures[index]))
            for index in np.flatnonzero(pictures).tolist()
        }

    def damage(self, answers: Array, expected: Array) -> Array:
        """Return one minus the mean of the pixel accuracy and the labelled classes' mean IoU.

        A data set's mean IoU depends on both: on the first by its large classes, and on the second
        by its rare ones.
        """
        counts = map(pixel_counts, answers, map(label_of, expected))
        return np.array([damage_of(each) for each in counts], dtype=np.float64)

    def damage_loss(self, scores: Tensor, expected: Array) -> Tensor:
        """Return the mean cross-entropy of each picture's labelled pixels."""
        if self.maps.kind == MASK:
            damage = self.damage(self.answers(to_numpy(scores)), expected)
            return torch.as_tensor(damage, device=scores.device)
        return ScoredPixels(self.seed_pixels(expected, scores.device), scores).cross_entropy()

    def seed_pixels(self, expected: Array, device: torch.device) -> SeedPixels:
        return SeedPixels(self.maps, expected, self.options.tolerance, device)

    def pixel_logits(self, scores: Tensor) -> Tensor:
        maps = self.maps
        assert self.has_logits
        return maps.as_logits(maps.upsampled(maps.class_maps(scores)))

    def pixel_labels(self, expected: Array, device: torch.device) -> Tensor:
        labels = np.stack([label_of(reference).classes for reference in expected])
        return torch.as_tensor(labels.astype(np.int64), device=device)

    def pixel_claims(self, expected: Any, link: str | None) -> PixelClaims:
        assert self.has_logits
        return self._right_pixels(expected).claims(self.maps, link)

    def answer_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        return answer.text(class_names) if isinstance(answer, Mask) else "NaN or infinite"

    def expected_text(self, expected: Answer, class_names: Sequence[str]) -> str:
        return label_of(expected).text(class_names)

    def failure_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        if not isinstance(answer, Mask):
            return "NaN or infinite"
        right = self._right_pixels(expected)
        classes = right.classes_in(answer)
        lost = classes != right.labels
        if not lost.any():
            return "no pixel is lost" if len(lost) else "no pixel is right"
        changes = right.labels[lost] * MOST_CLASSES + classes[lost]
        kinds, counts = np.unique(changes, return_counts=True)
        old, new = (
            class_phrase(index, class_names)
            for index in divmod(int(kinds[counts.argmax()]), MOST_CLASSES)
        )
        share = f"{100 * lost.mean():.3g}%"
        return f"lost {share} of the right pixels, most often {old} to {new}"

    def moved(self, expected: Array, transforms: Array, frames: Array | None = None) -> Array:
        def move(mask: Any, row: int) -> Any:
            if isinstance(mask, Reference):
                return Reference(move(mask.label, row), move(mask.on_seed, row))
            frame = None if frames is None else frames[row]
            return None if mask is None else moved_mask(mask, transforms[row], frame)

        return object_array(map(move, expected, range(len(expected))))

    def draw(self, picture: Image, answer: Answer, class_names: Sequence[str]) -> Image:
        if not isinstance(answer, Mask | Reference):
            return picture.copy()
        return drawn_mask(picture, label_of(answer), class_names)

    def _right_pixels(self, expected: Any) -> RightPixels:
        return RightPixels.of(expected, self.options.tolerance)
