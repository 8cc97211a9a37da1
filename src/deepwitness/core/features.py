"""The constraints on the features of a table or a series, beyond their range."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Features:
    """The features that are frozen, whole numbers or categories, as indices into a flattened
    input."""

    frozen: tuple[int, ...] = ()
    """These features keep their seed's value."""
    integer: tuple[int, ...] = ()
    one_hot: tuple[tuple[int, ...], ...] = ()
    """In each of these groups, one feature is 1 and the others are 0."""
    may_be_empty: tuple[tuple[int, ...], ...] = ()
    """In these one-hot groups all features may be 0, since one category has no column."""

    def __bool__(self) -> bool:
        return bool(self.frozen or self.integer or self.one_hot)

    @cached_property
    def categorical(self) -> list[int]:
        return [feature for group in self.one_hot for feature in group]

    @cached_property
    def whole(self) -> list[int]:
        """Return the features whose values are whole numbers, including those of categories."""
        return [*self.integer, *self.categorical]

    def narrow(self, lower: Tensor, upper: Tensor, seeds: Tensor) -> None:
        """Shrink boxes, in place, to the values that are allowed in them."""
        seeds = seeds.flatten(1)
        lower, upper = lower.view(seeds.shape), upper.view(seeds.shape)
        # The allowance keeps a radius of 5 % of 20 from falling just short of one step.
        lower[:, self.whole] = (lower[:, self.whole] - 1e-6).ceil()
        upper[:, self.whole] = (upper[:, self.whole] + 1e-6).floor()
        frozen = list(self.frozen)
        lower[:, frozen] = upper[:, frozen] = seeds[:, frozen]
        for group in map(list, self.one_hot):
            taken = lower[:, group].amax(1, keepdim=True) > 0
            upper[:, group] = torch.where(taken, lower[:, group], upper[:, group].clamp(max=1))
            lower[:, group] = lower[:, group].clamp(min=0)

    def snap(self, points: Tensor, upper: Tensor, threshold: float = 0.5) -> Tensor:
        """Round integers, and in each one-hot group choose the largest feature that may be 1.

        `upper` is the upper side of each point's box. In a group that may be empty, all features
        become 0 unless the chosen one exceeds `threshold`.
        """
        flat = points.flatten(1)
        snapped = flat.clone()
        snapped[:, self.whole] = flat[:, self.whole].round()
        for group in self.one_hot:
            columns = list(group)
            largest, best = flat[:, columns].masked_fill(upper[:, columns] < 1, -math.inf).max(1)
            snapped[:, columns] = functional.one_hot(best, len(columns)).to(points.dtype)
            if group in self.may_be_empty:
                snapped[:, columns] *= (largest > threshold)[:, None]
        return snapped.view(points.shape)

    def describe(self) -> dict[str, Any]:
        return {kind: _lists(indices) for kind, indices in asdict(self).items() if indices}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        frozen, integer = (tuple(description.get(kind, ())) for kind in ("frozen", "integer"))
        one_hot, may_be_empty = (
            tuple(map(tuple, description.get(kind, ()))) for kind in ("one_hot", "may_be_empty")
        )
        return cls(frozen, integer, one_hot, may_be_empty)


def _lists(indices: tuple[Any, ...]) -> list[Any]:
    return [list(item) if isinstance(item, tuple) else item for item in indices]
