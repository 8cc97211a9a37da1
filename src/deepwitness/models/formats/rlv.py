"""Reading Planet's `.rlv` (Ehlers, 2017): a network given node by node, and a property.

Nodes of the same depth and kind are grouped into a layer, which may read any earlier layers.
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from deepwitness.core import limits
from deepwitness.core.errors import InputError
from deepwitness.models.formats.model_file import Line, read_lines, reading
from deepwitness.models.formats.stored_network import StoredNetwork


@dataclass(eq=False)
class _Node:
    """One node of the file: a weighted sum, or the maximum, of the nodes that it `reads`."""

    kind: str
    reads: list["_Node"] = field(default_factory=list, repr=False)
    weights: list[float] = field(default_factory=list)
    bias: float = 0.0
    depth: int = 0
    layer: int = 0
    position: int = 0
    """The node's index within its layer."""


class _Concatenation:
    """Lays the layers that hold some nodes side by side, as the columns of one matrix."""

    def __init__(self, nodes: list[_Node], layers: list[list[_Node]]) -> None:
        self.starts: dict[int, int] = {}
        self.width = 0
        # A layer of constants reads the inputs, with weights of zero, to get its batch axis.
        for layer in sorted({node.layer for node in nodes}) or [0]:
            self.starts[layer] = self.width
            self.width += len(layers[layer])

    def columns(self, nodes: list[_Node]) -> list[int]:
        return [self.starts[node.layer] + node.position for node in nodes]

    def join(self, values: list[Tensor]) -> Tensor:
        tensors = [values[layer] for layer in self.starts]
        return torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0]


class _Affine(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, nodes: list[_Node], sources: _Concatenation) -> None:
        super().__init__()
        weight = torch.zeros(len(nodes), sources.width, dtype=torch.float64)
        for row, node in zip(weight, nodes, strict=True):
            columns = torch.tensor(sources.columns(node.reads), dtype=torch.int64)
            row.index_add_(0, columns, row.new_tensor(node.weights))
        self.register_buffer("weight", weight)
        self.register_buffer("bias", weight.new_tensor([node.bias for node in nodes]))
        self.relu = nodes[0].kind == "ReLU"

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = functional.linear(inputs, self.weight, self.bias)
        return functional.relu(outputs) if self.relu else outputs


class _Pool(nn.Module):
    index: Tensor

    def __init__(self, nodes: list[_Node], sources: _Concatenation) -> None:
        super().__init__()
        self.register_buffer("index", torch.tensor([sources.columns(n.reads) for n in nodes]))

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.max_pool1d(inputs[:, self.index], self.index.shape[1]).flatten(1)


class Rlv(nn.Module):
    """Runs the layers of an `.rlv` network, and returns its outputs in the file's order."""

    order: Tensor | None

    def __init__(self, path: Path, layers: list[list[_Node]], outputs: list[_Node]) -> None:
        super().__init__()
        self.sources: list[_Concatenation] = []
        self.layers = nn.ModuleList()
        weights = 0
        for nodes in layers[1:]:
            sources = _Concatenation([read for node in nodes for read in node.reads], layers)
            pools = nodes[0].kind == "MaxPool"
            # The file's terms are sparse, and the matrices here are dense.
            weights += 0 if pools else len(nodes) * sources.width
            limits.check_values(path, weights)
            self.sources.append(sources)
            self.layers.append((_Pool if pools else _Affine)(nodes, sources))
        self.outputs = _Concatenation(outputs, layers)
        order = self.outputs.columns(outputs)
        in_order = order == list(range(self.outputs.width))
        self.register_buffer("order", None if in_order else torch.tensor(order))

    def forward(self, inputs: Tensor) -> Tensor:
        values = [inputs]
        for layer, sources in zip(self.layers, self.sources, strict=True):
            values.append(layer(sources.join(values)))
        outputs = self.outputs.join(values)
        return outputs if self.order is None else outputs[:, self.order]


def read_rlv(path: Path) -> StoredNetwork:
    """Read the network without its property. Its outputs are the nodes that no node reads."""
    with reading(path):
        nodes, _ = _parse(read_lines(path, comment="#"))
        outputs = _outputs(nodes)
        if not outputs or all(node.kind != "Input" for node in nodes):
            raise InputError(
                f"{path} holds no network: that takes an Input, and a node computed from it.\n"
                "Save or copy it again."
            )
        layers = _group(nodes)
        limits.check_nodes(path, len(layers))
        return StoredNetwork(Rlv(path, layers, outputs).eval(), (len(layers[0]),))


def read_asserts(path: Path) -> tuple[int, list[tuple[Line, str, float, list[tuple[str, float]]]]]:
    """Return the number of inputs, and each assertion's line, relation, constant and terms.

    A term is a variable, such as `X_0` or `Y_1`, and its weight.
    """
    with reading(path):
        nodes, asserts = _parse(read_lines(path, comment="#"))
    inputs = [node for node in nodes if node.kind == "Input"]
    names = {node: f"X_{index}" for index, node in enumerate(inputs)}
    names |= {node: f"Y_{index}" for index, node in enumerate(_outputs(nodes))}
    assertions = []
    for line, node in asserts:
        if not names.keys() >= set(node.reads):
            raise line.error(
                "Assert names a hidden node, and only inputs and outputs can be verified",
                "Copy it to an output with a Linear line, and name that.",
            )
        terms = list(zip([names[read] for read in node.reads], node.weights, strict=True))
        assertions.append((line, line.text.split()[1], node.bias, terms))
    return len(inputs), assertions


def _outputs(nodes: list[_Node]) -> list[_Node]:
    read = {source for node in nodes for source in node.reads}
    return [node for node in nodes if node not in read and node.kind != "Input"]


def _parse(lines: list[Line]) -> tuple[list[_Node], list[tuple[Line, _Node]]]:
    """Return the nodes in file order, and each assertion with its weighted sum."""
    nodes: dict[str, _Node] = {}
    asserts = []
    for line in lines:
        kind, *words = line.text.split()
        if kind == "Assert":
            if len(words) < 4 or words[0] not in ("<=", ">=", "=="):
                raise line.error("Assert takes <=, >= or ==, a constant, and weighted nodes")
            asserts.append((line, _sum(line, kind, words[1:], nodes)))
        elif kind not in ("Input", "Linear", "ReLU", "MaxPool"):
            raise line.error(f"{kind[:40]!r} is not Input, Linear, ReLU, MaxPool or Assert")
        elif not words:
            raise line.error(f"{kind} lacks a name")
        elif words[0] in nodes:
            raise line.error(f"there is already a node named {words[0][:40]!r}")
        else:
            nodes[words[0]] = _node(line, kind, words[1:], nodes)
    return list(nodes.values()), asserts


def _node(line: Line, kind: str, words: list[str], nodes: dict[str, _Node]) -> _Node:
    if kind == "Input":
        if words:
            raise line.error("Input takes only a name")
        return _Node(kind)
    if kind == "MaxPool" and not words:
        raise line.error("MaxPool takes a name and at least one node")
    if kind == "MaxPool":
        node = _Node(kind, _find(line, words, nodes))
    else:
        node = _sum(line, kind, words, nodes)
    node.depth = 1 + max((read.depth for read in node.reads), default=0)
    return node


def _sum(line: Line, kind: str, words: list[str], nodes: dict[str, _Node]) -> _Node:
    if len(words) % 2 == 0:
        raise line.error(f"{kind} needs a constant, and then pairs of a weight and a node")
    weights = [line.value(word) for word in words[1::2]]
    return _Node(kind, _find(line, words[2::2], nodes), weights, line.value(words[0]))


def _find(line: Line, names: list[str], nodes: dict[str, _Node]) -> list[_Node]:
    for name in names:
        if name not in nodes:
            raise line.error(f"no earlier line defines a node named {name[:40]!r}")
    return [nodes[name] for name in names]


def _group(nodes: list[_Node]) -> list[list[_Node]]:
    """Group the nodes into layers, the inputs first, and set each node's layer and position."""
    groups: dict[tuple[int, str, int], list[_Node]] = {}
    for node in sorted(nodes, key=lambda node: node.depth):
        window = len(node.reads) if node.kind == "MaxPool" else 0
        groups.setdefault((node.depth, node.kind, window), []).append(node)
    for layer, members in enumerate(groups.values()):
        for position, node in enumerate(members):
            node.layer, node.position = layer, position
    return list(groups.values())
