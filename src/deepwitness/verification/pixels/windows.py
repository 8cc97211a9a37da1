"""Cuts a segmenter down to the part that computes a few of its outputs.

A *window* is the rectangle of the input that those outputs read. The cost of a proof on it does not
grow with the picture. A network that is not made of local operators alone stays whole.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.core.box import Box
from deepwitness.core.pixel_claims import CONSTANT, PixelClaims
from deepwitness.graph.fields import Field, receptive_field
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.curves import SIGMOID
from deepwitness.graph.ops.shaping import Move
from deepwitness.verification.problem import Problem

TILE_INPUTS = 16
"""The outputs that are bounded together lie about this many input pixels apart, at most."""
SMALLEST_TILE, LARGEST_TILE = 2, 8
"""These limit the side of such a tile, in positions of the map."""
UNTILED_PIXELS = 512
"""This many pixels are bounded together on a network that stays whole."""


@dataclass(frozen=True)
class Window:
    """A problem on one window, with a clause for each row."""

    problem: Problem
    features: Array | None
    """The flat indices of its inputs in the whole input, or None if it is the whole."""

    def pasted(self, points: Tensor, centre: Tensor) -> Tensor:
        """Return whole inputs, which are the seed outside the window."""
        if self.features is None:
            return points
        inputs = centre.flatten(1).repeat(len(points), 1)
        inputs[:, self.features.ravel()] = points.flatten(1)
        return inputs.view(-1, *centre.shape[1:])


class Windows:
    """Poses problems about the outputs of one graph, within one box."""

    def __init__(self, graph: Graph, box: Box, claims: PixelClaims) -> None:
        self._graph, self._box, self._claims = graph, box, claims
        self._ends_in_sigmoid = graph.nodes[graph.output].op is SIGMOID
        node = graph.nodes[graph.output].operands[0] if self._ends_in_sigmoid else graph.output
        moves = []
        while node and isinstance(graph.nodes[node].op, Move):
            moves.append(graph.nodes[node].op)
            node = graph.nodes[node].operands[0]
        self._target, self._shape = node, graph.nodes[node].shape
        """The last node that computes anything, which holds the map, and its shape."""
        origins = torch.arange(graph.nodes[node].size, dtype=torch.int32).view(1, *self._shape)
        for move in reversed(moves):
            origins = move(origins)
        self._origins = origins.ravel().numpy()
        """For each flat output, its flat index in that node."""
        self._position_field = receptive_field(graph, node)
        self._last_field = (1, 1), self._position_field

    def tiles(self, chosen: Array) -> list[Array]:
        """Split right pixels into groups that share most of their window."""
        if self._position_field is None:
            return np.array_split(chosen, len(chosen) // UNTILED_PIXELS + 1)
        claims, stride = self._claims, int(self._position_field.window.stride.max())
        side = int(np.clip(TILE_INPUTS // stride, SMALLEST_TILE, LARGEST_TILE))
        positions = claims.blend(claims.pixels[chosen])[0][:, 0]
        _, rows, columns = self._places(claims.output_index(np.ones_like(positions), positions))
        keys = rows // side * self._shape[2] + columns // side
        order = np.argsort(keys, kind="stable")
        return np.split(chosen[order], np.flatnonzero(np.diff(keys[order])) + 1)

    def pose(self, outputs: Array, weights: Array, offset: float) -> Window:
        """Return the problem whose rows are `offset` plus weighted sums of the flat outputs.

        `outputs` and `weights` have the shape (rows, terms). An output may be the `CONSTANT`.
        """
        graph, box, features = self._graph, self._box, None
        if self._position_field is not None:
            is_output = outputs != CONSTANT
            channels, *places = self._places(outputs[is_output])
            corner = np.min(places, axis=1)
            height, width = (np.max(places, axis=1) - corner + 1).tolist()
            field = self._field((height, width))
            graph, features = field.graph_at(corner), field.inputs_at(corner)
            graph = graph.then(SIGMOID) if self._ends_in_sigmoid else graph
            box = box.windows(lambda side: side.flatten(1)[:, features])
            rows, columns = places - corner[:, None]
            outputs = outputs.copy()
            outputs[is_output] = (channels * height + rows) * width + columns
        indices, factors = (torch.as_tensor(each, device=box.device) for each in (outputs, weights))
        weighted_sums = partial(
            _weighted_sums, indices, factors, self._claims.constant or 0.0, offset
        )
        clauses = torch.arange(len(outputs))[:, None]
        return Window(Problem(graph, box, weighted_sums, clauses), features)

    def _places(self, outputs: Array) -> tuple[Array, ...]:
        """Return the channel, row and column of flat outputs."""
        return np.unravel_index(self._origins[outputs], self._shape)

    def _field(self, size: tuple[int, int]) -> Field:
        if self._last_field[0] != size:
            self._last_field = size, receptive_field(self._graph, self._target, size=size)
        field = self._last_field[1]
        assert field is not None
        return field


def _weighted_sums(
    outputs: Tensor, weights: Tensor, constant: float, offset: float, _: Tensor, values: Tensor
) -> Tensor:
    return (functional.pad(values, (0, 1), value=constant)[..., outputs] * weights).sum(-1) + offset
