"""An ONNX graph in plain Python objects, which are easier to rewrite than protocol buffers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Node:
    operator: str
    """The operator's name, after its domain unless that is the standard one."""
    inputs: list[str]
    """The names of its operands. An empty name stands for one that is left out."""
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    """Its attributes by their names in snake case, as Python values, tensors and graphs."""
    name: str = ""
    """The name of the node in the file that this one comes from."""
    opset: int = 0

    @property
    def bodies(self) -> dict[str, "Graph"]:
        """Return the graphs among its attributes, such as the branches of an `If`."""
        return {key: value for key, value in self.attributes.items() if isinstance(value, Graph)}

    @property
    def reads(self) -> list[str]:
        """Return the names of all that it reads, as operands or from inside its bodies."""
        captured = [name for body in self.bodies.values() for name in body.captured]
        return [*filter(None, self.inputs), *captured]


@dataclass
class Graph:
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Tensor]

    @property
    def captured(self) -> list[str]:
        """Return the names that it reads from the graphs around it."""
        defined = {*self.inputs, *self.constants}
        defined.update(name for node in self.nodes for name in node.outputs)
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in defined]

    def all_nodes(self) -> Iterable[Node]:
        """Yield its nodes, and those of the bodies inside it."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def prune(self) -> None:
        """Remove the nodes and constants that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: value for name, value in self.constants.items() if name in needed}
