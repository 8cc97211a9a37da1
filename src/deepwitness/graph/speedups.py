"""Rewrites a graph to run faster, for callers that do not need all of its hidden values."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Shape
from deepwitness.graph.network import INPUT, Graph
from deepwitness.graph.ops.activations import Relu
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.joining import Add
from deepwitness.graph.ops.linear import Convolution, Dense, Scale
from deepwitness.graph.ops.pooling import MaxPool
from deepwitness.graph.ops.shaping import Reshape

THIN, SMALL_FILTER = 2, 48
"""PyTorch's own gradient of a convolution is slow for up to `THIN` input channels, and for three
if a filter has at most `SMALL_FILTER` weights."""


def quickened(graph: Graph) -> Graph:
    """Return a graph with the same output and gradient, whose hidden values may differ."""
    graph = pooling_first(graph)
    nodes = list(with_relus_in_place(graph).nodes)
    for index, node in enumerate(graph.nodes):
        op = node.op
        if type(op) is not Convolution or op.kernel.before != op.kernel.after:
            continue
        channels = op.weight.shape[1]
        if op.groups == 1 and (channels <= THIN or (channels == 3 and op.fan_in <= SMALL_FILTER)):
            thin = _ThinConvolution(op.weight, op.bias, op.kernel, roundoff=op.roundoff)
            nodes[index] = replace(node, op=thin)
    return Graph(tuple(nodes), graph.output)


def with_relus_in_place(graph: Graph, kept: Iterable[int] = ()) -> Graph:
    """Let each ReLU overwrite its operand, unless another node reads that or it is to be `kept`."""
    nodes, uses = list(graph.nodes), _uses(graph) + Counter(kept)
    for index in graph.ancestors([graph.output]):
        node = graph.nodes[index]
        if node.op != Relu() or (first := node.operands[0]) == INPUT or uses[first] > 1:
            continue
        # Other operators may return a view of their own operand.
        if isinstance(graph.nodes[first].op, Convolution | Dense | Add | Scale):
            nodes[index] = replace(node, op=ReluInPlace())
    return Graph(tuple(nodes), graph.output)


def pooling_first(graph: Graph) -> Graph:
    """Move each max pool before its ReLU. The two commute, and the pool leaves fewer values."""
    nodes, uses = list(graph.nodes), _uses(graph)
    for index in graph.ancestors([graph.output]):
        node = graph.nodes[index]
        if type(node.op) is MaxPool:
            first = node.operands[0]
            before = graph.nodes[first]
            if before.op == Relu() and uses[first] == 1:
                nodes[first] = replace(node, operands=before.operands)
                nodes[index] = replace(node, op=Relu())
    return Graph(tuple(nodes), graph.output)


@torch.inference_mode(False)  # The result is kept, and must serve gradients later.
def with_scales_folded(graph: Graph) -> Graph:
    """Merge each scaling of channels, such as a batch normalisation, into the layer before it.

    The output then rounds differently, and no longer follows a change to the weights.
    """
    nodes, uses = list(graph.nodes), _uses(graph)
    for index in graph.ancestors([graph.output])[1:]:
        node, before = nodes[index], nodes[nodes[index].operands[0]]
        scale, layer = node.op, before.op
        if type(scale) is not Scale or not isinstance(layer, Convolution | Dense):
            continue
        axis = 0 if isinstance(layer, Convolution) else len(node.shape) - 1
        is_only_reader = uses[node.operands[0]] == 1 and node.shape == before.shape
        if is_only_reader and (constants := per_channel(scale, node.shape, axis)):
            factors, offsets = constants
            weight = layer.weight * factors.view(-1, *[1] * (layer.weight.dim() - 1))
            bias = layer.bias * factors + offsets
            folded = replace(layer, weight=weight.to(layer.weight), bias=bias.to(layer.bias))
            nodes[index] = replace(node, op=folded, operands=before.operands)
    return Graph(tuple(nodes), graph.output)


@torch.inference_mode(False)  # The result is kept, and must serve gradients later.
def flattening_channels_last(graph: Graph) -> Graph:
    """Let a dense layer read a convolution's maps in the order in which they lie in memory.

    That saves a copy each way. The output then rounds differently, and no longer follows a change
    to the weights.
    """
    nodes, uses = list(graph.nodes), _uses(graph)
    for index in graph.ancestors([graph.output])[1:]:
        node, flat = nodes[index], nodes[nodes[index].operands[0]]
        flattens = type(flat.op) is Reshape and len(flat.shape) == 1 and flat.operands
        if type(node.op) is not Dense or not flattens:
            continue
        maps = nodes[flat.operands[0]].shape
        if uses[node.operands[0]] > 1 or len(maps) != 3 or flat.size == maps[0]:
            continue
        if any(isinstance(nodes[each].op, Convolution) for each in graph.ancestors(flat.operands)):
            weight = node.op.weight.reshape(-1, *maps).permute(0, 2, 3, 1).flatten(1)
            nodes[index] = replace(node, op=replace(node.op, weight=weight))
            nodes[node.operands[0]] = replace(flat, op=_FlattenChannelsLast())
    return Graph(tuple(nodes), graph.output)


def per_channel(scale: Scale, shape: Shape, axis: int) -> tuple[Tensor, Tensor] | None:
    """Return a scaling's factor and offset for each index of an axis, or None if they also vary
    along another."""
    channels = [size if index == axis else 1 for index, size in enumerate(shape)]
    varying = np.broadcast_shapes(scale.weight.shape, scale.bias.shape, channels)
    if not shape or math.prod(varying) != shape[axis]:
        return None
    return scale.weight.expand(varying).flatten(), scale.bias.expand(varying).flatten()


def _uses(graph: Graph) -> Counter[int]:
    """Count how often each node's result is read on the way to the output."""
    nodes = (graph.nodes[index] for index in graph.ancestors([graph.output]))
    return Counter([graph.output, *(operand for node in nodes for operand in node.operands)])


class ReluInPlace(Relu):
    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0].relu_()


@dataclass(frozen=True)
class _FlattenChannelsLast(Op):
    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0].permute(0, 2, 3, 1).flatten(1)


@dataclass(frozen=True, eq=False)
class _ThinConvolution(Convolution):
    def __call__(self, *operands: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().__call__(*operands)
        result: Tensor = _ByFolding.apply(operands[0], self)  # type: ignore[no-untyped-call]
        return result


class _ByFolding(torch.autograd.Function):
    """A convolution whose backward pass is one matrix product and a fold (col2im)."""

    @staticmethod
    def forward(context: Any, operand: Tensor, op: Convolution) -> Tensor:
        context.op, context.size = op, operand.shape[2:]
        return Convolution.__call__(op, operand)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        kernel, weight = context.op.kernel, context.op.weight.to(gradients[0].dtype)
        columns = weight.flatten(1).T @ gradients[0].flatten(2)
        gradient = functional.fold(
            columns, context.size, kernel.size, kernel.dilation, kernel.before, kernel.stride
        )
        return gradient, None
