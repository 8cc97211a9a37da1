"""The geometry of a sliding window, shared by convolution, pooling and padding."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from torch import Tensor
from torch.nn import functional

Pair: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Kernel:
    """A sliding window, which by default reads just the position itself.

    Each pair is (vertical, horizontal).
    """

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    """The widths of the padding at the top and the left. `after` has the bottom and the right."""
    after: Pair = (0, 0)
    fill: float = 0.0
    """The value in the padding."""

    def extent(self, axis: int) -> int:
        """Return how many positions the window spans along an axis, with its dilation."""
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    @property
    def padded(self) -> bool:
        return any(self.before + self.after)

    def pad(self, maps: Tensor) -> Tensor:
        if not self.padded:
            return maps
        sides = (self.before[1], self.after[1], self.before[0], self.after[0])
        return functional.pad(maps, sides, value=self.fill)

    def unpadded(self) -> Self:
        return replace(self, before=(0, 0), after=(0, 0))

    def same(self, height_width: Pair, *, extra_first: bool = False) -> Self:
        """Return a kernel padded so that the result has size / stride positions, rounded up."""
        before, after = [], []
        for axis, size in enumerate(height_width):
            last = (size - 1) // self.stride[axis] * self.stride[axis]
            total = max(last + self.extent(axis) - size, 0)
            before.append((total + extra_first) // 2)
            after.append(total - before[-1])
        return replace(self, before=(before[0], before[1]), after=(after[0], after[1]))

    def ceiled(self, height_width: Pair) -> Self:
        """Return a kernel padded for `ceil_mode`, which keeps a partial last window unless that
        starts in the padding."""
        after = list(self.after)
        for axis, size in enumerate(height_width):
            room = self.before[axis] + size + after[axis] - self.extent(axis)
            missing = -room % self.stride[axis]
            if room + missing < self.before[axis] + size:
                after[axis] += missing
        return replace(self, after=(after[0], after[1]))
