"""From a detector's outputs to its boxes. `formats` says what a *table* of boxes is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.answers import NO_LABEL, object_array
from deepwitness.core.arrays import Array
from deepwitness.core.box_task import Candidates
from deepwitness.core.detections import Detections
from deepwitness.core.errors import InputError
from deepwitness.core.given_functions import names_function
from deepwitness.core.registry import require_parameter
from deepwitness.core.task_fitting import ModelFacts
from deepwitness.tasks.boxes import formats
from deepwitness.tasks.boxes.formats import BoxFormat, Outputs
from deepwitness.tasks.boxes.function import function_format
from deepwitness.tasks.boxes.plausibility import are_pixels, check_table
from deepwitness.tasks.boxes.ranked import Ranked
from deepwitness.tasks.boxes.suppression import Scored, Suppression

LOWEST_FOR_MAP = 0.001
"""Without `--confidence`, mAP counts the boxes from this score on, as YOLO's validation does."""


@dataclass(frozen=True, kw_only=True)
class BoxReader:
    """The parameters of the detection task, and all that it does without labels."""

    boxes: str | None = None
    nms: float | None = None
    confidence: float | None = None
    declared_boxes: str | None = None
    """The format that the model's own metadata names."""
    classes: int | None = None
    """The number of classes. A model that lists finished boxes does not show it."""
    height: int = 1
    width: int = 1
    """The size of the pictures, for boxes that are in pixels."""

    def __post_init__(self) -> None:
        for option, value in (("--nms", self.nms), ("--confidence", self.confidence)):
            require_parameter(value is None or 0 <= value <= 1, option, "from 0 to 1", value)
        is_text = self.boxes is None or isinstance(self.boxes, str)
        require_parameter(is_text, "--boxes", "a format's name or a function", self.boxes)
        self.format  # noqa: B018  Reading this refuses an unknown name early.

    @cached_property
    def format(self) -> BoxFormat:
        if self.boxes is not None and names_function(self.boxes):
            return function_format(self.boxes)
        given, declared = (
            formats.format_named(name) if name else None
            for name in (self.boxes, self.declared_boxes)
        )
        # `detr` also names the whole family, and a model knows best which member it is.
        if given is formats.DETR and declared is formats.SIGMOID_DETR:
            return formats.SIGMOID_DETR
        return given or declared or formats.LISTED

    @property
    def letterboxed(self) -> bool:
        return self.format.letterboxed

    @property
    def least_confidence(self) -> float:
        if self.confidence is None:
            return self.format.confidence
        return max(self.confidence, 1e-30)  # A list is padded with boxes that score 0.

    @property
    def suppression(self) -> Suppression:
        lowest = LOWEST_FOR_MAP if self.confidence is None else self.confidence
        overlap = self.format.nms if self.nms is None else self.nms
        return Suppression(lowest, overlap, self.format.clipped)

    def read_outputs(self, outputs: Outputs) -> Tensor:
        if not (self.boxes or self.declared_boxes or formats.has_list_names(outputs)):
            raise InputError(
                f"the model's outputs, {formats.described(outputs)}, do not say how they hold its "
                f"boxes.\n{formats.OTHER_FORMAT}"
            )
        table = self.format.table(
            {name: x.float() if x.is_floating_point() else x for name, x in outputs.items()}
        )
        if self.classes is not None and table.shape[2] != self._columns:
            raise InputError(
                f"the model has {table.shape[2] - self._columns + self.classes} classes with "
                f"--boxes {self.format.name}, and the suite's has {self.classes}.\n"
                "Pass a model for the same task."
            )
        return table.float()

    def invariants(self, scores: Array) -> Array:
        if not self.format.may_be_sorted:
            return scores.reshape(len(scores), -1)
        best = scores[..., 4] if self.format.class_scores is None else scores[..., 4:].max(2)
        return np.sort(best, axis=1)

    def count_classes(self, model: ModelFacts) -> int | None:
        """Return the model's number of classes, or None if it lists boxes. Refuse a misfit."""
        table = torch.from_numpy(model.sample_scores).float().reshape(-1, *model.output_shape)
        check_table(table, self.format, self.format.name == self.declared_boxes)
        if self.format.class_scores is None:
            return None
        named = len(model.class_names) or None
        classes = table.shape[2] - 4 - self.format.other_columns
        if named not in (None, classes):
            raise InputError(
                f"there are {named} class names, but {model.name} has {classes} classes with "
                f"--boxes {self.format.name}.\nList them all as --classes, in the order of the "
                "model's outputs, or check --boxes."
            )
        return classes

    def require_named_labels(self, model: ModelFacts, class_names: Sequence[str]) -> None:
        """Refuse class names that end before a label that the model lists."""
        if self.format.class_scores is not None or not class_names:
            return
        if (highest := int(model.sample_scores.reshape(-1, 6)[:, 5].max())) >= len(class_names):
            raise InputError(
                f"there are {len(class_names)} class names, but {model.name} gives the label "
                f"{highest}.\nList a name for each label from 0 on, also for the background, as "
                "--classes."
            )

    def other_readings(self) -> list[dict[str, str]]:
        return [{"boxes": box_format.name} for box_format in formats.BUILT_IN]

    def candidates(self, scores: Tensor) -> Candidates:
        corners, columns = self._split(scores)
        if self.format.clipped:
            corners = corners.clamp(0, 1)
        if self.format.class_scores is not None:
            return Candidates(corners, self.format.class_scores(columns))
        best, labels = _listed_scores(columns)
        classes = max(self.classes or 2, int(labels.max()) + 1)
        empty = best.new_zeros((*best.shape, classes))
        return Candidates(corners, empty.scatter(2, labels[..., None], best[..., None]))

    def answers(self, scores: Array) -> Array:
        corners, best, classes, _ = self._best_classes(torch.from_numpy(scores))
        suppression, answers = self.suppression, object_array([NO_LABEL] * len(scores))
        for row in np.flatnonzero(np.isfinite(scores).all(1)).tolist():
            candidates = Scored(corners[row].double(), best[row].double(), classes[row].numpy())
            found = suppression.chosen(candidates)
            answers[row] = Detections.of(found.boxes.numpy(), found.classes, found.scores.numpy())
        return answers

    def ranked(self, scores: Tensor) -> list[Ranked]:
        """Return each picture's candidates on the host, with their gradients."""
        corners, best, classes, class_scores = self._best_classes(scores)
        second, runners_up = torch.full_like(best, -1), classes
        if class_scores is not None:
            second, runners_up = class_scores.scatter(2, classes[..., None], -1).max(2)
        columns = torch.stack([best, best - second, classes.float(), runners_up.float()], dim=2)
        on_host = torch.cat([corners, columns], dim=2).cpu().double()
        return [Ranked.of(picture) for picture in on_host]

    def _best_classes(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the corners, each box's best score and class, and any scores of all classes."""
        corners, columns = self._split(scores)
        if self.format.class_scores is None:
            return corners, *_listed_scores(columns), None
        class_scores = self.format.class_scores(columns)
        best, classes = class_scores.max(2)
        return corners, best, classes, class_scores

    def _split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corners as fractions of the picture, and the table's other columns."""
        table = scores.float().reshape(len(scores), -1, self._columns)
        corners = table[..., :4]
        if self.format.may_be_pixels:
            # Exports of one model differ in their unit, so each picture's own boxes show it.
            size = corners.new_tensor([self.width, self.height] * 2)
            corners = torch.where(are_pixels(corners)[:, None, None], corners / size, corners)
        return corners, table[..., 4:]

    @property
    def _columns(self) -> int:
        if self.format.class_scores is None:
            return 6
        assert self.classes is not None, "The task has not been fitted to its model."
        return 4 + self.classes + self.format.other_columns


def _listed_scores(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores and the labels of finished boxes. A negative label marks padding."""
    scores, labels = columns.unbind(2)
    classes = labels.detach().nan_to_num(0, 0, 0).clamp(min=0).long()
    return scores.clamp(min=0) * (labels >= 0), classes
