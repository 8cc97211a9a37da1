"""Upper bounds by backward linear relaxation (CROWN: Zhang et al., 2018), on a batch of parts.

A *part* of a flat network's region is a lower and an upper bound on each column. Tensors are
(parts, rows, values) throughout.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from deepwitness.bounds.flat import Flat, Layer, Rows
from deepwitness.graph.ops.activations import RELU
from deepwitness.graph.ops.base import Lines

BALL_STEPS = 3


@dataclass(frozen=True)
class Plane:
    """`slope @ inputs + offset`, which lies above some rows throughout each part."""

    slope: Tensor
    offset: Tensor


class Relaxation:
    """The lines around each unit. They are made a layer at a time, as bounds become known."""

    def __init__(self, flat: Flat, lower: Tensor, upper: Tensor, layers: int | None = None) -> None:
        """It keeps the (parts, columns) bounds, which may change for layers that are to come."""
        self.flat, self.lower, self.upper = flat, lower[:, None], upper[:, None]
        self.box = self.lower[..., : flat.inputs], self.upper[..., : flat.inputs]
        self.lines: list[Lines] = []
        self.noises: list[Tensor] = []
        self._sizes = [torch.maximum(-self.box[0], self.box[1]) + 2 * flat.distances]
        for _ in flat.layers[:layers]:
            self.extend()

    def noise(self, layer: Layer) -> Tensor:
        return layer.noise(self._sizes)

    def bounds(self, index: int) -> tuple[Tensor, Tensor]:
        """Views of a layer's."""
        start, span = self.flat.inputs, self.flat.spans[index]
        return self.lower[..., start:][..., span], self.upper[..., start:][..., span]

    def extend(self) -> None:
        layer, (lower, upper) = self.flat.layers[len(self.lines)], self.bounds(len(self.lines))
        lines, noise = layer.op.relax(lower, upper), self.noise(layer)
        size = torch.maximum(*map(torch.abs, layer.op.interval((lower, upper))))
        steep = torch.maximum(lines.lower_slope.abs(), lines.upper_slope.abs())
        if layer.op is RELU:  # Its lower slope may yet be changed to any up to 1.
            steep = steep.maximum((size > 0).to(steep))
        room = noise * steep
        offsets = {
            "lower_offset": lines.lower_offset - room,
            "upper_offset": lines.upper_offset + room,
        }
        self.lines.append(lines._replace(**offsets))
        self.noises.append(noise)
        self._sizes.append(size)

    def top(self, plane: Plane) -> Tensor:
        """The plane's highest value. One that is NaN is infinite."""
        highest = summit(plane.slope, *self.box, self.flat.radius)[0] + plane.offset
        return highest.nan_to_num_(math.inf, math.inf, math.inf)

    def plane(self, rows: Rows) -> Plane:
        return substitute(self.flat, self.lines, rows, len(self.lower))


def substitute(
    flat: Flat,
    lines: list[Lines],
    rows: Rows,
    parts: int,
    pulls: Tensor | None = None,
    weights_seen: Tensor | None = None,
) -> Plane:
    """Replace each unit by its line, from the last layer to the first.

    `pulls` are further weights on what enters the units. Those on their results are written to
    `weights_seen`.
    """
    weights, offset = dict(rows.weights), rows.bias.expand(parts, -1)[..., None].clone()
    for index in reversed(range(len(lines))):
        own, span, weight = lines[index], flat.spans[index], weights.pop(index + 1, None)
        if weight is None:
            if pulls is None:
                continue
            weight = pulls.new_zeros(*offset.shape[:2], span.stop - span.start)
        if weights_seen is not None:
            weights_seen[..., span] = weight
        rising = weight.clamp(min=0)
        entering = (weight * own.lower_slope).addcmul_(rising, own.upper_slope - own.lower_slope)
        if pulls is not None:
            entering += pulls[..., span]
        before = flat.layers[index].rows
        offset += _dot(weight, own.lower_offset) + _dot(rising, own.upper_offset - own.lower_offset)
        offset += entering @ before.bias[:, None]
        for source, matrix in before.weights.items():
            product = entering @ matrix
            weights[source] = product.add_(weights[source]) if source in weights else product
    slope = weights.get(0, offset.new_zeros(1, flat.inputs))
    return Plane(slope.expand(*offset.shape[:2], -1), offset[..., 0])


def _dot(rows: Tensor, each: Tensor) -> Tensor:
    return (
        (rows * each).sum(-1, keepdim=True) if each.shape[-2] == rows.shape[-2] else rows @ each.mT
    )


def summit(slope: Tensor, lower: Tensor, upper: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """A bound on a linear function over a box and an L2 ball around zero, and about where it is."""
    point = torch.addcmul((lower + upper) / 2, slope.sign(), (upper - lower) / 2)
    value = (slope * point).sum(-1)
    if radius == math.inf:
        return value, point
    # Any price on the ball's constraint gives a bound. Newton's method seeks the best.
    price = slope.norm(dim=-1, keepdim=True) / radius + 1e-30
    for _ in range(BALL_STEPS):
        inner = (wanted := slope / price).clamp(lower, upper)
        squares = inner.square()
        left = radius**2 - squares.sum(-1, keepdim=True)
        bound = ((slope * inner).sum(-1, keepdim=True) + price * left / 2)[..., 0]
        point, value = inner.where((bound < value)[..., None], point), value.minimum(bound)
        free = (squares * (inner == wanted)).sum(-1, keepdim=True)
        price = price * (free / (free + left)).nan_to_num(1).clamp(1e-4, 1e4).sqrt()
    return value, point


def tighten(flat: Flat, lower: Tensor, upper: Tensor) -> tuple[Relaxation, Tensor, float]:
    """Bound the unsettled units anew, in place.

    Also gives (parts, units, inputs), how much each unit moves with each input, and the passes.
    """
    relaxation, passes = Relaxation(flat, lower, upper, layers=0), 0.0
    unsettled = flat.unsettled(lower, upper)
    moves = torch.zeros(len(lower), flat.units, flat.inputs)
    for index, (layer, span) in enumerate(zip(flat.layers, flat.spans, strict=True)):
        if count := int(unsettled[:, span].sum(1).max()):
            chosen = unsettled[:, span].byte().topk(count, sorted=False).indices
            plane = relaxation.plane(layer.rows[chosen].both_ways())
            noise = relaxation.noise(layer)[:, 0].gather(1, chosen)
            high, low = relaxation.top(plane).chunk(2, dim=1)
            sides = relaxation.bounds(index)
            sides[0][:, 0].scatter_reduce_(1, chosen, -low - noise, "amax")
            sides[1][:, 0].scatter_reduce_(1, chosen, high + noise, "amin")
            steep = torch.add(*plane.slope.abs().chunk(2, dim=1)).float() / 2
            moves[:, span].scatter_(1, chosen[..., None].expand_as(steep), steep)
            passes += 2 * count * (index + 0.5) / len(flat.layers)
        relaxation.extend()
    return relaxation, moves, passes
