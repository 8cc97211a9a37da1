"""The fast path of PyTorch's transformer encoder, in separate calls that show its neurons.

deepwitness finds neurons by watching PyTorch's calls, which makes an encoder leave its fast path.
But a traced model has that path in its graph, as one call per layer. And the fast path gives zeros
at padded positions, which the slow one does not.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

FUSED_LAYER = "transformer_encoder_layer_fwd"
_KEY_PADDING = 1
"""The `mask_type` of a mask of shape (batch, tokens). The others broadcast as they are."""


def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """Compute `torch._transformer_encoder_layer_fwd`, whose arguments these are."""
    allowed = None if mask is None else mask.logical_not()
    if allowed is not None and mask_type == _KEY_PADDING:
        allowed = allowed[:, None, None]

    def attend(x: Tensor) -> Tensor:
        projected = torch.unflatten(
            functional.linear(x, qkv_weight, qkv_bias), -1, (3, num_heads, -1)
        )
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value, allowed)
        return functional.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, ffn_weight_1, ffn_bias_1)
        activated = functional.gelu(hidden) if use_gelu else hidden.relu()
        return functional.linear(activated, ffn_weight_2, ffn_bias_2)

    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            src = src + block(functional.layer_norm(src, (embed_dim,), weight, bias, eps))
        else:
            src = functional.layer_norm(src + block(src), (embed_dim,), weight, bias, eps)
    return src


@contextmanager
def zeroed_padding(module: nn.Module) -> Iterator[None]:
    """Make each `nn.TransformerEncoder` give zeros at padded positions, as its fast path does."""
    with ExitStack() as hooks:
        for encoder in module.modules():
            if isinstance(encoder, nn.TransformerEncoder) and _has_fast_path(encoder):
                _add_hooks(encoder, hooks)
        yield


def _has_fast_path(encoder: nn.TransformerEncoder) -> bool:
    is_inherited = type(encoder).forward is nn.TransformerEncoder.forward
    is_enabled = torch.backends.mha.get_fastpath_enabled()
    return is_inherited and is_enabled and getattr(encoder, "use_nested_tensor", False)


def _add_hooks(encoder: nn.TransformerEncoder, hooks: ExitStack) -> None:
    arguments: dict[str, Any] = {}

    def remember(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments.clear()
        arguments.update(inspect.signature(encoder.forward).bind(*args, **kwargs).arguments)

    def zero(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        padding = arguments.get("src_key_padding_mask")
        if padding is None or arguments.get("mask") is not None or output.dim() != 3:
            return output
        padded = padding != 0
        if getattr(encoder, "mask_check", True):  # The fast path needs all padding at the end.
            padded = padded & (padded[:, :-1] <= padded[:, 1:]).all()
        kept: Tensor = padded.logical_not().unsqueeze(-1)
        return output * kept.to(output.dtype)

    hooks.enter_context(encoder.register_forward_pre_hook(remember, with_kwargs=True))
    hooks.enter_context(encoder.layers[-1].register_forward_hook(zero))
