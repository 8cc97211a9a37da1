"""Finds the ReLUs of a relaxed graph that read its input boxes through one convolution or dense
layer, and turns rows on their results into `ReluSums`.

A *row* is a linear function of how far a node's values deviate from their references.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from deepwitness.bounds.relaxed_graph import OWN_ERROR, Node, Relaxed, size_of
from deepwitness.bounds.relu_sums import PatchMap, ReluSums
from deepwitness.bounds.row_weights import RowWeights
from deepwitness.bounds.tables import Inputs, Tables, dot
from deepwitness.bounds.windows import Window
from deepwitness.core.arrays import Shape
from deepwitness.graph.ops.activations import RELU
from deepwitness.graph.ops.kernel import Kernel
from deepwitness.graph.ops.linear import Convolution, Dense, Scale
from deepwitness.graph.speedups import per_channel


@dataclass(frozen=True)
class FirstLayer:
    node: int
    """The node of the ReLUs."""
    matrix: Tensor
    """The layer's weights, of the shape (values of a patch, channels), with channels last."""
    kernel: Kernel
    input_shape: Shape
    boxes: Inputs
    tables: Tables
    _maps: dict[tuple[int, int], PatchMap] = field(default_factory=dict)

    @classmethod
    def after(cls, start: int, boxes: Inputs, nodes: list[Node]) -> "FirstLayer | None":
        """Return the layer that follows the node whose values lie in the `boxes`, if there is one.

        Its channels may be scaled before the ReLUs, as by a batch normalisation.
        """
        shape, op = nodes[start].shape, nodes[start + 1].op if start + 1 < len(nodes) else None
        if isinstance(op, Convolution) and op.groups == 1:
            weight, kernel = op.weight.movedim(1, -1), op.kernel
        elif isinstance(op, Dense) and len(shape) == 1:
            weight, kernel = op.weight, Kernel()
        else:
            return None
        factors = weight.new_ones(len(weight), dtype=torch.float64)
        for index in range(start + 2, len(nodes)):
            node, before = nodes[index], nodes[index - 1]
            if node.operands != (index - 1,) or before.operands != (index - 2,):
                return None
            if type(node.op) is Relaxed and node.op.op is RELU:
                matrix = weight.flatten(1).T.contiguous() * factors
                return cls(index, matrix, kernel, shape, boxes, _tables(node.op))
            if not isinstance(node.op, Scale) or node.shape != before.shape:
                return None
            if (constants := per_channel(node.op, node.shape, 0)) is None:
                return None
            factors = factors * constants[0].to(factors)
        return None

    def sums(self, weights: RowWeights) -> tuple[ReluSums, Tensor]:
        """Return a sum for each row of each box, and what to add to it to lie above that row.

        The latter has the shape (boxes, rows), and covers the rounding of the sums' bounds too.
        """
        flat, read = weights.flat, self.tables.read
        constant = dot(flat.abs(), read("margin", weights)) - dot(flat, read("reference", weights))
        size = weights.values.shape[2], weights.values.shape[3]
        window = weights.window or Window(flat.new_zeros(len(flat), 1, 2, dtype=torch.long))
        shape = *window.positions.shape[:2], *self._extent(size), self.input_shape[0]
        inputs = RowWeights(
            flat.new_zeros(()).expand(shape),
            self.input_shape,
            window.before(self.kernel) if len(self.input_shape) == 3 else None,
        )
        parts = (
            flat * read("can_be_active", weights),
            read("operand", weights),
            self.boxes.tables.read("half", inputs),  # It is zero in the padding.
        )
        rows = [part.expand(*flat.shape[:2], -1).flatten(0, 1) for part in parts]
        if size not in self._maps:
            self._maps[size] = self._map(size)
        layer = self._maps[size]
        return ReluSums(layer if flat.dtype == torch.float64 else layer.in_float32, *rows), constant

    def _extent(self, size: tuple[int, int]) -> list[int]:
        """Return the height and width of the inputs that a window of this size reads."""
        return [(size[i] - 1) * self.kernel.stride[i] + self.kernel.extent(i) for i in (0, 1)]

    def _map(self, size: tuple[int, int]) -> PatchMap:
        """Return the layer's map from those inputs to such a window, both with channels last."""
        if size == (1, 1) and self.kernel.dilation == (1, 1):
            return PatchMap(self.matrix, len(self.matrix))
        kernel, (height, width), channels = self.kernel, self._extent(size), self.input_shape[0]
        inputs = height * width * channels
        places = torch.arange(inputs, device=self.matrix.device).view(height, width, channels)
        for axis in 0, 1:
            places = places.unfold(axis, kernel.extent(axis), kernel.stride[axis])
        places = places[..., :: kernel.dilation[0], :: kernel.dilation[1]].movedim(2, -1)
        return PatchMap.of(self.matrix, inputs, places.flatten())


def _tables(relus: Relaxed) -> Tables:
    """Return what `FirstLayer.sums` reads about each of the ReLUs."""
    operand = relus.operand
    can_be_active = ~(operand.bounds[1] <= 0)
    # Rounding moves a ReLU's result no farther than it moves the operand.
    margin = can_be_active * (operand.error + OWN_ERROR * size_of(operand))
    return Tables(
        can_be_active=can_be_active,
        operand=operand.reference,
        reference=relus.reference,
        margin=margin + OWN_ERROR * relus.reference.abs(),
    )
