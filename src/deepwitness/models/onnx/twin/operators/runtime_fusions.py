"""The fused operators that ONNX Runtime's optimisers write, as the operators that they join.

An *expansion* gets the names of its operands. `emit` adds one node to the graph, and returns the
name of its result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.errors import UnsupportedFormError
from deepwitness.models.onnx.twin.registry import OPERATORS, Emit, expansion, operator

Name = str | None
"""The name of an operand, or None if it is left out."""


@expansion("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(emit: Emit, x: str, bias: Name = None) -> str:
    return emit("Gelu", _sum(emit, x, bias))


@expansion("com.microsoft.FastGelu")
def fast_gelu(emit: Emit, x: str, bias: Name = None) -> str:
    return emit("Gelu", _sum(emit, x, bias), approximate="tanh")


@expansion("com.microsoft.GemmFastGelu")
def product_with_gelu(emit: Emit, x: str, weight: str, bias: Name = None) -> str:
    return fast_gelu(emit, emit("MatMul", x, weight), bias)


@expansion("com.microsoft.QuickGelu")
def quick_gelu(emit: Emit, x: str, *, alpha: float = 1.702) -> str:
    return emit("Swish", x, alpha=alpha)


@expansion("com.microsoft.BiasSplitGelu")
def gated_gelu(emit: Emit, x: str, bias: str) -> str:
    values, gate = emit.several(2, "Split", emit("Add", x, bias), axis=-1)
    return emit("Mul", values, emit("Gelu", gate))


@expansion("com.microsoft.BiasAdd")
def bias_add(emit: Emit, x: str, bias: str, skip: str) -> str:
    return _sum(emit, x, bias, skip)


@expansion("com.microsoft.FusedConv")
def convolution(
    emit: Emit,
    x: str,
    weight: str,
    bias: Name = None,
    residual: Name = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> str:
    result = _sum(emit, emit("Conv", x, weight, bias, **geometry), residual)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    return _activated(emit, result, activation, dict(zip(names, activation_params, strict=False)))


@expansion("com.microsoft.FusedGemm")
def general_product(emit: Emit, *operands: Name, activation: str = "", **attributes: Any) -> str:
    prefix = "activation_"
    settings = {k.removeprefix(prefix): v for k, v in attributes.items() if k.startswith(prefix)}
    gemm_attributes = {
        key: value for key, value in attributes.items() if not key.startswith(prefix)
    }
    return _activated(emit, emit("Gemm", *operands, **gemm_attributes), activation, settings)


@expansion("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    emit: Emit,
    x: str,
    skip: str,
    scale: str,
    shift: Name = None,
    bias: Name = None,
    *,
    epsilon: float = 1e-12,
) -> list[Name]:
    total = _sum(emit, x, bias, skip)
    return [emit("LayerNormalization", total, scale, shift, epsilon=epsilon), None, None, total]


@expansion("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    emit: Emit, x: str, skip: str, scale: str, bias: Name = None, *, epsilon: float = 1e-12
) -> list[Name]:
    total = _sum(emit, x, bias, skip)
    return [emit("RMSNormalization", total, scale, epsilon=epsilon), None, None, total]


@expansion("com.microsoft.GroupNorm")
def group_norm(
    emit: Emit,
    x: str,
    scale: str,
    bias: str,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> str:
    x = emit("fused.MoveAxis", x, source=-1, target=1) if channels_last else x
    x = emit("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=epsilon)
    x = emit("fused.MoveAxis", x, source=1, target=-1) if channels_last else x
    return emit("Swish", x) if activation else x


@operator("com.microsoft.EmbedLayerNormalization")
def embed_and_normalise(
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalised embeddings, each text's length, and the embeddings before that."""
    total = functional.embedding(ids, word_table)
    total = total + position_table[slice(ids.shape[1]) if positions is None else positions]
    if segments is not None and segment_table is not None:
        total = total + functional.embedding(segments, segment_table)
    lengths = ids.new_zeros(len(ids)) if mask is None else (mask == 1).sum(1)
    normalised = functional.layer_norm(total, scale.shape, scale, shift, epsilon)
    return normalised, lengths.to(torch.int32), total


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    width = rotary_embedding_dim or 2 * cosines.shape[-1]
    if x.dim() == 3:
        heads = torch.unflatten(x, 2, (num_heads, -1) if num_heads else (-1, width))
    else:
        heads = x.transpose(1, 2)
    if positions.dim() < 2:  # It is the position of the first step.
        positions = positions + torch.arange(heads.shape[1], device=x.device)[None]
    cos, sin = (table[positions][:, :, None, : width // 2] for table in (cosines, sines))
    pair_axis = -1 if interleaved else -2
    pairs = torch.unflatten(heads[..., :width], -1, (-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis)
    heads = torch.cat([turned.flatten(-2), heads[..., width:]], -1)
    return heads.flatten(2) if x.dim() == 3 else heads.transpose(1, 2)


def _sum(emit: Emit, first: str, *others: Name) -> str:
    for other in filter(None, others):
        first = emit("Add", first, other)
    return first


def _activated(emit: Emit, x: str, activation: str, settings: dict[str, float]) -> str:
    if activation and activation not in OPERATORS:
        raise UnsupportedFormError(f"with the activation {activation}")
    return emit(activation, x, **settings) if activation else x
