"""Rewrites a graph to run faster, for callers that need only its output and its gradient."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.graph.network import INPUT, Graph
from deepwitness.graph.ops.activations import Relu
from deepwitness.graph.ops.joining import Add
from deepwitness.graph.ops.linear import Convolution, Dense
from deepwitness.graph.ops.pooling import MaxPool

THIN = 2
"""PyTorch's own gradient of a convolution is slow for up to this many input channels."""


def quickened(graph: Graph) -> Graph:
    """Return a graph with the same output and gradient, whose hidden values may differ."""
    graph = pooling_first(graph)
    nodes, uses = list(graph.nodes), _uses(graph)
    for index, node in enumerate(graph.nodes):
        op, first = node.op, node.operands[0] if node.operands else INPUT
        before = graph.nodes[first]
        if type(op) is Convolution and op.groups == 1 and op.weight.shape[1] <= THIN:
            if op.kernel.before == op.kernel.after:
                thin = _ThinConvolution(op.weight, op.bias, op.kernel, roundoff=op.roundoff)
                nodes[index] = replace(node, op=thin)
        elif first == INPUT or uses[first] > 1:
            continue  # The operand is still needed, so it must not be overwritten.
        elif op == Relu() and isinstance(before.op, Convolution | Dense | Add):
            nodes[index] = replace(node, op=_ReluInPlace())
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


def _uses(graph: Graph) -> Counter[int]:
    """Count how often each node's result is read."""
    return Counter([graph.output, *(operand for node in graph.nodes for operand in node.operands)])


class _ReluInPlace(Relu):
    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0].relu_()


@dataclass(frozen=True, eq=False)
class _ThinConvolution(Convolution):
    def __call__(self, *operands: Tensor) -> Tensor:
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
