"""Layers that shift and scale."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.keras.errors import UnsupportedError
from deepwitness.models.keras.layer import Layer, Run, feature_axis, moved
from deepwitness.models.keras.spec import Spec, Translator

_EPSILON = 1e-7
"""Keras's least standard deviation."""


def constant(value: Any, like: Tensor) -> Any:
    """A number stays one, and nested lists of numbers become a tensor."""
    if isinstance(value, list):
        return torch.tensor(value, dtype=like.dtype, device=like.device)
    return value if isinstance(value, Tensor) else float(value)


def _axes(spec: Spec) -> list[int]:
    axes = spec.get("axis", [])
    return axes if isinstance(axes, list) else [axes]


def _resolved(axes: list[int], x: Tensor) -> tuple[list[int], list[int]]:
    """These axes of the tensor in order, and its other axes after the batch."""
    chosen = sorted(feature_axis(axis, x.dim()) for axis in axes)
    return chosen, [axis for axis in range(1, x.dim()) if axis not in chosen]


def _affine(spec: Spec) -> None:
    for option, role in (("scale", "gamma"), ("center", "beta")):
        if spec.get(option, True):
            spec.weight(role, None)


def _batch_normalization(spec: Spec) -> Run:
    axes, epsilon = _axes(spec), float(spec["epsilon"])
    if len(axes) != 1:
        spec.refuse("BatchNormalization over several axes")
    spec.ignore("momentum", "renorm_momentum", "synchronized", "fused")
    _affine(spec)
    spec.weight("mean", None, trainable=False)
    spec.weight("variance", None, trainable=False)

    def run(layer: Layer, x: Tensor) -> Tensor:
        (axis,), others = _resolved(axes, x)
        roles = ("mean", "variance", "gamma", "beta")
        mean, variance, gamma, beta = (layer.fitted(role, [x.shape[axis]]) for role in roles)
        return moved(
            x,
            [0, axis, *others],
            lambda x: functional.batch_norm(x, mean, variance, gamma, beta, eps=epsilon),
        )

    return run


def _layer_normalization(spec: Spec) -> Run:
    axes, epsilon = _axes(spec), float(spec["epsilon"])
    _affine(spec)

    def run(layer: Layer, x: Tensor) -> Tensor:
        chosen, others = _resolved(axes, x)
        shape = [x.shape[axis] for axis in chosen]
        gamma, beta = layer.fitted("gamma", shape), layer.fitted("beta", shape)
        order = [0, *others, *chosen]
        return moved(x, order, lambda x: functional.layer_norm(x, shape, gamma, beta, epsilon))

    return run


def _normalization(spec: Spec) -> Run:
    axes, invert = _axes(spec), spec.get("invert", False)
    given = {role: spec.get(role) for role in ("mean", "variance")}
    for role, value in given.items():
        if value is None:
            spec.weight(role, None, trainable=False)
        else:
            spec.layer.register_buffer(role, torch.tensor(value, dtype=torch.float32))
    adapted = given["mean"] is None
    if adapted:
        spec.weight("count", (), trainable=False)

    def run(layer: Layer, x: Tensor) -> Tensor:
        chosen, _ = _resolved(axes, x)
        shape = [x.shape[axis] for axis in chosen]
        spread = [x.shape[axis] if axis in chosen else 1 for axis in range(1, x.dim())]
        if adapted:
            for role in given:
                layer.fitted(role, shape)
        mean, variance = (
            (stored if shape else stored.squeeze()).expand(shape).reshape(spread)
            for stored in map(layer.stored, given)
        )
        deviation = variance.sqrt().clamp(min=_EPSILON)
        return x * deviation + mean if invert else (x - mean) / deviation

    return run


def _rescaling(spec: Spec) -> Run:
    scale, offset = spec["scale"], spec.get("offset", 0.0)
    return lambda layer, x: x * _along_channels(constant(scale, x), x) + constant(offset, x)


def _along_channels(scale: Any, x: Tensor) -> Any:
    """Shape a `Rescaling` layer's scale as Keras does.

    If `keras.config.image_data_format()` is "channels_first", Keras gives the scale, but not the
    offset, three axes. Files do not record that setting, so the input's shape has to tell.
    """
    if not isinstance(scale, Tensor) or x.dim() < 4 or scale.dim() >= 3 or scale.numel() == 1:
        return scale
    readings = [scale, scale.reshape(*scale.shape, *[1] * (3 - scale.dim()))]

    def fits(reading: Tensor, may_expand: bool) -> bool:
        sizes = zip(reading.shape[::-1], x.shape[::-1], strict=False)
        return all(own in (1, size) or (may_expand and size == 1) for own, size in sizes)

    fitting = [reading for reading in readings if fits(reading, may_expand=False)]
    fitting = fitting or [reading for reading in readings if fits(reading, may_expand=True)]
    if len(fitting) > 1 and scale.min() != scale.max():
        raise UnsupportedError("a Rescaling whose scale fits both channels first and channels last")
    return fitting[0] if fitting else scale


LAYERS: dict[str, Translator] = {
    "BatchNormalization": _batch_normalization,
    "LayerNormalization": _layer_normalization,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
}
