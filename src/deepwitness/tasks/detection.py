"""Object detection: the answer is a set of boxes, each with a class and a score.

A model's scores are its *table* of candidate boxes, flattened to a row; `boxes.formats` makes it.
`boxes.failures` says when a test fails, and `core.task` documents the methods.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from deepwitness.core.answers import NO_LABEL, Answer, Reference, are_finite, object_array
from deepwitness.core.arrays import Array
from deepwitness.core.detections import Detections
from deepwitness.core.errors import InputError
from deepwitness.core.task_fitting import Fit, LabelSource, ModelFacts
from deepwitness.core.tolerances import MARGIN
from deepwitness.tasks import TASKS
from deepwitness.tasks.boxes import failures, metrics
from deepwitness.tasks.boxes.drawing import with_boxes
from deepwitness.tasks.boxes.failures import OUTCOMES, Demands
from deepwitness.tasks.boxes.movement import WHOLE, moved_label, moved_reference
from deepwitness.tasks.boxes.reader import BoxReader
from deepwitness.tasks.boxes.repetition import explains
from deepwitness.tasks.boxes.suppression import Scored

NO_BOXES = Detections.of([], 0)
POOR_MAP50 = 0.05


@TASKS.register("detection")
@dataclass(frozen=True, kw_only=True)
class Detection(BoxReader):
    """The outputs are boxes, which `--boxes` reads. A test fails if it misses, mislabels or
    displaces an object that was found on its seed, or invents one."""

    has_classes = False

    def fit(self, model: ModelFacts, labels: LabelSource | None) -> Fit:
        if model.pictures is None:
            raise InputError(
                f"a detector takes pictures, and the inputs of {model.name} are none.\n"
                "Give pictures, or pass another --task."
            )
        classes, fit, names = self.count_classes(model), Fit(), model.class_names
        if labels is not None:
            fit = _read_labels(labels, classes, names)
            names = fit.class_names if names else ()
        self.require_named_labels(model, names)
        parameters = {
            "classes": classes or len(names) or None,
            "height": model.pictures.height,
            "width": model.pictures.width,
        }
        return replace(fit, parameters=parameters)

    def usable(self, scores: Array) -> Array:
        return np.asarray(np.isfinite(scores).all(1))

    def expected(self, answers: Array, labels: Array | None) -> Array:
        on_seeds = [self._confident(found) for found in _boxes_of(answers)]
        return object_array(
            map(Reference, [None] * len(answers) if labels is None else labels, on_seeds)
        )

    def objects(self, expected: Answer) -> Detections:
        if isinstance(expected, Reference):
            return self._demands(expected, NO_BOXES).objects
        assert isinstance(expected, Detections)
        return expected

    def expected_errors(self, answers: Array) -> Array:
        scores = (found.scores.clip(max=1) for found in _boxes_of(answers))
        return np.array([np.minimum(each, 1 - each).sum() for each in scores])

    def differs(self, answers: Array, expected: Array) -> Array:
        return np.asarray(self.outcomes(answers, expected) != failures.KEPT)

    def outcome_count(self, outputs: int) -> int:
        return len(OUTCOMES)

    def outcomes(self, answers: Array, expected: Array) -> Array:
        outcomes = np.full(len(answers), NO_LABEL)
        for row in np.flatnonzero(are_finite(answers)):
            outcomes[row] = self._margins(answers[row], expected[row]).by_outcome().argmax()
        return outcomes

    def outcome_scores(self, scores: Tensor, expected: Array) -> tuple[Tensor, Tensor]:
        rows = [
            picture.margins(
                self._demands(wanted, NO_BOXES), self.least_confidence, self.suppression
            )
            for picture, wanted in zip(self.ranked(scores), expected, strict=True)
        ]
        margins = torch.stack(rows).to(scores.device, scores.dtype)
        return margins, torch.full((len(rows),), failures.KEPT, device=scores.device)

    def tie_margins(self, scores: Array, usual_scores: Array | None = None) -> Array:
        return np.full(len(scores), MARGIN)

    def repeats(self, answer: Any, stored: Any) -> bool:
        first, second = (np.asarray(value).item() for value in (answer, stored))
        if not isinstance(first, Detections) or not isinstance(second, Detections):
            return bool(first == second)
        suppression = self.suppression
        return explains(first, second, suppression) and explains(second, first, suppression)

    def metrics(self, answers: Array, expected: Array) -> dict[str, float]:
        """Both are NaN for pictures without any object."""
        precisions = np.array(list(self._precisions(answers, expected).values()))
        if not precisions.size:
            return {"map50": math.nan, "map": math.nan}
        return {"map50": float(precisions[:, 0].mean()), "map": float(precisions.mean())}

    def class_metrics(self, answers: Array, expected: Array) -> dict[int, tuple[float, int]]:
        labels = map(self.objects, expected)
        counts = Counter(i for label in labels for i in set(label.classes[~label.ignored].tolist()))
        precisions = self._precisions(answers, expected)
        return {index: (float(row[0]), counts[index]) for index, row in precisions.items()}

    def damage(self, answers: Array, expected: Array) -> Array:
        damages = list(map(metrics.damage_of, _boxes_of(answers), map(self.objects, expected)))
        return np.where(are_finite(answers), damages, 1.0)

    def damage_loss(self, scores: Tensor, expected: Array) -> Tensor:
        boxes, class_scores = self.candidates(scores)
        objects = map(self.objects, expected)
        return torch.stack(list(map(metrics.damage_loss_of, boxes, class_scores, objects)))

    def moved(self, expected: Array, transforms: Array, frames: Array | None = None) -> Array:
        frames = np.tile(WHOLE, (len(expected), 1)) if frames is None else frames
        moves = zip(expected, np.asarray(transforms, float), frames, strict=True)
        return object_array(
            moved_reference(wanted, transform, frame, self.least_confidence, self.format.clipped)
            if isinstance(wanted, Reference)
            else moved_label(wanted, transform, frame)
            for wanted, transform, frame in moves
        )

    def draw(self, picture: Image, answer: Answer, class_names: Sequence[str]) -> Image:
        return with_boxes(picture, self._shown(answer), class_names)

    def answer_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        if not isinstance(answer, Detections):
            return "NaN or infinite"
        return self._confident(answer).text(class_names)

    def expected_text(self, expected: Answer, class_names: Sequence[str]) -> str:
        return self._demands(expected, NO_BOXES).required.text(class_names)

    def failure_text(self, answer: Answer, expected: Answer, class_names: Sequence[str]) -> str:
        if not isinstance(answer, Detections):
            return "NaN or infinite"
        required = self._demands(expected, answer).required
        return self._margins(answer, expected).text(required, answer, class_names)

    def describe_difference(self, reference: str) -> str:
        return (
            "the model invents an object, or misses, mislabels or displaces one that it found in "
            f"the original picture. Boxes count from a score of {self.least_confidence:g}"
        )

    def accuracy_notes(self, answers: Array, labels: Array, outputs: int, remedy: str) -> list[str]:
        if not self.metrics(answers, labels)["map50"] < POOR_MAP50:
            return []
        return [f"Warning: mAP50 is near 0. {remedy} Also check --boxes."]

    def precision_notes(self, answers: Array) -> list[str]:
        return []

    def why_useless(
        self, answers: Array, original: Array, expected: Array, has_labels: bool
    ) -> str | None:
        if not are_finite(answers).all():
            return "the model gives NaN or infinite outputs for some of the seeds"

        def find_any(runs: Array) -> bool:
            confident, objects = map(self._confident, runs), map(self.objects, expected)
            return any(map(failures.finds_any, confident, objects))

        if find_any(original) and not find_any(answers):
            return "the model finds none of the seeds' objects"
        return None

    def _confident(self, found: Detections) -> Detections:
        return found.only(found.scores >= self.least_confidence)

    def _shown(self, answer: Answer) -> Detections:
        if isinstance(answer, Detections):
            return self._confident(answer)
        return self.objects(answer) if isinstance(answer, Reference) else NO_BOXES

    def _demands(self, expected: Answer, answer: Detections) -> Demands:
        """Return what is asked of an answer. Against a bare label, that is its own seed."""
        if isinstance(expected, Detections):
            expected = Reference(expected, answer)
        assert isinstance(expected, Reference)
        return failures.demands_of(expected, self.least_confidence)

    def _margins(self, answer: Detections, expected: Answer) -> failures.Margins:
        demands = self._demands(expected, answer)
        return failures.margins_of(Scored.of(answer), demands, self.least_confidence)

    def _precisions(self, answers: Array, expected: Array) -> dict[int, Array]:
        return metrics.average_precisions(_boxes_of(answers), list(map(self.objects, expected)))


def _read_labels(labels: LabelSource, classes: int | None, known: Sequence[str]) -> Fit:
    metrics.coco_library()  # It is refused now if it is missing, and not after a run.
    objects, names, notes = labels.objects(classes, known)
    if all(label.ignored.all() for label in objects):
        raise InputError(
            "the labels hold no object in these pictures, so there is no mAP.\n"
            "Check that they belong to the pictures, or leave them out."
        )
    return Fit(labels=objects, class_names=names, notes=notes)


def _boxes_of(answers: Array) -> list[Detections]:
    """Return the answers, with no boxes in place of one that is not finite."""
    return [answer if isinstance(answer, Detections) else NO_BOXES for answer in answers]
