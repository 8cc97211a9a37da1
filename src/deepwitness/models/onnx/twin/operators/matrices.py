"""Products of matrices and tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from deepwitness.models.onnx.twin.element_types import with_unsigned
from deepwitness.models.onnx.twin.registry import operator


@operator("MatMul")
@with_unsigned
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():  # CUDA has no product of integer matrices.
        return torch.matmul(a.cpu(), b.cpu()).to(a.device)
    return torch.matmul(a, b)


@operator("Gemm")
def general_product(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    if trans_a and a.dim() > 1:
        a = a.mT
    weight = b if trans_b else b.T
    if alpha == 1 and (c is None or (beta == 1 and c.shape == weight.shape[:1])):
        return functional.linear(a, weight, c)
    product = alpha * functional.linear(a, weight)
    return (product if c is None or beta == 0 else product + beta * c).to(a.dtype)


@operator("fused.Linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `x @ weight + bias` in one call. It replaces a MatMul and the Add after it."""
    return functional.linear(x, weight.T, bias)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def transposed_product(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    def oriented(x: Tensor, moves_batch: int, transposes: int) -> Tensor:
        x = x.movedim(0, -2) if moves_batch else x
        return x.mT if transposes and x.dim() > 1 else x

    return alpha * (oriented(a, trans_batch_a, trans_a) @ oriented(b, trans_batch_b, trans_b))


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands).to(operands[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.det(x)


@operator("com.microsoft.Inverse")
def inverse(x: Tensor) -> Tensor:
    return torch.inverse(x)
