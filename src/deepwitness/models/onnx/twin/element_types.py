"""How the *twin*, a model's copy in PyTorch, holds each of ONNX's element types.

Every float of fewer than 32 bits is held in float32, as ONNX Runtime computes it on a CPU, and is
rounded only where the model casts to it. Integers of fewer than 8 bits are held in 8.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from deepwitness.core.arrays import Array
from deepwitness.models.onnx.twin.errors import UnsupportedFormError


@dataclass(frozen=True)
class NarrowFloat:
    """A floating-point format of at most 8 bits."""

    mantissa_bits: int
    least_exponent: int
    largest: float
    overflow: float
    """What too large a value becomes, unless the cast saturates."""


NARROW_FLOATS = {
    "FLOAT8E4M3FN": NarrowFloat(3, -6, 448.0, math.nan),
    "FLOAT8E4M3FNUZ": NarrowFloat(3, -7, 240.0, math.nan),
    "FLOAT8E5M2": NarrowFloat(2, -14, 57344.0, math.inf),
    "FLOAT8E5M2FNUZ": NarrowFloat(2, -15, 57344.0, math.nan),
    "FLOAT6E2M3": NarrowFloat(3, 0, 7.5, 7.5),
    "FLOAT6E3M2": NarrowFloat(2, -2, 28.0, 28.0),
    "FLOAT4E2M1": NarrowFloat(1, 0, 6.0, 6.0),
}
HALF_FLOATS = {"FLOAT16": torch.float16, "BFLOAT16": torch.bfloat16}
WIDE_UNSIGNED = torch.uint16, torch.uint32, torch.uint64
"""The types that PyTorch stores, but hardly computes with."""


def type_name(element_type: int) -> str:
    return str(TensorProto.DataType.Name(element_type))


def integer_range(element_type: int) -> tuple[int, int] | None:
    """Return the least and the greatest value of an integer type, or None for another type."""
    sign, is_integer, bits = type_name(element_type).partition("INT")
    if not is_integer:
        return None
    count = 2 ** int(bits)
    return (0, count - 1) if sign else (-count // 2, count // 2 - 1)


@functools.cache
def held_dtype(element_type: int) -> torch.dtype:
    """Return the PyTorch type that holds values of an ONNX type."""
    return as_tensor(np.zeros((), helper.tensor_dtype_to_np_dtype(element_type))).dtype


def element_type_of(tensor: Tensor) -> int:
    """Return the ONNX type that has the same name as a tensor's."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(str(tensor.dtype).removeprefix("torch."))))


def as_tensor(array: Array) -> Tensor:
    """Return a copy of an array of any ONNX type, in the type that holds it."""
    name = array.dtype.name
    if array.dtype.kind in "OSUc":
        raise UnsupportedFormError("on strings or complex numbers")
    if "float" in name and name != "float64":
        name = "float32"
    elif name.endswith(("int2", "int4")):
        name = f"{name[:-1]}8"
    return torch.from_numpy(array.astype(name, order="C"))


def round_to_float(values: Tensor, element_type: int, saturate: bool) -> Tensor:
    """Round float32 values to the nearest of a narrower floating-point type, with ties to even."""
    name = type_name(element_type)
    if name in HALF_FLOATS:
        return values.to(HALF_FLOATS[name]).float()
    narrow = NARROW_FLOATS[name]
    if saturate:
        values = values.clamp(-narrow.largest, narrow.largest)
    exponent = (torch.frexp(values).exponent - 1).clamp(min=narrow.least_exponent)
    step = torch.exp2((exponent - narrow.mantissa_bits).float())
    rounded = (values / step).round() * step
    if narrow.overflow == narrow.largest:  # The format has no NaN either.
        rounded = rounded.nan_to_num(0)
    return torch.where(rounded.abs() > narrow.largest, rounded.sign() * narrow.overflow, rounded)


def with_unsigned(function: Callable[..., Any], bitwise: bool = False) -> Callable[..., Any]:
    """Extend an operator to wide unsigned integers, by computing in int64.

    A `bitwise` operator treats signed and unsigned bits alike, and so takes values from 2^63 on.
    """

    @functools.wraps(function)
    def extended(*operands: Any, **attributes: Any) -> Any:
        dtype = operands[0].dtype
        if dtype not in WIDE_UNSIGNED:
            return function(*operands, **attributes)
        signed = [operand.long() for operand in operands]
        if not bitwise and any((operand < 0).any() for operand in signed):
            raise UnsupportedFormError("on integers from 2^63 on")
        result = function(*signed, **attributes)
        return result if result.dtype == torch.bool else result.to(dtype)

    return extended
