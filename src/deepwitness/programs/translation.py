"""Writing a small dense network as a Python function, with an `if` for each ReLU (NeuroSPF).

The function's variables are the inputs and the neurons. Between two ReLU layers the network is
affine, so its weights can be read off by running it on unit vectors.
"""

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
"""The limit on a network's inputs and neurons together."""


class _Writer:
    """Writes the function's body while the graph is walked.

    Each tensor has a row per variable, after a first row for the bias: row 0 is its value when
    every variable is 0, and row i when only variable i is 1.
    """

    def __init__(self, inputs: int) -> None:
        self.names = [f"x{i}" for i in range(inputs)]
        self.lines: list[str] = []
        self._layers = 0

    def step(self, op: Op, *operands: Tensor) -> Tensor:
        """Apply an affine operator, or write out a ReLU layer and return its new variables."""
        rows = len(self.names) + 1
        # An operand does not depend on later variables, so its rows for them repeat row 0.
        operands = tuple(
            torch.cat([value, value[:1].expand(rows - len(value), *value.shape[1:])])
            for value in operands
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
        for index, text in enumerate(sums):
            name = f"h{self._layers}_{index}"
            self.names.append(name)
            self.lines += [f"{name} = {text}", f"if {name} <= 0.0:"]
            self.lines.append(f"    {name} *= {op.slope:.9g}" if op.slope else f"    {name} = 0.0")
        return _variables(rows, operands[0].shape[1:])

    def sums(self, value: Tensor) -> list[str]:
        """Return each element of the tensor as the source of a weighted sum of the variables."""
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
    """Return the source of a module with the function, and the number of neurons."""
    shape = graph.nodes[INPUT].shape
    inputs = math.prod(shape)
    neurons = sum(graph.nodes[layer].size for layer in graph.hidden_activations)
    if inputs + neurons > MOST_VARIABLES:
        raise InputError(
            f"the model has {inputs + neurons:,} inputs and neurons, and the limit is "
            f"{MOST_VARIABLES}.\n"
            "Use `deepwitness test` on the model itself."
        )
    writer = _Writer(inputs)
    values = graph.walk(_variables(1, shape), writer.step, [graph.output])
    scores = writer.sums(values[graph.output])
    parameters = ", ".join(f"{name}: float" for name in writer.names[:inputs])
    body = [*writer.lines, "return (", *(f"    {score}," for score in scores), ")"]
    head = [f'"""{title}"""', "", "", f"def {FUNCTION}({parameters}) -> tuple[float, ...]:"]
    return "\n".join([*head, *(f"    {line}" for line in body)]) + "\n", len(writer.names) - inputs


def _variables(earlier_rows: int, shape: Sequence[int]) -> Tensor:
    """Return a tensor whose elements are new variables."""
    size = math.prod(shape)
    return torch.cat([torch.zeros(earlier_rows, size), torch.eye(size)]).double().view(-1, *shape)


def _number(value: float) -> str:
    return repr(float(f"{value:.9g}"))
