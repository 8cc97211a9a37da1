"""The places where an ONNX model would lose its gradient: at a NaN, or a function with steps."""

from typing import Any

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.element_types import integer_range
from deepwitness.models.onnx.twin.graph import Node

_STEPPED = {
    *("BitCast", "Ceil", "Floor", "Hardmax", "Round", "Sign", "TfIdfVectorizer", "Unique"),
    "ai.onnx.ml.Binarizer",
}


def is_stepped(node: Node) -> bool:
    """Return whether a node's slope is 0 wherever it has one."""
    if node.operator in ("Cast", "CastLike"):
        return integer_range(node.attributes["to"]) is not None
    return node.operator in _STEPPED


def with_finite_gradient(result: Tensor) -> Tensor:
    """Make the call that gave this result pass back 0 where its gradient is not finite.

    Exporters write out functions such as `std` and `norm`, whose PyTorch originals have a gradient
    of 0 at 0. The square root in the export has an infinite one, and a single NaN from that would
    spread over the whole input's gradient.
    """
    if torch.is_grad_enabled() and (call := result.grad_fn) is not None:
        call.register_hook(_zero_unless_finite)
    return result


def _zero_unless_finite(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else each.nan_to_num(0, 0, 0) for each in gradients)
