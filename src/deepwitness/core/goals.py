"""Requirements stated as inequalities, which any generator or prover can work on.

Such a statement is called a *goal*. Its *slack* is by how much an input meets it, and is negative
for a miss. A `Trace` holds the values of one batch in the model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.trace import Trace, gather


@dataclass(frozen=True)
class Goals:
    """Intervals for single neurons. An input meets goal `i` if that neuron's pre-activation lies
    between `lower[i]` and `upper[i]`."""

    requirement: Array
    layer: Array
    neuron: Array
    """The neuron's flat index within its layer."""
    lower: Array
    upper: Array

    def __len__(self) -> int:
        return len(self.requirement)

    def __getitem__(self, index: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        none = np.zeros(0, dtype=np.int64)
        parts = parts or [cls(none, none, none, np.zeros(0), np.zeros(0))]
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def slack(self, values: Tensor) -> Tensor:
        """Return how far inside its goal each value lies, or a negative number if outside. The last
        axis is that of the goals."""
        lower, upper = (torch.from_numpy(side).to(values) for side in (self.lower, self.upper))
        # A neuron on a branch that was not taken is NaN, and as far from its goal as can be.
        return torch.minimum(values - lower, upper - values).nan_to_num(
            -math.inf, math.inf, -math.inf
        )


@dataclass(frozen=True)
class Neurons:
    """Reads a layer's pre-activations from a trace, or its activations if `activated`."""

    layer: int
    activated: bool = False

    def __call__(self, trace: Trace) -> Tensor:
        return trace.layer(self.layer, self.activated)


@dataclass(frozen=True)
class NodeValues:
    """Reads the values of a node of the graph from a trace. The model must be watching that
    node."""

    node: int

    def __call__(self, trace: Trace) -> Tensor:
        return trace.nodes[self.node]


@dataclass(frozen=True)
class Inequalities:
    """Linear inequalities on one flattened tensor. Row `r` says `sum(weights[r] *
    values[indices[r]]) > bounds[r]`."""

    values: Callable[[Trace], Tensor]
    indices: Array
    weights: Array
    bounds: Array

    def __getitem__(self, rows: Array) -> Self:
        return type(self)(self.values, self.indices[rows], self.weights[rows], self.bounds[rows])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate inequalities on the same tensor that have the same number of terms."""
        columns = zip(*((part.indices, part.weights, part.bounds) for part in parts), strict=True)
        return cls(parts[0].values, *map(np.concatenate, columns))

    def slack(self, trace: Trace, row: int | Array) -> Tensor:
        """Return by how much one row of a trace exceeds each bound. With an array of shape
        (inequalities, 1), each inequality has a row of its own."""
        return self.slack_of(gather(self.values(trace), self.indices, np.asarray(row)))

    def slack_of(self, terms: Tensor) -> Tensor:
        """Return by how much each bound is exceeded, given the values that `indices` names."""
        weights = torch.as_tensor(self.weights, device=terms.device)
        return (terms * weights).sum(1) - torch.as_tensor(self.bounds, device=terms.device)


Goal: TypeAlias = tuple[Inequalities, ...]
"""A conjunction, which an input meets if it meets all of the inequalities."""
