"""What an attack is handed: a batch of seeds, from which the finished ones drop out.

An attack keeps its tensors in `trial.state`, loops over `trial.steps`, and calls `trial.evaluate`
on *changes*: flat perturbations, in units in which the data's range is about 1 wide. The trial runs
them in batches, counts queries, rounds to the grid, and keeps each seed's nearest failure. A
trial that *seeks damage* goes on after that, and also keeps each seed's most damaging point.
The *grid* is the set of values that the data can take. If the model has several inputs, the trial
adds each seed's others. Its tensors are on `trial.device`.
"""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from deepwitness.attacks.parts.failures import BestFailures
from deepwitness.attacks.parts.losses import Loss, OutcomeScores
from deepwitness.attacks.parts.space import ParameterSpace, Space
from deepwitness.attacks.parts.target import Target
from deepwitness.core import effort
from deepwitness.core.arrays import Array, to_numpy
from deepwitness.core.box import Box
from deepwitness.core.errors import InputError


class State:
    """Named tensors with a row per row of a trial. Setting a mask `done` drops those rows."""

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Tensor) -> None:
        vars(self)[name] = value


class OutOfTimeError(Exception):
    """The command's time has run out between two batches of one step."""


class Evaluation(NamedTuple):
    value: Tensor
    """The loss of each row."""
    failed: Tensor
    """Whether the model fails on each row, which means that the attack has succeeded."""
    gradient: Tensor
    """The loss's gradient if it was asked for: (N, features), or (N, losses, features)."""


Transform = Callable[[Tensor], Tensor]


class _Request(NamedTuple):
    loss: Loss
    gradient: bool
    is_candidate: bool
    """Whether failures are recorded."""
    through: Transform | None = None


class Trial:
    """A batch of seeds under one attack. Its tensors have a row for each seed that is left."""

    def __init__(
        self, target: Target, space: Space, seeds: Array, target_labels: Array | None = None
    ) -> None:
        self.target, self.space, self.seeds, self.rng = target, space, seeds, target.rng
        self.device = space.centres.device
        if target.target_labels is not None:
            target_labels = target.target_labels[seeds]
        self.target_labels = None if target_labels is None else self.tensor(target_labels)
        self.best = BestFailures(seeds, space)
        self.rows = self.tensor(np.arange(len(seeds)))
        """The index of each row in the trial that this one was forked from."""
        self.projects = True
        """Whether `evaluate` first moves each point into the region and onto the grid."""
        self.reserved_queries = 0.0
        self.stop_distance = np.inf
        """A row drops out once its seed has a failure that is nearer than this."""
        self.seeks_damage = target.seeks_damage
        """Whether a row instead drops out only when its seed has nothing left to lose."""
        self.may_raise_out_of_time = False
        self._states: list[State] = []

    def __len__(self) -> int:
        return len(self.seeds)

    @property
    def box(self) -> Box:
        """Return the changes that keep within both the radius and the valid range."""
        return self.space.box

    @property
    def domain(self) -> Box:
        """Return the changes that keep within the valid range."""
        return self.space.domain

    @property
    def radius(self) -> float:
        return self.space.radius

    @property
    def loss(self) -> Loss:
        """Return the usual loss. In a regression, moves up and down would cancel in log-odds."""
        if self.seeks_damage:
            return OutcomeScores.damage_loss
        has_classes = self.target.model.task.has_classes
        return OutcomeScores.log_odds if has_classes else OutcomeScores.margin

    @property
    def confidence(self) -> Tensor:
        """Return the lead that a wrong class needs in each row, for the judge to confirm it."""
        ties, refuted = self.target.tie_margins[self.seeds], self.target.refuted_margins[self.seeds]
        return 3 * self.tensor(np.maximum(ties, refuted)).float()

    def search_unconstrained(self, reserved_queries: float, stop_within_radius: bool) -> None:
        """Try changes as they are, off the grid and beyond the radius, to minimise their norm."""
        self.projects, self.reserved_queries, self.seeks_damage = False, reserved_queries, False
        # Rounding needs some room, except for a count of pixels.
        within = self.radius + 0.5 if self.space.norm == "l0" else 0.97 * self.radius
        self.stop_distance = within if stop_within_radius else 0

    def tensor(self, values: Array) -> Tensor:
        """Return an array as a tensor on the trial's device."""
        return torch.from_numpy(values).to(self.device)

    def zeros(self) -> Tensor:
        """Return a change of zero for each row, shape (N, features)."""
        return torch.zeros_like(self.box.lower)

    def full(self, value: float) -> Tensor:
        """Return this value for each row, shape (N,)."""
        return torch.full((len(self),), value, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        """Return draws from 0 to 1. Here and below, the default shape is (N, features)."""
        return self.box.random(self.rng, *(shape or self.box.lower.shape))

    def normal(self, *shape: int) -> Tensor:
        size = shape or self.box.lower.shape
        return self.tensor(self.rng.standard_normal(size, dtype=np.float32))

    def signs(self, *shape: int) -> Tensor:
        drawn = self.rng.integers(2, size=shape or self.box.lower.shape, dtype=bool)
        return self.tensor(drawn).float().mul_(2).sub_(1)

    def state(self, **tensors: Tensor) -> State:
        """Return a holder of per-row tensors, which lose their rows when the trial does."""
        self._states.append(State(**tensors))
        return self._states[-1]

    def fork(self) -> Self:
        """Return a copy for an inner loop. Rows that drop out of it stay in this trial."""
        inner = copy.copy(self)
        inner.rows, inner._states = self.tensor(np.arange(len(self))), []
        return inner

    def steps(self, count: int, cost: int = 1) -> Iterator[int]:
        """Yield up to `count` step numbers, while any row is left. A step takes `cost` queries."""
        target = self.target
        for step in range(count):
            if target.most_steps < np.inf:
                self._keep(target.has_steps(self.seeds))
            if not self.can_continue(cost) or target.out_of_time():
                return
            target.steps[self.seeds] += 1
            yield step

    def can_continue(self, cost: int = 1) -> bool:
        """Drop the rows that are finished or lack `cost` queries, and return whether any remain."""
        staying = self.best.changes.distances[self.best.slots(self.seeds)] >= self.stop_distance
        if self.seeks_damage:
            staying = self._has_more_to_lose(has_no_failure=staying)
        for state in self._states:
            if "done" in vars(state):
                staying &= ~to_numpy(state.done)
        if self.target.most_queries < np.inf:
            seeds = self.seeds[staying]
            staying[staying] = self.target.has_queries(seeds, cost, self.reserved_queries)
        self._keep(staying)
        return bool(len(self))

    def _has_more_to_lose(self, has_no_failure: Array) -> Array:
        if (most_damaging := self.target.most_damaging) is None:
            return np.ones(len(self), dtype=bool)
        most_damaging.sought[self.seeds] = True
        could_fail = has_no_failure & most_damaging.can_fail[self.seeds]
        return np.asarray(most_damaging.can_rise[self.seeds] | could_fail)

    def _has_lost_all(self, failed: Array) -> bool:
        if not self.seeks_damage or (most_damaging := self.target.most_damaging) is None:
            return False
        return bool(failed.all() and not most_damaging.can_rise[self.seeds].any())

    def _keep(self, staying: Array) -> None:
        if staying.all():
            return
        rows = np.flatnonzero(staying)
        self._select(rows)
        indices = self.tensor(rows)
        for tensors in map(vars, self._states):
            tensors.update({name: each.index_select(0, indices) for name, each in tensors.items()})

    def _part(self, rows: Array | slice) -> Self:
        """Return a trial of these rows, which records its failures in this one."""
        part = copy.copy(self)
        part._select(rows)
        return part

    def _select(self, rows: Array | slice) -> None:
        self.space, self.seeds, self.rows = self.space[rows], self.seeds[rows], self.rows[rows]
        self.target_labels = None if self.target_labels is None else self.target_labels[rows]

    def evaluate(
        self, changes: Tensor, loss: Loss | None = None, gradient: bool = False
    ) -> Evaluation:
        """Run the model on the changed seeds, and record any failure.

        `changes` has shape (N, features). Without a gradient, (N, any number, features) works too.
        The default `loss` is the margin, or the task's damage loss if the trial seeks damage.
        """
        return self._run(changes, _Request(loss or self._default_loss, gradient, is_candidate=True))

    def probe(
        self,
        changes: Tensor,
        loss: Loss | None = None,
        gradient: bool = False,
        through: Transform | None = None,
    ) -> Evaluation:
        """Run the model as `evaluate` does, but neither round the points nor record failures.

        The points may pass `through` a function on their way to the model.
        """
        loss = loss or self._default_loss
        return self._run(changes, _Request(loss, gradient, is_candidate=False, through=through))

    @property
    def _default_loss(self) -> Loss:
        return OutcomeScores.damage_loss if self.seeks_damage else OutcomeScores.margin

    def _run(self, changes: Tensor, request: _Request) -> Evaluation:
        count, features = self.box.lower.shape
        if changes.dim() < 2 or (changes.shape[0], changes.shape[-1]) != (count, features):
            raise InputError(
                f"the attack tried changes of shape {tuple(changes.shape)}, but the trial has "
                f"{(count, features)} rows and features.\nKeep tensors in trial.state, which drops "
                "the rows of the inputs that are finished."
            )
        size = self.target.batch_size
        if changes.dim() == 2 and count <= size:
            return self._run_samples(changes, request)
        shape, changes = changes.shape[:-1], changes.flatten(0, -2)
        rows, results = np.arange(count).repeat(len(changes) // count), []
        for start in range(0, len(changes), size):
            if self.may_raise_out_of_time and self.target.budget.limit.is_up():
                self.target.limits_met.add("budget")
                raise OutOfTimeError
            batch = slice(start, start + size)
            # A slice of the space is a view, whereas indices copy it.
            part = self._part(batch if len(shape) == 1 else rows[batch])
            results.append(part._run_samples(changes[batch], request))
        value, failed, gradient = map(torch.cat, zip(*results, strict=True))
        return Evaluation(value.view(*shape, *value.shape[1:]), failed.view(shape), gradient)

    def _run_samples(self, changes: Tensor, request: _Request) -> Evaluation:
        """Run one batch. For a model with random outputs, a gradient is the mean of several."""
        samples = self.target.gradient_samples if request.gradient else 1
        if samples == 1:
            return self._run_once(changes, request)
        runs = [self._run_once(changes, request) for _ in range(samples)]
        values, failed, gradients = map(torch.stack, zip(*runs, strict=True))
        return Evaluation(values.mean(0), failed[0], gradients.mean(0))

    def _run_once(self, changes: Tensor, request: _Request) -> Evaluation:
        target, space, seeds = self.target, self.space, self.seeds
        projected = request.is_candidate and self.projects
        changes = changes.detach()
        with torch.set_grad_enabled(request.gradient):
            points, variables = space.points_and_variables(changes, projected, request.gradient)
            inputs = request.through(points) if request.through else points
            outcomes, failed = target.query(
                inputs, seeds, self.target_labels, in_region=projected, for_damage=self.seeks_damage
            )
            value, gradient = request.loss(outcomes), changes.new_zeros(0)
            if request.gradient and projected and value.dim() == 1 and self._has_lost_all(failed):
                gradient = torch.zeros_like(changes)  # Every row drops out before its next step.
            elif request.gradient:
                gradient = self._gradient(value, variables, projected)
        if projected and target.on_candidate:
            target.on_candidate(seeds, outcomes)
        if request.is_candidate and failed.any():
            self._record_failures(changes, points.detach(), failed)
        return Evaluation(value.detach().float(), self.tensor(failed), gradient)

    def _gradient(self, value: Tensor, variables: Tensor, projected: bool) -> Tensor:
        """Return the gradient of each loss. Where it is not zero, it counts as effort on a seed."""
        unit = self.space.unit
        if value.dim() == 1:
            gradient = _gradient_of_sum(value, variables) * unit
        else:
            each = [_gradient_of_sum(loss, variables, keep_graph=True) for loss in value.unbind(1)]
            gradient = torch.stack(each, 1).mul_(unit[:, None] if unit.dim() > 1 else unit)
        gradient.nan_to_num_(0, 0, 0)
        target, seeds, nonzero = self.target, self.seeds, _nonzero_rows(gradient)
        guided = seeds[nonzero]
        target.had_gradient[guided] = target.had_zero_gradient[seeds[~nonzero]] = True
        target.effort[guided] += effort.PER_GRADIENT_STEP / target.gradient_samples
        for group in self.space.features.one_hot if projected else ():
            # Only one category can rise. A category without a column has a gradient of 0.
            rivals = gradient[..., list(group)]
            if group in self.space.features.may_be_empty:
                rivals = torch.nn.functional.pad(rivals, (0, 1))
            best_two = rivals.topk(min(2, rivals.shape[-1])).values
            gradient[..., list(group)] -= best_two.mean(-1, keepdim=True)
        return gradient

    def _record_failures(self, changes: Tensor, points: Tensor, failed: Array) -> None:
        space, slots = self.space, self.best.slots(self.seeds)
        if self.projects and not isinstance(space, ParameterSpace):
            changes = space.changes(points)
        distances = np.where(failed, to_numpy(space.size(changes)), np.inf)
        self.best.changes.offer(slots, changes, distances)
        if self.projects:
            self.best.points.offer(slots, points, distances)


def _gradient_of_sum(values: Tensor, variables: Tensor, keep_graph: bool = False) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(variables).flatten(1)
    # Passing `grad_outputs` in place of the sum would make PyTorch import SymPy, which is slow.
    (gradient,) = torch.autograd.grad(
        values.sum(), variables, retain_graph=keep_graph, materialize_grads=True
    )
    return gradient.flatten(1)


def _nonzero_rows(gradient: Tensor) -> Array:
    flat = gradient.flatten(1)
    # NumPy stops at a row's first value that is not zero, and is many times faster for it.
    return np.asarray(flat.numpy().any(1)) if flat.is_cpu else to_numpy(flat.any(1))
