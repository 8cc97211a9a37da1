"""Searches for a property's counterexamples on any model, also one that cannot be bounded.

Rounds of gradient ascent and of random search take turns. A function with steps, such as a sign,
has no useful gradient, so it is given a *surrogate* (BPDA: Athalye, Carlini and Wagner, 2018). A
point's *slack* is the least row of its best clause, and is at least 0 at a counterexample.
"""

import math
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Budget
from deepwitness.models.loader import has_gradients
from deepwitness.models.pytorch.calls import bare_name
from deepwitness.models.views.black_box import LoadedModel
from deepwitness.models.views.graph_model import GraphModel
from deepwitness.models.views.links import LINKS
from deepwitness.verification.unsafe import Unsafe

STARTS, STEPS = 4, 60
"""The size of one round of gradient ascent."""
MOMENTUM = 0.8
STRIDES = (0.5, 0.2)
"""The lengths of a round's first step, as shares of the box."""
SOFTNESSES = (0.1, 0.3, 0.03, 1.0)
"""The widths of a sign's surrogate, as shares of its operand's mean size."""
SAMPLES = 64
"""The points in one round of random search."""
MOST_WHOLE_POINTS = 2**16
"""A box with up to this many points of whole numbers has each of them tried."""
FEW_INPUTS = 16
"""With more inputs than this that can change, gradient ascent gets most of the work."""


class Falsifier:
    """The search in one box. `on_logits` says that its rows may read what enters a last softmax."""

    def __init__(self, model: LoadedModel, box: Unsafe, on_logits: bool, budget: Budget) -> None:
        self._model, self._on_logits, self._budget = model, on_logits, budget
        self._box, self._rng = box, np.random.default_rng(0)
        self._lower, self._upper = box.in_float32()
        self._free = np.flatnonzero(self._lower < self._upper)
        self._best, self._highest = (self._lower + self._upper) / 2, -math.inf
        self._matrix = torch.from_numpy(box.matrix(model.outputs)).to(model.device.home)
        members = max(map(len, box.clauses))
        self._clauses = torch.tensor([(clause * members)[:members] for clause in box.clauses])
        self.rounds = self._rounds()
        """Each `next` runs one round, and returns the points that seem to be counterexamples."""

    def _rounds(self) -> Iterator[Tensor]:
        model = self._model
        with _Surrogates(SOFTNESSES[0]):
            points = self._points(self._samples()[:STARTS])
            can_ascend = has_gradients(model, points.view(-1, *model.preprocessing.data_shape))
        whole_points = self._whole_points()
        samplings = 8 if len(self._free) <= FEW_INPUTS else 1
        for number in count():
            if can_ascend:
                yield self._ascend(number)
            for _ in range(samplings):
                tried = whole_points[:SAMPLES] if len(whole_points) else self._samples()
                whole_points = whole_points[SAMPLES:]
                yield self._try(tried)

    def _whole_points(self) -> Array:
        """Return the free inputs of all points of whole numbers, shuffled, if those are few."""
        first, last = np.ceil(self._lower[self._free]), np.floor(self._upper[self._free])
        sizes = [int(size) for size in last.astype(float) - first + 1]
        if not sizes or len(sizes) > FEW_INPUTS or not 0 < math.prod(sizes) <= MOST_WHOLE_POINTS:
            return np.zeros((0, len(sizes)))
        order = self._rng.permutation(math.prod(sizes))
        return np.asarray(first + np.stack(np.unravel_index(order, sizes), 1))

    def _samples(self) -> Array:
        """Return free inputs: fresh ones, and those of the best point with some of them changed."""
        rng, lower, upper = self._rng, self._lower[self._free], self._upper[self._free]
        shape, best = (SAMPLES, len(self._free)), self._best[self._free]
        # A third of the values go to an end, since faces and corners often hold the extremes.
        fresh = lower + (upper - lower) * (1.5 * rng.random(shape) - 0.25)
        scales, shares = 10 ** rng.uniform(-3, 0, (2, SAMPLES, 1))
        moved = best + scales * (upper - lower) * rng.standard_normal(shape)
        changes = rng.random(shape) < np.maximum(shares, 1 / max(shape[1], 1))
        kinds = rng.integers(3, size=(SAMPLES, 1))
        values = np.choose(kinds, [fresh, moved, np.where(changes, fresh, best)])
        is_whole = (rng.random((SAMPLES, 1)) < 0.25) & (upper - lower >= 1)
        return np.asarray(np.where(is_whole, values.round(), values).clip(lower, upper))

    def _points(self, free_values: Array) -> Tensor:
        points = np.tile(self._lower, (len(free_values), 1))
        points[:, self._free] = free_values
        return torch.from_numpy(points).to(self._model.device.home)

    def _try(self, free_values: Array) -> Tensor:
        points = self._points(free_values)
        with torch.no_grad():
            slacks = torch.cat(list(map(self._slacks, torch.split(points, self._model.batch_size))))
        return self._keep_best(points, slacks.amax(1))

    def _ascend(self, number: int) -> Tensor:
        """Climb by the sign of the gradient, towards the most promising clauses in turn."""
        points = self._points(self._samples()[:STARTS])
        lower, upper = (points.new_tensor(side) for side in (self._lower, self._upper))
        stride = STRIDES[number // len(SOFTNESSES) % len(STRIDES)] * (upper - lower)
        velocity, clauses = torch.zeros_like(points), None
        for step in range(STEPS):
            with torch.enable_grad(), _Surrogates(SOFTNESSES[number % len(SOFTNESSES)]):
                slacks = self._slacks(points.requires_grad_())
            if clauses is None:
                ranking = slacks.amax(0).argsort(descending=True)
                ranks = self._rng.geometric(0.4, STARTS) - 1
                clauses = ranking[torch.from_numpy(ranks % len(ranking))][:, None]
            found = self._keep_best(points.detach(), slacks.detach().amax(1))
            if len(found) or self._budget.expired or not slacks.requires_grad:
                break
            with torch.enable_grad():
                total = slacks.gather(1, clauses).sum()
            (slope,) = torch.autograd.grad(total, points, materialize_grads=True)
            slope = slope.nan_to_num(0, 0, 0) * (upper > lower)
            if not slope.any():
                break
            self._budget.spend(2 * self._model.cost().of(STARTS))
            velocity = MOMENTUM * velocity + slope / slope.abs().mean(1, True).clamp(min=1e-30)
            length = stride * 0.03 ** (step / STEPS)
            points = (points.detach() + length * velocity.sign()).clamp(lower, upper)
        return found

    def _slacks(self, points: Tensor) -> Tensor:
        """Return each clause's least row at each flat point, in the shape (points, clauses)."""
        model = self._model
        inputs = points.view(-1, *model.preprocessing.data_shape)
        if torch.is_grad_enabled() or self._on_logits or isinstance(model, GraphModel):
            # A classifier's scores are its logits, and a single one follows a zero.
            outputs = model.scores(inputs)[:, -model.outputs :].double()
            if model.task.has_classes and not self._on_logits:
                outputs = LINKS[model.link](outputs)
        else:  # The model's own runtime is faster than watching its neurons.
            outputs = torch.from_numpy(model.original_outputs(inputs)).to(self._matrix)
        self._budget.spend(model.cost().of(len(points)))
        rows = torch.cat([points.double(), outputs], 1) @ self._matrix[:, :-1].T
        slacks = (rows + self._matrix[:, -1])[:, self._clauses].min(2).values
        return slacks.nan_to_num(-math.inf)

    def _keep_best(self, points: Tensor, slacks: Tensor) -> Tensor:
        """Remember the best point so far, and return those that seem to be counterexamples."""
        if (highest := float(slacks.max())) >= self._highest:
            self._best, self._highest = points[slacks.argmax()].cpu().numpy(), highest
        return points[slacks >= 0].view(-1, *self._model.preprocessing.data_shape)


class _Surrogates(TorchFunctionMode):
    """Gives a sign the gradient of a softsign, and rounding that of the identity."""

    def __init__(self, softness: float) -> None:
        super().__init__()
        self._softness = softness

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), bare_name(func)
        if name not in ("sign", "sgn", "floor", "ceil", "round", "trunc") or not args:
            return result
        smooth = operand = args[0]
        if not operand.requires_grad or result is operand:
            return result
        if name in ("sign", "sgn"):
            width = self._softness * operand.detach().abs().mean().clamp(min=1e-30)
            smooth = operand / (operand.abs() + width)
        return result.detach() + (smooth - smooth.detach())
