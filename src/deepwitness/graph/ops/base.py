"""The interface of an operator: how to run it, bound it, and make it linear.

A *curve* is an activation that is not piecewise linear, such as a sigmoid.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from deepwitness.core.arrays import Shape
from deepwitness.graph.ops.kernel import Kernel

Interval: TypeAlias = tuple[Tensor, Tensor]
"""A lower and an upper bound on each value of a tensor."""
T = TypeVar("T")


class Lines(NamedTuple):
    """A linear relaxation: on some interval, a function lies between these two lines."""

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor


@dataclass(frozen=True)
class Guards:
    """The linear conditions under which an operator stays on one of its pieces.

    For its flattened operand `v`, each row says
    `sum(weights[row] * v[indices[row]]) + offsets[row] >= 0`.
    """

    indices: Tensor
    weights: Tensor
    offsets: Tensor

    def __getitem__(self, rows: slice) -> "Guards":
        return Guards(self.indices[rows], self.weights[rows], self.offsets[rows])

    def evaluate(self, operand: Tensor) -> Tensor:
        return (operand.reshape(-1)[self.indices] * self.weights).sum(1) + self.offsets


class Op(ABC):
    """A function of batched tensors, in float32 or float64. The batch axis comes first."""

    piecewise_linear: ClassVar[bool] = True

    @abstractmethod
    def __call__(self, *operands: Tensor) -> Tensor: ...

    def interval(self, *operands: Interval) -> Interval:
        """Return bounds on the result, including its rounding in the user's runtime.

        This default is right for operators that never decrease.
        """
        lower, upper = self(*(low for low, _ in operands)), self(*(high for _, high in operands))
        error = self.rounding_error(*operands)
        return (lower, upper) if error is None else (lower - error, upper + error)

    def rounding_error(self, *operands: Interval) -> Tensor | None:
        """Return how far the user's runtime can be from the exact result, for operands within
        these bounds. None means that the operator is exact.

        For a piecewise linear operator it must be affine or concave in the operands' magnitudes,
        because branch and bound follows its tangent as they shrink.
        """
        return None

    def freeze(self, *operands: Tensor) -> tuple["Op", Guards | None]:
        """Return the affine piece on which one input lies, and the guards under which it holds.

        This default is right for operators that are affine already.
        """
        return self, None

    def in_parts(self, step: Callable[..., T], shape: Shape, *operands: T) -> T | None:
        """Compute the operator from affine operators, plain ReLUs and curves, which are all that a
        linear relaxation handles. Return None if it is one of those itself.

        Each of them is applied by calling `step(op, *operands)`. `shape` is that of the first
        operand.
        """
        return None

    def suited(self, *operands: Interval) -> "Op":
        """Return the same function, with parts whose relaxation is tight for such operands."""
        return self

    def local(self) -> tuple[Kernel, "Op"] | None:
        """Return the kernel that one position reads, and the operator without its padding.

        Return None unless the operator does the same at each position of a (channels, height,
        width) feature map.
        """
        return None

    @property
    def fan_in(self) -> int:
        """The number of multiply-adds for each value of the result."""
        return 1
