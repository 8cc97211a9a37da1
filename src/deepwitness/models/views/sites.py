"""Sites, which say where each layer's neurons are in the graph.

A neuron is one position of a hidden activation, read before the activation function. If neurons are
channels, it is the mean of one channel after that function.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from deepwitness.core.arrays import Array, Shape
from deepwitness.core.model import Layer
from deepwitness.core.trace import Trace
from deepwitness.graph.network import Graph
from deepwitness.graph.ops.activations import Activation, Prelu
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.joining import Add
from deepwitness.graph.ops.linear import Scale
from deepwitness.graph.ops.products import Multiply
from deepwitness.graph.ops.shaping import Turn
from deepwitness.models.views.black_box import by_channel, channel_means, layer_of
from deepwitness.models.views.written_activations import Formula, Formulas, follow, recognise

OUTPUT = "output"
"""The name of the layer of the graph's outputs, which counts only if the user names it."""


@dataclass(frozen=True)
class Site:
    layer: Layer
    entering: int
    """The node of the pre-activations."""
    activation: int
    """The node of the activations."""
    op: Activation | None = None
    """The activation function, which may span several nodes. It is None for the outputs."""
    channel_axis: int | None = None
    """The axis of the channels, without the batch, if neurons are channels."""
    turn: Turn | None = None
    """The transpose from the node's layout to the model's own, in which neurons are numbered."""

    @property
    def node(self) -> int:
        """Return the node that the neurons' values are read from."""
        return self.entering if self.channel_axis is None else self.activation

    def __call__(self, trace: Trace) -> Tensor:
        return self.read(trace.nodes)

    def read(self, results: Mapping[int, Tensor]) -> Tensor:
        return self.laid_out(results[self.node])

    def laid_out(self, values: Tensor) -> Tensor:
        """Turn a batch of a node's values into the layer's neurons."""
        if self.channel_axis is not None:
            return channel_means(values, [self.channel_axis])
        return values if self.turn is None else self.turn(values)

    def node_indices(self, neurons: Array) -> Array:
        """Return the flat indices into the node of neurons that are positions."""
        return neurons if self.turn is None else self.turn.origins(neurons)

    def node_indices_of(self, neuron: int, shape: Shape) -> Array:
        """Return the flat indices of a neuron in a node of this shape.

        A channel's first, middle and last position stand for all, since each reads the same
        earlier channels unless its window is wholly in the padding.
        """
        if self.channel_axis is None:
            return self.node_indices(np.array([neuron]))
        coordinates = [np.array([0, size // 2, size - 1]) for size in shape]
        coordinates[self.channel_axis] = np.full(3, neuron)
        return np.unique(np.ravel_multi_index(coordinates, shape))

    def neurons_at(self, values: Array, shape: Shape) -> Array:
        """Return the neurons that flat indices into the node belong to."""
        if self.channel_axis is not None:
            return np.unravel_index(values, shape)[self.channel_axis]
        return values if self.turn is None else self.turn.inverse.origins(values)


def find_sites(graph: Graph, hidden: list[int], neurons: str, current_rules: bool) -> list[Site]:
    """Return the sites of the `hidden` activation nodes, followed by that of the outputs.

    `neurons` is `position` or `channel`. With `current_rules`, an activation that is written out in
    several nodes counts as one, and a channel is active above its activation's value at 0. Older
    suites do without both.
    """
    sites: list[Site] = []
    written_out = _written_out(graph, hidden) if current_rules else {}
    for index in hidden:
        node = graph.nodes[index]
        assert isinstance(node.op, Activation)
        span = written_out.get(index, (node.operands[0], index, node.op))
        if span is None:
            continue
        entering, result, op = span
        shape = node.shape if node.turn is None else node.turn.result
        layer = layer_of(op, len(sites) + 1, node.source, shape)
        if neurons == "position":
            sites.append(Site(layer, entering, result, op, turn=node.turn))
        else:
            axis = graph.channel_axis(index)
            channels = by_channel(layer, (node.shape[axis],), op if current_rules else None)
            sites.append(Site(channels, entering, result, op, axis))
    last = graph.nodes[graph.output]
    outputs = Layer(OUTPUT, last.source, last.shape, torch.positive)
    return [*sites, Site(outputs, graph.output, graph.output)]


def _written_out(graph: Graph, hidden: list[int]) -> dict[int, tuple[int, int, Activation] | None]:
    """Find the activations that span several nodes, such as `x * sigmoid(x)`.

    Map the first hidden activation node of each to its input's node, its result's node and its
    function, and any other activation node within it to None.
    """
    # Each node's formulas give it as a function of earlier nodes, by its values at fixed points.
    formulas: dict[int, Formulas] = {}
    spans: dict[int, tuple[int, int, Activation] | None] = {}
    for index in graph.ancestors([graph.output]):
        node = graph.nodes[index]
        operands = [formulas[operand] for operand in node.operands]
        followed: Formulas = {}
        if function := _on_points(node.op):
            followed = follow(operands, function, index if index in hidden else None)
        if found := recognise(followed, operands, is_call=isinstance(node.op, Activation)):
            root, op = found
            first, *others = sorted(cast(int, call) for call, _ in followed[root].calls)
            spans |= {first: (cast(int, root), index, op), **dict.fromkeys(others)}
        formulas[index] = followed | {index: Formula()}
    return spans


def _on_points(op: Op) -> Callable[..., Tensor] | None:
    """Return an operator as a function of flat tensors, if it treats every value alike."""
    if isinstance(op, Scale) and op.weight.numel() == op.bias.numel() == 1:
        return lambda values: values * float(op.weight) + float(op.bias)
    is_uniform = isinstance(op, Activation) and not isinstance(op, Prelu) and op.local() is not None
    return op if is_uniform or isinstance(op, Add | Multiply) else None
