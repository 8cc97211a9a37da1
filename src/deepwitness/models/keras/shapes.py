"""Translates the layers that only move, repeat or drop values, or only act in training.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, and returns its forward function.
"""

import math
from functools import partial

from torch import Tensor

from deepwitness.models.keras import windows
from deepwitness.models.keras.layer import Forward, Layer
from deepwitness.models.keras.spec import LayerSpec, Translator

TRAINING_ONLY = [
    *("ActivityRegularization", "AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"),
    *("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D"),
    *("RandomBrightness", "RandomColorDegeneration", "RandomColorJitter", "RandomContrast"),
    *("RandomElasticTransform", "RandomErasing", "RandomFlip", "RandomGaussianBlur"),
    *("RandomGrayscale", "RandomHue", "RandomInvert", "RandomPerspective", "RandomPosterization"),
    *("RandomRotation", "RandomSaturation", "RandomSharpness", "RandomShear"),
    *("RandomTranslation", "RandomZoom"),
]
"""These do nothing at inference. RandomCrop is not among them, since it still crops or resizes."""


def reshape(x: Tensor, shape: list[int]) -> Tensor:
    """Reshape each input. A -1 is worked out here, since PyTorch cannot for an empty batch."""
    values = math.prod(x.shape[1:])
    fixed = math.prod(size for size in shape if size != -1)
    sizes = [values // fixed if size == -1 else size for size in shape]
    if math.prod(sizes) != values or shape.count(-1) > 1:
        raise ValueError(f"{values} values do not fill the shape {tuple(shape)}")
    return x.reshape(-1, *sizes)


def _reshape(spec: LayerSpec) -> Forward:
    shape = list(spec["target_shape"])
    return lambda layer, x: reshape(x, shape)


def _flatten(spec: LayerSpec) -> Forward:
    channels_last = windows.channels_last(spec)

    def run(layer: Layer, x: Tensor) -> Tensor:
        # Keras moves the channels last, so that the weights that follow suit both layouts.
        if not channels_last and x.dim() > 2:
            x = x.permute(0, *range(2, x.dim()), 1)
        return x.flatten(1) if x.dim() > 1 else x.unsqueeze(1)

    return run


def _permute(spec: LayerSpec) -> Forward:
    order = [0, *spec["dims"]]
    return lambda layer, x: x.permute(order)


def _repeat_vector(spec: LayerSpec) -> Forward:
    (times,) = spec.sizes("n", 1)

    def run(layer: Layer, x: Tensor) -> Tensor:
        layer.check_size([times, *x.shape[1:]])
        return x.unsqueeze(1).expand(-1, times, -1)

    return run


def _margins(spec: LayerSpec, key: str, rank: int) -> windows.Margins:
    margins = [(before, after) for before, after in ([spec[key]] if rank == 1 else spec[key])]
    if len(margins) != rank or min(map(min, margins)) < 0:
        raise ValueError(f"{key} of {spec.layer.title!r} is {spec[key]!r:.40}")
    return margins


def _zero_padding(rank: int, spec: LayerSpec) -> Forward:
    margins, in_layout = _margins(spec, "padding", rank), windows.layout(spec, rank)
    return lambda layer, x: in_layout(x, lambda x: windows.pad(layer, x, margins))


def _cropping(rank: int, spec: LayerSpec) -> Forward:
    leading_axes = [slice(None)] * windows.spatial_axes(spec, rank).start
    crop = [slice(before, -after or None) for before, after in _margins(spec, "cropping", rank)]
    return lambda layer, x: x[*leading_axes, *crop]


def _up_sampling(rank: int, spec: LayerSpec) -> Forward:
    factors, axes = spec.sizes("size", rank), windows.spatial_axes(spec, rank)
    spec.choice("interpolation", "nearest")

    def run(layer: Layer, x: Tensor) -> Tensor:
        layer.check_size([*x.shape[1:], *factors])
        for axis, factor in zip(axes, factors, strict=True):
            x = x.repeat_interleave(factor, axis)
        return x

    return run


def _identity(spec: LayerSpec) -> Forward:
    spec.ignore(*spec.config)
    return lambda layer, x: x


_SPATIAL = {"Cropping": _cropping, "UpSampling": _up_sampling, "ZeroPadding": _zero_padding}
LAYERS: dict[str, Translator] = {
    "Flatten": _flatten,
    "Identity": _identity,
    "Permute": _permute,
    "RepeatVector": _repeat_vector,
    "Reshape": _reshape,
    **dict.fromkeys(TRAINING_ONLY, _identity),
    **{f"{kind}{n}D": partial(_SPATIAL[kind], n) for kind in _SPATIAL for n in (1, 2, 3)},
}
