"""A property as verifiers state it: the inputs and outputs that must *not* occur."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from deepwitness.core.arrays import Array


@dataclass(frozen=True)
class Unsafe:
    """A box of inputs with clauses, each of which lists some rows.

    An input in the box is unsafe if all rows of some clause are at least 0.
    """

    lower: Array
    upper: Array
    rows: list[dict[str, float]]
    """Each is a linear sum, as the weight of each input `X_i` and output `Y_j`. The key "1" holds
    the constant."""
    clauses: list[list[int]]
    strict: list[int]
    """The indices of the rows that must be above 0."""

    def matrix(self, outputs: int) -> Array:
        """Return the weights in the shape (rows, inputs + outputs + 1), with the constants last."""
        inputs = len(self.lower)
        matrix = np.zeros((len(self.rows), inputs + outputs + 1))
        for weights, row in zip(matrix, self.rows, strict=True):
            for name, weight in row.items():
                first = inputs if name[0] == "Y" else 0
                weights[-1 if name == "1" else first + int(name[2:])] = weight
        return matrix

    def is_met(self, inputs: Array, outputs: Array) -> Array:
        """Return which of a batch of flat inputs are unsafe. The box is that of `in_float32`."""
        values = np.c_[inputs, outputs, np.ones(len(inputs))] @ self.matrix(outputs.shape[1]).T
        holds = values >= 0
        holds[:, self.strict] = values[:, self.strict] > 0
        lower, upper = self.in_float32()
        inside = ((lower <= inputs) & (inputs <= upper)).all(1) & np.isfinite(outputs).all(1)
        return np.asarray(inside & np.any([holds[:, rows].all(1) for rows in self.clauses], 0))

    def in_float32(self) -> tuple[Array, Array]:
        """Return the box's sides, rounded inwards, or the nearest float32 if none lies between."""
        nearest = self.lower.astype(np.float32), self.upper.astype(np.float32)
        lower = np.where(nearest[0] < self.lower, np.nextafter(nearest[0], np.inf), nearest[0])
        upper = np.where(nearest[1] > self.upper, np.nextafter(nearest[1], -np.inf), nearest[1])
        is_empty = lower > upper
        return np.where(is_empty, nearest[0], lower), np.where(is_empty, nearest[0], upper)

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"lower": self.lower.tolist(), "upper": self.upper.tolist()}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        sides: dict[str, Any] = {key: np.array(description[key]) for key in ("lower", "upper")}
        return cls(**description | sides)
