"""A network as provers see it within one region: layers of units, and affine maps between them.

A *unit* is a ReLU or a curve that the region does not settle. All else is folded into the maps, so
the size of a problem is that of its uncertainty, and no prover knows any other operator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from deepwitness.core.budget import Cost
from deepwitness.graph.ops.activations import RELU, Activation

DOUBT = 1e-7
"""Bounds also hold if each weight and bias of the flat network is off by this share. That covers
the provers' own float64 arithmetic, and a real input that is rounded to float32."""
VALUE_COST, LAYER_COST = 100, 6_000_000
"""What a pass spends on one value and on one layer, in multiply-adds."""


@dataclass(frozen=True)
class Rows:
    """Affine functions. Source 0 is the inputs, and source `k` the results of layer `k`."""

    weights: dict[int, Tensor]
    """(..., rows, source's values). A source that no row reads is left out."""
    bias: Tensor
    """(..., rows)."""

    def __call__(self, sources: list[Tensor]) -> Tensor:
        result = self.bias.expand(*sources[0].shape[:-1], -1)
        for source, weight in self.weights.items():
            result = result + sources[source] @ weight.mT
        return result

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        """With a linear `function` applied to the weights, and to the bias as one more column."""
        weights = {source: function(weight) for source, weight in self.weights.items()}
        return Rows(weights, function(self.bias[..., None])[..., 0])

    def __getitem__(self, rows: Any) -> "Rows":
        return self.map(lambda part: part[rows])

    def both_ways(self) -> "Rows":
        return self.map(lambda part: torch.cat([part, -part], -2))


@dataclass(frozen=True)
class Layer:
    rows: Rows
    error: Tensor
    """A bound on the rounding error of each row, from the operators that were merged into it."""
    op: Activation = RELU
    error_weights: dict[int, Tensor] = field(default_factory=dict)
    """The error grows by these weights times the magnitudes of each source's values."""

    def __len__(self) -> int:
        return len(self.rows.bias)

    def __getitem__(self, rows: Tensor) -> "Layer":
        error_weights = {source: weight[rows] for source, weight in self.error_weights.items()}
        return Layer(self.rows[rows], self.error[rows], self.op, error_weights)

    def noise(self, sizes: list[Tensor]) -> Tensor:
        """How far each row may be off, if the sources' values are at most of these sizes."""
        return self._noise(sizes)

    @cached_property
    def _noise(self) -> Rows:
        doubt = self.rows.map(lambda part: DOUBT * part.abs())
        weights = dict(doubt.weights)
        for source, weight in self.error_weights.items():
            weights[source] = weights.get(source, 0) + weight
        return Rows(weights, doubt.bias + self.error)


@dataclass(frozen=True)
class Flat:
    """Its *columns* are the inputs, and then what enters each unit."""

    inputs: int
    lower: Tensor
    """Of each column, in float64."""
    upper: Tensor
    radius: float = math.inf
    """The inputs also lie within this L2 distance of zero."""
    distances: Tensor | float = 0.0
    """Of the inputs' zero from the model's. A weight's error grows with it, and so does a bias."""
    layers: tuple[Layer, ...] = ()
    outputs: Layer = field(default_factory=lambda: Layer(Rows({}, torch.zeros(0)), torch.zeros(0)))

    @property
    def units(self) -> int:
        return len(self.lower) - self.inputs

    @cached_property
    def spans(self) -> list[slice]:
        """Of each layer, among the units."""
        ends = torch.tensor([0, *map(len, self.layers)]).cumsum(0).tolist()
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def curved(self) -> Tensor:
        """For each unit, whether it is no ReLU."""
        parts = (torch.full((len(layer),), layer.op is not RELU) for layer in self.layers)
        return torch.cat([torch.zeros(0, dtype=torch.bool), *parts])

    @cached_property
    def weight_count(self) -> int:
        return sum(part.numel() for layer in self.layers for part in layer.rows.weights.values())

    @cached_property
    def cost(self) -> Cost:
        """Of one row's pass, forward or backward."""
        per_row = self.weight_count + VALUE_COST * (self.inputs / 4 + self.units)
        return Cost(per_row, LAYER_COST * (len(self.layers) + 1))

    @cached_property
    def single(self) -> Self:
        """In float32: for choosing, and never for proving."""
        layers = (replace(own, rows=own.rows.map(Tensor.float)) for own in self.layers)
        outputs = replace(self.outputs, rows=self.outputs.rows.map(Tensor.float))
        return replace(self, layers=tuple(layers), outputs=outputs)

    def __call__(self, inputs: Tensor) -> Tensor:
        sources = [inputs]
        for layer in self.layers:
            sources.append(layer.op(layer.rows(sources)))
        return self.outputs.rows(sources)

    def unsettled(self, lower: Tensor, upper: Tensor) -> Tensor:
        """For bounds on the columns: the units that are not linear between them."""
        lower, upper = lower[..., self.inputs :], upper[..., self.inputs :]
        return ((lower < 0) & (upper > 0)) | self.curved
