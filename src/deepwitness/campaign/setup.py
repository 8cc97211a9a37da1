"""The set-up check: a model and data that are known to fit, before any work starts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.core.errors import InputError
from deepwitness.core.model import NO_LABEL
from deepwitness.data.dataset import Dataset
from deepwitness.models.graph_model import GraphModel
from deepwitness.models.loading import check_agreement

PROBES = 8
"""How many of the user's inputs, and how many random mixtures of them, the import is checked on."""


@dataclass(frozen=True)
class Setup:
    model: GraphModel
    data: Dataset
    difference: float
    """The largest difference between our outputs and the original's."""

    def expected(self, predictions: Array, start: int = 0) -> Array:
        """The labels of the inputs from `start` on. Without any, the predictions serve."""
        labels = self.data.labels
        return predictions if labels is None else labels[start : start + len(predictions)]

    def predictions(self) -> Array:
        """The original model's label for every input."""
        size = self.model.batch_size
        batches = (self.data.batch(start, start + size) for start in range(0, len(self.data), size))
        labels = np.concatenate([self.model.original_labels(batch) for batch in batches])
        self.require_finite(labels != NO_LABEL)
        return labels

    def require_finite(self, finite: Array, start: int = 0) -> None:
        if not finite.all():
            raise InputError(
                f"{self.model.source.name} gives NaN or infinite scores for row "
                f"{start + finite.argmin()} of {self.data.name}.\nCheck the scale of that input."
            )

    def describe(self, predictions: Array | None) -> dict[str, Any]:
        """The suite's record of the set-up."""
        data, labels = self.data, self.data.labels
        correct = None
        if labels is not None and predictions is not None:
            correct = int((predictions == labels).sum())
        summary = {
            "name": data.name,
            "inputs": len(data),
            "shape": list(data.shape),
            "range": data.range and [side.tolist() for side in data.range],
            "correct": correct,
        }
        notes = [*model_notes(self.model), *data.notes]
        if labels is None:
            notes.append("There are no labels, so the model's own predictions serve as labels.")
        elif correct is not None and _near_chance(correct, len(data), self.model.classes):
            notes.append(
                "Warning: accuracy is near chance. Check the labels, --range, --mean and --std."
            )
        return {"model": self.model.describe(), "data": summary, "notes": notes}


def check(model: GraphModel, data: Dataset) -> Setup:
    if data.labels is not None and data.labels.max() >= model.classes:
        row = int(data.labels.argmax())
        raise InputError(
            f"the label in row {row} of {data.name} is {data.labels[row]}, but {model.source.name} "
            f"has {model.classes} classes.\nNumber the classes from 0 to {model.classes - 1}."
        )
    inputs = data.batch(0, PROBES)
    # Blank or equal inputs would hide a misread weight.
    rng = np.random.default_rng(0)
    shuffled = torch.from_numpy(rng.permuted(inputs.numpy().ravel()).reshape(inputs.shape))
    difference = max(check_agreement(model, batch) for batch in (inputs, shuffled))
    return Setup(model, data, difference)


def model_notes(model: GraphModel) -> list[str]:
    notes = list(model.source.notes)
    notes += model.preprocessing.notes
    if model.outputs == 1:
        notes.append("The model has one output, which is read as the score of class 1 against 0.")
    if model.neurons == "channel":
        notes.append("Each channel is one neuron: the mean of its activations over all positions.")
    return notes


def _near_chance(correct: int, inputs: int, classes: int) -> bool:
    """No more than a fifth of the way from guessing to being always right."""
    chance = 1 / classes
    return correct / inputs <= chance + (1 - chance) / 5
