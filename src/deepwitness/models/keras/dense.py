"""Translates dense layers, embeddings and multi-head attention.

Each entry of `LAYERS` reads a layer's stored options, its `spec`, declares its weights, and returns
its forward function.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.keras.activations import activation
from deepwitness.models.keras.errors import UnsupportedError
from deepwitness.models.keras.layer import Forward, Layer
from deepwitness.models.keras.shapes import reshape
from deepwitness.models.keras.spec import LayerSpec, Translator


def _linear(layer: Layer, x: Tensor, prefix: str = "") -> Tensor:
    kernel = layer.get_weight(f"{prefix}kernel")
    layer.check_size([*x.shape[1:-1], len(kernel)])
    return functional.linear(x, kernel, layer.optional_weight(f"{prefix}bias"))


def _dense(spec: LayerSpec) -> Forward:
    spec.declare_weight("kernel", (None, spec["units"]), torch.t)
    spec.declare_bias(spec["units"])
    activate = activation(spec)
    return lambda layer, x: activate(_linear(layer, x))


def _embedding(spec: LayerSpec) -> Forward:
    width = spec["output_dim"]
    spec.declare_weight("embeddings", (spec["input_dim"], width))

    def run(layer: Layer, x: Tensor) -> Tensor:
        layer.check_size([*x.shape[1:], width])
        return functional.embedding(x.long(), layer.get_weight("embeddings"))

    return run


def _declare_attention_weights(spec: LayerSpec) -> None:
    """Declare the four projections. Each becomes one dense kernel for all heads."""
    heads, key_size = spec["num_heads"], spec["key_dim"]
    value_size = spec.get("value_dim", key_size)
    output_shape = spec.get("output_shape")
    width, *other_axes = output_shape if isinstance(output_shape, list) else [output_shape]
    if other_axes:
        spec.refuse("MultiHeadAttention with an output_shape of several axes")
    for role, size in (("query", key_size), ("key", key_size), ("value", value_size)):
        shape, folder = (None, heads, size), f"{role}_dense/"
        spec.declare_weight(f"{role}_kernel", shape, lambda w: w.flatten(1).T, folder=folder)
        if spec.get("use_bias", True):
            spec.declare_weight(f"{role}_bias", (heads, size), torch.flatten, folder=folder)
    shape, folder = (heads, value_size, width), "output_dense/"
    spec.declare_weight("output_kernel", shape, lambda w: w.flatten(0, 1).T, folder=folder)
    if spec.get("use_bias", True):
        spec.declare_weight("output_bias", (width,), folder=folder)


def _attention(spec: LayerSpec) -> Forward:
    _declare_attention_weights(spec)
    spec.choice("attention_axes", [1], [-2])
    spec.ignore("dropout", "query_shape", "key_shape", "value_shape")
    heads, scale = spec["num_heads"], 1 / math.sqrt(spec["key_dim"])

    def project(layer: Layer, x: Tensor, role: str) -> Tensor:
        """Project (batch, steps, features) to (batch, heads, steps, size)."""
        if x.dim() != 3:
            raise UnsupportedError("MultiHeadAttention on other than sequences")
        projected = _linear(layer, x, f"{role}_")
        return reshape(projected, [x.shape[1], heads, -1]).permute(0, 2, 1, 3)

    def run(
        layer: Layer,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        *,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
    ) -> Tensor | list[Tensor]:
        lengths = (query.shape[1], value.shape[1])
        layer.check_size([heads, *lengths])
        keys = project(layer, value if key is None else key, "key")
        scores = (project(layer, query, "query") * scale) @ keys.permute(0, 1, 3, 2)
        if use_causal_mask:
            future = torch.full(lengths, -math.inf, dtype=query.dtype, device=query.device)
            scores = scores + future.triu(1)
        scores = torch.softmax(scores, 3)
        mixed = (scores @ project(layer, value, "value")).permute(0, 2, 1, 3).flatten(2)
        output = _linear(layer, mixed, "output_")
        return [output, scores] if return_attention_scores else output

    return run


LAYERS: dict[str, Translator] = {
    "Dense": _dense,
    "Embedding": _embedding,
    "MultiHeadAttention": _attention,
}
