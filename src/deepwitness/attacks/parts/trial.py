"""What an attack is handed: a batch of inputs, from which the finished ones drop out.

An attack keeps its tensors in a `state`, loops over `steps`, and calls `look`. The trial batches,
counts queries, rounds to the grid, and keeps each input's nearest failure.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.contest import Contest, Loss
from deepwitness.attacks.parts.finds import Finds
from deepwitness.attacks.parts.space import Amounts, Space
from deepwitness.attacks.parts.target import Target
from deepwitness.core import effort
from deepwitness.core.arrays import Array
from deepwitness.core.box import Box


class State:
    """Tensors with a row for each input of a trial. A row of `done` that is true drops out."""

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Tensor) -> None:
        vars(self)[name] = value


@dataclass(frozen=True)
class Evaluation:
    value: Tensor
    """Of the loss."""
    failed: Tensor
    gradient: Tensor
    """(rows, features), or for several losses (rows, losses, features). Empty if not asked for."""


class Trial:
    def __init__(
        self, target: Target, space: Space, seeds: Array, aims: Array | None = None
    ) -> None:
        self.target, self.space, self.seeds, self.rng = target, space, seeds, target.rng
        aims = aims if target.aims is None else target.aims[seeds]
        self.aims = None if aims is None else torch.from_numpy(aims)
        self.finds = Finds(seeds, space)
        self.rows = torch.arange(len(seeds))
        """Where each row lies in the trial that this one was forked from."""
        self.exact, self.spare = True, 0.0
        self.enough = np.inf
        """An input leaves at a failure that is nearer than this."""
        self._states: list[State] = []

    def __len__(self) -> int:
        return len(self.seeds)

    @property
    def box(self) -> Box:
        return self.space.box

    @property
    def domain(self) -> Box:
        return self.space.domain

    @property
    def radius(self) -> float:
        return self.space.radius

    @property
    def loss(self) -> Loss:
        """The cross-entropy's stand-in. A regression's two ways out would cancel in it."""
        return Contest.odds if self.target.model.task.has_classes else Contest.margin

    @property
    def clear_lead(self) -> Tensor:
        """For each row, the lead of a wrong outcome to aim at, so that it is no near tie."""
        return 3 * torch.from_numpy(self.target.tie_margins[self.seeds]).float()

    def roam(self, spare: float, thrifty: bool) -> None:
        """From now on, changes are tried as they are: off the grid, and beyond the radius."""
        self.exact, self.spare = False, spare
        self.enough = thrifty * (
            self.radius + 0.5 if self.space.norm == "l0" else 0.97 * self.radius
        )

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.box.lower)

    def full(self, value: float) -> Tensor:
        return torch.full((len(self),), value)

    def uniform(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.rng.random(shape or self.box.lower.shape, dtype=np.float32))

    def normal(self, *shape: int) -> Tensor:
        size = shape or self.box.lower.shape
        return torch.from_numpy(self.rng.standard_normal(size, dtype=np.float32))

    def signs(self, *shape: int) -> Tensor:
        drawn = self.rng.integers(2, size=shape or self.box.lower.shape, dtype=bool)
        return torch.from_numpy(drawn).float().mul_(2).sub_(1)

    def state(self, **tensors: Tensor) -> State:
        self._states.append(own := State(**tensors))
        return own

    def fork(self) -> Self:
        """For an inner loop, whose finished rows stay in this trial."""
        inner = copy.copy(self)
        inner.rows, inner._states = torch.arange(len(self)), []
        return inner

    def steps(self, count: int, cost: int = 1) -> Iterator[int]:
        """Up to `count` steps of `cost` queries each, for as long as any input is left."""
        target = self.target
        for step in range(count):
            if len(self) and (tired := target.steps[self.seeds] >= target.most_steps).any():
                target.limits_met.add("max-steps")
                target.cut_short[self.seeds[tired]] = True
                self.keep(~tired)
            if not self.afford(cost) or target.out_of_time():
                return
            target.steps[self.seeds] += 1
            yield step

    def afford(self, cost: int = 1) -> bool:
        """Drop the rows that are finished or lack so many queries. True if any are left."""
        staying = self.finds.changes.distances[self.finds.slots(self.seeds)] >= self.enough
        for own in self._states:
            if hasattr(own, "done"):
                staying &= ~own.done.numpy()
        staying[staying] = self.target.can_pay(self.seeds[staying], cost, self.spare)
        if not staying.all():
            self.keep(staying)
        return bool(len(self))

    def keep(self, staying: Array) -> None:
        rows = torch.from_numpy(np.flatnonzero(staying))
        self.space, self.seeds, self.rows = self.space[rows], self.seeds[staying], self.rows[rows]
        self.aims = None if self.aims is None else self.aims[rows]
        for own in self._states:
            vars(own).update({name: tensor[rows] for name, tensor in vars(own).items()})

    def evaluate(
        self, changes: Tensor, loss: Loss = Contest.margin, gradient: bool = False
    ) -> Evaluation:
        """Try (rows, features) changes; or without a gradient, (rows, any number, features)."""
        return self._ask(changes, loss, gradient, True, None)

    def probe(
        self,
        changes: Tensor,
        loss: Loss = Contest.margin,
        gradient: bool = False,
        through: Callable[[Tensor], Tensor] | None = None,
    ) -> Evaluation:
        """The same, only to learn from. They are not rounded, and may go `through` a function."""
        return self._ask(changes, loss, gradient, False, through)

    def _ask(
        self, changes: Tensor, loss: Loss, gradient: bool, counts: bool, through: Any
    ) -> Evaluation:
        shape, flat, size = changes.shape[:-1], changes.flatten(0, -2), self.target.model.batch_size
        owners, parts = np.arange(len(self)).repeat(len(flat) // len(self)), []
        draws = self.target.draws if gradient else 1
        for start in range(0, len(flat), size):
            part = slice(start, start + size)
            rows = owners[part] if len(shape) > 1 else part if len(flat) > size else None
            runs = [
                self._run(flat[part], rows, loss, gradient, counts, through) for _ in range(draws)
            ]
            value, failed, slope = runs[0]
            if draws > 1:
                value, slope = (torch.stack([run[i] for run in runs]).mean(0) for i in (0, 2))
            parts.append((value, failed, slope))
        value, failed, slope = map(torch.cat, zip(*parts, strict=True)) if parts[1:] else parts[0]
        return Evaluation(value.view(*shape, *value.shape[1:]), failed.view(shape), slope)

    def _run(
        self, changes: Tensor, rows: Any, loss: Loss, gradient: bool, counts: bool, through: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        target, space, seeds, aims = self.target, self.space, self.seeds, self.aims
        if rows is not None:
            space, seeds, aims = space[rows], seeds[rows], None if aims is None else aims[rows]
        exact, slope = counts and self.exact, torch.zeros(0)
        with torch.set_grad_enabled(gradient):
            points = space.points(changes := changes.detach().requires_grad_(gradient))
            if exact:
                # Rounding has no slope, so the gradient passes through it.
                points = points.clone() if isinstance(space, Amounts) else points
                points.data = space.allowed.project(points.detach())
            contest = target.contest(through(points) if through else points, seeds, aims, exact)
            value = loss(contest)
            if gradient:
                slope = self._slope(value, changes, seeds, exact)
        failed = target.fails(contest, seeds)
        if exact and target.watch:
            target.watch(seeds, contest)
        if counts and failed.numpy().any():
            self._note(space, seeds, changes.detach(), points.detach(), failed)
        return value.detach().float(), failed, slope

    def _slope(self, value: Tensor, changes: Tensor, seeds: Array, exact: bool) -> Tensor:
        slopes = [
            torch.autograd.grad(column.sum(), changes, retain_graph=True, materialize_grads=True)[0]
            if value.requires_grad
            else torch.zeros_like(changes)
            for column in value.reshape(len(value), -1).T
        ]
        slope = (torch.stack(slopes, 1) if value.dim() > 1 else slopes[0]).nan_to_num_(0, 0, 0)
        sloped = slope.flatten(1).numpy().any(1)
        self.target.sloped[seeds[sloped]] = self.target.flat[seeds[~sloped]] = True
        self.target.effort[seeds[sloped]] += effort.PER_GRADIENT_STEP / self.target.draws
        for group in self.space.features.one_hot if exact else ():
            # Only one category can rise. A category without a column has a slope of 0.
            rivals = slope[..., list(group)]
            if group in self.space.features.may_be_empty:
                rivals = torch.nn.functional.pad(rivals, (0, 1))
            slope[..., list(group)] -= rivals.topk(min(2, rivals.shape[-1])).values.mean(-1, True)
        return slope

    def _note(
        self, space: Space, seeds: Array, changes: Tensor, points: Tensor, failed: Tensor
    ) -> None:
        slots = self.finds.slots(seeds)
        if self.exact and not isinstance(space, Amounts):
            changes = (points - space.centres).flatten(1) / space.unit
        distances = space.size(changes).where(failed, torch.inf).numpy()
        self.finds.changes.offer(slots, changes, distances)
        if self.exact:
            self.finds.points.offer(slots, points, distances)
