"""The transformations of `--relations`, both built in and the user's, applied one after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepwitness.conditions.geometry import in_fractions, warp
from deepwitness.core.arrays import Array, shape_text, to_numpy
from deepwitness.core.images import ImageLayout
from deepwitness.core.task import SpatialTask
from deepwitness.core.user_function import UserCodeError, UserFunction
from deepwitness.regions.transformations import MIRROR, TRANSFORMATIONS

KIND = "relations"


@dataclass(frozen=True)
class Relations:
    """Transforms seeds by *amounts*, each of which is a share of its transformation's limit.

    The built-in transformations come first, and then the user's functions in their order.
    """

    built_in: Mapping[str, float]
    """The limit of each chosen transformation, by name."""
    own: Sequence[UserFunction]
    """The user's functions. Each takes `(inputs)`, or `(inputs, amounts)` from 0 to 1."""
    layout: ImageLayout | None
    valid_range: tuple[Array, Array]
    random: bool = False
    """Whether a user's function was seen to give different results for one input."""

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Return the slice of the amounts that belongs to each transformation."""
        counts = {n: t.parameters for n, t in TRANSFORMATIONS.items() if n in self.built_in}
        counts |= {function.name: 1 for function in self.own}
        ends = np.cumsum([0, *counts.values()]).tolist()
        return {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(counts)}

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value of each amount."""
        lower = [
            -float(name in self.built_in and TRANSFORMATIONS[name].signed)
            for name, span in self.spans.items()
            for _ in range(span.start, span.stop)
        ]
        return torch.tensor(lower), torch.ones(len(lower))

    @cached_property
    def switches(self) -> tuple[int, ...]:
        """Return the indices of the amounts that can only be 0 or 1."""
        names = [MIRROR, *(function.name for function in self.own if function.arity == 1)]
        return tuple(self.spans[name].start for name in names if name in self.spans)

    @property
    def differentiable(self) -> bool:
        return not self.own and not self.switches

    @property
    def may_be_clipped(self) -> bool:
        """Return whether results may be clipped. That could break a relation of the user's."""
        return not self.own

    def __call__(self, seeds: Tensor, codes: Tensor, amounts: Tensor) -> Tensor:
        inputs = self._transformed(seeds, amounts) if self.built_in else seeds
        for function in self.own:
            inputs = _apply(function, inputs, amounts[:, self.spans[function.name].start])
        return inputs

    @property
    def moves(self) -> bool:
        return any(name == MIRROR or TRANSFORMATIONS[name].matrix for name in self.built_in)

    def moved_labels(
        self, task: SpatialTask, expected: Array, codes: Tensor, amounts: Tensor
    ) -> Array:
        assert self.layout is not None
        matrices = identity = torch.eye(3, dtype=torch.float64).expand(len(amounts), 3, 3)
        for name, span in self.spans.items():
            if name in self.built_in and (matrix := TRANSFORMATIONS[name].matrix):
                matrices = matrix(amounts[:, span].double() * self.built_in[name]) @ matrices
            elif name == MIRROR:
                matrices = matrices.clone()
                matrices[amounts[:, span.start] > 0, 0] *= -1
        moved, rows = expected.copy(), to_numpy((matrices != identity).flatten(1).any(1))
        if rows.any():
            transforms = in_fractions(matrices, self.layout.height, self.layout.width)
            moved[rows] = task.moved(expected[rows], to_numpy(transforms)[rows, :2])
        return moved

    def words(self, amounts: Tensor) -> str:
        """Describe one point's transformations in their own units, such as "rotation 12"."""
        phrases = []
        for name, span in self.spans.items():
            values = (amounts[span] * self.built_in.get(name, 1)).tolist()
            if any(values):
                numbers = [] if span.start in self.switches else [f"{v:.3g}" for v in values]
                phrases.append(" ".join([name, *numbers]))
        return ", ".join(phrases)

    def describe(self) -> dict[str, Any]:
        description = {"kind": KIND, "radius": 1.0, "built_in": dict(self.built_in)}
        description["own"] = [function.describe() for function in self.own]
        return description | ({"random": True} if self.random else {})

    def _transformed(self, seeds: Tensor, amounts: Tensor) -> Tensor:
        assert self.layout is not None
        low, high = (seeds.new_tensor(side) for side in self.valid_range)
        pictures = self.layout.to_maps((seeds - low) / (high - low).clamp(min=1e-30))
        chosen = [
            (TRANSFORMATIONS[name], amounts[:, span] * self.built_in[name])
            for name, span in self.spans.items()
            if name in self.built_in and (amounts.requires_grad or amounts[:, span].any())
        ]
        # The geometric transformations are combined into one, since each resampling blurs.
        if matrices := [kind.matrix(values) for kind, values in chosen if kind.matrix]:
            pictures = warp(pictures, reduce(lambda earlier, later: later @ earlier, matrices))
        for kind, values in chosen:
            if kind.paint:
                pictures = kind.paint(pictures, values).clamp(0, 1)
        return low + self.layout.from_maps(pictures) * (high - low)


def _apply(function: UserFunction, inputs: Tensor, amounts: Tensor) -> Tensor:
    """Run a user's function on the inputs whose amount is not 0, and check what it returns."""
    if not len(rows := amounts.nonzero()[:, 0]):
        return inputs
    batch = to_numpy(inputs[rows])
    result = function(*[batch, to_numpy(amounts[rows])][: function.arity])
    if result.shape != batch.shape or result.dtype.kind not in "fiub":
        raise UserCodeError(
            f"{function.name} must return numbers of the shape {shape_text(batch.shape)} that it "
            f"was given, but returned {result.dtype} of shape {shape_text(result.shape)}",
            batch[0],
        )
    if not (finite := np.isfinite(result).reshape(len(result), -1).all(1)).all():
        raise UserCodeError(f"{function.name} returned NaN or infinity", batch[finite.argmin()])
    return inputs.index_put((rows,), torch.from_numpy(result.astype(np.float32)).to(inputs.device))
