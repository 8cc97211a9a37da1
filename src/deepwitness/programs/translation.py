"""A small dense network as a Python function, with an `if` for each ReLU (after NeuroSPF)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from deepwitness.core.errors import InputError
from deepwitness.graph.network import INPUT, Graph
from deepwitness.graph.ops.activations import Relu
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.joining import Add, Concatenate
from deepwitness.graph.ops.linear import Dense, Scale
from deepwitness.graph.ops.shaping import Move

FUNCTION = "network"
MOST_VARIABLES = 500
"""Inputs and neurons."""


class _Writer:
    """A value's first row is where every variable is 0, and each further one where one is 1."""

    def __init__(self, inputs: int) -> None:
        self.names, self.lines, self._layers = [f"x{i}" for i in range(inputs)], list[str](), 0

    def step(self, op: Op, *operands: Tensor) -> Tensor:
        rows = len(self.names) + 1
        operands = tuple(
            torch.cat([own, own[:1].expand(rows - len(own), *own.shape[1:])]) for own in operands
        )
        if isinstance(op, Dense | Scale | Move | Add | Concatenate):
            return op(*operands)
        if type(op) is not Relu:
            name = getattr(op, "name", type(op).__name__.lower())
            raise InputError(
                f"the model has the operator {name}.\n"
                "Only dense layers and ReLUs can be written out."
            )
        self._layers += 1
        sums = self.sums(operands[0])
        for place, text in enumerate(sums):
            self.names.append(name := f"h{self._layers}_{place}")
            self.lines += [f"{name} = {text}", f"if {name} <= 0.0:"]
            self.lines.append(f"    {name} *= {op.slope:.9g}" if op.slope else f"    {name} = 0.0")
        return _variables(rows, operands[0].shape[1:])

    def sums(self, value: Tensor) -> list[str]:
        flat, texts = value.flatten(1), []
        for bias, weights in zip(flat[0].tolist(), (flat[1:] - flat[0]).T.tolist(), strict=True):
            terms = (
                f" + {_number(w)} * {name}"
                for w, name in zip(weights, self.names, strict=False)
                if w
            )
            texts.append((_number(bias) + "".join(terms)).replace("+ -", "- "))
        return texts


def as_source(graph: Graph, title: str) -> tuple[str, int]:
    """And the number of neurons."""
    shape = graph.nodes[INPUT].shape
    inputs, neurons = (
        math.prod(shape),
        sum(graph.nodes[own].size for own in graph.hidden_activations),
    )
    if inputs + neurons > MOST_VARIABLES:
        raise InputError(
            f"the model has {inputs + neurons:,} inputs and neurons, and the limit is "
            f"{MOST_VARIABLES}.\n"
            "Use `deepwitness test` on the model itself."
        )
    writer = _Writer(inputs)
    scores = writer.sums(
        graph.walk(_variables(1, shape), writer.step, [graph.output])[graph.output]
    )
    parameters = ", ".join(f"{name}: float" for name in writer.names[:inputs])
    body = [*writer.lines, "return (", *(f"    {own}," for own in scores), ")"]
    head = [f'"""{title}"""', "", "", f"def {FUNCTION}({parameters}) -> tuple[float, ...]:"]
    return "\n".join([*head, *(f"    {line}" for line in body)]) + "\n", len(writer.names) - inputs


def _variables(earlier_rows: int, shape: Sequence[int]) -> Tensor:
    size = math.prod(shape)
    return torch.cat([torch.zeros(earlier_rows, size), torch.eye(size)]).double().view(-1, *shape)


def _number(value: float) -> str:
    return repr(float(f"{value:.9g}"))
