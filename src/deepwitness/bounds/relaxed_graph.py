"""A graph whose activations are enclosed between lines, and CROWN's backward pass over it.

It holds a batch of boxes. Its *nodes* are the input, affine operators and *relaxed* activations.
Each node has a *reference*: its value at the box's origin, if every activation follows its lower
line. The backward pass works on the deviations from these, so that no operator has a bias. A *row*
is a linear function of the deviations, and a *table* has one number for each value of a node.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from deepwitness.bounds.row_weights import RowWeights
from deepwitness.bounds.tables import Inputs, Tables, dot
from deepwitness.bounds.zonotopes import OWN_ERROR as OWN_ERROR
from deepwitness.bounds.zonotopes import Zonotope
from deepwitness.core.arrays import Shape
from deepwitness.core.budget import Budget
from deepwitness.graph.network import CALL_COST, INPUT, VALUE_COST
from deepwitness.graph.ops.activations import RELU, Activation
from deepwitness.graph.ops.base import Interval, Lines, Op
from deepwitness.graph.ops.linear import Convolution

Name = tuple[int, int]
"""Identifies an activation: the number of the model's operator, and of the part within it."""
Rows = dict[int, RowWeights]
"""The weights of a batch of rows on each node that they read."""

CHUNK_VALUES = 2**19
"""Limits the weights on one node that are held at one time."""
SLOPE_RATE, SLOPE_DECAY = 0.5, 0.2
"""Adam's learning rate for the lower slopes, and the factor by which it shrinks over all steps."""


@dataclass(frozen=True)
class Value:
    """A tensor that the user's model computes. Every tensor has one entry for each box."""

    node: int
    reference: Tensor
    error: Tensor
    """How far rounding can move it from the node's affine function of the activations' results."""
    bounds: Interval
    zonotope: Zonotope | None = None
    """Encloses the node's deviation from the reference, in a walk that carries one."""

    @property
    def shape(self) -> Shape:
        return tuple(self.reference.shape[1:])


@dataclass(frozen=True)
class _Identity(Activation):
    name: str = "identity"

    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0]

    def relax(self, lower: Tensor, upper: Tensor) -> Lines:
        one, zero = torch.ones_like(lower), torch.zeros_like(lower)
        return Lines(one, zero, one, zero)


IDENTITY = _Identity()
"""It changes no value. Like any activation, it takes its operand's error into its lines."""


@dataclass(frozen=True)
class Relaxed:
    """An activation. With `d` as the deviation of its operand, that of its result lies between
    `slope * d` and `(slope + slope_gap) * d + gap`."""

    name: Name
    op: Activation
    operand: Value
    reference: Tensor
    margin: Tensor
    """Both lines are moved outwards by this much, for the rounding of the operand."""
    tables: Tables
    """Also `is_free`, which is 1 where any slope from 0 to 1 is sound, and the operand's
    reference."""
    rate: ClassVar[float] = SLOPE_RATE

    @classmethod
    def of(cls, name: Name, op: Activation, operand: Value) -> "Relaxed":
        (lower, upper), at = operand.bounds, operand.reference
        lines = op.relax(lower, upper)
        is_free = (lower < 0) & (upper > 0) & (op is RELU)
        steepest = torch.maximum(lines.lower_slope.abs(), lines.upper_slope.abs())
        steepest = steepest.maximum(is_free.to(at))
        terms = steepest * size_of(operand) + lines.lower_offset.abs() + lines.upper_offset.abs()
        margin = steepest * operand.error + OWN_ERROR * terms
        reference = lines.lower_slope * at + lines.lower_offset - margin
        tables = Tables(
            slope=lines.lower_slope,
            slope_gap=lines.upper_slope - lines.lower_slope,
            gap=lines.upper_slope * at + lines.upper_offset + margin - reference,
            is_free=is_free,
            operand=at,
        )
        return cls(name, op, operand, reference, margin, tables)

    @cached_property
    def is_unit(self) -> Tensor:
        """Marks the values for which the activation is not linear within the bounds."""
        is_free = self.tables.tensors["is_free"]
        return is_free if self.op is RELU or self.op is IDENTITY else torch.ones_like(is_free)

    @cached_property
    def is_level(self) -> bool:
        """Whether all lines are horizontal, as those of a comparison are. A pass ends there."""
        tensors = self.tables.tensors
        return not (self.op is RELU or tensors["slope"].any() or tensors["slope_gap"].any())

    @property
    def slopes_per_value(self) -> int:
        return 1

    def first_slopes(self, weights: RowWeights) -> Tensor:
        """Return the `alphas` with which `substitute` does what it does without any."""
        return self.tables.read("slope", weights).expand_as(weights.flat)

    def reached(self, weights: RowWeights) -> RowWeights:
        """Return weights on the values of the operand that these rows depend on."""
        return weights

    def substitute(self, weights: RowWeights, alphas: Tensor | None) -> tuple[RowWeights, Tensor]:
        """Give a positive weight the upper line, and a negative one the lower, whose free slopes
        are the `alphas` if there are any. Return the operand's weights, and each row's constant."""
        flat, tables = weights.flat, self.tables
        positive, slope = flat.relu(), tables.read("slope", weights)
        passed = (flat * slope).addcmul_(positive, tables.read("slope_gap", weights))
        constant = dot(positive, tables.read("gap", weights))
        if alphas is not None:
            turned = (flat - positive) * ((alphas - slope) * tables.read("is_free", weights))
            passed = passed + turned
            constant = constant + dot(turned, tables.read("operand", weights))
        return weights.scaled(passed), constant


@dataclass(frozen=True)
class Node:
    op: Op | Relaxed | None
    operands: tuple[int, ...]
    shape: Shape


Visit = Callable[[Relaxed, RowWeights], tuple[RowWeights | None, Tensor]]
"""Replaces an activation in some rows. It returns the operand's weights, if it has any, and the
constants."""


@dataclass
class RelaxedGraph:
    inputs: Inputs
    budget: Budget
    nodes: list[Node] = field(default_factory=list)
    widest: int = 1
    """The most weights that one row of the latest backward pass had on a node."""
    _boxes: list[Inputs] = field(default_factory=list)

    @property
    def activations(self) -> list[Relaxed]:
        return [node.op for node in self.nodes if isinstance(node.op, Relaxed)]

    def backward(
        self, rows: Rows, visit: Visit, end: int = INPUT
    ) -> tuple[RowWeights | None, Tensor | float]:
        """Pass rows back to a node that all their paths cross. Return their weights there, and the
        sum of constants."""
        rows, work, self.widest = dict(rows), 0.0, 1
        constant: Tensor | float = 0.0
        may_narrow = True  # Windows must not depend on slopes, which are optimised in their shape.
        for index in range(max(rows), end, -1):
            if (weights := rows.pop(index, None)) is None:
                continue
            op, operands = self.nodes[index].op, self.nodes[index].operands
            assert op is not None
            if isinstance(op, Relaxed):
                passed, more = visit(op, weights)
                constant, may_narrow = constant + more, may_narrow and op.op is not RELU
                if passed is None:
                    continue
                earlier, cost = [passed], 3 * VALUE_COST * op.slopes_per_value
            else:
                if may_narrow and isinstance(op, Convolution):
                    weights = weights.narrowed()
                earlier = weights.through(op, [self.nodes[operand].shape for operand in operands])
                cost = 2 * op.fan_in
            work += cost * weights.values.numel() + CALL_COST
            for operand, part in zip(operands, earlier, strict=True):
                rows[operand] = rows[operand] + part if operand in rows else part
                self.widest = max(self.widest, math.prod(part.values.shape[2:]))
        self.budget.spend(work)
        return rows.get(end), constant

    def chunks(self, count: int) -> Iterator[slice]:
        """Divide rows into as few backward passes as the memory allows. The first pass is small,
        and shows how wide the rows become."""
        start, widest = 0, max(math.prod(node.shape) for node in self.nodes)
        while start < count:
            size = max(CHUNK_VALUES // (widest * len(self.inputs.origin)), 1)
            yield slice(start, start + size)
            start, widest = start + size, self.widest

    def maxima(self, rows: Rows, alphas: dict[Name, Tensor] | None = None) -> Tensor:
        """Return an upper bound on each row's deviation, of the shape (boxes, rows)."""
        end, boxes = self._last_boxes(rows)
        weights, constant = self.backward(rows, self.substitution(alphas), end)
        highest = constant if weights is None else boxes.maximum(weights) + constant
        return torch.as_tensor(highest).nan_to_num(math.inf, math.inf, math.inf)

    @staticmethod
    def substitution(alphas: dict[Name, Tensor] | None) -> Visit:
        """Return the visit that takes each activation's lines, and adds any missing `alphas`."""
        sizes = {name: each.shape[2:].numel() for name, each in (alphas or {}).items()}

        def visit(relaxed: Relaxed, weights: RowWeights) -> tuple[RowWeights | None, Tensor]:
            if alphas is None or relaxed.op is not RELU:
                passed, constant = relaxed.substitute(weights, None)
                return None if relaxed.is_level else passed, constant
            if sizes.get(relaxed.name) != weights.flat.shape[2] * relaxed.slopes_per_value:
                slopes = relaxed.first_slopes(weights).clone()
                alphas[relaxed.name] = slopes.requires_grad_(torch.is_grad_enabled())
            return relaxed.substitute(weights, alphas[relaxed.name].to(weights.values.dtype))

        return visit

    def _last_boxes(self, nodes: Collection[int]) -> tuple[int, Inputs]:
        """Return the last node that all paths cross and that is a box, with its boxes.

        Pictures are often transposed and scaled first, where a pass would lose its windows.
        """
        self._boxes = self._boxes or [self.inputs]
        end = INPUT
        while end < min(nodes) and all(end not in each.operands for each in self.nodes[end + 2 :]):
            if end + 1 == len(self._boxes):
                node = self.nodes[end + 1]
                boxes = self._boxes[end].after(node.op) if node.operands == (end,) else None
                if boxes is None:
                    break
                self._boxes.append(boxes)
            end += 1
        return end, self._boxes[end]

    def optimised_maxima(self, rows: Rows, steps: int, enough: Tensor) -> Tensor:
        """Return `maxima` with lower slopes that are optimised for each row (alpha-CROWN).

        Any slopes give a sound bound. So they are chosen in float32, and the bound is made in
        float64. The search ends once every row is below `enough`.
        """
        alphas: dict[Name, Tensor] = {}
        rough = {n: RowWeights(w.values.float(), w.shape, w.window) for n, w in rows.items()}
        moments: dict[Name, tuple[Tensor, Tensor]] = {}
        rates = {relaxed.name: relaxed.rate for relaxed in self.activations}
        for step in range(steps):
            work_before = self.budget.work
            with torch.enable_grad():
                maxima = self.maxima(rough, alphas)
                free = {name: values for name, values in alphas.items() if values.requires_grad}
                if not free or self.budget.expired or (maxima < enough).all():
                    break
                gradients = torch.autograd.grad(maxima.sum(), list(free.values()))
            self.budget.spend(self.budget.work - work_before)
            decay = SLOPE_DECAY ** (step / steps)
            for (name, values), gradient in zip(free.items(), gradients, strict=True):
                mean, square = moments.setdefault(name, (0 * gradient, 0 * gradient))
                mean.lerp_(gradient, max(0.3, 1 / (step + 1)))
                square.lerp_(gradient.square(), max(0.05, 1 / (step + 1)))
                rate = rates[name] * decay
                moved = values.detach().addcdiv_(mean, square.sqrt().add_(1e-30), value=-rate)
                moved.nan_to_num_(0).clamp_(0, 1)
        with torch.no_grad():
            return self.maxima(rows, alphas)


def size_of(value: Value) -> Tensor:
    """Return a bound on the magnitudes of a value, of its reference, and of their difference."""
    return torch.maximum(-value.bounds[0], value.bounds[1]) + value.reference.abs() + value.error
