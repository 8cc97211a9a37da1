"""What a risk's function is handed, and what it returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.errors import InputError
from deepwitness.core.images import ImageLayout, image_layout
from deepwitness.core.radius import UNLIMITED
from deepwitness.core.risk_results import Rate
from deepwitness.data.dataset import Dataset
from deepwitness.models.loaded import LoadedModel
from deepwitness.options.commands import RiskOptions
from deepwitness.preparation.balls import SEED_VALUES, ball_around
from deepwitness.preparation.setup import Setup
from deepwitness.preparation.targets import class_named

FEWEST = 30
"""Inputs from which a rate is worth stating."""
MOST_EXHIBITS = 100


@dataclass(frozen=True)
class Exhibit:
    """An input that the suite stores, perhaps beside the one that it was made from."""

    caption: str
    input: Tensor
    original: Tensor | None = None
    row: int | None = None
    fails: bool = False


@dataclass(frozen=True)
class Assessed:
    rate: Rate
    control: Rate
    flagged: bool
    finding: str
    series: dict[str, list[Rate]] = field(default_factory=dict)
    exhibits: list[Exhibit] = field(default_factory=list)
    more: dict[str, Any] = field(default_factory=dict)
    """Further fields of its result."""
    oracle: dict[str, Any] | None = None
    """What judges the exhibits, unless a change of label does."""


@dataclass(frozen=True)
class Assessment:
    setup: Setup
    predictions: Array
    options: RiskOptions
    rng: np.random.Generator
    notes: list[str]
    unsafe: list[dict[str, Any]] | None = None
    """The unsafe sets of a property file, as a suite stores them."""

    @property
    def model(self) -> LoadedModel:
        return self.setup.model

    @cached_property
    def inputs(self) -> Tensor:
        return in_memory(self.setup.data)

    @cached_property
    def labels(self) -> Array:
        return self.setup.expected(self.predictions)

    @property
    def classes(self) -> int:
        return max(self.model.classes, len(self.model.class_names), int(self.predictions.max()) + 1)

    @property
    def layout(self) -> ImageLayout | None:
        return None if self.setup.data.columns else image_layout(self.setup.data.shape)

    @cached_property
    def valid(self) -> Box:
        """Every allowed input, as one box."""
        one = self.setup.data.taken(np.zeros(1, dtype=np.int64))
        return ball_around(one, UNLIMITED)[0].box(np.zeros(1, dtype=np.int64))

    def project(self, inputs: Tensor) -> Tensor:
        return self.valid[np.zeros(len(inputs), dtype=np.int64)].project(inputs)

    @cached_property
    def training(self) -> tuple[Tensor, Array]:
        """The inputs and labels of --train."""
        data = self.setup.data
        assert data.train is not None
        if (train := data.train()).labels is None or data.labels is None:
            raise InputError("this risk needs labels, in the data and in --train.")
        labels = train.labels.class_indices(self.classes, self.model.class_names)[0]
        if labels.max() >= self.classes:
            raise InputError(f"--train has the label {labels.max()}, which the model lacks.")
        return in_memory(train).view(-1, *data.shape), labels

    @property
    def target(self) -> int | None:
        wanted = self.options.target
        return None if wanted is None else class_named(str(wanted), self.model)

    def name(self, label: int) -> str:
        names = self.model.class_names
        return names[label] if 0 <= label < len(names) else str(label)

    def answers(self, inputs: Tensor, model: LoadedModel | None = None) -> Array:
        """In the original's own runtime."""
        model = model or self.model
        return np.concatenate([*map(model.original_answers, torch.split(inputs, model.batch_size))])

    def scores(self, inputs: Tensor, model: LoadedModel | None = None) -> Tensor:
        model = model or self.model
        with torch.no_grad():
            parts = [model.scores(own).float() for own in torch.split(inputs, model.batch_size)]
        width = max(self.classes, *(own.shape[1] for own in parts))
        return torch.cat([torch.nn.functional.pad(own, (0, width - own.shape[1])) for own in parts])

    def are_clear(self, inputs: Tensor) -> Array:
        """Whether each one's label would be the same in another runtime or batch."""
        best = (scores := self.scores(inputs)).topk(2).values
        leads = (best[:, 0] - best[:, 1]).numpy()
        return np.asarray(leads > 2 * self.model.task.tie_margins(scores.numpy()))

    def split(self, held: int) -> tuple[Array, Array]:
        """Rows to work on, and up to so many others to judge on: at most half of all."""
        require_rows(len(self.inputs), 2 * FEWEST, self.setup.data.name)
        rows, held = self.rng.permutation(len(self.inputs)), min(held, len(self.inputs) // 2)
        return rows[held:], rows[:held]


def in_memory(data: Dataset) -> Tensor:
    if len(data) > (most := max(SEED_VALUES // int(np.prod(data.shape)), 1)):
        raise InputError(f"{data.name} has more inputs than fit in memory.\nGive up to {most:,}.")
    return data.batch()


def require_rows(rows: int, least: int, what: str) -> None:
    if rows < least:
        raise InputError(f"{what} has {rows} inputs, too few to judge.\nGive at least {least}.")


def exceeds(rate: Rate, control: Rate, allowed: float) -> bool:
    """Beyond doubt, and by more than is `allowed`."""
    return rate.low > control.high + allowed
