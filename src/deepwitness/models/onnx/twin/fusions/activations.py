"""Recognising GELU, SiLU and their like where an exporter has written them out.

Every exporter orders the factors in its own way, so the nodes are not matched one by one. A group
of nodes that is a function of one tensor is run on a range of values, and compared with each known
activation. A quantised model rounds between those nodes, so there the group is kept to compute the
values. A *gate* is the nonlinear node of a group, such as the sigmoid in `x * sigmoid(x)`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.onnx.twin.fusions.matching import Matcher
from deepwitness.models.onnx.twin.graph import Graph, Node
from deepwitness.models.onnx.twin.operators.quantisation import ROUNDED_ACTIVATION
from deepwitness.models.onnx.twin.program import Run, Step
from deepwitness.models.onnx.twin.registry import OPERATORS

_GATES = {"Clip", "Erf", "HardSigmoid", "Sigmoid", "Softplus", "Tanh"}
_POINTWISE = {*_GATES, "Add", "Div", "Greater", "Mul", "Neg", "Pow", "Sub", "Where"}
_ACTIVATIONS: list[tuple[str, dict[str, Any]]] = [
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
    ("HardSwish", {}),
    ("Mish", {}),
    ("Softplus", {}),
    ("Swish", {}),
]
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear"}
_MOST_NODES = 36
"""A group has at most this many nodes, including those that quantise and dequantise."""
_TOLERANCE = 1e-4
"""The relative error that is allowed, which covers constants that were rounded to float16."""


def fuse_activation(matcher: Matcher, last: Node) -> list[Node] | None:
    """Return one node for the activation that ends in `last`, or None if there is none.

    The group grows backwards from `last`, a node at a time, until it is recognised.
    """
    if last.operator not in ("Mul", "Div", "Where"):
        return None
    group: list[Node] = []
    operands = {last.outputs[0]}
    numbers: dict[str, Tensor] = {}
    for _ in range(_MOST_NODES):
        latest = max(operands, key=lambda name: matcher.order.get(name, -1))
        node = matcher.made_by(latest, *_POINTWISE, *_CONVERSIONS)
        if node is None:
            return None
        group.insert(0, node)
        read = set(filter(None, _unrounded(node).inputs))
        numbers |= {name: n for name in read if (n := _number(matcher, name)) is not None}
        operands = operands - {latest} | (read - numbers.keys())
        if not operands:
            return None
        if len(operands) == 1 and any(member.operator in _GATES for member in group):
            (operand,) = operands
            if found := _recognise(list(map(_unrounded, group)), operand, numbers):
                return [_fused(group, operand, *found)]
    return None


def _fused(group: list[Node], operand: str, operator: str, attributes: dict[str, Any]) -> Node:
    """Return the node that replaces a group. One that rounds keeps the group as its body."""
    last, gate = group[-1], next(node for node in reversed(group) if node.operator in _GATES)
    if conversions := [node for node in group if node.operator in _CONVERSIONS]:
        if conversions[0].operator == "DequantizeLinear" and conversions[0].inputs[0] == operand:
            operand = conversions[0].outputs[0]
        exact = partial(OPERATORS[operator].function, **attributes)
        body = Graph(group, inputs=[], outputs=last.outputs, constants={})
        operator, attributes = ROUNDED_ACTIVATION, {"exact": exact, "rounded": body}
    return Node(operator, [operand], last.outputs, attributes, gate.name, last.opset)


def _unrounded(node: Node) -> Node:
    is_conversion = node.operator in _CONVERSIONS
    return Node("Identity", node.inputs[:1], node.outputs) if is_conversion else node


def _number(matcher: Matcher, name: str) -> Tensor | None:
    """Return a constant that has one value, also if it is stored quantised."""
    node = matcher.made_by(name, "DequantizeLinear")
    if node is None or any(matcher.number(each) is None for each in node.reads):
        return None if matcher.number(name) is None else matcher.constants[name]
    values: dict[str, Tensor] = {}
    Step(node, matcher.constants)(values, Run())
    return values[name]


def _recognise(
    nodes: list[Node], operand: str, constants: dict[str, Tensor]
) -> tuple[str, dict[str, Any]] | None:
    """Return the activation that these nodes compute from one operand, if there is one."""
    far = torch.tensor([20.0, 100.0, 1e4], dtype=torch.float32)
    arguments = torch.cat([torch.linspace(-8, 8, 257, dtype=torch.float32), far, -far])
    values = {operand: arguments}
    try:
        for node in nodes:
            Step(node, constants)(values, Run())
    except TwinError:
        return None
    computed = values[nodes[-1].outputs[0]].reshape(-1)

    def error(activation: tuple[str, dict[str, Any]]) -> float:
        expected = OPERATORS[activation[0]].function(arguments, **activation[1])
        return float(((computed - expected).abs() / (1 + arguments.abs())).max())

    best = min(_ACTIVATIONS, key=error)
    return best if error(best) <= _TOLERANCE else None
