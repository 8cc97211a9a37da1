"""Arithmetic, comparisons and logic, value by value."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from deepwitness.models.onnx.twin.element_types import WIDE_UNSIGNED, with_unsigned
from deepwitness.models.onnx.twin.gradients import with_finite_gradient
from deepwitness.models.onnx.twin.registry import operator

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Floor": torch.floor,
    "IsNaN": torch.isnan,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Round": torch.round,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Tan": torch.tan,
}
_STEEP: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Atanh": torch.atanh,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Reciprocal": torch.reciprocal,
    "Sqrt": torch.sqrt,
}
"""These have an infinite slope somewhere, or overflow."""
_Binary = Callable[[Tensor, Tensor], Tensor]
_WRAPPING: dict[str, _Binary] = {
    "Add": torch.add,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Mul": torch.mul,
    "Sub": torch.sub,
    "Sum": torch.add,
}
"""These do the same to the bits of signed and of unsigned integers."""
_BINARY: dict[str, _Binary] = {
    "And": torch.logical_and,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
}


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Give a built-in function a signature, from which the registry reads its operands."""
    return lambda x: function(x)


def _steep(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: with_finite_gradient(function(x))


def _variadic(function: _Binary) -> Callable[..., Tensor]:
    return lambda *operands: reduce(function, operands)


for _name, _function in _UNARY.items():
    operator(_name)(with_unsigned(_unary(_function)))
for _name, _function in _STEEP.items():
    operator(_name)(_steep(_function))
for _name, _pairwise in (_WRAPPING | _BINARY).items():
    operator(_name)(with_unsigned(_variadic(_pairwise), bitwise=_name in _WRAPPING))
operator("BitwiseNot")(with_unsigned(_unary(torch.bitwise_not), bitwise=True))


@operator("Div")
@with_unsigned
def divide(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return torch.div(a, b, rounding_mode="trunc")
    return with_finite_gradient(a / b) if b.requires_grad else a / b


@operator("Mod")
@with_unsigned
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow")
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    if isinstance(exponent, Tensor):
        exponent = exponent.long() if exponent.dtype in WIDE_UNSIGNED else exponent
    elif exponent >= 1:
        return torch.pow(base, exponent).to(base.dtype)
    return with_finite_gradient(torch.pow(base, exponent)).to(base.dtype)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return reduce(torch.add, operands) / len(operands)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in WIDE_UNSIGNED:
        return torch.where(condition, x.long(), y.long()).to(x.dtype)
    return torch.where(condition, x, y)


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    values, amount = x.long(), amount.long()
    is_valid = (amount >= 0) & (amount < 8 * x.element_size())
    if direction == "LEFT":
        shifted = torch.where(is_valid, values << amount, 0)
    elif x.dtype.is_signed:
        shifted = values >> torch.where(is_valid, amount, 63)
    else:
        # The top bit of a uint64 is the sign here, and its copies must be cleared.
        copies = (torch.full_like(amount, -2) << (63 - amount)).where(is_valid, -1)
        shifted = (values >> amount) & ~copies
    return shifted.to(x.dtype)
