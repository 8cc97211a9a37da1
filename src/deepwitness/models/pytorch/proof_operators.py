"""Says what the PyTorch functions add that only the graph for proofs has.

A rule takes the builder, and then the function's arguments under PyTorch's names. A tensor that
depends on the input arrives as a `Value`, and a constant one as an array.
"""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from deepwitness.core.arrays import Array
from deepwitness.graph.ops import elementary, steps
from deepwitness.graph.ops.activations import Activation
from deepwitness.graph.ops.rounding import FLOAT32
from deepwitness.graph.proof_builder import ProofBuilder
from deepwitness.graph.wiring import UnsupportedError, Value
from deepwitness.models.pytorch.operators import OPERATORS, Rule, sliding_kernel


def _function(op: Activation) -> Rule:
    return lambda builder, input: builder.activation(input, op)


def _extremum(largest: bool) -> Rule:
    def rule(builder: ProofBuilder, input: Any, other: Any) -> Value:
        if not isinstance(other, Value | np.ndarray):
            raise UnsupportedError("along an axis")
        return builder.extremum([input, other], largest)

    return rule


def _conv_transpose(
    builder: ProofBuilder,
    input: Value,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    kernel = sliding_kernel(input, weight.shape[2:], stride, padding, dilation)
    extra = np.broadcast_to(output_padding, len(input.shape) - 2).tolist()
    return builder.transposed_convolution(input, weight, bias, kernel, groups, extra)


def _convolution(builder: ProofBuilder, *operands: Any) -> Value:
    input, weight, bias, stride, padding, dilation, transposed, extra, groups = operands[:9]
    if not transposed:
        return OPERATORS["convolution"](builder, *operands)
    return _conv_transpose(builder, input, weight, bias, stride, padding, extra, groups, dilation)


def _resampling(function: Callable[..., Any]) -> Rule:
    def rule(builder: ProofBuilder, input: Value, *args: Any, **kwargs: Any) -> Value:
        def resize(values: Array) -> Array:
            return np.asarray(function(torch.from_numpy(values), *args, **kwargs).numpy())

        if builder.roundoff < FLOAT32:
            raise UnsupportedError("in float64")
        return builder.resample(input, resize)

    return rule


def _softmax(link: str) -> Rule:
    def rule(builder: ProofBuilder, input: Value, dim: Any = None, *_: Any, **__: Any) -> Value:
        if dim is None:  # This is the axis that PyTorch chooses.
            dim = int(len(input.shape) not in (0, 1, 3))
        return builder.softmax_along(input, dim, link)

    return rule


def _attention(
    builder: ProofBuilder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    if dropout_p or isinstance(attn_mask, Value):
        raise UnsupportedError("with dropout, or a mask that depends on the input")
    *axes, rows, columns = range(len(key.shape))
    scores = builder.matrix_product(query, builder.transpose(key, [*axes, columns, rows]))
    scores = builder.scale(scores, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    allowed = np.ones(scores.shape[-2:], dtype=bool)
    allowed = np.tril(allowed) if is_causal else allowed
    if attn_mask is not None and attn_mask.dtype == bool:
        allowed = allowed & attn_mask
    elif attn_mask is not None:
        allowed = allowed & (attn_mask > -math.inf)
        scores = builder.scale(scores, bias=np.where(attn_mask > -math.inf, attn_mask, 0))
    weights = builder.unlinked(builder.softmax_along(scores, -1, "softmax", allowed))
    return builder.matrix_product(weights, value)


def _multi_head_attention(builder: ProofBuilder, *args: Any, **kwargs: Any) -> Value:
    """Return the first result of `multi_head_attention_forward`, whose sequence axis is first."""
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    given = SimpleNamespace(**bound.arguments)
    unusual = "bias_k", "key_padding_mask", "static_k", "static_v", "q_proj_weight"
    if given.add_zero_attn or any(vars(given).get(name) is not None for name in unusual):
        raise UnsupportedError("with a padding mask, extra keys or separate weights")
    weights = np.split(given.in_proj_weight, 3)
    biases = [None] * 3 if given.in_proj_bias is None else np.split(given.in_proj_bias, 3)
    size, heads = given.query.shape[-1] // given.num_heads, []
    for operand, weight, bias in zip(args[:3], weights, biases, strict=True):
        projected = builder.dense(operand, weight, bias)
        projected = projected.reshaped(
            (operand.shape[0], projected.size // operand.shape[0] // size, size)
        )
        heads.append(builder.transpose(projected, (1, 0, 2)))
    mask = vars(given).get("attn_mask")
    if isinstance(mask, np.ndarray) and mask.dtype == bool:
        mask = ~mask  # Here, true hides a position.
    dropout = given.dropout_p * vars(given).get("training", True)
    mixed = _attention(builder, heads[0], heads[1], heads[2], mask, dropout)
    merged = builder.transpose(mixed, (1, 0, 2)).reshaped(given.query.shape)
    return builder.dense(merged, given.out_proj_weight, given.out_proj_bias)


def _layer_norm(
    builder: ProofBuilder,
    input: Value,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return builder.layer_norm(input, -np.size(normalized_shape), weight, bias, eps)


# Each key lists the names of one function, separated by spaces.
_LOGIC: dict[str, Rule] = {
    "and logical_and bitwise_and": lambda builder, input, other: builder.at_least(2, input, other),
    "eq": lambda builder, input, other: builder.equal(input, other, whole=False),
    "ge greater_equal": lambda builder, a, b: builder.negation(builder.greater(b, a)),
    "gt greater": lambda builder, input, other: builder.greater(input, other),
    "invert logical_not bitwise_not": lambda builder, input: builder.negation(input),
    "le less_equal": lambda builder, a, b: builder.negation(builder.greater(a, b)),
    "lt less": lambda builder, input, other: builder.greater(other, input),
    "or logical_or bitwise_or": lambda builder, input, other: builder.at_least(1, input, other),
}
_ALIASES: dict[str, Rule] = _LOGIC | {
    "abs absolute": lambda builder, input: builder.absolute(input),
    "bmm": OPERATORS["matmul"],
    "ceil": _function(steps.CEILING),
    "conv_transpose1d conv_transpose2d": _conv_transpose,
    "convolution": _convolution,
    "cos": _function(elementary.COSINE),
    "exp": _function(elementary.EXPONENTIAL),
    "floor": _function(steps.FLOOR),
    "interpolate": _resampling(functional.interpolate),
    "layer_norm native_layer_norm": _layer_norm,
    "log_softmax": _softmax("log_softmax"),
    "max maximum": _extremum(largest=True),
    "min minimum": _extremum(largest=False),
    "multi_head_attention_forward": _multi_head_attention,
    "pow ipow": lambda builder, input, exponent: builder.power(input, exponent),
    "rdiv rtruediv": lambda builder, input, other: builder.divide(other, input),
    "reciprocal": _function(elementary.RECIPROCAL),
    "round": _function(steps.ROUND),
    "rsqrt": lambda builder, input: builder.power(input, -0.5),
    "scaled_dot_product_attention": _attention,
    "sign sgn": _function(steps.SIGN),
    "sin": _function(elementary.SINE),
    "softmax": _softmax("softmax"),
    "sqrt": _function(elementary.SQUARE_ROOT),
    "square": lambda builder, input: builder.power(input, 2),
    "trunc fix": _function(steps.TRUNCATE),
    "upsample_bicubic2d": _resampling(torch.ops.aten.upsample_bicubic2d),
    "upsample_bilinear2d": _resampling(torch.ops.aten.upsample_bilinear2d),
}
PROOF_OPERATORS = OPERATORS | {
    name: rule for names, rule in _ALIASES.items() for name in names.split()
}
COMPARISONS = {"eq", "ge", "greater_equal", "gt", "greater", "le", "less_equal", "lt", "less"}
"""These functions make truth values from floats. `LOGIC` also has those that combine them."""
LOGIC = {name for names in _LOGIC for name in names.split()}
