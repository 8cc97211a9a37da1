"""Translates the layers that normalise or rescale their input.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, declares its weights, and returns
its forward function.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.keras.errors import UnsupportedError
from deepwitness.models.keras.layer import Forward, Layer, feature_axis, with_axis_order
from deepwitness.models.keras.spec import LayerSpec, Translator

_EPSILON = 1e-7
"""Keras never divides by a smaller standard deviation."""


def constant(value: Any, like: Tensor) -> Any:
    """Return a stored number as a float, and a stored list as a tensor with the type of `like`."""
    if isinstance(value, list):
        return torch.tensor(value, dtype=like.dtype, device=like.device)
    return value if isinstance(value, Tensor) else float(value)


def _axes(spec: LayerSpec) -> list[int]:
    axes = spec.get("axis", [])
    return axes if isinstance(axes, list) else [axes]


def _split_axes(axes: list[int], x: Tensor) -> tuple[list[int], list[int]]:
    """Return the chosen axes counted from the front, and the other axes after the batch axis."""
    chosen = sorted(feature_axis(axis, x.dim()) for axis in axes)
    return chosen, [axis for axis in range(1, x.dim()) if axis not in chosen]


def _declare_scale_and_shift(spec: LayerSpec) -> None:
    for option, role in (("scale", "gamma"), ("center", "beta")):
        if spec.get(option, True):
            spec.declare_weight(role, None)


def _batch_normalization(spec: LayerSpec) -> Forward:
    axes, epsilon = _axes(spec), float(spec["epsilon"])
    if len(axes) != 1:
        spec.refuse("BatchNormalization over several axes")
    spec.ignore("momentum", "renorm_momentum", "synchronized", "fused")
    _declare_scale_and_shift(spec)
    spec.declare_weight("mean", None, trainable=False)
    spec.declare_weight("variance", None, trainable=False)

    def run(layer: Layer, x: Tensor) -> Tensor:
        (axis,), others = _split_axes(axes, x)
        roles = ("mean", "variance", "gamma", "beta")
        weights = [layer.checked_weight(role, [x.shape[axis]]) for role in roles]
        mean, variance, gamma, beta = weights

        def normalise(x: Tensor) -> Tensor:
            return functional.batch_norm(x, mean, variance, gamma, beta, eps=epsilon)

        return with_axis_order(x, [0, axis, *others], normalise)

    return run


def _layer_normalization(spec: LayerSpec) -> Forward:
    axes, epsilon = _axes(spec), float(spec["epsilon"])
    _declare_scale_and_shift(spec)

    def run(layer: Layer, x: Tensor) -> Tensor:
        chosen, others = _split_axes(axes, x)
        shape = [x.shape[axis] for axis in chosen]
        gamma, beta = layer.checked_weight("gamma", shape), layer.checked_weight("beta", shape)
        order = [0, *others, *chosen]
        return with_axis_order(
            x, order, lambda x: functional.layer_norm(x, shape, gamma, beta, epsilon)
        )

    return run


def _normalization(spec: LayerSpec) -> Forward:
    axes, invert = _axes(spec), spec.get("invert", False)
    # The statistics are in the configuration if the user gave them, and are weights after `adapt`.
    statistics = {role: spec.get(role) for role in ("mean", "variance")}
    for role, value in statistics.items():
        if value is None:
            spec.declare_weight(role, None, trainable=False)
        else:
            spec.layer.register_buffer(role, torch.tensor(value, dtype=torch.float32))
    is_adapted = statistics["mean"] is None
    if is_adapted:
        spec.declare_weight("count", (), trainable=False)

    def run(layer: Layer, x: Tensor) -> Tensor:
        chosen, _ = _split_axes(axes, x)
        shape = [x.shape[axis] for axis in chosen]
        broadcast_shape = [x.shape[axis] if axis in chosen else 1 for axis in range(1, x.dim())]
        if is_adapted:
            for role in statistics:
                layer.checked_weight(role, shape)
        mean, variance = (
            (weight if shape else weight.squeeze()).expand(shape).reshape(broadcast_shape)
            for weight in map(layer.get_weight, statistics)
        )
        deviation = variance.sqrt().clamp(min=_EPSILON)
        return x * deviation + mean if invert else (x - mean) / deviation

    return run


def _rescaling(spec: LayerSpec) -> Forward:
    scale, offset = spec["scale"], spec.get("offset", 0.0)
    return lambda layer, x: x * _along_channels(constant(scale, x), x) + constant(offset, x)


def _along_channels(scale: Any, x: Tensor) -> Any:
    """Shape a `Rescaling` layer's scale as Keras does.

    If `keras.config.image_data_format()` is "channels_first", Keras gives the scale, but not the
    offset, three axes. Files do not record that setting, so the input's shape has to decide.
    """
    if not isinstance(scale, Tensor) or x.dim() < 4 or scale.dim() >= 3 or scale.numel() == 1:
        return scale
    layouts = [scale, scale.reshape(*scale.shape, *[1] * (3 - scale.dim()))]

    def fits(layout: Tensor, may_expand: bool) -> bool:
        axes = zip(layout.shape[::-1], x.shape[::-1], strict=False)
        return all(size in (1, x_size) or (may_expand and x_size == 1) for size, x_size in axes)

    fitting = [layout for layout in layouts if fits(layout, may_expand=False)]
    fitting = fitting or [layout for layout in layouts if fits(layout, may_expand=True)]
    if len(fitting) > 1 and scale.min() != scale.max():
        raise UnsupportedError("a Rescaling whose scale fits both channels first and channels last")
    return fitting[0] if fitting else scale


LAYERS: dict[str, Translator] = {
    "BatchNormalization": _batch_normalization,
    "LayerNormalization": _layer_normalization,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
}
