"""Translates recurrent layers, and the wrappers that run a layer along the time axis.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, declares its weights, and returns
its forward function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deepwitness.core import limits
from deepwitness.models.keras.activations import pointwise
from deepwitness.models.keras.errors import UnsupportedError
from deepwitness.models.keras.layer import Forward, Layer
from deepwitness.models.keras.spec import LayerSpec, Translator
from deepwitness.models.keras.windows import check_rank
from deepwitness.models.pytorch.nested import leaves
from deepwitness.models.pytorch.recurrent import Cell, unroll

_GATE_ORDER = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2), "rnn": (0,)}
"""The position in Keras's weights of each gate, in PyTorch's order. Only the GRU's differs."""
_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda forward, backward: torch.cat([forward, backward], -1),
    "sum": lambda forward, backward: forward + backward,
    "ave": lambda forward, backward: (forward + backward) / 2,
    "mul": lambda forward, backward: forward * backward,
}


def _cell_factory(name: str, spec: LayerSpec) -> Callable[[Layer], Cell]:
    """Declare the weights, and return a function that makes the cell from the current buffers."""
    order = _GATE_ORDER[name]
    units = spec["units"]
    width = len(order) * units
    reset_after = name == "gru" and bool(spec.get("reset_after", False))
    squash = pointwise(spec, "activation", "tanh")
    gate = squash if name == "rnn" else pointwise(spec, "recurrent_activation", "sigmoid")

    def reorder(weight: Tensor) -> Tensor:
        gates = weight.chunk(len(order), -1)
        return torch.cat([gates[index] for index in order], -1)

    declare = partial(spec.declare_weight, folder="cell/")
    declare("kernel", (None, width), lambda w: reorder(w).T)
    declare("recurrent_kernel", (units, width), lambda w: reorder(w).T)
    if spec.get("use_bias", True):
        declare("bias", (2, width) if reset_after else (width,), reorder)

    def make_cell(layer: Layer) -> Cell:
        bias, state_bias = layer.optional_weight("bias"), None
        if bias is not None and reset_after:
            bias, state_bias = bias[0], bias[1]
        kernels = layer.get_weight("kernel"), layer.get_weight("recurrent_kernel")
        return Cell(name, *kernels, bias, state_bias, None, gate, squash, reset_after)

    return make_cell


def _recurrent(name: str, spec: LayerSpec) -> Forward:
    make_cell = _cell_factory(name, spec)
    units = spec["units"]
    go_backwards = spec.get("go_backwards")
    return_sequences = spec.get("return_sequences")
    return_state = spec.get("return_state")
    state_count = 2 if name == "lstm" else 1
    spec.ignore("dropout", "recurrent_dropout", "unroll", "implementation", "use_cudnn")
    spec.ignore("unit_forget_bias", "zero_output_for_mask")

    def run(layer: Layer, inputs: Any, initial_state: Any = ()) -> Tensor | list[Tensor]:
        # Keras 2 stores the initial state among the inputs.
        x, *state = leaves([inputs, initial_state])
        check_rank(x, 1)
        limits.check_nodes(f"layer {layer.title!r}, unrolled,", x.shape[1])
        layer.check_size([x.shape[1], len(_GATE_ORDER[name]), units])
        if not state:
            state = [torch.zeros(x.shape[0], units, dtype=x.dtype, device=x.device)] * state_count
        if [tensor.shape[1:] for tensor in state] != [(units,)] * state_count:
            raise ValueError("its initial state does not fit it")
        sequence = x.flip(1) if go_backwards else x
        outputs, last_state, _ = unroll(sequence, make_cell(layer), tuple(state))
        output = outputs if return_sequences else last_state[0]
        return [output, *last_state] if return_state else output

    return run


def _bidirectional(spec: LayerSpec) -> Forward:
    def direction(entry: dict[str, Any], name: str, **changes: Any) -> LayerSpec:
        return spec.nested(entry | {"name": name, "config": entry["config"] | changes})

    entry = spec["layer"]
    forward = direction(entry, "forward_layer")
    if spec.get("backward_layer"):
        backward = direction(spec["backward_layer"], "backward_layer")
    else:
        backward = direction(entry, "backward_layer", go_backwards=not forward.get("go_backwards"))
    forward_name = spec.add_sublayer(forward, "forward_layer/")
    backward_name = spec.add_sublayer(backward, "backward_layer/")
    return_sequences = forward.get("return_sequences")
    merge = None if spec["merge_mode"] is None else _MERGES[spec.choice("merge_mode", *_MERGES)]

    def run(layer: Layer, inputs: Any, initial_state: Any = ()) -> Tensor | list[Tensor]:
        x, *state = leaves([inputs, initial_state])
        half = len(state) // 2
        forward_output, *forward_state = leaves(layer.sublayer(forward_name)(x, state[:half]))
        backward_output, *backward_state = leaves(layer.sublayer(backward_name)(x, state[half:]))
        both = [forward_output, backward_output.flip(1) if return_sequences else backward_output]
        merged = [merge(*both)] if merge else both
        outputs = [*merged, *forward_state, *backward_state]
        return outputs if len(outputs) > 1 else merged[0]

    return run


def _time_distributed(spec: LayerSpec) -> Forward:
    name = spec.add_sublayer(spec.nested(spec["layer"]), "layer/")
    spec.layer.call_count += spec.layer.sublayer(name).call_count

    def run(layer: Layer, x: Tensor) -> Any:
        inner = layer.sublayer(name)
        if inner.kind == "Dense":
            return inner(x)
        # Folding time into the batch would be quicker, but each step would count as an input.
        limits.check_nodes(f"layer {layer.title!r}, unrolled,", x.shape[1] * inner.call_count)
        first = inner(x[:, 0])
        if not isinstance(first, Tensor):
            raise UnsupportedError("TimeDistributed around a layer with several outputs")
        layer.check_size([x.shape[1], *first.shape[1:]])
        return torch.stack([first, *(inner(x[:, step]) for step in range(1, x.shape[1]))], 1)

    return run


LAYERS: dict[str, Translator] = {
    "Bidirectional": _bidirectional,
    "GRU": partial(_recurrent, "gru"),
    "LSTM": partial(_recurrent, "lstm"),
    "SimpleRNN": partial(_recurrent, "rnn"),
    "TimeDistributed": _time_distributed,
}
