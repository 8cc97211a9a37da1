"""Translates plain, depthwise, separable and transposed convolutions of `rank` spatial axes.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, declares its weights, and returns
its forward function.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from deepwitness.core.errors import InputError
from deepwitness.models.keras import windows
from deepwitness.models.keras.activations import activation
from deepwitness.models.keras.layer import Forward, Layer
from deepwitness.models.keras.spec import LayerSpec, Translator

_CONVOLVE = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {
    1: functional.conv_transpose1d,
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}


def _torch_kernel(kernel: Tensor) -> Tensor:
    """Reorder a kernel from Keras's (*sizes, in, out) to PyTorch's (out, in, *sizes)."""
    return kernel.permute(-1, -2, *range(kernel.dim() - 2))


def _depthwise_kernel(kernel: Tensor) -> Tensor:
    """Reshape (*sizes, channels, multiplier) to (channels * multiplier, 1, *sizes)."""
    return _torch_kernel(kernel.flatten(-2).unsqueeze(-2))


def _geometry(spec: LayerSpec, rank: int) -> tuple[list[int], list[int], list[int]]:
    """Return the strides, the dilations and the spans, which are the dilated kernel's sizes."""
    dilations = spec.sizes("dilation_rate", rank, 1)
    sizes = spec.sizes("kernel_size", rank)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    return spec.sizes("strides", rank, 1), dilations, spans


def _convolver(spec: LayerSpec, rank: int) -> Callable[[Layer, Tensor, Tensor | None, int], Tensor]:
    """Return a function that pads a channels-first tensor, and convolves it with the kernel."""
    strides, dilations, spans = _geometry(spec, rank)
    modes = ("valid", "same", "causal") if rank == 1 else ("valid", "same")
    mode = spec.choice("padding", *modes)

    def convolve(layer: Layer, x: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        margins = windows.padding_margins(mode, x, spans, strides)
        layer.check_size(windows.padded_shape(x, margins))
        padding = [before for before, _ in margins]
        # PyTorch's convolutions can only pad both ends alike.
        if any(before != after for before, after in margins):
            x, padding = windows.pad(layer, x, margins), [0] * rank
        kernel = layer.get_weight("kernel")
        return _CONVOLVE[rank](x, kernel, bias, strides, padding, dilations, groups)

    return convolve


def _plain(spec: LayerSpec, rank: int) -> Forward:
    convolve, groups = _convolver(spec, rank), spec.get("groups", 1)
    sizes = spec.sizes("kernel_size", rank)
    spec.declare_weight("kernel", (*sizes, None, spec["filters"]), _torch_kernel)
    spec.declare_bias(spec["filters"])
    return lambda layer, x: convolve(layer, x, layer.optional_weight("bias"), groups)


def _depthwise(spec: LayerSpec, rank: int) -> Forward:
    convolve, multiplier = _convolver(spec, rank), spec.get("depth_multiplier", 1)
    spec.choice("groups", 1)
    sizes = spec.sizes("kernel_size", rank)
    spec.declare_weight("kernel", (*sizes, None, multiplier), _depthwise_kernel)
    separable = spec.kind.startswith("Separable")
    if separable:
        spec.declare_weight("pointwise", (*[1] * rank, None, spec["filters"]), _torch_kernel)
    spec.declare_bias(spec["filters"] if separable else None)

    def run(layer: Layer, x: Tensor) -> Tensor:
        groups = len(layer.get_weight("kernel")) // multiplier
        bias = layer.optional_weight("bias")
        if separable:
            depthwise = convolve(layer, x, None, groups)
            return _CONVOLVE[rank](depthwise, layer.get_weight("pointwise"), bias)
        return convolve(layer, x, bias, groups)

    return run


def _transposed(spec: LayerSpec, rank: int) -> Forward:
    strides, dilations, spans = _geometry(spec, rank)
    same = spec.choice("padding", "valid", "same") == "same"
    spec.choice("groups", 1)
    sizes = spec.sizes("kernel_size", rank)
    spec.declare_weight("kernel", (*sizes, spec["filters"], None), _torch_kernel)
    spec.declare_bias(spec["filters"])
    # Along each axis, Keras's output has (size - 1) * stride + tail values, and PyTorch's has
    # (size - 1) * stride + span. The difference is padded or cropped.
    if spec.get("output_padding") is None:
        tails = strides if same else list(map(max, spans, strides))
    else:
        axes = zip(spans, spec.sizes("output_padding", rank, least=0), strict=True)
        tails = [(span % 2 if same else span) + padding for span, padding in axes]
    excess = [span - tail for span, tail in zip(spans, tails, strict=True)]
    output_padding = [max(-amount, 0) for amount in excess]
    crop = [slice(n // 2, n // 2 - n) if n > 0 else slice(None) for n in excess]

    def run(layer: Layer, x: Tensor) -> Tensor:
        kernel = layer.get_weight("kernel")
        axes = zip(x.shape[2:], strides, spans, strict=True)
        layer.check_size([kernel.shape[1], *(size * step + span for size, step, span in axes)])
        bias = layer.optional_weight("bias")
        full = _TRANSPOSED[rank](x, kernel, bias, strides, 0, output_padding, 1, dilations)
        return full[:, :, *crop]

    return run


def _convolution(variant: Callable[..., Forward], rank: int, spec: LayerSpec) -> Forward:
    if spec.translation.backend == "theano":
        raise InputError(
            f"{spec.translation.name} was saved on Theano, whose convolutions mirror their kernels "
            "and pad differently.\nLoad it in Keras 2 on TensorFlow, and save it again."
        )
    convolve = variant(spec, rank)
    in_layout = windows.layout(spec, rank)
    activate = activation(spec)
    return lambda layer, x: activate(in_layout(x, partial(convolve, layer)))


_VARIANTS = {
    "Conv{}D": (_plain, (1, 2, 3)),
    "Conv{}DTranspose": (_transposed, (1, 2, 3)),
    "DepthwiseConv{}D": (_depthwise, (1, 2)),
    "SeparableConv{}D": (_depthwise, (1, 2)),
}
LAYERS: dict[str, Translator] = {
    name.format(rank): partial(_convolution, variant, rank)
    for name, (variant, ranks) in _VARIANTS.items()
    for rank in ranks
}
