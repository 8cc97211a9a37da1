"""The weights from a flat network's inputs to its units, applied by the graph's own operators.

Written out, these weights are a dense matrix, which a convolutional network makes far slower than
its convolutions are. This map works in float32, so it may guide choices but never proves anything.
A *unit* is an activation that is not linear in the region.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.core.arrays import Shape
from deepwitness.core.budget import round_size
from deepwitness.graph.ops.base import Op
from deepwitness.graph.ops.linear import Weighted

KEPT_RECORDS = 2
"""PyTorch's record of the map is kept for this many batch sizes."""


@dataclass(frozen=True)
class Gate:
    """An activation, which passes on its linear part, and shows its units' pre-activations."""

    slopes: Tensor
    units: Tensor


@dataclass(frozen=True)
class InputMap:
    shape: Shape
    free: Tensor
    """The flat indices of the inputs that can change, and `scales` the length of their units."""
    scales: Tensor
    steps: dict[int, tuple[Op | Gate, tuple[int, ...]]]
    """Each node of the graph with its operands, in execution order. Node 0 is the input."""
    cost: float
    """The multiply-adds for one row."""
    _records: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return what inputs of the shape (..., inputs) add to the pre-activation of each unit."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        return self._run(_rounded_up(rows))[: len(rows)].view(*inputs.shape[:-1], -1)

    def transposed(self, weights: Tensor) -> Tensor:
        """Return the weights on the inputs, for those on the pre-activations."""
        rows = _rounded_up(weights.flatten(0, -2))
        if len(rows) not in self._records:
            if len(self._records) == KEPT_RECORDS:
                del self._records[next(iter(self._records))]
            with torch.enable_grad():
                inputs = rows.new_zeros(len(rows), len(self.free)).requires_grad_()
                self._records[len(rows)] = self._run(inputs), inputs
        results, inputs = self._records[len(rows)]
        with torch.enable_grad():
            (slope,) = torch.autograd.grad((results * rows).sum(), inputs, retain_graph=True)
        return slope[: weights.shape[:-1].numel()].view(*weights.shape[:-1], -1)

    def _run(self, inputs: Tensor) -> Tensor:
        points, size = inputs * self.scales, torch.Size(self.shape).numel()
        if len(self.free) < size:
            points = points.new_zeros(len(points), size).index_copy(1, self.free, points)
        values, pre_activations = {0: points.view(-1, *self.shape)}, []
        for node, (op, indices) in self.steps.items():
            operands = [values[index] for index in indices]
            if isinstance(op, Gate):
                units = op.units.expand(len(inputs), -1)
                pre_activations.append(operands[0].flatten(1).gather(1, units))
                values[node] = operands[0] * op.slopes
            elif isinstance(op, Weighted):
                weight, bias = op.weight.float(), torch.zeros_like(op.bias, dtype=torch.float32)
                values[node] = op.apply(operands[0], weight, bias)
            else:
                values[node] = op(*operands)
        return torch.cat(pre_activations, 1)


def _rounded_up(rows: Tensor) -> Tensor:
    return functional.pad(rows, (0, 0, 0, round_size(len(rows)) - len(rows)))
