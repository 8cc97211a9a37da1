"""ONNX's normalisation layers in PyTorch. The keyword `outputs` counts a node's outputs."""

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import operator


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or outputs > 1:
        raise UnsupportedFormError("in training mode")
    if not spatial or x.dim() < 2 or mean.requires_grad or variance.requires_grad:
        trailing = [1] * (x.dim() - 1 - mean.dim())
        gain = scale * (variance + epsilon).rsqrt()
        gain, shift = (v.reshape(*v.shape, *trailing) for v in (gain, bias - mean * gain))
        return x * gain + shift
    mean, variance, scale, bias = (v.to(x.dtype) for v in (mean, variance, scale, bias))
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    # Before opset 21 there is one scale and one bias for each group, not for each channel.
    scale, bias = (v.repeat_interleave(x.shape[1] // len(v)) for v in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if all(v is None or v.shape == shape for v in (scale, bias)):
        result = functional.layer_norm(x, shape, scale, bias, epsilon)
    else:
        result = functional.layer_norm(x, shape, eps=epsilon)
        result = result if scale is None else result * scale
        result = result if bias is None else result + bias
    if outputs == 1:
        return (result,)
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return result, mean, (variance + epsilon).rsqrt()


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / (norms + (norms == 0))


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    # For an even size, PyTorch's own function puts the longer half of the window on the other side.
    squares = functional.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return x / (bias + alpha * means).pow(beta)
