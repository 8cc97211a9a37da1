"""Attention layers, computed by PyTorch's fused kernel.

The standard's `Attention` has many more options. With those it runs as the function body that the
standard defines it with. An *expansion* defines an operator by others, which `emit` adds to the
graph. Operators named `fused.` are not ONNX's: only deepwitness's own rewriting makes them.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.gradients import with_finite_gradient
from deepwitness.models.onnx.twin.registry import Emit, expansion, operator


@operator("fused.Attention")
def fused_attention(
    query: Tensor,
    transposed_key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *factors: Tensor | float,
    axis: int,
    flattens: bool,
    zeroes_nan: bool,
) -> Tensor:
    """Compute `softmax((query * q) @ (transposed_key * k) * s + bias) @ value`, for three factors.

    The softmax runs along `axis`, or with `flattens` over all axes from that one on. With
    `zeroes_nan`, a wholly masked row gives 0.

    The shapes are known only now. Where they do not fit the fused kernel, the parts run one by one.
    """
    scale, scaled = 1.0, [query, transposed_key]
    for index, factor in enumerate(factors[:2]):
        if _is_number(factor):
            scale *= float(factor)
        else:
            scaled[index] = scaled[index] * factor
    query, transposed_key = scaled
    shape = (*query.shape[:-1], transposed_key.shape[-1])
    if (
        query.dim() == transposed_key.dim() == value.dim() > 2
        and query.shape[:-2] == transposed_key.shape[:-2] == value.shape[:-2]
        and axis in (-1, query.dim() - 1)
        and _is_number(factors[2])
        and (bias is None or (bias.dim() > 1 and _broadcasts_to(bias, shape)))
    ):
        key = transposed_key.mT
        key = key if key.stride(-1) == 1 else key.contiguous()
        scale *= float(factors[2])
        return functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    scores = query @ transposed_key * (scale * factors[2])
    scores = scores if bias is None else scores + bias
    weights = scores.flatten(axis).softmax(-1).view_as(scores) if flattens else scores.softmax(axis)
    return (with_finite_gradient(weights).nan_to_num(0) if zeroes_nan else weights) @ value


@operator("fused.ZeroForNaN")
def zero_for_nan(x: Tensor) -> Tensor:
    return x.nan_to_num(0, math.inf, -math.inf)


@expansion("Attention")
def plain_attention(
    emit: Emit,
    query: str,
    key: str,
    value: str,
    mask: str | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0.0,
) -> str:
    if softcap:
        raise UnsupportedFormError("with a soft cap")
    heads = {"heads": q_num_heads, "kv_heads": kv_num_heads}
    return emit("fused.MultiHead", query, key, value, mask, **heads, causal=is_causal, scale=scale)


@operator("fused.MultiHead")
def multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    heads: int,
    kv_heads: int,
    causal: int,
    scale: float | None,
) -> Tensor:
    """Attend with tensors of shape (batch, heads, steps, size) or (batch, steps, heads * size)."""
    is_flat = query.dim() == 3
    query, key, value = _by_head(query, heads), _by_head(key, kv_heads), _by_head(value, kv_heads)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
        mask = functional.pad(mask, (0, key.shape[2] - mask.shape[-1]), value=-math.inf)
        mask = mask.reshape(*[1] * (4 - mask.dim()), *mask.shape)
        if causal:
            mask = mask + query.new_full((query.shape[2], key.shape[2]), -math.inf).triu(1)
    result = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(causal) and mask is None, scale=scale
    )
    return result.transpose(1, 2).flatten(2) if is_flat else result


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    if bias is not None:
        width = query.shape[-1]
        query = query + bias[:width]
        if key.dim() == 3:
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    if key_mask is not None:
        penalty = mask_filter_value * _padding(key_mask, len(query), key.shape[-2]).to(query.dtype)
        attention_bias = penalty if attention_bias is None else attention_bias + penalty
    heads = {"heads": num_heads, "kv_heads": num_heads}
    return multi_head(
        query, key, value, attention_bias, **heads, causal=unidirectional, scale=scale or None
    )


@operator("com.microsoft.Attention")
def self_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    if past is not None:
        raise UnsupportedFormError("with a cache of past keys")
    projected = functional.linear(x, weight.T, bias)
    query, key, value = torch.split(projected, qkv_hidden_sizes or weight.shape[1] // 3, -1)
    return multi_head_attention(
        *(query, key, value, None, key_mask, attention_bias),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


def _padding(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Return which keys are padding, shape (batch, 1, queries or 1, keys)."""
    if mask.dim() in (2, 3):
        return (mask == 0).reshape(batch, 1, -1, mask.shape[-1])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedFormError(f"with a mask of shape {tuple(mask.shape)}")
    positions = torch.arange(keys, device=mask.device)
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1).unbind()
    return (positions >= ends) | (positions < (starts[0] if starts else 0))


def _by_head(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, (heads, -1)).transpose(1, 2) if x.dim() == 3 else x


def _is_number(factor: Tensor | float) -> bool:
    """Return whether a factor is one value that can be read without waiting for a device."""
    if not isinstance(factor, Tensor):
        return True
    return factor.numel() == 1 and factor.is_cpu and not factor.requires_grad


def _broadcasts_to(x: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)
