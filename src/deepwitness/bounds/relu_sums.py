"""Upper bounds on weighted sums of ReLUs, each of which reads a box of inputs through one layer.

CROWN replaces a ReLU of positive weight by its chord, as if one input could put every ReLU where
the chord is farthest from it. The convex hull of a ReLU over the box is tighter, since it is exact
at every corner (Anderson et al., 2020). This module takes from that hull the family of cuts that
`bounds/cuts.py` describes, for many sums at once, each of which has a box of its own.

Let the inputs `x` lie within `h` of zero, and let `z = c + m @ x` lie within `r` of `c`. Take any
slope `s` from 0 to 1, and any *pull* `v` from -1 to 1 for each input. With `k = min(s, 1 - s)` and
`t = k * m @ (v * h)`,

    relu(z) <= s * m @ x - k * (|m| * v) @ x + max(s * r - t, c + (1 - s) * r + t).

The best pulls for given slopes have a closed form, and so have the slopes that make the cuts exact
at the point `v * h`. A few rounds of the two come close to the best bound of the family. Any choice
is sound, so it is made in float32. A ReLU of negative weight takes a line through zero, as in
CROWN.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from deepwitness.bounds.crown import LinearBound

ALPHA_RATE = 2.0
"""A lower slope moves by this many times its ReLU's operand, as a share of that one's radius."""
UNIT_COST = 150
"""The work of one round for one ReLU, besides its matrix products."""
DENSE_PATCHES = 5
"""A map whose inputs fill at most this many patches is faster as one matrix."""
DENSE_VALUES = 2**21
"""Limits the values of that matrix, and of the patches from which it is made."""
TINY = 1e-30


@dataclass(frozen=True)
class PatchMap:
    """A linear map that applies one matrix to several patches of its inputs."""

    matrix: Tensor
    """It has the shape (values of a patch, results of a patch)."""
    inputs: int
    places: Tensor | None = None
    """The index of each value of each patch. Without any, all inputs form one patch."""

    @classmethod
    def of(cls, matrix: Tensor, inputs: int, places: Tensor) -> "PatchMap":
        """Return the map on these patches, as one matrix if that is small."""
        patches = cls(matrix, inputs, places)
        if inputs > DENSE_PATCHES * len(matrix) or inputs * patches.widest > DENSE_VALUES:
            return patches
        return cls(patches(matrix.new_ones(inputs).diag()), inputs)

    @property
    def widest(self) -> int:
        """The most values that one point has on its way: as inputs, patches or results."""
        patches = 1 if self.places is None else len(self.places) // len(self.matrix)
        return max(self.inputs, patches * max(self.matrix.shape))

    def __call__(self, points: Tensor) -> Tensor:
        if self.places is None:
            return points @ self.matrix
        patches = points.gather(1, self.places.expand(len(points), -1))
        return (patches.view(-1, len(self.matrix)) @ self.matrix).view(len(points), -1)

    def transposed(self, weights: Tensor) -> Tensor:
        if self.places is None:
            return weights @ self.matrix.T
        terms = (weights.reshape(-1, self.matrix.shape[1]) @ self.matrix.T).view(len(weights), -1)
        sums = terms.new_zeros(len(weights), self.inputs)
        return sums.scatter_add_(1, self.places.expand_as(terms), terms)

    @cached_property
    def absolute(self) -> "PatchMap":
        return PatchMap(self.matrix.abs(), self.inputs, self.places)

    @cached_property
    def in_float32(self) -> "PatchMap":
        return PatchMap(self.matrix.float(), self.inputs, self.places)


class Slopes(NamedTuple):
    """The slopes of each ReLU's lines, from 0 to 1, in the shape (sums, ReLUs)."""

    lower: Tensor
    upper: Tensor


@dataclass(frozen=True)
class ReluSums:
    """The functions `weights @ relu(centres + layer(x))`, for `x` within `half_widths` of zero.

    Each tensor has a row for each sum. Bounds do not allow for their own rounding.
    """

    layer: PatchMap
    weights: Tensor
    centres: Tensor
    half_widths: Tensor

    def __getitem__(self, rows: Tensor) -> "ReluSums":
        return ReluSums(self.layer, self.weights[rows], self.centres[rows], self.half_widths[rows])

    @property
    def cost(self) -> float:
        """The work of one round."""
        return self.weights.numel() * (UNIT_COST + 2 * len(self.layer.matrix))

    @cached_property
    def radii(self) -> Tensor:
        return self.layer.absolute(self.half_widths)

    @cached_property
    def in_float32(self) -> "ReluSums":
        if self.weights.dtype == torch.float32:
            return ReluSums(self.layer, self.weights, self.centres, self.half_widths)
        tensors = self.weights, self.centres, self.half_widths
        return ReluSums(self.layer.in_float32, *map(Tensor.float, tensors))

    def operands_at(self, pulls: Tensor) -> Tensor:
        """Return the ReLUs' operands at the points `pulls * half_widths`."""
        return self.layer(pulls * self.half_widths).add_(self.centres)

    def fitted(
        self, rounds: int, pulls: Tensor | None = None, lower_slopes: Tensor | None = None
    ) -> Slopes:
        """Return slopes that give low bounds, starting from any earlier pulls and slopes."""
        sums = self.in_float32
        # The excess keeps a denominator positive in spite of rounding.
        radii = sums.radii * (1 + 1e-5) + TINY
        chords = _as_slopes(sums.centres / radii)
        slopes = Slopes(chords if lower_slopes is None else lower_slopes, chords)
        for _ in range(rounds):
            pulls = sums._pulls(slopes)[0] if pulls is None else pulls.float()
            moves = sums.layer(pulls * sums.half_widths)
            operands = moves + sums.centres
            lower = slopes.lower.addcdiv(operands, radii, value=ALPHA_RATE).clamp_(0, 1)
            room = torch.addcmul(radii, operands.sign(), moves)
            slopes = Slopes(lower, upper=_as_slopes(operands / room))
            pulls = None
        return slopes

    def bound(self, slopes: Slopes) -> tuple[LinearBound, Tensor]:
        """Return a linear function of `x` that lies above each sum, and the pulls that it uses."""
        lower, upper = (each.to(self.weights) for each in slopes)
        pulls, slope = self._pulls(Slopes(lower, upper))
        positive, negative = self._signed_weights
        moves = self.layer(pulls * self.half_widths)
        # These are the two terms of the maximum in the module's formula.
        if_inactive = (upper * self.radii).addcmul_(_strengths(upper), moves, value=-1)
        offsets = (self.centres + self.radii).sub_(if_inactive).maximum(if_inactive)
        offset = offsets.mul_(positive).addcmul_(negative * lower, self.centres).sum(1)
        return LinearBound(slope, offset), pulls

    def maxima(self, bound: LinearBound) -> Tensor:
        """Return the highest value of each linear bound in its box."""
        return bound.offset + (bound.slope.abs() * self.half_widths).sum(1)

    def relaxed_results(self, slopes: Slopes, pulls: Tensor) -> Tensor:
        """Estimate what the bounds take each ReLU's result to be, which is their gradient in the
        weights."""
        operands, upper = self.operands_at(pulls), slopes.upper.to(self.weights)
        inside = self.layer.absolute((1 - pulls.square()) * self.half_widths)
        gaps = inside.mul_(_strengths(upper)).mul_(self.weights.sign().relu_())
        return operands.relu_().add_(gaps)

    @cached_property
    def _signed_weights(self) -> tuple[Tensor, Tensor]:
        return self.weights.relu(), self.weights.clamp(max=0)

    def _pulls(self, slopes: Slopes) -> tuple[Tensor, Tensor]:
        """Return the pulls that cancel most of the bound's slope, and what they leave of it."""
        positive, negative = self._signed_weights
        slope = self.layer.transposed((positive * slopes.upper).addcmul_(negative, slopes.lower))
        reach = self.layer.absolute.transposed(_strengths(slopes.upper).mul_(positive))
        pulls = (slope / (reach + TINY)).clamp_(-1, 1)
        return pulls, slope.addcmul_(pulls, reach, value=-1)


def _as_slopes(ratios: Tensor) -> Tensor:
    """Map the range from -1 to 1 onto the slopes from 0 to 1, in place."""
    return ratios.clamp_(-1, 1).add_(1).mul_(0.5)


def _strengths(slopes: Tensor) -> Tensor:
    """Return the `k` of the module's formula: how strongly the pulls may act on each ReLU."""
    return torch.minimum(slopes, 1 - slopes)
