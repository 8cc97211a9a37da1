"""Recognising GELU, SiLU and their like where an exporter has written them out.

Every exporter orders the factors in its own way. So the nodes are not matched one by one. A group
that is a function of one tensor alone is run on a range of values, and compared with each of them.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.errors import TwinError
from deepwitness.models.onnx.twin.fusions.matching import Matcher
from deepwitness.models.onnx.twin.graph import Node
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
_MOST_NODES = 12
_TOLERANCE = 1e-4
"""The relative error that is allowed, which covers constants that were rounded to float16."""


def fuse_activation(matcher: Matcher, last: Node) -> list[Node] | None:
    if last.operator not in ("Mul", "Div", "Where"):
        return None
    group, operands = [], {last.outputs[0]}
    for _ in range(_MOST_NODES):
        latest = max(operands, key=lambda name: matcher.order.get(name, -1))
        node = matcher.made_by(latest, *_POINTWISE)
        if node is None:
            return None
        group.append(node)
        variables = {name for name in node.inputs if name and matcher.number(name) is None}
        operands = operands - {latest} | variables
        if not operands:
            return None
        if len(operands) == 1 and (gates := [n for n in group if n.operator in _GATES]):
            (operand,) = operands
            if found := _recognise(group[::-1], operand, matcher.constants):
                operator, attributes = found
                fused = Node(operator, [operand], last.outputs, attributes, gates[0].name)
                return [replace(fused, opset=last.opset)]
    return None


def _recognise(
    nodes: list[Node], operand: str, constants: dict[str, Tensor]
) -> tuple[str, dict[str, Any]] | None:
    """Return the activation that these nodes compute from one operand, if there is one."""
    far = torch.tensor([20.0, 100.0, 1e4], dtype=torch.float32)
    points = torch.cat([torch.linspace(-8, 8, 257, dtype=torch.float32), far, -far])
    values = {operand: points}
    try:
        for node in nodes:
            Step(node, constants)(values, Run())
    except TwinError:
        return None
    computed = values[nodes[-1].outputs[0]].reshape(-1)

    def error(activation: tuple[str, dict[str, Any]]) -> float:
        expected = OPERATORS[activation[0]].function(points, **activation[1])
        return float(((computed - expected).abs() / (1 + points.abs())).max())

    best = min(_ACTIVATIONS, key=error)
    return best if error(best) <= _TOLERANCE else None
