"""Finds the values of earlier nodes from which a value is computed, whatever the weights are.

The coverage criteria that relate a neuron to its inputs use this. A value is named by its node and
its flat index in that node's result.
"""

from collections.abc import Collection

import numpy as np
import torch

from deepwitness.core.arrays import Array
from deepwitness.graph.network import INPUT, Graph, Node
from deepwitness.graph.ops.joining import Concatenate
from deepwitness.graph.ops.linear import Convolution, Dense
from deepwitness.graph.ops.pooling import Sliding
from deepwitness.graph.ops.shaping import Move

Sources = dict[int, Array]
"""Maps some nodes to sorted flat indices into their results."""


class Connections:
    """Traces values of one graph back to the values that they are computed from."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._origins: dict[int, Array] = {}
        self._cache: dict[tuple[int, bytes], Sources] = {}

    def sources(self, index: int, values: Array, stops: Collection[int]) -> Sources:
        """Trace these values of a node back to the nearest of the nodes `stops` on each path.

        Results are cached, so `stops` must be the same in every call. The channels of one position
        get the very same object.
        """
        if index in stops:
            return {index: values}
        if index == INPUT or not len(values):
            return {}
        node = self._nodes[index]
        # Neurons that read the same values share the cache entry of the first of them.
        if isinstance(node.op, Dense):
            values = values - values % node.shape[-1]
        elif isinstance(node.op, Convolution):
            positions = node.size // node.shape[0]
            values = values - values % (node.size // node.op.groups) + values % positions
        key = index, values.tobytes()
        if key not in self._cache:
            self._cache[key] = self._gather(index, values, stops)
        return self._cache[key]

    def _gather(self, index: int, values: Array, stops: Collection[int]) -> Sources:
        branches = []
        reads = self.reads(index, values)
        for operand, read in zip(self._nodes[index].operands, reads, strict=True):
            if branch := self.sources(operand, np.unique(read[read >= 0]), stops):
                branches.append(branch)
        if len(branches) == 1:
            return branches[0]
        return {
            node: np.unique(np.concatenate([branch[node] for branch in branches if node in branch]))
            for node in sorted(set().union(*branches))
        }

    def reads(self, index: int, values: Array) -> list[Array]:
        """Return the flat indices that these values read from each operand, with -1 for padding.

        Each array has the shape (values, fan-in). For a layer with weights, the indices are in the
        order of its weights.
        """
        node = self._nodes[index]
        if isinstance(node.op, Dense):
            width = node.op.fan_in
            return [(values // node.shape[-1] * width)[:, None] + np.arange(width)]
        if isinstance(node.op, Convolution | Sliding):
            return [self._windows(node, node.op, values)]
        if isinstance(node.op, Move | Concatenate):
            sizes = [self._nodes[operand].size for operand in node.operands]
            starts = np.cumsum([0, *sizes])
            moved = self._origins_of(index, starts)[values, None]
            return [
                np.where((moved >= start) & (moved < start + size), moved - start, -1)
                for start, size in zip(starts, sizes, strict=False)
            ]
        return [values[:, None]] * len(node.operands)

    def _origins_of(self, index: int, starts: Array) -> Array:
        """Return the index that each value comes from, with all operands numbered in a row."""
        if index not in self._origins:
            node = self._nodes[index]
            numbered = (
                torch.arange(starts[i], starts[i + 1]).reshape(1, *self._nodes[operand].shape)
                for i, operand in enumerate(node.operands)
            )
            self._origins[index] = node.op(*numbered).reshape(-1).numpy()
        return self._origins[index]

    def _windows(self, node: Node, op: Convolution | Sliding, values: Array) -> Array:
        """Return the flat indices in the kernel's window of each value, with -1 for padding."""
        channel, *position = np.unravel_index(values, node.shape)
        channels, *map_size = self._nodes[node.operands[0]].shape
        read_channels = channel[:, None]
        if isinstance(op, Convolution):
            group_size = channels // op.groups
            group = channel // (node.shape[0] // op.groups)
            read_channels = (group * group_size)[:, None] + np.arange(group_size)
        kernel = op.kernel
        rows, columns = (
            (position[axis] * kernel.stride[axis] - kernel.before[axis])[:, None]
            + np.arange(kernel.size[axis]) * kernel.dilation[axis]
            for axis in (0, 1)
        )
        rows, columns = rows[:, None, :, None], columns[:, None, None, :]
        flat = (read_channels[:, :, None, None] * map_size[0] + rows) * map_size[1] + columns
        inside = (rows >= 0) & (rows < map_size[0]) & (columns >= 0) & (columns < map_size[1])
        return np.where(inside, flat, -1).reshape(len(values), -1)
