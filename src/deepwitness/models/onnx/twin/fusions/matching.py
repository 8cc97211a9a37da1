"""Looking back from a node, to see what its operands were made by."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.graph import Graph, Node


class Matcher:
    """Looks up a graph's constants, and the node that makes each value."""

    def __init__(self, graph: Graph, constants: dict[str, Tensor]) -> None:
        self._graph = graph
        self.constants = constants
        self.producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self.order = {name: i for i, node in enumerate(graph.nodes) for name in node.outputs}
        """The position of the node that makes each value."""
        self._readers = Counter(name for node in graph.nodes for name in set(node.reads))
        self._readers.update(graph.outputs)

    def made_by(self, name: str, *operators: str) -> Node | None:
        """Return the node that makes a value, if it is one of these operators."""
        node = self.producers.get(name)
        return node if node and node.operator in operators else None

    def only_made_by(self, name: str, *operators: str) -> Node | None:
        """Return `made_by`, unless a second node reads the value, so that fusing saves nothing."""
        return self.made_by(name, *operators) if self._readers[name] == 1 else None

    def number(self, name: str) -> float | None:
        """Return a constant that has one value."""
        constant = self.constants.get(name)
        return float(constant) if constant is not None and constant.numel() == 1 else None

    def add_constant(self, name: str, value: Tensor | float) -> str:
        self._graph.constants[name] = torch.as_tensor(value)
        return name


def either_order(node: Node) -> Iterator[tuple[str, str]]:
    """Yield the two operands of a sum or a product in both orders."""
    first, second = node.inputs
    yield first, second
    yield second, first
