"""The *rows* that a prover bounds: affine functions of a graph's flat inputs and outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class OutputRows:
    """Some rows for each of a batch of boxes. Their weights are made only when they are needed."""

    functions: Sequence[Callable[[Tensor, Tensor], Tensor]]
    """For each box, the function that computes all its rows along the last axis."""
    chosen: Tensor
    """The indices of the rows that count, on the device of the boxes."""

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, chosen=self.chosen[rows])

    def mixed(self) -> "OutputRows":
        """Return one row that reads all that these read, unless their weights happen to cancel."""
        chosen = self.chosen
        mixture = torch.arange(2, len(self) + 2, device=chosen.device).double().sqrt()[:, None]
        functions = [lambda x, y, f=f: f(x, y)[..., chosen] @ mixture for f in self.functions]
        return OutputRows(functions, chosen.new_zeros(1))

    def matrices(self, inputs: int, outputs: int) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return the weights on the inputs, if there are any, those on the outputs, and the
        constants. The first two axes of each are (boxes, rows)."""
        zeros = self.chosen.new_zeros(1, 1, 1, dtype=torch.float64)
        with torch.enable_grad():
            x, y = (
                zeros.expand(len(self.functions), len(self), size).requires_grad_()
                for size in (inputs, outputs)
            )
            values = [f(a, b) for f, a, b in zip(self.functions, x, y, strict=True)]
            bias = torch.stack([rows.gather(1, self.chosen[:, None])[:, 0] for rows in values])
            on_inputs, on_outputs = torch.autograd.grad(bias.sum(), [x, y], allow_unused=True)
        return on_inputs, 0 * y.detach() if on_outputs is None else on_outputs, bias.detach()
