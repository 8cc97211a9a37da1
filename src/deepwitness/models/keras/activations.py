"""Translates Keras's activation functions, and the layers that only apply one.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, and returns its forward function.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.graph.ops import curves
from deepwitness.graph.ops.activations import Activation, Clip, Prelu, Relu
from deepwitness.models.keras.layer import Forward, Layer, feature_axis
from deepwitness.models.keras.spec import LayerSpec, Translator, is_built_in
from deepwitness.models.pytorch.activations import activate

Function = Callable[[Tensor], Tensor]

LINEAR = curves.Curve(lambda x: x, "linear")
_COMMON: dict[str, Activation] = {
    "elu": curves.elu(),
    "exponential": curves.Curve(torch.exp, "exp"),
    "gelu": curves.gelu(),
    "leaky_relu": Relu(0.2),
    "linear": LINEAR,
    "mish": curves.MISH,
    "relu": Relu(),
    "relu6": Clip(0.0, 6.0),
    "selu": curves.SELU,
    "sigmoid": curves.SIGMOID,
    "silu": curves.SILU,
    "softplus": curves.softplus(),
    "softsign": curves.SOFTSIGN,
    "swish": curves.SILU,
    "tanh": curves.TANH,
}
ACTIVATIONS_BY_VERSION: dict[int, dict[str, Activation]] = {
    2: _COMMON | {"hard_sigmoid": curves.hard_sigmoid(0.2)},
    3: _COMMON
    | {
        "celu": curves.celu(),
        "hard_sigmoid": curves.hard_sigmoid(1 / 6),
        "hard_silu": curves.HARD_SWISH,
        "hard_swish": curves.HARD_SWISH,
        "hard_tanh": Clip(-1.0, 1.0),
        "log_sigmoid": curves.Curve(functional.logsigmoid, "logsigmoid"),
    },
}
"""The activations by name, for each major version of Keras. The slope of `hard_sigmoid` differs."""


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.softmax(x, feature_axis(axis, x.dim()))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return torch.log_softmax(x, feature_axis(axis, x.dim()))


def activation(spec: LayerSpec) -> Function:
    """Return the function that a layer's `activation` option names."""
    name = spec.get("activation", "linear")
    if name in ("softmax", "softmax_v2"):
        return softmax
    if name in ("log_softmax", "log_softmax_v2"):
        return log_softmax
    op = pointwise(spec, "activation", "linear")
    return LINEAR.function if op is LINEAR else partial(activate, op=op)


def pointwise(spec: LayerSpec, key: str, default: str) -> Activation:
    """Return the elementwise activation that an option names, or holds as a layer."""
    value = spec.get(key, default)
    by_name = ACTIVATIONS_BY_VERSION[spec.translation.version]
    if isinstance(value, str) and value in by_name:
        return by_name[value]
    if not isinstance(value, dict):
        spec.refuse(f"the {key} {value!r:.40}")
    elif value["class_name"] in _POINTWISE and is_built_in(value, spec.translation.version):
        nested = spec.nested(value)
        op = _POINTWISE[nested.kind](nested)
        nested.ignore("dtype")
        nested.refuse_unread()
        return op
    else:
        name = value["config"] if isinstance(value["config"], str) else value["class_name"]
        spec.refuse(f"the custom {key} {name!r:.40}")
    return LINEAR  # A placeholder: `refuse` only records the feature, and the error comes later.


def _relu(spec: LayerSpec) -> Activation:
    """Return the simplest activation that equals a `ReLU` layer with these options."""
    slope, threshold = float(spec.get("negative_slope", 0)), float(spec.get("threshold", 0))
    max_value = None if spec.get("max_value") is None else float(spec["max_value"])
    if not threshold and max_value is None:
        return Relu(slope)
    if not threshold and not slope and max_value is not None:
        return Clip(0.0, max_value)

    def function(x: Tensor) -> Tensor:
        above = functional.threshold(x, threshold, 0.0)
        capped = above if max_value is None else above.clamp(0, max_value)
        return capped - slope * (threshold - x).relu()

    op = curves.curve(function, "threshold", min(slope, threshold) >= 0)
    return replace(op, constants=abs(slope * threshold))


def _prelu(spec: LayerSpec) -> Forward:
    shared = spec.get("shared_axes", [])
    spec.declare_weight("alpha", None)

    def run(layer: Layer, x: Tensor) -> Tensor:
        layer.checked_weight("alpha", (1 if i in shared else x.shape[i] for i in range(1, x.dim())))
        return activate(x, Prelu(slopes=layer.get_weight("alpha")))

    return run


def _softmax(spec: LayerSpec) -> Forward:
    axes = spec["axis"]
    axis, *other_axes = axes if isinstance(axes, list) else [axes]
    if other_axes:
        spec.refuse("Softmax over several axes")
    return lambda layer, x: softmax(x, axis)


def _activation(spec: LayerSpec) -> Forward:
    function = activation(spec)
    return lambda layer, x: function(x)


def _pointwise_layer(spec: LayerSpec) -> Forward:
    op = _POINTWISE[spec.kind](spec)
    return lambda layer, x: activate(x, op)


_POINTWISE: dict[str, Callable[[LayerSpec], Activation]] = {
    "ELU": lambda spec: curves.elu(float(spec["alpha"])),
    "LeakyReLU": lambda spec: Relu(float(spec.get("negative_slope", spec.get("alpha")))),
    "ReLU": _relu,
}
LAYERS: dict[str, Translator] = {
    "Activation": _activation,
    "PReLU": _prelu,
    "Softmax": _softmax,
    **dict.fromkeys(_POINTWISE, _pointwise_layer),
}
