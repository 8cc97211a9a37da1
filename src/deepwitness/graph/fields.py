"""Computes one position of a feature map from its receptive field, the inputs that it reads.

That is far cheaper than running the whole network, both for a search and for a proof. The *target*
is the node whose map is wanted. A *window* is the rectangle of the input that one of its positions
reads. Positions are (row, column) pairs.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.core.budget import Cost
from deepwitness.graph.network import CALL_COST, INPUT, VALUE_COST, Graph, Node, run_leaky
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.linear import Convolution
from deepwitness.graph.ops.pooling import Sliding
from deepwitness.graph.ops.shaping import Reshape, Select, Transpose, Turn

WINDOW_COST = 50_000
"""The fixed work of handling one window, however small it is, in multiply-adds."""


@dataclass(frozen=True)
class Patch:
    """The rectangle of a map that one target position needs. Each field is (vertical, horizontal).

    For target position `p` it starts at `p * stride + offset`, which may lie in the padding.
    """

    stride: Array
    offset: Array
    size: Array

    def read_by(self, kernel: Kernel) -> "Patch":
        """Return the patch that an operator with this kernel reads to compute this one."""
        extent = np.array([kernel.extent(0), kernel.extent(1)])
        return Patch(
            self.stride * kernel.stride,
            self.offset * kernel.stride - kernel.before,
            (self.size - 1) * kernel.stride + extent,
        )

    def union(self, other: "Patch") -> "Patch":
        start = np.minimum(self.offset, other.offset)
        end = np.maximum(self.offset + self.size, other.offset + other.size)
        return Patch(self.stride, start, end - start)

    def coordinates(self, positions: Array) -> tuple[Array, Array]:
        """Return the rows (windows, 1, height, 1) and columns (windows, 1, 1, width) in the map."""
        starts = positions * self.stride + self.offset
        rows, columns = (starts[:, [axis]] + np.arange(self.size[axis]) for axis in (0, 1))
        return rows[:, None, :, None], columns[:, None, None, :]


@dataclass(frozen=True)
class Field:
    """The part of a graph that computes every channel at one position of the target's map."""

    graph: Graph
    base: int
    """The node that windows are cut from: the input, after any change of layout."""
    target: int
    patches: dict[int, Patch]
    """The patch that is needed of each node, from the base to the target."""
    turn: Turn | None = None
    """The transpose from the target's layout to the one in which its neurons are numbered."""

    @property
    def window(self) -> Patch:
        return self.patches[self.base]

    @property
    def canvas(self) -> tuple[int, ...]:
        """The (channels, height, width) of the whole input."""
        return self.graph.nodes[self.base].shape

    @cached_property
    def cost(self) -> Cost:
        per_input = WINDOW_COST
        for index, patch in self.patches.items():
            node = self.graph.nodes[index]
            per_input += node.shape[0] * int(patch.size.prod()) * (node.op.fan_in + VALUE_COST)
        return Cost(per_input, CALL_COST * len(self.patches))

    def locate(self, neurons: Array) -> tuple[Array, Array]:
        """Return the channel and the (row, column) of each of these neurons of the target."""
        neurons = neurons if self.turn is None else self.turn.origins(neurons)
        channels, *position = np.unravel_index(neurons, self.graph.nodes[self.target].shape)
        return channels, np.stack(position, axis=1)

    def features(
        self, positions: Array, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each window's flat indices into an input, and which of them are not padding.

        Both have the shape (windows, channels, height, width). Indices in the padding repeat those
        of the border.
        """
        channels, height, width = self.canvas
        rows, columns = self.window.coordinates(positions)
        index = self._layout[
            np.arange(channels)[:, None, None], rows.clip(0, height - 1), columns.clip(0, width - 1)
        ]
        inside = torch.as_tensor(~self._outside(self.base, self.window, positions), device=device)
        return torch.as_tensor(index, device=device), inside.expand(index.shape)

    def run(self, windows: Tensor, positions: Array) -> Tensor:
        """Return the target's values, shape (windows, channels). Gradients leak through ReLUs."""
        values = {self.base: windows}
        for index, kernel, op, read in self._on(windows.device)._steps:
            operands = []
            for operand in self.graph.nodes[index].operands:
                top, left = read.offset - self.patches[operand].offset
                maps = values[operand]
                if tuple(read.size) != maps.shape[2:]:
                    maps = maps[..., top : top + read.size[0], left : left + read.size[1]]
                if kernel.padded:
                    outside = torch.from_numpy(self._outside(operand, read, positions))
                    maps = torch.where(outside.to(maps.device), kernel.fill, maps)
                operands.append(maps)
            values[index] = run_leaky(op, *operands)
        return values[self.target].flatten(1)

    def as_inputs(self, maps: Tensor) -> Tensor:
        """Return the inputs that hold these maps, each of the shape `canvas`."""
        order = torch.as_tensor(self._layout.ravel().argsort(), device=maps.device)
        return maps.flatten(1)[:, order].view(-1, *self.graph.nodes[INPUT].shape)

    def inputs_at(self, position: Array) -> Array:
        """Return one window's flat indices into an input, without those in the padding."""
        (top, left), (bottom, right) = self._extent(self.base, self.window, position)[1]
        return self._layout[:, top:bottom, left:right]

    def padding_at(self, position: Array) -> bytes:
        """Return a key that is equal for positions with the same padding, and so the same graph."""
        reads = [(self.graph.nodes[i].operands[0], read) for i, _, _, read in self._steps]
        return np.array([np.subtract(*self._extent(*read, position)) for read in reads]).tobytes()

    def graph_at(self, position: Array) -> Graph:
        """Return the graph from the inputs of `inputs_at` to the target's channels there."""
        extents = {i: self._extent(i, patch, position)[1] for i, patch in self.patches.items()}
        nodes = [replace(self.graph.nodes[INPUT], shape=self.inputs_at(position).shape)]
        new_index = {self.base: INPUT}
        for index, kernel, op, _ in self._steps:
            node, (start, end), operands = self.graph.nodes[index], extents[index], []
            read = Patch(np.zeros(2, int), start, end - start).read_by(kernel)
            uncut, inside = self._extent(node.operands[0], read, position)
            for operand in node.operands:
                (top, left), (bottom, right) = inside - extents[operand][0]
                source = nodes[new_index[operand]]
                cut = torch.arange(source.size).view(source.shape)[:, top:bottom, left:right]
                nodes.append(Node(Select(cut), (new_index[operand],), tuple(cut.shape)))
                operands.append(len(nodes) - 1)
            if isinstance(op, Convolution | Sliding):
                before, after = (tuple(side) for side in np.abs(inside - uncut).tolist())
                op = replace(op, kernel=replace(kernel, before=before, after=after))
            nodes.append(Node(op, tuple(operands), (node.shape[0], *(end - start).tolist())))
            new_index[index] = len(nodes) - 1
        return Graph(tuple(nodes), new_index[self.target])

    def _on(self, device: torch.device) -> "Field":
        """Return the field of the graph's copy on this device."""
        if device not in self._copies:
            self._copies[device] = replace(self, graph=self.graph.on(device))
        return self._copies[device]

    @cached_property
    def _copies(self) -> dict[torch.device, "Field"]:
        return {}

    def _extent(self, node: int, patch: Patch, position: Array) -> tuple[Array, Array]:
        """Return a patch's start and end corners, first as they are and then cut to the map."""
        start = position * patch.stride + patch.offset
        whole = np.stack([start, start + patch.size])
        return whole, whole.clip(0, self.graph.nodes[node].shape[1:])

    @cached_property
    def _steps(self) -> list[tuple[int, Kernel, Op, Patch]]:
        """Each node after the base, with its kernel, its unpadded operator and the patch it
        reads."""
        return [
            (index, *local, self.patches[index].read_by(local[0]))
            for index in sorted(self.patches)[1:]
            if (local := self.graph.nodes[index].op.local())
        ]

    @cached_property
    def _layout(self) -> Array:
        """The flat index in the input of each value of the base."""
        source = self.graph.nodes[INPUT]
        numbered = torch.arange(source.size).reshape(1, *source.shape)
        return self.graph.run(numbered, [self.base])[self.base][0].numpy()

    def _outside(self, node: int, patch: Patch, positions: Array) -> Array:
        """Return which values of each position's patch lie in the padding."""
        _, height, width = self.graph.nodes[node].shape
        rows, columns = patch.coordinates(positions)
        return (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)


def receptive_field(
    graph: Graph, target: int, turn: Turn | None = None, size: tuple[int, int] = (1, 1)
) -> Field | None:
    """Return the field of a node, or None unless only local operators lead to its map.

    With a `size`, each position stands for the rectangle of positions that starts there.
    """
    patches = {target: Patch(np.ones(2, int), np.zeros(2, int), np.array(size))}
    for index in reversed(graph.ancestors([target])):
        node = graph.nodes[index]
        if len(node.shape) != 3:
            return None
        if index == min(patches) and _is_input(graph, index):
            return Field(graph, index, target, patches, turn)
        if (local := node.op.local()) is None:
            return None
        read = patches[index].read_by(local[0])
        for operand in node.operands:
            earlier = patches.get(operand, read)
            if (earlier.stride != read.stride).any():
                return None
            patches[operand] = earlier.union(read)
    return None


def _is_input(graph: Graph, index: int) -> bool:
    """Return whether a node holds the input, with at most its layout changed."""
    return all(isinstance(graph.nodes[i].op, Reshape | Transpose) for i in graph.ancestors([index]))
