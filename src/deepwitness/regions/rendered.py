"""Regions that are searched through parameters, such as an angle, from which inputs are made.

A *renderer* makes an input from a seed and from *amounts*, which say how far to change it. It may
also use a *code* per seed, as a latent region does. A *point* of the region holds its seed's index,
that code and the amounts. So a point alone says what input it stands for, and every generator can
search among points as it does among inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.batch import Batch
from deepwitness.core.box import Box, per_row
from deepwitness.core.budget import Cost
from deepwitness.core.features import Features
from deepwitness.core.model import Access, Layer, Model, Prediction
from deepwitness.core.region import Ball
from deepwitness.core.task import SpatialTask, Task
from deepwitness.core.tolerances import MARGIN
from deepwitness.core.trace import Trace


class Renderer(Protocol):
    """Changes a batch of seeds by amounts. Amounts of 0 leave a seed as it is."""

    @property
    def limits(self) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value of each amount, on the host."""

    @property
    def switches(self) -> tuple[int, ...]:
        """Return the indices of the amounts that can only be 0 or 1."""

    @property
    def differentiable(self) -> bool: ...

    @property
    def may_be_clipped(self) -> bool:
        """Return whether a result outside the range is clipped. If not, its seed replaces it."""

    def __call__(self, seeds: Tensor, codes: Tensor, amounts: Tensor) -> Tensor: ...

    def words(self, amounts: Tensor) -> str:
        """Describe one point's amounts for the report."""

    def describe(self) -> dict[str, Any]:
        """Return what a suite stores about the renderer, which includes `kind` and `radius`."""


@runtime_checkable
class MovingRenderer(Protocol):
    """A renderer that may move a picture, and so the boxes and masks that are expected in it."""

    @property
    def moves(self) -> bool:
        """Return whether any of its amounts does."""

    def moved_labels(
        self, task: SpatialTask, expected: Array, codes: Tensor, amounts: Tensor
    ) -> Array:
        """Return what is expected of each changed input, from what is expected of its seed."""


@dataclass(frozen=True)
class RenderedRegion:
    """A box of amounts around each seed."""

    valid: Ball
    """Holds the seeds, with a radius as wide as the range. It rounds and clips what is rendered."""
    renderer: Renderer
    codes: Tensor
    """Each seed's code, shape (seeds, code size). The size may be 0."""

    @cached_property
    def centres(self) -> Tensor:
        """Return the seeds as points, whose amounts are all 0."""
        indices = torch.arange(len(self.codes)).to(self.codes)[:, None]
        amounts = self.codes.new_zeros(len(self.codes), len(self.renderer.limits[0]))
        return torch.cat([indices, self.codes, amounts], dim=1)

    @property
    def fixed(self) -> int:
        """Return how many of a point's values come before the amounts, and never change."""
        return 1 + self.codes.shape[1]

    def to(self, device: torch.device) -> Self:
        return replace(self, valid=self.valid.to(device), codes=self.codes.to(device))

    def render(self, points: Tensor) -> Tensor:
        """Return the input that each point stands for, clipped and rounded like the data."""
        points = points.to(self.codes.device)
        seeds, amounts = to_numpy(points[:, 0].long()), points[:, self.fixed :]
        seed_inputs, codes = self.valid.centres[seeds], points[:, 1 : self.fixed].detach()
        rendered = self.renderer(seed_inputs, codes, amounts)
        box = self.valid.box(seeds)
        changed = amounts.any(1)
        if not self.renderer.may_be_clipped:
            changed &= ~self.leaves_range(rendered, seeds)
        rendered = box.clamp(rendered)
        inputs = torch.where(per_row(changed, rendered), box.snap(rendered.detach()), seed_inputs)
        # Rounding has no useful gradient, so it is passed straight through.
        return inputs + (rendered - rendered.detach()) if rendered.requires_grad else inputs

    def moves_labels(self, task: Task) -> bool:
        """Return whether a test's expected answer may differ from its seed's."""
        moves = isinstance(self.renderer, MovingRenderer) and self.renderer.moves
        return moves and isinstance(task, SpatialTask)

    def moved_labels(self, task: Task, expected: Array, points: Tensor) -> Array:
        """Return what is expected of each point, from what is expected of its seed."""
        assert isinstance(task, SpatialTask)
        assert isinstance(self.renderer, MovingRenderer)
        points = points.detach().cpu()
        codes, amounts = points[:, 1 : self.fixed], points[:, self.fixed :]
        return self.renderer.moved_labels(task, expected, codes, amounts)

    def leaves_range(self, inputs: Tensor, seeds: Array) -> Tensor:
        """Return whether each input lies outside the valid range by more than rounding."""
        box, allowed = self.valid.box(seeds), MARGIN * (self.valid.high - self.valid.low)
        excess = (box.clamp(inputs) - inputs).abs()
        return (excess > torch.tensor(allowed, device=inputs.device)).flatten(1).any(1)

    def box(self, seeds: Array) -> Box:
        lower, upper = self.centres[seeds], self.centres[seeds].clone()
        for side, limit in zip((lower, upper), self.renderer.limits, strict=True):
            side[:, self.fixed :] = limit.to(side.device)
        switches = tuple(self.fixed + index for index in self.renderer.switches)
        kind = Box if self.codes.shape[1] else _SparseBox
        return kind(lower, upper, None, Features(integer=switches))

    def contains(self, points: Tensor, seeds: Array) -> Array:
        return to_numpy(self.box(seeds).holds(points.to(self.codes.device)))

    def project(self, points: Tensor, seeds: Array) -> Tensor:
        return self.box(seeds).project(points.to(self.codes.device))

    def sample(self, seeds: Array, rng: np.random.Generator) -> Tensor:
        return self.box(seeds).uniform(rng)

    def distance(self, points: Tensor, seeds: Array) -> Array:
        """Return each point's largest absolute amount."""
        return to_numpy(points[:, self.fixed :].abs().amax(1).double())

    def details(self, point: Tensor) -> dict[str, Any]:
        """Return what a suite stores about one test's point."""
        return {
            "parameters": point[1:].tolist(),
            "change": self.renderer.words(point[self.fixed :]),
        }

    def describe(self) -> dict[str, Any]:
        rendering = self.renderer.describe()
        bounds = {k: v for k, v in self.valid.describe().items() if k != "norm"}
        return bounds | rendering | {"effective_radius": rendering["radius"]}


class _SparseBox(Box):
    """Makes failures shrink towards few transformations, which are easier to understand."""

    sparse = True


@dataclass(frozen=True)
class RenderedModel:
    """Wraps a model so that it takes points, and runs on the inputs that they stand for."""

    model: Model
    region: RenderedRegion

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def access(self) -> Access:
        access = self.model.access & ~Access.GRAPH
        return access if self.region.renderer.differentiable else access & ~Access.GRADIENTS

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.model.layers

    @property
    def classes(self) -> int:
        return self.model.classes

    @property
    def batch_size(self) -> int:
        return self.model.batch_size

    @property
    def noise(self) -> float:
        return self.model.noise

    @property
    def limitation(self) -> str:
        return self.model.limitation

    @property
    def score_step(self) -> float | None:
        return self.model.score_step

    def run(self, batch: Batch, upto: int | None = None) -> Trace:
        return self._run_rendered(self.model.run, batch, upto)

    def run_for_gradients(self, batch: Batch, upto: int | None = None, leak: bool = True) -> Trace:
        return self._run_rendered(partial(self.model.run_for_gradients, leak=leak), batch, upto)

    def scores(self, batch: Batch, leak: bool = False) -> Tensor:
        return self.model.scores(self._rendered(batch), leak)

    def cost(self, upto: int | None = None) -> Cost:
        return self.model.cost(upto)

    def original_outputs(self, batch: Batch) -> Array:
        return self.model.original_outputs(self._rendered(batch))

    def original_scores(self, batch: Batch) -> Array:
        return self.model.original_scores(self._rendered(batch))

    def predict(self, batch: Batch) -> Prediction:
        return self.model.predict(self._rendered(batch))

    def original_answers(self, batch: Batch) -> Array:
        return self.model.original_answers(self._rendered(batch))

    def _rendered(self, points: Batch) -> Batch:
        return points.with_inputs(self.region.render(points.inputs))

    def _run_rendered(
        self, run: Callable[[Batch, int | None], Trace], points: Batch, upto: int | None
    ) -> Trace:
        batch = self._rendered(points)
        return replace(run(batch, upto), inputs=batch.inputs, context=batch.context)
