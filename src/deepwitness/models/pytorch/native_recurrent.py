"""Computes PyTorch's fused recurrent functions, which hide their gates, with unrolled cells.

The argument `unroll` runs one cell over a sequence, so the caller sees each cell's gates.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deepwitness.core.precision import cudnn_switch
from deepwitness.graph.ops.activations import Relu
from deepwitness.graph.ops.curves import TANH
from deepwitness.models.pytorch.calls import bare_name
from deepwitness.models.pytorch.recurrent import Cell, State

Unroll = Callable[[Tensor, Cell, State], tuple[Tensor, State, Tensor]]

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
NAMES = {*_KINDS, *(f"{kind}_cell" for kind in _KINDS)}


class WithGradients(TorchFunctionMode):
    """Keeps the fused functions from cuDNN, which refuses their backward pass in eval mode."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if bare_name(func) not in _KINDS or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        with cudnn_switch("enabled", False):
            return func(*args, **kwargs or {})


def run(name: str, unroll: Unroll, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Compute the PyTorch function of this name. Return None for packed, unequal sequences."""
    if name.endswith("_cell"):
        return _one_step(name, unroll, *args, **kwargs)
    if not (isinstance(args[1], Tensor) and args[1].dtype == torch.int64):
        return _layers(name, unroll, *args, **kwargs)
    # A packed sequence has the number of inputs at each step as its second argument.
    packed, batch_sizes, *rest = args
    if (batch_sizes != batch_sizes[0]).any():
        return None
    outputs, *state = _layers(name, unroll, packed.unflatten(0, (len(batch_sizes), -1)), *rest)
    return outputs.flatten(0, 1), *state


def _cell(name: str, *weights: Any) -> Cell:
    return Cell(name.split("_")[0], *weights, squash=Relu() if "relu" in name else TANH)  # type: ignore[misc]


def _one_step(
    name: str,
    unroll: Unroll,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    """Compute `torch.lstm_cell` or one of its siblings, whose arguments follow `unroll`."""
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    _, state, _ = unroll(input[:, None], _cell(name, w_ih, w_hh, b_ih, b_hh), state)
    return state if len(state) > 1 else state[0]


def _layers(
    name: str,
    unroll: Unroll,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
) -> tuple[Tensor, ...]:
    """Compute `torch.lstm` or one of its siblings, whose arguments follow `unroll`."""
    first_states = [hx] if isinstance(hx, Tensor) else list(hx)
    directions = 2 if bidirectional else 1
    per_cell = len(params) // (num_layers * directions)
    sequence = input if batch_first else input.transpose(0, 1)
    last_states = []
    for layer in range(num_layers):
        outputs = []
        for backward in range(directions):
            index = layer * directions + backward
            weights: list[Tensor | None] = [*params[index * per_cell : (index + 1) * per_cell]]
            if not has_biases:  # A projection may follow, and must keep its position.
                weights[2:2] = None, None
            ordered = sequence.flip(1) if backward else sequence
            start = tuple(states[index] for states in first_states)
            hidden, state, _ = unroll(ordered, _cell(name, *weights), start)
            outputs.append(hidden.flip(1) if backward else hidden)
            last_states.append(state)
        sequence = torch.cat(outputs, 2)
    final_states = (torch.stack(states) for states in zip(*last_states, strict=True))
    return sequence if batch_first else sequence.transpose(0, 1), *final_states
